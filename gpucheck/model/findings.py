"""A finding is a verdict, with what was seen and how to repair it."""

from collections.abc import Iterable
from typing import Literal

from msgspec import Struct, field

from gpucheck.model.causes import Cause

Status = Literal["fail", "unknown", "warn", "skip", "pass"]
WORST_FIRST: tuple[Status, ...] = ("fail", "unknown", "warn", "skip", "pass")


class Finding(Struct, frozen=True):
    id: Cause
    status: Status
    hosts: list[str]
    summary: str
    evidence: list[str] = field(default_factory=list)
    fix: str = ""
    gpu: str | None = None
    left_out: list[str] = field(default_factory=list)  # these hosts, or only `gpu` on them
    rdma_port: str | None = None  # a port that the plan avoids
    ignored: Status | None = None  # the status it had, if a policy made it a skip
    alternatives: list[Cause] = field(default_factory=list)  # causes that a log leaves open
    subject: str = ""  # tells apart findings with one id on one device, as by port or by counter
    check: str = ""  # the name of the check that gave it, if one did

    @property
    def key(self) -> tuple[object, ...]:
        """Equal for two findings that say the same thing, even if a figure in them has moved."""
        return self.id, self.status, self.gpu, self.rdma_port, self.subject, *self.hosts

    @property
    def is_problem(self) -> bool:
        return self.status not in ("pass", "skip")


def worst(statuses: Iterable[Status], default: Status) -> Status:
    return min(statuses, key=WORST_FIRST.index, default=default)


def worst_first(findings: Iterable[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda finding: WORST_FIRST.index(finding.status))


def overall_status(findings: Iterable[Finding]) -> Status:
    return worst((finding.status for finding in findings if finding.is_problem), "pass")
