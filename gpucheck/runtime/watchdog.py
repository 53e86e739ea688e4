"""Follows a job's events, and decides that it has finished, or who made it fail. No I/O."""

import signal
from typing import Literal

from gpucheck.model.job import JobFault
from gpucheck.model.plan import Plan
from gpucheck.runtime import messages

_STARTING = "mpirun start-up"
_SLOWDOWN_ALLOWED = 4  # times the pace of the latest operation
# One fault sets off others. Those that arrive this soon after it are weighed together.
_GRACE_S = 0.5
_MOST_TELLING_FIRST = ("daemon-killed", "rank-died", "rank-failed", "daemon-exited")
_Sign = Literal["daemon-killed", "rank-died", "rank-failed", "daemon-exited"]


class Watchdog:
    def __init__(self, plan: Plan, timeout_s: float, stopped_timeout_s: float, now: float) -> None:
        self._host_of = [host.name for host, _ in plan.placements()]
        self._timeout_s, self._stopped_timeout_s = timeout_s, stopped_timeout_s
        self._steps = [0] * plan.ranks
        self._stages = [_STARTING] * plan.ranks
        self._unfinished = set(range(plan.ranks))
        self._failed: set[int] = set()
        self._stopped_since: dict[int, float] = {}
        self._signs: list[tuple[_Sign, JobFault]] = []
        self._last_progress = self._deadline = now
        self._progressed(now, 0.0)

    @property
    def finished(self) -> bool:
        return not self._unfinished

    def laggards(self) -> list[int]:
        """The unfinished ranks that are furthest behind: the others are waiting for them."""
        fewest = min((self._steps[rank] for rank in self._unfinished), default=0)
        return [rank for rank in sorted(self._unfinished) if self._steps[rank] == fewest]

    def stage(self) -> str:
        return next((self._stages[rank] for rank in self.laggards()), "the end of the job")

    def owed_hosts(self) -> list[str]:
        return list(dict.fromkeys(self._host_of[rank] for rank in self.laggards()))

    def observe(self, host: str, message: messages.Reply, now: float) -> None:
        match message:
            case messages.FromRank(rank, event):
                self._observe_rank(rank, event, now)
            case messages.Heartbeat(stopped_ranks):
                since = self._stopped_since
                self._stopped_since = {r: t for r, t in since.items() if self._host_of[r] != host}
                self._stopped_since |= {rank: since.get(rank, now) for rank in stopped_ranks}
            case messages.Exited(status):
                killed = status < 0
                detail = f"killed by {signal.Signals(-status).name}" if killed else f"exit {status}"
                fault = JobFault(
                    kind="daemon-died",
                    stage=self.stage(),
                    hosts=[host],
                    detail=f"mpirun or its daemon there: {detail}",
                )
                self._suspect("daemon-killed" if killed else "daemon-exited", fault, now)

    def verdict(self, now: float) -> JobFault | None:
        if self._signs:
            if now < self._deadline:
                return None
            return min(self._signs, key=lambda sign: _MOST_TELLING_FIRST.index(sign[0]))[1]
        overdue = now >= self._deadline
        for rank, since in self._stopped_since.items():
            if overdue or now - since >= self._stopped_timeout_s:
                return self._rank_fault("rank-stopped", rank, "its process is suspended")
        if not overdue:
            return None
        return JobFault(
            kind="timeout",
            stage=self.stage(),
            hosts=self.owed_hosts(),
            ranks=self.laggards(),
            detail=f"no rank made progress in {now - self._last_progress:.0f} s",
        )

    def _observe_rank(self, rank: int, event: messages.RankEvent, now: float) -> None:
        match event:
            case messages.Step(stage, expected_s):
                self._steps[rank] += 1
                self._stages[rank] = stage
                self._progressed(now, expected_s)
            case messages.Finished():
                self._unfinished.discard(rank)
                self._progressed(now, 0.0, keep_allowance=True)
            case messages.Failed(error):
                self._failed.add(rank)
                self._suspect("rank-failed", self._rank_fault("rank-failed", rank, error), now)
            case messages.Gone() if rank in self._unfinished and rank not in self._failed:
                detail = "its process ended without a result or an error"
                self._suspect("rank-died", self._rank_fault("rank-died", rank, detail), now)

    def _progressed(self, now: float, expected_s: float, *, keep_allowance: bool = False) -> None:
        if not self._signs:
            deadline = now + self._timeout_s + _SLOWDOWN_ALLOWED * expected_s
            self._deadline = max(deadline, self._deadline) if keep_allowance else deadline
            self._last_progress = now

    def _suspect(self, sign: _Sign, fault: JobFault, now: float) -> None:
        if not self._signs:
            self._deadline = now + _GRACE_S
        self._signs.append((sign, fault))

    def _rank_fault(
        self, kind: Literal["rank-died", "rank-failed", "rank-stopped"], rank: int, detail: str
    ) -> JobFault:
        host, stage = self._host_of[rank], self._stages[rank]
        return JobFault(kind=kind, stage=stage, hosts=[host], ranks=[rank], detail=detail)
