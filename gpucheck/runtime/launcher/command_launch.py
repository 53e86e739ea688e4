"""A launch of the user's command. Once it has started, no deadline applies to it."""

import math
import re
import signal
import threading
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable

from msgspec.structs import replace

from gpucheck.model.causes import Cause
from gpucheck.model.job import JobFault
from gpucheck.model.options import Options
from gpucheck.model.plan import Plan
from gpucheck.runtime.launcher.cluster import Cluster
from gpucheck.runtime.launcher.launch import Launch, OnEvent
from gpucheck.runtime.protocol import messages

STAGE = "the job"
_PEERS_OF_A_HOST = 3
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
        hold: messages.Hold,
        options: Options,
        on_event: OnEvent,
        on_rank: Callable[[int, messages.RankEvent], None],
    ) -> None:
        """`hold` has a peer for each of the plan's hosts, in their order."""
        super().__init__(cluster, plan, order, options, on_event)
        self.id, self.hold, self._on_rank = 0, hold, on_rank  # an agent holds one such job
        self.started = threading.Event()
        self.is_hung = False
        self.dropped_bytes: Counter[str] = Counter()  # of output, by host
        self.status: int | None = None  # as a shell gives it, of the rank that failed first
        self.was_interrupted = False
        self.culprits: dict[int, int] = {}  # the status of each rank that failed by itself
        self.victims: dict[int, int] = {}  # and of each that saw a peer go, or waited in vain
        self.stragglers: list[int] = []  # those that had to be told to stop
        self.ended_at: dict[int, float] = {}  # for each of both kinds
        self._joined: set[int] = set()
        self._running = set(range(plan.ranks))
        self._tails: defaultdict[int, deque[str]] = defaultdict(
            lambda: deque(maxlen=_LINES_OF_A_RANK)
        )
        self._named_by_mpirun: int | None = None
        self._mpirun_status = 0
        self._stop_at = self._told_to_stop_at = self._give_up_at = math.inf

    @property
    def is_ending(self) -> bool:
        return bool(self.culprits or self.victims or self.is_hung)

    @property
    def has_started(self) -> bool:
        return self.started.is_set()

    @property
    def finished(self) -> bool:
        return super().finished and not self.is_hung  # a script may exit with 0 on SIGTERM

    def jobs(self, crowding: Counter[str]) -> dict[str, messages.Job]:
        jobs, peers = super().jobs(crowding), self.hold.peers
        for position, name in enumerate(self.names):
            others = peers[position + 1 :] + peers[:position]
            spread = others[:: max(1, len(others) // _PEERS_OF_A_HOST)][:_PEERS_OF_A_HOST]
            jobs[name] = replace(jobs[name], hold=replace(self.hold, peers=spread))
        return jobs

    def take_as_started(self) -> None:
        self._cluster.hold(self.hold.run_id, self.names)
        self._cluster.stage = STAGE
        self._awaiting_daemon.clear()
        self._watchdog.allow_silence()
        self.started.set()

    def send_signal(self, number: int) -> None:
        self._tell_ranks(messages.Signal(number))

    def send_input(self, data: bytes) -> None:
        self._cluster.connection(self.names[0]).tell_ranks(messages.Input(data))

    def end_as_hung(self, detail: str) -> None:
        """Any thread may call this."""
        self.fault = JobFault(kind="timeout", stage=STAGE, hosts=[], detail=detail)
        self._give_up_at, self.is_hung = time.monotonic() + _TO_STOP_S, True
        self._stop_the_rest()

    def _stop_the_rest(self) -> None:
        self._told_to_stop_at = time.monotonic()
        self.stragglers, self._give_up_at = sorted(self._running), time.monotonic() + _TO_STOP_S
        self.send_signal(signal.SIGTERM)
        self.send_signal(signal.SIGCONT)  # or a stopped rank would never see it

    def _tell_ranks(self, order: messages.RankOrder) -> None:
        for name in self.names:
            self._cluster.connection(name).tell_ranks(order)

    def observe(self, host: str, event: messages.JobEvent) -> None:
        match event:
            case messages.FromRank(rank, rank_event):
                self._observe_rank(host, rank, rank_event)
                self._on_rank(rank, rank_event)
            case messages.Dropped(size_bytes):
                self.dropped_bytes[host] += size_bytes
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
        if self.is_hung:
            return not self._running or now >= self._give_up_at
        if failures := self.culprits | self.victims:
            if now >= self._stop_at and self._give_up_at == math.inf and not self.was_interrupted:
                self._stop_the_rest()
            if self._running and now < self._give_up_at:
                return False
            named = self._named_by_mpirun
            rank = (
                named
                if named in failures
                else min(self.culprits or self.victims, key=self.ended_at.__getitem__)
            )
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
                if len(self._joined) == self.plan.ranks and not self.has_started:
                    self._cluster.hold(self.hold.run_id, self.names)
                    self._tell_ranks(messages.Start())  # before any thread can send more
                    self.take_as_started()
            case messages.Printed(data):
                for line in data.decode(errors="replace").splitlines():
                    self._log.add_from(host, rank, line)
                    self._tails[rank].append(line[:500])
            case messages.Cancelled():
                self.was_interrupted = True
            case messages.Ended(status, was_ended_by_mpirun, clock_s):
                self._running.discard(rank)
                ended_at = self._cluster.connection(host).receipts.on_our_clock(clock_s)
                if not was_ended_by_mpirun and ended_at < self._told_to_stop_at:
                    self.ended_at[rank] = ended_at
                    self.stragglers = [other for other in self.stragglers if other != rank]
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
