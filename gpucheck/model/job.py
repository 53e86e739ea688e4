"""How a launched job went wrong, as its watchdog saw it."""

from typing import Literal

from msgspec import Struct, field

from gpucheck.model.findings import Finding

FaultKind = Literal["daemon-died", "rank-died", "rank-failed", "rank-stopped", "timeout"]
# What a rank was doing, which says whether the network, NCCL or another rank may be at fault.
StepKind = Literal["work", "starting-mpi", "connecting", "exchange", "waiting-for-rank-0"]


class JobFault(Struct, kw_only=True, frozen=True):
    kind: FaultKind
    stage: str
    step_kind: StepKind = "work"
    hosts: list[str]
    rank: int | None = None
    detail: str = ""
    output: list[str] = field(default_factory=list)  # the last lines of mpirun and its daemons
    explained: Finding | None = None  # the root cause, if its whole output shows one
