"""gpucheck train."""

from gpucheck.model.report import Report
from gpucheck.stages.lifetime import on_cluster
from gpucheck.stages.progress import TrainProgress
from gpucheck.train.launcher.job import TrainJob
from gpucheck.train.launcher.run import TrainRun
from gpucheck.train.launcher.site_run import SiteRun


def train(job: TrainJob, progress: TrainProgress) -> Report:
    run = (TrainRun if job.settings.mode == "clients" else SiteRun)(job, progress)
    try:
        for restarts in range(job.max_restarts + 1):
            run.training.restarts, run.may_go_on = restarts, False
            on_cluster(run.report, run.options, progress, run.attempt)
            if not run.may_go_on:
                break
            progress.warn(run.report)
    finally:
        if run.folder:
            run.folder.close()
    return run.conclude()
