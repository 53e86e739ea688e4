"""From a config file and the flags to what a training run needs."""

import importlib.util
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from gpucheck.checks.fixes import pip
from gpucheck.inputs.files import read_user_file
from gpucheck.inputs.install import this_install
from gpucheck.model.errors import InputError
from gpucheck.model.hostfile import HostEntry
from gpucheck.model.options import Options
from gpucheck.model.units import MIB
from gpucheck.runtime.launcher.transports.local import local_address
from gpucheck.train.sites.plan import entries_for
from gpucheck.train.sites.settings import AnySettings, SiteSettings

if TYPE_CHECKING:
    from gpucheck.train.config.file import Placement

_LAUNCHER_MODULES = ("yaml", "safetensors", "tensorboard", "matplotlib")


@dataclass
class TrainJob:
    settings: AnySettings
    options: Options
    processes: dict[str, list[int]]
    module_folders: list[str]
    notices: list[str]
    resumed: Path | None
    max_restarts: int


def require_train_extra(python: str) -> None:
    if not all(map(importlib.util.find_spec, _LAUNCHER_MODULES)):
        command = pip(python, "install", this_install().requirement("train"))
        raise InputError(
            f"training needs the train extra, or for XGBoost the xgboost extra: {command}"
        )


def read_job(
    path: str,
    overrides: Sequence[str],
    options: Options,
    *,
    has_python_flag: bool,
    resume: str | None,
    max_restarts: int,
) -> TrainJob:
    from gpucheck.train.config.file import Config
    from gpucheck.train.launcher.run_folder import find_resumable

    config = Config(read_user_file(path, MIB), path, overrides)
    placement, settings = config.placement, config.job.settings
    if options.hosts_are_allocated and (placement.hosts or getattr(settings, "sites", None)):
        options = replace(options, hosts=None)  # the config's hosts are more specific
    processes = {} if options.hosts or options.ranks_per_host else placement.processes
    if isinstance(settings, SiteSettings) and settings.sites:
        if options.ranks_per_host:
            config.mistakes.append("sites: each is one rank, so --ranks-per-host cannot be given")
        config.refuse_mistakes()
        hosts = entries_for(settings.sites, options.hosts or placement.hosts)
        options, processes = replace(options, hosts=hosts), {}
    options = _placed(options, placement, has_python_flag)
    # Elsewhere, each rank reports what its own host lacks.
    is_all_here = all(map(local_address, options.hosts or []))
    missing = list(config.job.missing_paths()) if is_all_here else []
    if is_all_here and options.python == placement.python and not shutil.which(options.python):
        missing.append(f"python_path: {options.python} is not there")
    config.refuse_mistakes(missing)
    if placement.ssh_key and not is_all_here and not Path(placement.ssh_key).exists():
        config.notices.append(f"auth.ssh_private_key: {placement.ssh_key} is not there")
    resumed = None if resume is None else find_resumable(resume, settings)
    folders = placement.module_folders
    return TrainJob(settings, options, processes, folders, config.notices, resumed, max_restarts)


def _placed(options: Options, placement: "Placement", has_python_flag: bool) -> Options:
    """A flag wins over the config."""

    def with_user(entry: HostEntry) -> HostEntry:
        return replace(entry, user=entry.user or placement.ssh_user)

    hosts = options.hosts or placement.hosts
    return replace(
        options,
        hosts=list(map(with_user, hosts)) if hosts else None,
        python=options.python if has_python_flag else placement.python or options.python,
        ssh_key=placement.ssh_key,
        setup_commands=placement.setup_commands,
        computes_on_gpus=True,
    )
