"""Reaches a host with the system's ssh and the user's configuration, and never prompts."""

import os
import re
import shlex

from gpucheck.model.facts import Access, TransportError
from gpucheck.model.hostfile import HostEntry
from gpucheck.runtime.launcher.transports.base import Transport

_OPTIONS = (
    *("-T", "-x"),
    *("-o", "BatchMode=yes"),
    *("-o", "ConnectTimeout=6"),
    *("-o", "RemoteCommand=none"),
    *("-o", "ClearAllForwardings=yes"),
)
_SSH_ERROR_STATUS = 255
_NO_KEY = re.compile(r"Permission denied \(|Too many authentication failures")
_NO_CONNECTION = re.compile(
    "timed out|No route to host|Network is unreachable|Could not resolve|Connection refused"
    "|stdio forwarding failed"
)
_ACCOUNT_BARRED = re.compile("Access denied|account has expired|System is booting up")
_DROPPED = re.compile("_exchange_identification|banner exchange|Connection (reset|closed) by")


class Ssh(Transport):
    def __init__(self, entry: HostEntry, key_file: str | None) -> None:
        self._login = f"{entry.user}@{entry.name}" if entry.user else entry.name
        self._flags = ["-i", key_file] if key_file else []
        self._flags += ["-p", str(entry.port)] if entry.port else []
        shell = ["-e", shlex.join(["ssh", *self._flags])] if self._flags else []
        self.access = Access(
            "ssh", ["ssh", *self._flags, self._login], [*shell, f"{self._login}:/"]
        )

    def command(self, program: list[str]) -> list[str]:
        return ["ssh", *_OPTIONS, *self._flags, self._login, f"exec {shlex.join(program)}"]

    def env(self) -> dict[str, str]:
        return os.environ | {"SSH_ASKPASS_REQUIRE": "never"}

    def diagnose(self, exit_status: int | None, stderr: str) -> TransportError | None:
        if exit_status != _SSH_ERROR_STATUS:
            return None
        log_in = shlex.join([*self.access.prefix, "true"])
        if "Host key verification failed" in stderr:
            fix = f"Log in once, to check and accept its host key: {log_in}"
            return TransportError("login-failed", "ssh could not log in without a prompt", fix)
        if _NO_KEY.search(stderr):
            fix = shlex.join(["ssh-copy-id", *self._flags, self._login])
            return TransportError("login-failed", "ssh could not log in without a prompt", fix)
        if _NO_CONNECTION.search(stderr):
            fix = f"Check the name, the host's power and its sshd until this works: {log_in}"
            return TransportError("unreachable", "ssh could not connect", fix)
        # Last, because any failure behind a jump host also ends in a dropped connection.
        if _DROPPED.search(stderr) and not _ACCOUNT_BARRED.search(stderr):
            fix = f"Check sshd's load, MaxStartups and any ban, until this works: {log_in}"
            return TransportError("busy", "sshd dropped the connection before the login", fix)
        return TransportError("login-failed", "ssh could not log in", f"Make this work: {log_in}")
