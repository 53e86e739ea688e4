"""What a command tells its caller while it runs."""

from typing import Protocol

from gpucheck.model.report import Report
from gpucheck.model.sweep import Row
from gpucheck.model.training import Training


class Progress(Protocol):
    def stage(self, stage: str) -> None: ...

    def planned(self, report: Report) -> None:
        """The hosts have been judged; a job, if there is one, starts next."""

    def row(self, row: Row) -> None: ...

    def output(self, line: str) -> None:
        """A line from mpirun, its daemons or the ranks."""


class Silent:
    def stage(self, stage: str) -> None: ...

    def planned(self, report: Report) -> None: ...

    def row(self, row: Row) -> None: ...

    def output(self, line: str) -> None: ...


class JobProgress(Progress, Protocol):
    def note(self, text: str) -> None: ...

    def warn(self, report: Report) -> None:
        """The report has findings that should not wait for the end."""


class RunProgress(JobProgress, Protocol):
    def close(self) -> None:
        """The job is about to write to the terminal."""

    def printed(self, data: bytes, *, is_stderr: bool) -> None: ...


class TrainProgress(JobProgress, Protocol):
    def trained(self, training: Training) -> None:
        """A round has been added to its history."""
