"""The shell commands that fixes are made of."""

import shlex
from pathlib import PurePosixPath

from gpucheck.model.facts import Host, HostFacts
from gpucheck.model.install import Install

CUDA13_LOWEST_CAPABILITY = (7, 5)


def cuda_extra(facts: HostFacts) -> str | None:
    """The extra that suits both the driver and the oldest card; None without a GPU."""
    if not facts.gpus:
        return None
    capabilities = [gpu.compute_capability for gpu in facts.gpus if gpu.compute_capability]
    new_cards = all(capability >= CUDA13_LOWEST_CAPABILITY for capability in capabilities)
    return "cuda13" if new_cards and (facts.driver.cuda_version or (0, 0)) >= (13, 0) else "cuda12"


def ssh_command(host: Host) -> list[str]:
    return ["ssh", *(["-p", str(host.port)] if host.port else []), login(host)]


def login(host: Host) -> str:
    return f"{host.user}@{host.host}" if host.user else host.host


def on_host(host: Host, command: str) -> str:
    return command if host.local else shlex.join([*ssh_command(host), command])


def pip(python: str, *arguments: str) -> str:
    return shlex.join([python, "-m", "pip", *arguments])


def install_gpucheck(
    host: Host, python: str, install: Install, extra: str | None, *, make_venv: bool = False
) -> str:
    """Put this very build on `host`; the copy is needed where it came from a local path."""
    steps = [pip(python, "install", install.requirement(extra))]
    if make_venv:
        steps.insert(
            0, shlex.join(["python3", "-m", "venv", str(PurePosixPath(python).parent.parent)])
        )
    else:
        # pip keeps what is there when only the source differs.
        steps.insert(0, pip(python, "uninstall", "-y", "gpucheck"))
    command = on_host(host, " && ".join(steps))
    if host.local or "://" in install.source:
        return command
    transport = ["-e", f"ssh -p {host.port}"] if host.port else []
    copy = ["rsync", "-aR", "--no-implied-dirs", "--exclude=.venv", *transport, install.source]
    return f"{shlex.join([*copy, f'{login(host)}:/'])} && {command}"
