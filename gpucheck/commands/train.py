"""gpucheck train."""

import json
import os
import sys
from collections.abc import Mapping, Sequence
from typing import Unpack

from gpucheck.inputs.options import ClusterOptions, StrPath, checked_restarts, make_options
from gpucheck.model.errors import InputError
from gpucheck.model.report import Report
from gpucheck.stages.progress import SILENT, Progress
from gpucheck.train.launcher.job import read_job, require_train_extra


def train(
    config: StrPath,
    *,
    overrides: Mapping[str, object] | Sequence[str] = (),
    resume: StrPath | bool | None = None,
    max_restarts: int = 3,
    _progress: Progress = SILENT,
    **cluster: Unpack[ClusterOptions],
) -> Report:
    """Train as a YAML config says, on validated devices. `resume=True` takes the latest run."""
    require_train_extra(sys.executable)
    if isinstance(overrides, str):
        raise InputError("overrides takes a dict of keys and values")
    if isinstance(overrides, Mapping):
        overrides = [f"{key}={json.dumps(value, default=str)}" for key, value in overrides.items()]
    job = read_job(
        os.fspath(config),
        overrides,
        make_options(**cluster),
        has_python_flag=cluster.get("python") is not None,
        resume="latest" if resume is True else os.fspath(resume) if resume else None,
        max_restarts=checked_restarts(max_restarts),
    )
    # Late, since these need the extra.
    from gpucheck.train.launcher.run import TrainRun
    from gpucheck.train.launcher.site_run import SiteRun

    return (TrainRun if job.settings.mode == "clients" else SiteRun)(job, _progress).execute()
