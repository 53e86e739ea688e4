"""The process on each host. It reads the host, does as the launcher asks, and cleans up.

Everything that a run starts on a host descends from its agent. When the launcher hangs up or
falls silent, the agent kills all of it, so even a host that is cut off is left clean.
"""

import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn, TypeVar

from gpucheck.model.facts import HostFacts
from gpucheck.probes.build import build_id
from gpucheck.probes.host import read_host
from gpucheck.probes.isolation.channel import Channel
from gpucheck.probes.isolation.process_tree import kill_descendants
from gpucheck.probes.isolation.processes import adopt_orphans, fork
from gpucheck.runtime.agent.cache import copied_env
from gpucheck.runtime.agent.tcp import TcpTester, free_port
from gpucheck.runtime.protocol import messages
from gpucheck.runtime.protocol.errors import describe

# What only a job needs is imported late: a large cluster's probe is mostly agents starting.
if TYPE_CHECKING:
    from gpucheck.runtime.agent.layers import LayerStore
    from gpucheck.runtime.agent.local_job import LocalJob

T = TypeVar("T")

# Shorter than the launcher's patience, so that a lost host is clean by the time it is reported.
_PATIENCE_SHARE = 0.8
_BEGIN_TIMEOUT_S = 10.0


class Agent:
    def __init__(self) -> None:
        # Whatever a library prints goes to stderr, and cannot corrupt the messages.
        self._output = os.fdopen(os.dup(1), "wb")
        os.dup2(2, 1)
        self._launcher: Channel[messages.ToAgent]
        self._launcher = Channel(sys.stdin.buffer, messages.ToAgent, self._output)
        self._jobs: dict[int, LocalJob] = {}
        self._layers: LayerStore | None = None
        if env := copied_env():
            from gpucheck.runtime.agent import layers

            self._layers = layers.LayerStore(env)

    def serve(self) -> None:
        self._output.write(b"\n" + messages.GREETING + build_id().encode() + b"\n")
        self._output.flush()
        begin = next(self._from_launcher(_BEGIN_TIMEOUT_S))
        assert isinstance(begin, messages.Begin)
        self._tcp = TcpTester(begin.token, begin.name, self._archive)

        _, probe = fork(partial(_send_facts, begin), sends=HostFacts)  # before any thread exists
        for ending in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
            signal.signal(ending, self._on_ending_signal)
        for notice in (signal.SIGUSR1, signal.SIGUSR2):  # from Slurm, for the user's job
            signal.signal(notice, lambda *_: None)
        self._start(partial(self._offer_facts, probe))
        self._start(self._beat)
        if self._layers:
            self._start(self._layers.keep_marked)
        for message in self._from_launcher(_PATIENCE_SHARE * begin.call_timeout_s):
            if isinstance(message, messages.LayerPart) and self._layers:
                self._layers.write(message)  # in this thread, so that the parts stay in order
            elif not isinstance(message, messages.Heartbeat):
                self._start(partial(self._handle, message))

    def leave(self, status: int) -> NoReturn:
        try:
            self._end_jobs()
            if self._layers:
                self._layers.close()
        finally:
            os._exit(status)

    def _on_ending_signal(self, number: int, _: object) -> None:
        """Leave, unless this is scancel: Slurm gives a job time to save its work, then kills it."""
        if number != signal.SIGTERM or not any(job.is_left_to_slurm for job in self._jobs.values()):
            self.leave(128 + number)

    def _end_jobs(self) -> None:
        if _reap():
            kill_descendants(os.getpid())
            _reap()
        for job in self._jobs.values():
            job.close()
        self._jobs = {}  # last, since another thread that is leaving must not find it empty

    def _handle(self, message: messages.ToAgent) -> None:
        match message:
            case messages.Asked(request_id, request):
                self._launcher.send(messages.Answered(request_id, self._answer(request)))
            case messages.Spawn(job_id, command):
                job = self._jobs.get(job_id)
                self._send_for(job_id, job.run(command) if job else messages.Exited(1))
            case messages.TellRanks(job_id, number) if job := self._jobs.get(job_id):
                job.tell_ranks(number)

    def _answer(self, request: messages.Request) -> messages.Reply:
        match request:
            case messages.SendFacts():
                return self._facts
            case messages.Listen(addresses):
                return messages.Listening(self._tcp.listen(addresses))
            case messages.Dial(peers, timeout_s):
                dials = [partial(self._tcp.dial, peer, timeout_s) for peer in peers]
                return messages.Dialled(_all_at_once(dials))
            case messages.MeasureSpeed(peer, duration_s):
                return messages.Speed(self._tcp.speed_gbit_s(peer, duration_s))
            case messages.CountResent():
                return self._tcp.count_resent()
            case messages.StopListening():
                self._tcp.stop_listening()
            case messages.TryGpus(orders, timeout_s):
                from gpucheck.runtime.agent.gpu_work import run_trial

                trials = [partial(run_trial, order, env, timeout_s) for order, env in orders]
                return messages.Tried(_all_at_once(trials))
            case messages.CopyBetweenGpus():
                from gpucheck.runtime.agent.gpu_work import run_peer_copies

                return messages.Copied(run_peer_copies(request))
            case messages.ReadAgain():
                from gpucheck.runtime.agent.gpu_work import read_counters

                return read_counters(request)
            case messages.ExpectRanks(jobs):
                from gpucheck.runtime.agent.local_job import LocalJob

                self._jobs = {
                    job_id: LocalJob(job, partial(self._send_for, job_id))
                    for job_id, job in jobs.items()
                }
            case messages.PutFile(job_id, part):
                self._jobs[job_id].store(part)
            case messages.LinkLayers(names) if self._layers:
                return self._layers.link(names)
            case messages.InstallLayer(name, sha256, peer) if self._layers:
                return self._layers.install(name, sha256, self._tcp.fetch(peer) if peer else None)
            case messages.FindPort():
                return messages.FreePort(free_port())
            case messages.EndJobs():
                self._end_jobs()
        return messages.Done()

    def _from_launcher(self, patience_s: float) -> Iterator[messages.ToAgent]:
        """Yield the launcher's messages, and leave when it hangs up or falls silent."""
        yield from self._launcher.messages(patience_s)
        if not self._launcher.is_open:
            self.leave(0)
        with contextlib.suppress(OSError):
            os.write(2, f"no word from the launcher in {patience_s:g} s\n".encode())
        self.leave(1)

    def _offer_facts(self, probe: Channel[HostFacts]) -> None:
        with probe.stream:
            if (facts := next(probe.messages(), None)) is None:
                self.leave(1)  # the child has printed why
        self._facts = messages.Facts(facts)
        self._launcher.send(messages.FactsReady(facts.hostname))

    def _beat(self) -> None:
        while True:
            time.sleep(messages.HEARTBEAT_S)
            self._launcher.send(messages.Heartbeat())
            for job_id, job in self._jobs.items():
                self._send_for(job_id, messages.Suspended(job.stopped_ranks()))

    def _archive(self) -> Path | None:
        return self._layers.archive if self._layers else None

    def _start(self, task: Callable[[], object]) -> None:
        threading.Thread(target=task, daemon=True).start()

    def _send_for(self, job_id: int, event: messages.JobEvent) -> None:
        self._launcher.send(messages.FromJob(job_id, event))


def _reap() -> bool:
    """Collect the children that have exited, and return whether any is still running."""
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        return False
    return True


def _send_facts(begin: messages.Begin, agent: Channel[None]) -> None:
    agent.send(
        read_host(
            begin.site_mpirun, begin.call_timeout_s, begin.token, is_a_copy=bool(copied_env())
        )
    )


def _all_at_once(tasks: Iterable[Callable[[], T]]) -> list[T]:
    results: dict[int, T] = {}

    def run(position: int, task: Callable[[], T]) -> None:
        results[position] = task()

    threads = [threading.Thread(target=run, args=work, daemon=True) for work in enumerate(tasks)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return [results[position] for position in range(len(threads))]


def main() -> None:
    adopt_orphans()
    agent = Agent()

    def crash(error: BaseException | None) -> NoReturn:
        try:
            print(error and describe(error), file=sys.stderr, flush=True)
        finally:
            agent.leave(1)

    threading.excepthook = lambda failure: crash(failure.exc_value)
    try:
        agent.serve()
    except Exception as error:
        crash(error)


if __name__ == "__main__":
    main()
