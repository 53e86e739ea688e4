"""The life of one command's agents."""

from collections.abc import Callable

from gpucheck.model.causes import Cause
from gpucheck.model.findings import Finding
from gpucheck.model.options import Options
from gpucheck.model.report import EXIT_INTERRUPTED, Report
from gpucheck.runtime.launcher.cluster import Cluster
from gpucheck.stages.progress import Progress


def on_cluster(
    report: Report, options: Options, progress: Progress, work: Callable[[Cluster], int]
) -> Report:
    """`work` gives the exit code. However it ends, no process is left on any host."""
    with Cluster(options, progress.stage) as cluster:
        try:
            return report.conclude(work(cluster))
        except KeyboardInterrupt:
            summary = f"interrupted during: {cluster.stage}"
            report.findings.append(Finding(Cause.INTERRUPTED, "fail", list(cluster.owed), summary))
            return report.conclude(EXIT_INTERRUPTED)
        finally:
            report.log_file = cluster.log_file.path or report.log_file
