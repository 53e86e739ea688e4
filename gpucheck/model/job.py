"""How a launched job went wrong, as its watchdog saw it."""

from typing import Literal

from msgspec import Struct, field


class JobFault(Struct, kw_only=True, frozen=True):
    kind: Literal["daemon-died", "rank-died", "rank-failed", "rank-stopped", "timeout"]
    stage: str
    hosts: list[str]
    ranks: list[int] = field(default_factory=list)
    detail: str = ""
    output: list[str] = field(default_factory=list)  # the last lines of mpirun and its daemons
