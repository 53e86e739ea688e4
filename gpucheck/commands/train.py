"""gpucheck train."""

import importlib.util
import json
import os
import sys
from collections.abc import Mapping, Sequence
from typing import Unpack

from gpucheck.checks.fixes import pip
from gpucheck.inputs.install import this_install
from gpucheck.inputs.options import ClusterOptions, StrPath, checked_restarts, make_options
from gpucheck.model.errors import InputError
from gpucheck.model.report import Report
from gpucheck.stages.progress import SILENT, Progress

_LAUNCHER_MODULES = ("yaml", "safetensors", "tensorboard", "matplotlib")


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
    if not all(map(importlib.util.find_spec, _LAUNCHER_MODULES)):
        fix = pip(sys.executable, "install", this_install().requirement("train"))
        raise InputError(f"training needs the train extra, or for XGBoost the xgboost extra: {fix}")
    if isinstance(overrides, str):
        raise InputError("overrides takes a dict of keys and values")
    if isinstance(overrides, Mapping):
        overrides = [f"{key}={json.dumps(value, default=str)}" for key, value in overrides.items()]
    from gpucheck.train.start import make_run  # it needs the extra

    return make_run(
        os.fspath(config),
        overrides,
        make_options(**cluster),
        _progress,
        has_python_flag=cluster.get("python") is not None,
        resume="latest" if resume is True else os.fspath(resume) if resume else None,
        max_restarts=checked_restarts(max_restarts),
    ).execute()
