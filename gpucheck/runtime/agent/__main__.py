"""The process on each host. It reads the host, does as the launcher asks, and cleans up.

Everything that a run starts on a host descends from its agent. When the launcher hangs up or
falls silent, the agent kills all of it, so even a host that is cut off is left clean.
"""

import contextlib
import os
import select
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import TYPE_CHECKING, BinaryIO, NoReturn, TypeVar

import msgspec

from gpucheck.probes.host import read_host
from gpucheck.probes.isolation import adopt_orphans, fork_writer
from gpucheck.probes.software import build_id
from gpucheck.runtime.agent.tcp import TcpTester, free_port
from gpucheck.runtime.protocol import messages
from gpucheck.runtime.protocol.errors import describe
from gpucheck.runtime.protocol.processes import kill_descendants

# What only a job needs is imported late: a large cluster's probe is mostly agents starting.
if TYPE_CHECKING:
    from gpucheck.runtime.agent.local_job import LocalJob

T = TypeVar("T")

# Shorter than the launcher's patience, so that a lost host is clean by the time it is reported.
_PATIENCE_SHARE = 0.8


class Agent:
    def __init__(self) -> None:
        # Whatever a library prints goes to stderr, and cannot corrupt the messages.
        self._out = os.fdopen(os.dup(1), "wb")
        os.dup2(2, 1)
        self._sending = threading.Lock()
        self._patience_s = 10.0
        self._jobs: dict[int, LocalJob] = {}

    def serve(self) -> None:
        self._write(b"\n" + messages.GREETING + build_id().encode())
        lines = self._lines()
        begin = msgspec.json.decode(next(lines), type=messages.Begin)
        self._patience_s = _PATIENCE_SHARE * begin.call_timeout_s
        self._tcp = TcpTester(begin.token, begin.name)

        _, facts_pipe = fork_writer(partial(_write_facts, begin))  # before any thread exists
        for ending in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
            signal.signal(ending, self._on_ending_signal)
        for notice in (signal.SIGUSR1, signal.SIGUSR2):  # from Slurm, for the user's job
            signal.signal(notice, lambda *_: None)
        self._start(lambda: self._offer_facts(facts_pipe))
        self._start(self._beat)
        decoder = msgspec.json.Decoder(messages.Request)
        for request in map(decoder.decode, lines):
            if not isinstance(request, messages.Heartbeat):
                self._start(partial(self._reply, request))

    def leave(self, status: int) -> NoReturn:
        try:
            self._end_jobs()
        finally:
            os._exit(status)

    def _on_ending_signal(self, number: int, _: object) -> None:
        """After scancel, Slurm gives a job time to save its work, and then kills everything."""
        if number != signal.SIGTERM or not any(job.is_left_to_slurm for job in self._jobs.values()):
            self.leave(128 + number)

    def _end_jobs(self) -> None:
        if _reap():
            kill_descendants(os.getpid())
            _reap()
        for job in self._jobs.values():
            job.close()
        self._jobs = {}  # last, since another thread that is leaving must not find it empty

    def _reply(self, request: messages.Request) -> None:
        self._send(self._answer(request))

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
            case messages.StopListening():
                self._tcp.stop_listening()
            case messages.TryGpus(orders, timeout_s):
                from gpucheck.runtime.agent.children import run_trial

                trials = [partial(run_trial, order, env, timeout_s) for order, env in orders]
                return messages.Tried(_all_at_once(trials))
            case messages.CopyBetweenGpus():
                from gpucheck.runtime.agent.children import run_peer_copies

                return messages.Copied(run_peer_copies(request))
            case messages.ReadAgain():
                from gpucheck.runtime.agent.children import read_counters_in_child

                return read_counters_in_child(request)
            case messages.ExpectRanks(jobs):
                from gpucheck.runtime.agent.local_job import LocalJob

                self._jobs = {
                    job_id: LocalJob(job, partial(self._send_for, job_id))
                    for job_id, job in jobs.items()
                }
            case messages.Spawn(job_id, command):
                job = self._jobs.get(job_id)
                return messages.FromJob(job_id, job.run(command) if job else messages.Exited(1))
            case messages.PutFile(job_id, part):
                self._jobs[job_id].store(part)
            case messages.TellRanks(job_id, number):
                self._jobs[job_id].tell_ranks(number)
                return messages.Heartbeat()  # nobody waits, and Done would answer a later request
            case messages.FindPort():
                return messages.FreePort(free_port())
            case messages.EndJobs():
                self._end_jobs()
        return messages.Done()

    def _lines(self) -> Iterator[bytes]:
        unparsed = b""
        while select.select([0], [], [], self._patience_s)[0]:
            try:
                received = os.read(0, 1 << 16)
            except ConnectionResetError:
                received = b""
            if not received:
                self.leave(0)
            *lines, unparsed = (unparsed + received).split(b"\n")
            yield from lines
        with contextlib.suppress(OSError):
            os.write(2, f"no word from the launcher in {self._patience_s:g} s\n".encode())
        self.leave(1)

    def _offer_facts(self, pipe: int) -> None:
        with os.fdopen(pipe, "rb") as facts:
            if not (line := facts.readline().strip()):
                self.leave(1)  # the child has printed why
        self._facts = msgspec.json.decode(line, type=messages.Facts)
        self._send(messages.FactsReady(self._facts.facts.hostname))

    def _beat(self) -> None:
        while True:
            time.sleep(messages.HEARTBEAT_S)
            self._send(messages.Heartbeat())
            for job_id, job in self._jobs.items():
                self._send_for(job_id, messages.Suspended(job.stopped_ranks()))

    def _start(self, task: Callable[[], object]) -> None:
        threading.Thread(target=task, daemon=True).start()

    def _send(self, reply: messages.Reply) -> None:
        self._write(msgspec.json.encode(reply))

    def _send_for(self, job_id: int, event: messages.JobEvent) -> None:
        self._send(messages.FromJob(job_id, event))

    def _write(self, line: bytes) -> None:
        with self._sending:
            self._out.write(line + b"\n")
            self._out.flush()


def _reap() -> bool:
    """Whether any child is still running."""
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        return False
    return True


def _write_facts(begin: messages.Begin, pipe: BinaryIO) -> None:
    facts = read_host(begin.site_mpirun, begin.call_timeout_s)
    pipe.write(msgspec.json.encode(messages.Facts(facts)) + b"\n")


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
