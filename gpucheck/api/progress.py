"""What a command tells its caller while it runs."""

from typing import Protocol

from gpucheck.model.report import Report
from gpucheck.model.sweep import Row


class Progress(Protocol):
    def stage(self, stage: str) -> None: ...

    def planned(self, report: Report) -> None:
        """The hosts have been judged; a job, if there is one, starts next."""

    def row(self, row: Row) -> None: ...

    def output(self, line: str) -> None:
        """A line from mpirun, its daemons or the ranks."""
