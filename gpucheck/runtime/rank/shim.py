"""What mpirun starts for `gpucheck run`: the parent of one process of the user's command.

It relays that process's streams, signals and exit, which mpirun would merge, delay or misreport.
"""

import contextlib
import math
import os
import queue
import select
import signal
import subprocess
import threading
import time
from typing import IO

from gpucheck.probes.isolation.processes import adopt_orphans, allow_tracing_by, die_with_parent
from gpucheck.runtime.protocol import messages
from gpucheck.runtime.rank.agent_link import AgentLink

_CHUNK_BYTES = 1 << 16
_LONGEST_LINE_BYTES = 1 << 20
_POLL_S = 0.2
_DRAIN_S = 0.5  # a child that is left in the background may hold the pipes open
_SAME_SIGNAL_S = 2.0
_WATCHED = {signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2}
_NOT_FOUND, _NOT_EXECUTABLE = 127, 126


class Shim:
    def __init__(self) -> None:
        self._agent = AgentLink()
        self._rank, self._job, self._emit = self._agent.rank, self._agent.job, self._agent.emit
        self._was_ended_by_mpirun = self._has_exited = False
        self._from_slurm: dict[int, float] = {}
        self._input: queue.SimpleQueue[bytes] = queue.SimpleQueue()

    def main(self) -> None:
        # No rank starts until all can, so a job never waits for one that mpirun has lost.
        self._emit(messages.Step(1, "waiting for the other ranks to start"))
        signal.pthread_sigmask(signal.SIG_BLOCK, _WATCHED)
        if next(self._agent.orders(), None) is not None:
            status = self._run()
            ended = messages.Ended(status, self._was_ended_by_mpirun, time.monotonic())
            if not (status or self._was_ended_by_mpirun):
                self._emit(messages.Finished())
                os._exit(0)  # so that mpirun can see a missing MPI_Finalize
            self._emit(ended)
            threading.Event().wait()  # or mpirun would end the other ranks

    def _run(self) -> int:
        order = self._job.command
        assert order is not None
        words, folder = order.words, os.fsdecode(order.folder)
        adopt_orphans()
        try:
            self._process = subprocess.Popen(
                words,
                cwd=folder if os.path.isdir(folder) else os.environ.get("HOME"),  # noqa: PTH112
                env=self._env(order),
                stdin=subprocess.DEVNULL if self._rank else subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                process_group=0,
                preexec_fn=self._before_exec,
            )
        except OSError as error:
            why = f"{os.fsdecode(words[0])}: {error.strerror}\n"
            self._emit(messages.Printed(os.fsencode(why), is_stderr=True))
            return _NOT_FOUND if isinstance(error, FileNotFoundError) else _NOT_EXECUTABLE
        threading.Thread(target=self._watch_signals, args=[order], daemon=True).start()
        threading.Thread(target=self._obey, daemon=True).start()
        if stdin := self._process.stdin:
            threading.Thread(target=self._feed, args=[stdin], daemon=True).start()
        relays = [
            threading.Thread(target=self._relay, args=[pipe, is_stderr, order], daemon=True)
            for pipe, is_stderr in ((self._process.stdout, False), (self._process.stderr, True))
        ]
        for relay in relays:
            relay.start()
        while (ended := os.wait())[0] != self._process.pid:  # orphans would pile up over a week
            pass
        status = os.waitstatus_to_exitcode(ended[1])
        self._has_exited = True
        for relay in relays:
            relay.join()
        return status

    def _env(self, order: messages.CommandOrder) -> dict[str, str]:
        local_ranks = list(self._job.gpus)
        numbers = dict.fromkeys(("RANK", "ROLE_RANK"), self._rank)
        numbers |= dict.fromkeys(("WORLD_SIZE", "ROLE_WORLD_SIZE"), self._job.world_size)
        numbers["LOCAL_RANK"] = local_ranks.index(self._rank)
        numbers["LOCAL_WORLD_SIZE"] = len(local_ranks)
        numbers["GROUP_RANK"] = order.first_ranks.index(local_ranks[0])
        numbers["GROUP_WORLD_SIZE"] = len(order.first_ranks)
        usual = {"PYTHONUNBUFFERED": "1"} | ({"OMP_NUM_THREADS": "1"} if local_ranks[1:] else {})
        callers = {os.fsdecode(name): os.fsdecode(value) for name, value in order.callers_env}
        inherited = callers | os.environ if order.has_own_env else os.environ | callers
        env = usual | inherited | order.env | {name: str(n) for name, n in numbers.items()}
        return {name: value for name, value in env.items() if value is not None}

    def _relay(self, pipe: IO[bytes], is_stderr: bool, order: messages.CommandOrder) -> None:
        """Send whole lines. A part of one is sent only if its end is slow to come."""
        held, held_since, deadline = b"", 0.0, math.inf
        while time.monotonic() < deadline:
            had_exited, whole = self._has_exited, b""
            if _is_ready(pipe, _POLL_S):
                if not (chunk := os.read(pipe.fileno(), _CHUNK_BYTES)):
                    break
                data = held + chunk
                end = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
                held_since = time.monotonic() if end or not held else held_since
                whole, held = data[:end], data[end:]
            is_overdue = time.monotonic() - held_since >= order.part_line_wait_s
            if is_overdue or len(held) > _LONGEST_LINE_BYTES:
                whole, held = whole + held, b""
            if whole:
                self._emit(messages.Printed(whole, is_stderr))
            if had_exited and deadline == math.inf:  # that read took all that the process left
                deadline = time.monotonic() + _DRAIN_S
        if held:
            self._emit(messages.Printed(held, is_stderr))

    def _feed(self, stdin: IO[bytes]) -> None:
        with contextlib.suppress(BrokenPipeError), stdin:
            while data := self._input.get():
                stdin.write(data)
                stdin.flush()
                self._emit(messages.InputTaken())

    def _obey(self) -> None:
        with contextlib.suppress(OSError):
            for order in self._agent.orders():
                if isinstance(order, messages.Input):
                    self._input.put(order.data)
                elif isinstance(order, messages.Signal):
                    # Slurm signals the launcher too, which must not make it twice.
                    from_slurm_at = self._from_slurm.get(order.number, -math.inf)
                    if time.monotonic() - from_slurm_at > _SAME_SIGNAL_S:
                        self._signal(order.number)
        os._exit(1)

    def _watch_signals(self, order: messages.CommandOrder) -> None:
        while received := signal.sigwaitinfo(_WATCHED):
            number, is_ending = received.si_signo, received.si_signo == signal.SIGTERM
            if order.is_under_slurm and received.si_pid != os.getppid():
                self._from_slurm[number] = time.monotonic()
                if is_ending:
                    self._emit(messages.Cancelled())
            else:
                self._was_ended_by_mpirun |= is_ending
                self._signal(number)

    def _signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, number)

    def _before_exec(self) -> None:
        die_with_parent()
        allow_tracing_by(self._agent.agent_pid)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _WATCHED)


def _is_ready(pipe: IO[bytes], timeout_s: float) -> bool:
    return bool(select.select([pipe], [], [], timeout_s)[0])


if __name__ == "__main__":
    Shim().main()
