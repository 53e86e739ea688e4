"""A launch of the user's command. Once it has started, only exits and heartbeats are watched."""

import math
import re
import signal
import time
from collections import defaultdict, deque
from collections.abc import Iterable

from gpucheck.model.causes import Cause
from gpucheck.model.job import JobFault
from gpucheck.model.options import Options
from gpucheck.model.plan import Plan
from gpucheck.runtime.launcher.cluster import Cluster
from gpucheck.runtime.launcher.launch import Launch, OnEvent
from gpucheck.runtime.protocol import messages

STAGE = "the job"
_START = 0  # in place of a signal's number
# How long the others get to fail alone. A victim can exit well before the rank whose error it saw.
_AFTER_A_CULPRIT_S, _AFTER_A_VICTIM_S = 1.0, 10.0
_TO_STOP_S = 10.0
_LINES_OF_A_RANK = 40
_NAMED_BY_MPIRUN = re.compile(
    r"MPI_ABORT was invoked on rank (\d+) in communicator MPI_COMM_WORLD"
    r"|has exited due to process rank (\d+) with PID"
)


class CommandLaunch(Launch):
    def __init__(
        self,
        cluster: Cluster,
        plan: Plan,
        order: messages.CommandOrder,
        options: Options,
        on_event: OnEvent,
    ) -> None:
        super().__init__(cluster, plan, order, options, on_event)
        self.status: int | None = None  # as a shell gives it, of the rank that failed first
        self.has_started = self.was_interrupted = False
        self.culprits: dict[int, int] = {}  # the status of each rank that failed by itself
        self.victims: dict[int, int] = {}  # and of each that saw a peer go, or waited in vain
        self.stragglers: list[int] = []  # those that had to be told to stop
        self._joined: set[int] = set()
        self._running = set(range(plan.ranks))
        self._tails: defaultdict[int, deque[str]] = defaultdict(
            lambda: deque(maxlen=_LINES_OF_A_RANK)
        )
        self._named_by_mpirun: int | None = None
        self._mpirun_status = 0
        self._stop_at = self._give_up_at = math.inf

    @property
    def is_ending(self) -> bool:
        return bool(self.culprits or self.victims)

    def tell_ranks(self, number: int) -> None:
        for host in self.plan.hosts:
            self._cluster.send(host.name, messages.TellRanks(self.id, number))

    def observe(self, host: str, event: messages.JobEvent) -> None:
        match event:
            case messages.FromRank(rank, rank_event):
                self._observe_rank(host, rank, rank_event)
            case messages.Output(line) if named := _NAMED_BY_MPIRUN.search(line):
                self._named_by_mpirun = int(named[1] or named[2])
            case messages.Exited(0) if self.has_started:
                return  # it can overtake the ranks' last words, and they say how the job went
            case messages.Exited(status) if host == self.plan.hosts[0].name:
                self._mpirun_status = status
        super().observe(host, event)
        if self.has_started:
            self._watchdog.allow_silence()

    def has_failed(self, now: float) -> bool:
        if failures := self.culprits | self.victims:
            if now >= self._stop_at and self._give_up_at == math.inf and not self.was_interrupted:
                self.stragglers, self._give_up_at = sorted(self._running), now + _TO_STOP_S
                self.tell_ranks(signal.SIGTERM)
            if self._running and now < self._give_up_at:
                return False
            named = self._named_by_mpirun
            rank = named if named in failures else next(iter(failures))
            return self._fail(rank, failures[rank])
        has_failed = super().has_failed(now)
        self._cluster.stage = STAGE if self.has_started else self._cluster.stage
        if has_failed and self._named_by_mpirun is not None:
            self._fail(self._named_by_mpirun, self._mpirun_status or 1)
        return has_failed

    def _observe_rank(self, host: str, rank: int, event: messages.RankEvent) -> None:
        match event:
            case messages.Step():
                self._joined.add(rank)
                if len(self._joined) == self.plan.ranks:
                    self.has_started = True
                    self.tell_ranks(_START)
            case messages.Printed(data):
                for line in data.decode(errors="replace").splitlines():
                    self._log.add_from(host, rank, line)
                    self._tails[rank].append(line[:500])
            case messages.Cancelled():
                self.was_interrupted = True
            case messages.Ended(status, was_ended_by_mpirun):
                self._running.discard(rank)
                if not was_ended_by_mpirun and rank not in self.stragglers:
                    is_victim = _only_noticed(self._tails[rank])
                    (self.victims if is_victim else self.culprits)[rank] = status
                    wait_s = _AFTER_A_VICTIM_S if is_victim else _AFTER_A_CULPRIT_S
                    self._stop_at = min(self._stop_at, time.monotonic() + wait_s)
            case messages.Finished() | messages.Gone():
                self._running.discard(rank)

    def _fail(self, rank: int, status: int) -> bool:
        self.status = status if status > 0 else 128 - status
        how = f"exited with status {status}"
        if status < 0:
            how = f"ended on signal {-status} ({signal.strsignal(-status)})"
        elif rank == self._named_by_mpirun:
            how = f"called MPI_Abort, or exited without MPI_Finalize (status {status})"
        self.fault = JobFault(
            kind="rank-failed" if status > 0 else "rank-died",
            stage=STAGE,
            hosts=[self.plan.placements()[rank][0].name],
            rank=rank,
            detail=how,
            output=[line for line in self._tails[rank] if line.strip()][-3:],
        )
        return True


def _only_noticed(lines: Iterable[str]) -> bool:
    from gpucheck.explain.catalogue import match

    seen = [found for line in lines for found, _ in match(line.encode())]
    has_own_fault = any(found.role in ("cause", "likely") for found in seen)
    return not has_own_fault and any(
        found.cause == Cause.PEER_DIED or "hang" in found.signs for found in seen
    )
