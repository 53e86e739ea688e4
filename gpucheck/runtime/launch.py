"""A job under real mpirun. mpirun's exit status is not trusted: every rank must report."""

import re
import time
from collections import Counter, deque
from collections.abc import Callable

from msgspec.structs import replace

from gpucheck.model.facts import ContactFailure
from gpucheck.model.job import JobFault
from gpucheck.model.options import Options
from gpucheck.model.plan import Plan
from gpucheck.model.sweep import Case, Sweep
from gpucheck.planner.mpirun import DAEMON_REQUEST, daemon_command, launch_command
from gpucheck.runtime import messages
from gpucheck.runtime.cluster import Cluster
from gpucheck.runtime.watchdog import Watchdog

OnEvent = Callable[[messages.RankEvent | messages.Output], None]

_TICK_S = 0.25
_OUTPUT_LINES = 6
_AFTERMATH = re.compile(r"\] \*\*\* |PMIX ERROR|help message|help_aggregate|Delaying for")
_SUSPICIOUS_SILENCE_S = 3 * messages.HEARTBEAT_S


class Launch:
    def __init__(self, cluster: Cluster, plan: Plan, options: Options, on_event: OnEvent) -> None:
        self.fault: JobFault | None = None  # stays None if a host was lost: see its `failure`
        self._cluster, self._plan, self._options, self._on_event = cluster, plan, options, on_event
        self._awaiting_daemon = {host.address: host for host in plan.hosts[1:]}
        self._output: deque[str] = deque(maxlen=_OUTPUT_LINES)
        self._ranks_started = self._in_box = False

    def run(self, sweep: Sweep, cases: list[Case]) -> bool:
        """Whether every rank finished."""
        cluster, plan, options = self._cluster, self._plan, self._options
        cluster.begin("mpirun start-up")
        requests = {
            name: messages.ExpectRanks(job) for name, job in self._jobs(sweep, cases).items()
        }
        if len(cluster.ask(requests, messages.Done, options.timeout_s)) < len(requests):
            return False
        command = launch_command(plan, cluster.hosts, options)
        cluster.send(plan.hosts[0].name, messages.Spawn(command))

        watchdog = Watchdog(plan, options.timeout_s, options.call_timeout_s, time.monotonic())
        next_check = 0.0
        while not watchdog.finished:
            name, message = cluster.receive(_TICK_S) or ("", None)
            if message is not None and name in requests:
                if isinstance(message, ContactFailure):
                    return False
                watchdog.observe(name, message, time.monotonic())
                self._pass_on(message)
            # Judged only once the backlog is read, in case it was this process that stalled.
            if cluster.is_caught_up() and (now := time.monotonic()) >= next_check:
                next_check = now + _TICK_S
                cluster.stage, cluster.owed = watchdog.stage(), watchdog.owed_hosts()
                if not watchdog.finished and (fault := watchdog.verdict(now)):
                    self._blame(fault)
                    return False
        return True

    def _jobs(self, sweep: Sweep, cases: list[Case]) -> dict[str, messages.Job]:
        plan = self._plan
        kernels = {host.name: host.facts.boot_id for host in self._cluster.hosts if host.facts}
        libraries = {
            host.name: host.facts.software.mpi.library
            for host in self._cluster.hosts
            if host.facts and host.facts.software.mpi
        }
        gpus: dict[str, dict[int, str | None]] = {host.name: {} for host in plan.hosts}
        for rank, (host, gpu) in enumerate(plan.placements()):
            gpus[host.name][rank] = gpu
        ranks_by_kernel = Counter(kernels[host.name] for host, _ in plan.placements())
        return {
            name: messages.Job(
                plan.backend,
                plan.ranks,
                own,
                ranks_by_kernel[kernels[name]] if plan.backend == "mpi" else 1,
                sweep,
                cases,
                None if self._options.open_mpi.site_mpirun else libraries[name],
            )
            for name, own in gpus.items()
        }

    def _pass_on(self, message: messages.Reply) -> None:
        if isinstance(message, messages.FromRank):
            self._ranks_started = True
            self._on_event(message.event)
        elif isinstance(message, messages.Output) and not self._start_daemon(message.line):
            self._keep(message.line.strip("\0 "))
            self._on_event(message)

    def _keep(self, line: str) -> None:
        """Once ranks run, Open MPI's boxed essays are about a death that is already reported."""
        if line.startswith("-" * 20):
            self._in_box = not self._in_box
        elif line and not (self._ranks_started and (self._in_box or _AFTERMATH.search(line))):
            self._output.append(line)

    def _start_daemon(self, line: str) -> bool:
        word, _, request = line.partition(" ")
        address, _, command = request.partition(" ")
        # Once per host: ranks start only after every daemon has, so no rank's output gets here.
        if word != DAEMON_REQUEST or not (host := self._awaiting_daemon.pop(address, None)):
            return False
        daemon = daemon_command(command, self._plan.hosts[0], host)
        self._cluster.send(host.name, messages.Spawn(daemon))
        return True

    def _blame(self, fault: JobFault) -> None:
        silences = {host.name: self._cluster.silence_s(host.name) for host in self._plan.hosts}
        silent = {name: s for name, s in silences.items() if s > _SUSPICIOUS_SILENCE_S}
        for name, silent_s in silent.items():
            self._cluster.give_up_on(name, round(silent_s))
        if not silent:
            self.fault = replace(fault, output=list(self._output))
