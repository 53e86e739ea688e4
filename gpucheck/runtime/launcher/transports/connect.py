"""Reaches a host with any command that carries stdin and stdout, such as `kubectl exec -i`."""

from gpucheck.model.facts import Access, TransportError
from gpucheck.runtime.launcher.transports.base import CommandTransport
from gpucheck.runtime.launcher.transports.ssh import is_dropped


class Connect(CommandTransport):
    may_drop_silently = True

    def __init__(self, template: list[str], host: str) -> None:
        self._words = [word.replace("{host}", host) for word in template]
        self.access = Access(template[0], self._words, takes_stdin=True)

    def command(self, program: list[str]) -> list[str]:
        return [*self._words, *program]

    def diagnose(self, exit_status: int | None, stderr: str) -> TransportError | None:
        if not is_dropped(stderr):
            return None
        fix = self.no_shell(exit_status).fix
        return TransportError("busy", f"{self._words[0]} lost its connection at once", fix)
