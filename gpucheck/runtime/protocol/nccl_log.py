"""NCCL's own log, which alone says which transport ran. A rank directs it; its agent reads it."""

import contextlib
import os
import re
import socket
from collections.abc import Iterator, MutableMapping
from pathlib import Path

from gpucheck.runtime.protocol import messages

_VIA = re.compile(r" via (P2P|SHM|direct shared memory|COLLNET|NET/[^/]+)")
_TELLING = re.compile(r"NCCL (WARN|INFO (Bootstrap ?:|NET/\w+ ?:|Using network|NCCL version))")
_TRANSPORTS = {
    "P2P": "P2P",
    "SHM": "shared memory",
    "direct shared memory": "shared memory",
    "NET/Socket": "sockets",
    "COLLNET": "RDMA",
}


def direct_log(env: MutableMapping[str, str], folder: str) -> messages.Logging:
    """Have NCCL log its connections to a file, unless the user has given it one of their own."""
    asked = env.get("NCCL_DEBUG", "").upper()
    own_file = env.get("NCCL_DEBUG_FILE", "")
    if own_file and not own_file.startswith("/dev/std"):
        path = own_file.replace("%h", socket.gethostname().partition(".")[0])
        return messages.Logging(path.replace("%p", str(os.getpid())), echo=None)
    is_verbose = asked in ("INFO", "TRACE")
    subsystems = env.get("NCCL_DEBUG_SUBSYS", "") if is_verbose else "INIT"
    if subsystems and not subsystems.startswith("^"):
        env["NCCL_DEBUG_SUBSYS"] = subsystems if "INIT" in subsystems else f"{subsystems},INIT"
    env["NCCL_DEBUG"] = asked if is_verbose else "INFO"
    env["NCCL_DEBUG_FILE"] = path = f"{folder}/nccl-{os.getpid()}.log"
    return messages.Logging(path, "" if is_verbose else "NCCL WARN|NCCL version" if asked else None)


def transport_in(line: str) -> str | None:
    if not (via := _VIA.search(line)):
        return None
    if via[1].startswith("NET/IB"):
        return "RDMA"
    return _TRANSPORTS.get(via[1], f"the {via[1].removeprefix('NET/')} plugin")


class LogFollower:
    def __init__(self, logging: messages.Logging) -> None:
        self._logging = logging
        self._read_bytes = 0
        self._seen: set[str] = set()

    def news(self) -> Iterator[messages.Output | messages.Transport]:
        for line in self._new_lines():
            if self._logging.echo is not None and line and re.search(self._logging.echo, line):
                yield messages.Output(line)
            elif _TELLING.search(line):
                yield messages.Output(line, is_unasked=True)
            if (transport := transport_in(line)) and transport not in self._seen:
                self._seen.add(transport)
                yield messages.Transport(transport)

    def _new_lines(self) -> list[str]:
        path, complete = Path(self._logging.path), b""
        with contextlib.suppress(OSError):
            if path.is_file():
                with path.open("rb") as log:
                    log.seek(self._read_bytes)
                    added = log.read()
                complete = added[: added.rfind(b"\n") + 1]
        self._read_bytes += len(complete)
        return complete.decode(errors="replace").splitlines()
