"""gpucheck allreduce, and the other collectives."""

from functools import partial

from gpucheck.api.lifetime import on_cluster
from gpucheck.api.preparation import Preparation
from gpucheck.api.progress import Progress
from gpucheck.checks.job import check_fault, check_rows
from gpucheck.model.causes import Cause
from gpucheck.model.findings import Finding
from gpucheck.model.options import Options
from gpucheck.model.report import EXIT_FAILED, EXIT_PASSED, Report
from gpucheck.model.sweep import Sweep
from gpucheck.model.units import format_size
from gpucheck.planner.mpirun import launch_command
from gpucheck.runtime import messages
from gpucheck.runtime.cluster import Cluster
from gpucheck.runtime.launch import Launch


def benchmark(sweep: Sweep, options: Options, progress: Progress) -> Report:
    report = Report(command=sweep.collective, sweep=sweep)
    return on_cluster(report, options, progress, partial(_run, sweep, options, progress, report))


def _run(
    sweep: Sweep, options: Options, progress: Progress, report: Report, cluster: Cluster
) -> int:
    preparation = Preparation(cluster, options, report)
    preparation.plan()
    if not options.dry_run:
        preparation.try_gpus()
    plan = report.plan
    if plan:
        report.launch = launch_command(plan, report.hosts, options)
    progress.planned(report)
    if plan is None or options.dry_run:
        return EXIT_PASSED if plan else EXIT_FAILED

    report.job = "fail"
    launch = Launch(cluster, plan, options, partial(_record, report, progress))
    finished = launch.run(sweep)
    faults = list(check_rows(report.results, plan))
    if launch.fault:
        faults.append(check_fault(launch.fault, plan, report.hosts))
    report.findings = faults + preparation.lost_hosts() + report.findings
    if finished and not faults:
        report.job = "pass"
    return EXIT_PASSED if report.job == "pass" else EXIT_FAILED


def _record(
    report: Report, progress: Progress, event: messages.RankEvent | messages.Output
) -> None:
    match event:
        case messages.Measured(row):
            report.results.append(row)
            progress.row(row)
        case messages.Capped(max_bytes):
            summary = f"sizes above {format_size(max_bytes)} were left out, to fit free memory"
            report.findings.append(Finding(Cause.SIZES_CAPPED, "skip", [], summary))
        case messages.Output(line):
            progress.output(line)
