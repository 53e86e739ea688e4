"""What mpirun starts for `gpucheck run`: the parent of one process of the user's command.

It relays that process's output, signals and exit, which mpirun would merge, delay or misreport.
"""

import contextlib
import math
import os
import select
import signal
import subprocess
import threading
import time
from typing import IO

from gpucheck.probes.isolation.processes import die_with_parent
from gpucheck.runtime.protocol import messages
from gpucheck.runtime.rank.agent_link import AgentLink

_CHUNK_BYTES = 1 << 16
_PART_LINE_WAIT_S = 0.2  # for the rest of a line, so that ranks do not cut into each other's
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

    def main(self) -> None:
        # No rank starts until all can, so a job never waits for one that mpirun has lost.
        self._emit(messages.Step(1, "waiting for the other ranks to start"))
        signal.pthread_sigmask(signal.SIG_BLOCK, _WATCHED)
        if next(self._agent.signals(), None) is not None:
            status = self._run()
            ended = messages.Ended(status, self._was_ended_by_mpirun)
            if not (status or self._was_ended_by_mpirun):
                self._emit(messages.Finished())
                os._exit(0)  # so that mpirun can see a missing MPI_Finalize
            self._emit(ended)
            threading.Event().wait()  # or mpirun would end the other ranks

    def _run(self) -> int:
        order = self._job.command
        assert order is not None
        words, folder = order.words, os.fsdecode(order.folder)
        try:
            self._process = subprocess.Popen(
                words,
                cwd=folder if os.path.isdir(folder) else os.environ.get("HOME"),  # noqa: PTH112
                env=self._env(order),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                process_group=0,
                preexec_fn=_before_exec,
            )
        except OSError as error:
            why = f"{os.fsdecode(words[0])}: {error.strerror}\n"
            self._emit(messages.Printed(os.fsencode(why), is_stderr=True))
            return _NOT_FOUND if isinstance(error, FileNotFoundError) else _NOT_EXECUTABLE
        threading.Thread(target=self._watch_signals, args=[order], daemon=True).start()
        threading.Thread(target=self._pass_signals_on, daemon=True).start()
        relays = [
            threading.Thread(target=self._relay, args=[pipe, is_stderr], daemon=True)
            for pipe, is_stderr in ((self._process.stdout, False), (self._process.stderr, True))
        ]
        for relay in relays:
            relay.start()
        status = self._process.wait()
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
        env = (
            usual | os.environ | order.env | {name: str(number) for name, number in numbers.items()}
        )
        return {name: value for name, value in env.items() if value is not None}

    def _relay(self, pipe: IO[bytes], is_stderr: bool) -> None:
        held, deadline = b"", None
        while deadline is None or time.monotonic() < deadline:
            had_exited = self._has_exited
            if not _is_ready(pipe, _PART_LINE_WAIT_S):
                whole, held = held, b""
            elif chunk := os.read(pipe.fileno(), _CHUNK_BYTES):
                data = held + chunk
                end = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
                end = len(data) if len(data) - end > _CHUNK_BYTES else end
                whole, held = data[:end], data[end:]
            else:
                break
            if whole:
                self._emit(messages.Printed(whole, is_stderr))
            if had_exited and deadline is None:  # that read took all that the process left
                deadline = time.monotonic() + _DRAIN_S
        if held:
            self._emit(messages.Printed(held, is_stderr))

    def _pass_signals_on(self) -> None:
        with contextlib.suppress(OSError):
            for number in self._agent.signals():
                # Slurm signals the launcher too, which must not make it twice.
                if time.monotonic() - self._from_slurm.get(number, -math.inf) > _SAME_SIGNAL_S:
                    self._signal(number)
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


def _before_exec() -> None:
    die_with_parent()
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _WATCHED)


def _is_ready(pipe: IO[bytes], timeout_s: float) -> bool:
    return bool(select.select([pipe], [], [], timeout_s)[0])


if __name__ == "__main__":
    Shim().main()
