"""From what the user asked of the cluster, by flag or by keyword, to Options."""

import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, TypedDict, Unpack

import msgspec

from gpucheck.inputs import environment
from gpucheck.inputs.hostfile import MAX_SLOTS, parse_host_list, read_hostfile
from gpucheck.inputs.slurm import read_allocation
from gpucheck.model.errors import InputError
from gpucheck.model.hostfile import HostEntry
from gpucheck.model.options import OpenMpi, Options
from gpucheck.model.slurm import Allocation
from gpucheck.model.spelling import nearest

StrPath = str | os.PathLike[str]
_LONGEST_TIMEOUT_S = 1e6
_MOST_RESTARTS = 1000


class ClusterOptions(TypedDict, total=False):
    """The shared flags of the command line, as keywords. docs/hosts.md describes them."""

    hostfile: StrPath | None
    hosts: str | Sequence[str] | None
    gpus_per_host: int | Literal["auto", "min"]
    min_gpus: int | None
    strict: bool
    interface: str | None
    backend: Literal["auto", "nccl", "mpi"]
    ranks_per_host: int | None
    python: StrPath | None
    mpirun: StrPath | None
    timeout_s: float
    env: Mapping[str, str] | Sequence[str]
    share_gpus: bool
    dry_run: bool


def make_options(**asked: Unpack[ClusterOptions]) -> Options:
    given: dict[str, Any] = dict(asked)
    for name in given.keys() - (known := ClusterOptions.__annotations__.keys()):
        raise TypeError(f"{name} is not an option{nearest(name, known)}")
    hosts = _hosts(given.pop("hostfile", None), given.pop("hosts", None))
    environment.refuse_to_be_a_task(has_hosts=hosts is not None)
    python, mpirun = (
        os.fspath(given.pop("python", None) or sys.executable),
        given.pop("mpirun", None),
    )
    wanted = given.pop("env", None) or ()
    if isinstance(wanted, str):
        raise InputError("env takes a dict of names and values")
    env = environment.forwarded_env(
        [f"{k}={v}" for k, v in wanted.items()] if isinstance(wanted, Mapping) else wanted
    )
    interface = environment.interface_choice(given.pop("interface", None), env)
    allocation = _allocation(is_needed=hosts is None)
    if hosts_are_allocated := hosts is None and allocation is not None:
        assert allocation is not None
        hosts = [HostEntry(name) for name in allocation.nodes]
    return msgspec.structs.replace(
        _checked(given),
        hosts=hosts,
        hosts_are_allocated=hosts_are_allocated,
        allocation=allocation,
        # Not resolved: a venv's python is a link to one without gpucheck.
        python=str(Path(python).absolute()) if "/" in python else python,
        open_mpi=OpenMpi() if mpirun is None else environment.site_open_mpi(os.fspath(mpirun)),
        interface=interface,
        env=env,
    )


def checked_restarts(max_restarts: int) -> int:
    if not isinstance(max_restarts, int) or not 0 <= max_restarts <= _MOST_RESTARTS:
        raise InputError(f"max_restarts must be a whole number from 0 to {_MOST_RESTARTS}")
    return max_restarts


def _hosts(hostfile: StrPath | None, listed: str | Sequence[str] | None) -> list[HostEntry] | None:
    if hostfile is not None and listed is not None:
        raise InputError("give --hostfile or --hosts, not both")
    if hostfile is not None:
        return read_hostfile(os.fspath(hostfile))
    if listed is None:
        return None
    return parse_host_list(listed if isinstance(listed, str) else ",".join(listed))


def _allocation(*, is_needed: bool) -> Allocation | None:
    try:
        return read_allocation()
    except InputError:
        if is_needed:
            raise
        return None  # listed hosts can still be reached by ssh


def _checked(given: dict[str, Any]) -> Options:
    try:
        options = msgspec.convert(given | {"python": ""}, Options)
    except msgspec.ValidationError as error:
        raise InputError(str(error).replace("$.", "")) from None
    for name in ("gpus_per_host", "min_gpus", "ranks_per_host"):
        if isinstance(count := getattr(options, name), int) and count < 1:
            raise InputError(f"{name} must be 1 or more")
    if (options.ranks_per_host or 0) > MAX_SLOTS:
        raise InputError(f"ranks_per_host must be at most {MAX_SLOTS}")
    if not 0 < options.timeout_s <= _LONGEST_TIMEOUT_S:
        raise InputError(f"timeout_s must be above 0 and at most {_LONGEST_TIMEOUT_S:.0f}")
    return options
