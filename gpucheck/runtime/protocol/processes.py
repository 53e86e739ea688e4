"""Child processes that cannot outlive whoever started them."""

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Mapping
from typing import IO

import psutil

from gpucheck.probes.isolation import die_with_parent

_KILL_TIMEOUT_S = 1.0
_TAIL_BYTES = 8192


def spawn(
    command: list[str], env: Mapping[str, str], output: int | IO[bytes]
) -> subprocess.Popen[bytes]:
    """The calling thread must outlast the child: the kernel kills it when that thread ends."""
    return subprocess.Popen(
        command,
        env=env,
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=subprocess.STDOUT,
        preexec_fn=die_with_parent,
    )


def kill_descendants(pid: int) -> None:
    """Gives up on a process that is stuck in the kernel, which nothing can end."""
    deadline = time.monotonic() + _KILL_TIMEOUT_S
    while time.monotonic() < deadline and (alive := _living_descendants(pid)):
        for process in alive:
            with contextlib.suppress(ProcessLookupError):
                os.kill(process, signal.SIGKILL)
        time.sleep(0.01)


def is_stopped(pid: int) -> bool:
    return _status(pid) in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)


def last_lines(log: IO[bytes], count: int) -> list[str]:
    start = max(0, os.fstat(log.fileno()).st_size - _TAIL_BYTES)
    text = os.pread(log.fileno(), _TAIL_BYTES, start).decode(errors="replace")
    return [line.strip() for line in text.splitlines() if line.strip()][-count:]


def _living_descendants(pid: int) -> list[int]:
    with contextlib.suppress(psutil.Error):
        children = psutil.Process(pid).children(recursive=True)
        return [c.pid for c in children if _status(c.pid) not in (None, psutil.STATUS_ZOMBIE)]
    return []


def _status(pid: int) -> str | None:
    with contextlib.suppress(psutil.Error):
        return psutil.Process(pid).status()
    return None
