"""The launcher's connection to one host's agent, over whichever transport reaches it."""

import contextlib
import random
import socket
import tempfile
import threading
import time
from collections.abc import Callable
from typing import BinaryIO

import msgspec

from gpucheck.model.facts import ContactFailure, TransportError
from gpucheck.model.hostfile import HostEntry
from gpucheck.model.options import Options
from gpucheck.probes.build import build_id
from gpucheck.probes.isolation.channel import Channel, frame
from gpucheck.probes.isolation.processes import last_lines
from gpucheck.runtime.launcher.copying.copier import FUNCTIONS, Copier, CopyError
from gpucheck.runtime.launcher.shell import Shell, shell_program
from gpucheck.runtime.launcher.transports.base import Session, Transport
from gpucheck.runtime.launcher.transports.local import local_address
from gpucheck.runtime.protocol import messages

Deliver = Callable[[messages.FromAgent | ContactFailure], None]

_CONNECT_TIMEOUT_S = 30.0
_RETRY_PAUSES_S = (0.25, 0.5, 1, 2, 4, 4, 4)
_STDERR_LINES = 4


class Connection:
    def __init__(
        self,
        entry: HostEntry,
        options: Options,
        token: str,
        copier: Copier,
        choose: Callable[..., Transport],
    ) -> None:
        self.entry = entry
        self.transport = choose(entry, is_this_host=False)  # until looked up
        self.local_address: str | None = None
        self.runs_a_copy = False
        self.last_heard = time.monotonic()
        self._options, self._token, self._copier = options, token, copier
        self._choose = choose
        self._timeout_s = max(options.call_timeout_s, min(_CONNECT_TIMEOUT_S, options.timeout_s))
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._socket: socket.socket | None = None
        self._session: Session | None = None
        self._shell: Shell | None = None
        self._has_begun = False
        self._owes_facts_as: str | None = None

    @property
    def greeted_as(self) -> str | None:
        return self._shell.greeted_as if self._shell else None

    @property
    def sent_bytes(self) -> int:
        return self._shell.sent_bytes if self._shell else 0

    def run(self, deliver: Deliver, starting: threading.Semaphore) -> None:
        """Start the agent and deliver its messages. The last thing delivered is a failure."""
        with tempfile.TemporaryFile(buffering=0) as stderr:
            with starting:
                failure = self._connect(stderr, self._start_agent)
            failure = failure or self._relay(deliver, stderr)
        deliver(failure)

    def clean(self) -> str | ContactFailure:
        """Remove the host's copies of gpucheck, and give the shell's word for how that went."""
        outcomes = []

        def talk(shell: Shell) -> None:
            shell.prepare(self._options)
            outcomes.append(shell.call("clean", after=FUNCTIONS))

        with tempfile.TemporaryFile(buffering=0) as stderr:
            return self._connect(stderr, talk) or outcomes[0]

    def send(self, message: messages.ToAgent, *, unless_busy: bool = False) -> None:
        """Send the agent a message, if it has started. If that fails, the reader will notice."""
        if self._lock.acquire(blocking=not unless_busy):
            try:
                if self._socket and self._has_begun:
                    self._socket.sendall(frame(message))
            except OSError:
                self._has_begun = False  # nothing may follow a part of a message
            finally:
                self._lock.release()

    def hang_up(self) -> None:
        with self._lock, contextlib.suppress(OSError):
            self._closed.set()
            if self._socket:
                self._socket.shutdown(socket.SHUT_WR)
        if self.greeted_as is None:
            self.kill()  # it has started nothing yet

    def wait(self, timeout_s: float) -> int | None:
        """Return the exit status of the transport's command, if it ends in time."""
        return self._session.wait(timeout_s) if self._session else None

    def kill(self) -> None:
        if self._session:
            self._session.kill()

    def _connect(self, stderr: BinaryIO, talk: Callable[[Shell], None]) -> ContactFailure | None:
        """Talk to the host's shell, and try again for as long as the transport finds it busy."""
        self.local_address = local_address(self.entry)
        is_this_host = self.local_address is not None
        self.transport = self._choose(self.entry, is_this_host=is_this_host)
        deadline = time.monotonic() + self._timeout_s
        failure, attempts = self._attempt(stderr, talk), 1
        for usual_s in _RETRY_PAUSES_S:
            # Uneven, so that hosts behind one jump host do not all come back at once.
            pause_s = usual_s * random.uniform(0.5, 1.5)
            has_time = time.monotonic() + pause_s < deadline
            if not (failure and failure.kind == "busy" and has_time) or self._closed.wait(pause_s):
                break
            failure, attempts = self._attempt(stderr, talk), attempts + 1
        return failure and msgspec.structs.replace(failure, attempts=attempts)

    def _attempt(self, stderr: BinaryIO, talk: Callable[[Shell], None]) -> ContactFailure | None:
        stderr.seek(0)
        stderr.truncate()
        try:
            talk(self._start_shell(stderr))
        except TimeoutError:
            return self._fail(stderr, silent_s=self._timeout_s)
        except OSError as error:
            return self._fail(stderr, error)
        except CopyError as refusal:
            self.hang_up()
            return msgspec.structs.replace(self._fail(stderr), transport_error=refusal.error)
        return None

    def _start_shell(self, stderr: BinaryIO) -> Shell:
        with self._lock:
            if self._closed.is_set():
                raise ConnectionAbortedError
            self._socket, theirs = socket.socketpair()
            self._socket.settimeout(self._timeout_s)
            self._shell = Shell(self._socket)
            with theirs:
                self._session = self.transport.start(shell_program(self._options), theirs, stderr)
            return self._shell

    def _start_agent(self, shell: Shell) -> None:
        options = self._options
        shell.start_installed_agent(
            options, if_same_build=options.copies and not self.transport.is_local
        )
        if shell.greeted_as is None:
            self.runs_a_copy = True
            self._copier.start_agent(shell)
        if shell.greeted_as != build_id():
            raise ConnectionAbortedError
        mpirun = options.open_mpi.site_mpirun
        begin = messages.Begin(self._token, self.entry.label, mpirun, options.call_timeout_s)
        with self._lock:
            assert self._socket is not None
            self._socket.sendall(frame(begin))
            self._has_begun = True

    def _relay(self, deliver: Deliver, stderr: BinaryIO) -> ContactFailure:
        assert self._socket is not None
        timeout_s = self._options.call_timeout_s
        self._socket.settimeout(timeout_s)
        agent: Channel[messages.FromAgent] = Channel(self._socket, messages.FromAgent)
        try:
            for message in agent.messages(timeout_s):
                self.last_heard = time.monotonic()
                if isinstance(message, messages.FactsReady):
                    self._owes_facts_as = message.hostname
                    self.send(messages.Asked(messages.FACTS_REQUEST_ID, messages.SendFacts()))
                elif isinstance(message, messages.Answered):
                    self._owes_facts_as = None
                deliver(message)
        except (OSError, msgspec.DecodeError) as error:
            return self._fail(stderr, error)
        return self._fail(stderr, silent_s=timeout_s if agent.is_open else None)

    def _fail(
        self, stderr: BinaryIO, error: Exception | None = None, silent_s: float | None = None
    ) -> ContactFailure:
        """End the transport's command, and record how it went."""
        if error and not isinstance(error, ConnectionError):
            stderr.write(f"{error}\n".encode())
        exit_status = self.wait(0 if silent_s else 1)
        lines = last_lines(stderr, _STDERR_LINES)
        self.kill()
        with self._lock:
            if self._socket:
                self._socket.close()
        diagnosis = self.transport.diagnose(exit_status, "\n".join(lines))
        if not (diagnosis or silent_s or (self._shell and self._shell.has_answered)):
            diagnosis = self.transport.no_shell(exit_status)
        return ContactFailure(
            greeted_as=self.greeted_as,
            exit_status=exit_status,
            silent_s=silent_s,
            stderr=lines,
            owed_facts_as=self._owes_facts_as,
            transport_error=(
                TransportError("disconnected") if diagnosis and self.greeted_as else diagnosis
            ),
        )
