"""The launcher's connection to one host's agent, over whichever transport reaches it."""

import contextlib
import os
import random
import shlex
import signal
import socket
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable
from typing import BinaryIO

import msgspec

from gpucheck.model.facts import SETUP_FAILED_STATUS, ContactFailure, TransportError
from gpucheck.model.hostfile import HostEntry
from gpucheck.model.options import Options
from gpucheck.probes.isolation.channel import Channel, frame
from gpucheck.probes.isolation.process_tree import kill_descendants
from gpucheck.probes.isolation.processes import last_lines
from gpucheck.probes.software import build_id
from gpucheck.runtime.launcher.transports import choose_transport
from gpucheck.runtime.launcher.transports.local import local_address
from gpucheck.runtime.protocol import messages

Deliver = Callable[[messages.FromAgent | ContactFailure], None]

_CONNECT_TIMEOUT_S = 30.0
_RETRY_PAUSES_S = (0.25, 0.5, 1, 2, 4, 4, 4)
_STDERR_LINES = 4
_NOT_FOUND_STATUS = 127

# The environment arrives on stdin, where `ps` cannot show it, and is in place before the agent's
# interpreter starts, as LD_LIBRARY_PATH must be. One line without ' or !, for any login shell.
_BOOTSTRAP = (
    "import os,sys;"
    "words=bytes.fromhex(sys.stdin.buffer.raw.readline().decode()).split(bytes(1));"
    "os.environb.update(zip(words[::2],words[1::2]));"
    'os.execv(sys.executable,[sys.executable,"-P","-m","gpucheck.runtime.agent"])'
)


class Connection:
    def __init__(self, entry: HostEntry, options: Options, token: str) -> None:
        self.entry = entry
        self.transport = choose_transport(entry, options, is_this_host=False)  # until looked up
        self.local_address: str | None = None
        self.greeted_as: str | None = None
        self.last_heard = time.monotonic()
        self._options, self._token = options, token
        self._timeout_s = max(options.call_timeout_s, min(_CONNECT_TIMEOUT_S, options.timeout_s))
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._socket: socket.socket | None = None
        self._process: subprocess.Popen[bytes] | None = None
        self._owes_facts_as: str | None = None

    def run(self, deliver: Deliver, starting: threading.Semaphore) -> None:
        """Start the agent and deliver its messages. The last thing delivered is a failure."""
        with tempfile.TemporaryFile(buffering=0) as stderr:
            with starting:
                failure = self._connect(stderr)
            failure = failure or self._relay(deliver, stderr)
        deliver(failure)

    def send(self, message: messages.ToAgent) -> None:
        """Send a message. If that fails, the reading side will notice."""
        with self._lock, contextlib.suppress(OSError):
            if self._socket:
                self._socket.sendall(frame(message))

    def hang_up(self) -> None:
        with self._lock, contextlib.suppress(OSError):
            self._closed.set()
            if self._socket:
                self._socket.shutdown(socket.SHUT_WR)
        if self.greeted_as is None:
            self.kill()  # it has started nothing yet

    def wait(self, timeout_s: float) -> int | None:
        """Return the exit status of the transport's command, if it ends in time."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            if self._process:
                return self._process.wait(timeout_s)
            return _NOT_FOUND_STATUS if self.transport.is_local else None
        return None

    def kill(self) -> None:
        if (process := self._process) and process.poll() is None:
            if self.transport.is_local:
                kill_descendants(process.pid)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            self.wait(1)

    def _connect(self, stderr: BinaryIO) -> ContactFailure | None:
        """Start the agent, and try again for as long as the transport finds the host busy."""
        self.local_address = local_address(self.entry)
        is_this_host = self.local_address is not None
        self.transport = choose_transport(self.entry, self._options, is_this_host=is_this_host)
        deadline = time.monotonic() + self._timeout_s
        failure, attempts = self._attempt(stderr), 1
        for usual_s in _RETRY_PAUSES_S:
            # Uneven, so that hosts behind one jump host do not all come back at once.
            pause_s = usual_s * random.uniform(0.5, 1.5)
            has_time = time.monotonic() + pause_s < deadline
            if not (failure and failure.kind == "busy" and has_time) or self._closed.wait(pause_s):
                break
            failure, attempts = self._attempt(stderr), attempts + 1
        return failure and msgspec.structs.replace(failure, attempts=attempts)

    def _attempt(self, stderr: BinaryIO) -> ContactFailure | None:
        stderr.seek(0)
        stderr.truncate()
        try:
            if link := self._start(stderr):
                self.greeted_as = _read_greeting(link)
        except TimeoutError:
            return self._fail(stderr, silent_s=self._timeout_s)
        except OSError as error:
            return self._fail(stderr, error)
        return None if self.greeted_as == build_id() else self._fail(stderr)

    def _start(self, stderr: BinaryIO) -> socket.socket | None:
        options = self._options
        words = (os.fsencode(word) for pair in options.env.items() for word in pair)
        begin = messages.Begin(
            self._token, self.entry.label, options.open_mpi.site_mpirun, options.call_timeout_s
        )
        with self._lock:
            if self._closed.is_set():
                return None
            self._socket, theirs = socket.socketpair()
            with theirs:
                # In a session of its own it has no terminal to prompt on, and Ctrl-C misses it.
                self._process = subprocess.Popen(
                    self.transport.command(_agent_command(options)),
                    stdin=theirs.fileno(),
                    stdout=theirs.fileno(),
                    stderr=stderr,
                    env=self.transport.env(),
                    start_new_session=True,
                )
            self._socket.settimeout(self._timeout_s)
            self._socket.sendall(b"\0".join(words).hex().encode() + b"\n" + frame(begin))
            return self._socket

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


def _read_greeting(link: socket.socket) -> str | None:
    """Return the agent's build, or None if the command ends first. Login scripts may print too."""
    deadline = time.monotonic() + _CONNECT_TIMEOUT_S
    with link.makefile("rb", buffering=0) as lines:  # unbuffered, to leave the messages unread
        while line := lines.readline(4096):
            if line.startswith(messages.GREETING):
                return line.removeprefix(messages.GREETING).decode(errors="replace").strip()
            if time.monotonic() > deadline:
                raise TimeoutError
    return None


def _agent_command(options: Options) -> list[str]:
    agent = [options.python, "-I", "-S", "-c", _BOOTSTRAP]
    if not options.setup_commands:
        return agent
    script = "; ".join([*map(_setup_step, options.setup_commands), 'exec "$@"'])
    return ["bash", "-c", script, "bash", *agent]


def _setup_step(line: str) -> str:
    """Wrap a setup command, so that it keeps off the agent's stdin and stdout and must succeed."""
    refuse = f"echo {shlex.quote(f'failed: {line}')} >&2; exit {SETUP_FAILED_STATUS}"
    return f"eval {shlex.quote(line)} </dev/null >&2 || {{ {refuse}; }}"
