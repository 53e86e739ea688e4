"""gpucheck probe."""

from gpucheck.model.findings import overall_status
from gpucheck.model.options import Options
from gpucheck.model.report import EXIT_FAILED, Report, exit_code_for
from gpucheck.planner.mpirun import launch_command, nccl_tests_command
from gpucheck.runtime.launcher.cluster import Cluster
from gpucheck.stages.lifetime import on_cluster
from gpucheck.stages.preparation import Preparation
from gpucheck.stages.progress import Progress


def probe(options: Options, progress: Progress, *, compute: bool) -> Report:
    report = Report(command="probe")

    def work(cluster: Cluster) -> int:
        preparation = Preparation(cluster, options, report)
        preparation.plan()
        if compute and not options.dry_run:
            preparation.try_gpus()
        preparation.read_again()
        if report.plan:
            report.nccl_tests_command = nccl_tests_command(report.plan, report.hosts, options)
            if options.dry_run:
                report.launch = launch_command(report.plan, cluster.by_name, options)
        progress.planned(report)
        exit_code = exit_code_for(overall_status(report.findings))
        return exit_code if report.plan else exit_code or EXIT_FAILED

    return on_cluster(report, options, progress, work)
