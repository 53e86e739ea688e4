"""Works out which rank or host failed first. One fault sets off others, which are victims."""

import re
import signal
from typing import NamedTuple

# Open MPI's own statements, the same on versions 4 and 5.
_SIGNALLED = re.compile(r"process rank (\d+) with PID .* exited on\s+(signal \d+ \(.*?\))")
_EXITED = re.compile(r"Process name: \[.*,(\d+)\]\s+Exit code:\s+(\d+)")
_ABORTING = "Per user-direction, the job has been aborted"
_OWN_CRASHES = (signal.SIGABRT, signal.SIGSEGV)
_MAX_OUTPUT_CHARACTERS = 1 << 16


class Culprit(NamedTuple):
    detail: str
    rank: int | None = None
    host: str | None = None  # set in place of `rank` when it was mpirun or a daemon
    reported: bool = False  # the rank gave its own error


class FirstFailure:
    def __init__(self, ranks: int) -> None:
        self.unheard = set(range(ranks))
        self._aborted_before_any_death = False
        self.deaths: list[int] = []
        self.errors: dict[int, str] = {}
        self.daemon_statuses: dict[str, int] = {}
        self._output = ""

    def observe(self, line: str) -> None:
        if _ABORTING in line and not self.deaths:
            self._aborted_before_any_death = True
        self._output = f"{self._output}{line}\n"[-_MAX_OUTPUT_CHARACTERS:]

    def gave_up_naming_nobody(self, *, deaths_in_start_up: bool) -> bool:
        """Whether Open MPI 5 gave up without a name, as it can if a rank exits at once."""
        statuses = self.daemon_statuses.values()
        if not self.unheard or any(
            status < 0 and -status not in _OWN_CRASHES for status in statuses
        ):
            return False
        has_account = _SIGNALLED.search(self._output) or _EXITED.search(self._output)
        return not has_account and (deaths_in_start_up or any(status < 0 for status in statuses))

    def culprit(self) -> Culprit:
        for host, status in self.daemon_statuses.items():
            if status < 0:
                return Culprit(f"signal {-status} ({signal.strsignal(-status)})", host=host)
        if signalled := _SIGNALLED.search(self._output):
            return Culprit(f"its process ended on {signalled[2]}", int(signalled[1]))
        if exited := _EXITED.search(self._output):
            return Culprit(f"its process exited with status {exited[2]}", int(exited[1]))
        # Open MPI 4 does not always say which rank it was. Those that it then killed are victims.
        if self._aborted_before_any_death and self.unheard:
            return Culprit("its process ended before it reached gpucheck", min(self.unheard))
        if self.deaths:
            return Culprit("its process ended without a result or an error", self.deaths[0])
        for rank, error in self.errors.items():
            return Culprit(error, rank, reported=True)
        host, status = max(self.daemon_statuses.items(), key=lambda exit: exit[1] != 0)
        return Culprit(f"exit status {status}", host=host)
