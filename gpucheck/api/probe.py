"""gpucheck probe."""

from gpucheck.api.lifetime import on_cluster
from gpucheck.api.preparation import Preparation
from gpucheck.api.progress import Progress
from gpucheck.model.findings import overall_status
from gpucheck.model.options import Options
from gpucheck.model.report import EXIT_FAILED, EXIT_PASSED, EXIT_UNKNOWN, Report
from gpucheck.planner.mpirun import launch_command, nccl_tests_command
from gpucheck.runtime.cluster import Cluster


def probe(options: Options, progress: Progress, *, compute: bool) -> Report:
    report = Report(command="probe")

    def work(cluster: Cluster) -> int:
        preparation = Preparation(cluster, options, report)
        preparation.plan()
        if compute and not options.dry_run:
            preparation.try_gpus()
        if report.plan:
            report.nccl_tests_command = nccl_tests_command(report.plan, report.hosts, options)
            if options.dry_run:
                report.launch = launch_command(report.plan, report.hosts, options)
        progress.planned(report)
        status = overall_status(report.findings)
        if status == "unknown":
            return EXIT_UNKNOWN
        return EXIT_FAILED if status == "fail" or report.plan is None else EXIT_PASSED

    return on_cluster(report, options, progress, work)
