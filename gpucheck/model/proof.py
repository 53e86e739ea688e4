"""One run of the checked all-reduce and broadcast, over a plan or a part of it."""

from msgspec import Struct, field

from gpucheck.model.job import JobFault
from gpucheck.model.plan import Plan
from gpucheck.model.sweep import Row


class Proof(Struct):
    plan: Plan
    finished: bool = False
    fault: JobFault | None = None
    rows: list[Row] = field(default_factory=list)
    transports: set[str] = field(default_factory=set)

    @property
    def passed(self) -> bool:
        return self.finished and not any(row.wrong for row in self.rows)

    @property
    def lost_a_host(self) -> bool:
        return not self.finished and self.fault is None

    @property
    def hung(self) -> bool:
        return self.fault is not None and self.fault.kind == "timeout"

    @property
    def allreduce_rows(self) -> list[Row]:
        return [row for row in self.rows if row.collective == "allreduce"]

    @property
    def busbw_gb_s(self) -> float:
        """Give the bandwidth at the largest size, since buffers make small sizes look fast."""
        return self.allreduce_rows[-1].busbw_gb_s if self.allreduce_rows else 0.0
