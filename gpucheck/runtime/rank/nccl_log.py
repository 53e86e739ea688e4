"""Sends NCCL's log to a file that the agent can read."""

import os
import socket
from collections.abc import MutableMapping

from gpucheck.runtime.protocol import messages


def direct_log(env: MutableMapping[str, str], folder: str) -> messages.Logging:
    """Have NCCL log its connections to a file, unless the user has given it one of their own."""
    asked = env.get("NCCL_DEBUG", "").upper()
    users_file = env.get("NCCL_DEBUG_FILE", "")
    if users_file and not users_file.startswith("/dev/std"):
        path = users_file.replace("%h", socket.gethostname().partition(".")[0])
        return messages.Logging(path.replace("%p", str(os.getpid())), echo=None)
    is_verbose = asked in ("INFO", "TRACE")
    subsystems = env.get("NCCL_DEBUG_SUBSYS", "") if is_verbose else "INIT"
    if subsystems and not subsystems.startswith("^"):
        env["NCCL_DEBUG_SUBSYS"] = subsystems if "INIT" in subsystems else f"{subsystems},INIT"
    env["NCCL_DEBUG"] = asked if is_verbose else "INFO"
    env["NCCL_DEBUG_FILE"] = path = f"{folder}/nccl-{os.getpid()}.log"
    return messages.Logging(path, "" if is_verbose else "NCCL WARN|NCCL version" if asked else None)
