"""The launcher's line to one host's agent, through ssh, srun, or a plain child process."""

import contextlib
import os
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

from gpucheck.model.facts import SETUP_FAILED_STATUS, ContactFailure
from gpucheck.model.hostfile import HostEntry
from gpucheck.model.options import Options
from gpucheck.model.slurm import step_command, step_env
from gpucheck.probes.isolation.channel import Channel, frame
from gpucheck.probes.isolation.process_tree import kill_descendants
from gpucheck.probes.isolation.processes import last_lines
from gpucheck.probes.software import build_id
from gpucheck.runtime.launcher.local import local_address
from gpucheck.runtime.protocol import messages

Deliver = Callable[[messages.FromAgent | ContactFailure], None]

_SSH_OPTIONS = (
    *("-T", "-x"),
    *("-o", "BatchMode=yes"),
    *("-o", "ConnectTimeout=6"),
    *("-o", "RemoteCommand=none"),
    *("-o", "ClearAllForwardings=yes"),
)
_GREETING_TIMEOUT_S = 30.0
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
        self.is_local = False
        self.local_address: str | None = None
        self.last_heard = time.monotonic()
        self._options, self._token = options, token
        is_allocated = options.allocation and entry.label in options.allocation.nodes
        self._allocation = options.allocation if is_allocated else None
        self._lock = threading.Lock()
        self._closed = False
        self._socket: socket.socket | None = None
        self._process: subprocess.Popen[bytes] | None = None
        self._owes_facts_as: str | None = None
        self.greeted_as: str | None = None

    def run(self, deliver: Deliver, starting: threading.Semaphore) -> None:
        """The body of this host's thread. The last thing delivered is always a failure."""
        with tempfile.TemporaryFile() as stderr:
            silent_s = None
            try:
                with starting:
                    self._start(stderr)
                if self.greeted_as == build_id():
                    self._relay(deliver)
            except TimeoutError:
                silent_s = self._socket.gettimeout() if self._socket else None
            except (OSError, msgspec.DecodeError) as error:
                if self._process is None or not isinstance(error, ConnectionError):
                    os.write(stderr.fileno(), f"{error}\n".encode())
            exit_status = self.wait(0 if silent_s else 1)
            said = last_lines(stderr, _STDERR_LINES)
        self.kill()
        deliver(
            ContactFailure(
                greeted_as=self.greeted_as,
                exit_status=exit_status,
                silent_s=silent_s,
                stderr=said,
                owed_facts_as=self._owes_facts_as,
            )
        )

    def send(self, message: messages.ToAgent) -> None:
        """A failure to send is left for the reading side to notice."""
        with self._lock, contextlib.suppress(OSError):
            if self._socket:
                self._socket.sendall(frame(message))

    def hang_up(self) -> None:
        with self._lock, contextlib.suppress(OSError):
            self._closed = True
            if self._socket:
                self._socket.shutdown(socket.SHUT_WR)
        if self.greeted_as is None:
            self.kill()  # it has started nothing yet

    def wait(self, timeout_s: float) -> int | None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            if self._process:
                return self._process.wait(timeout_s)
            return _NOT_FOUND_STATUS if self.is_local else None
        return None

    def kill(self) -> None:
        if self._process and self._process.poll() is None:
            if self.is_local:
                kill_descendants(self._process.pid)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self.wait(1)

    def _start(self, stderr: BinaryIO) -> None:
        self.local_address = local_address(self.entry)
        options, env = self._options, dict(os.environ)
        if self._allocation:
            env = step_env(env, is_this_host=self.local_address is not None)
        self.is_local = self.local_address is not None and not self._allocation
        words = (os.fsencode(word) for pair in options.env.items() for word in pair)
        begin = messages.Begin(
            self._token, self.entry.label, options.open_mpi.site_mpirun, options.call_timeout_s
        )
        with self._lock:
            if self._closed:
                return
            ours, theirs = socket.socketpair()
            with theirs:
                # In a session of its own it has no terminal to prompt on, and Ctrl-C misses it.
                self._process = subprocess.Popen(
                    self._command(),
                    stdin=theirs.fileno(),
                    stdout=theirs.fileno(),
                    stderr=stderr,
                    env=env | {"SSH_ASKPASS_REQUIRE": "never"},
                    start_new_session=True,
                )
            self._socket = ours
            ours.settimeout(
                max(options.call_timeout_s, min(_GREETING_TIMEOUT_S, options.timeout_s))
            )
            ours.sendall(b"\0".join(words).hex().encode() + b"\n" + frame(begin))

        lines = ours.makefile("rb", buffering=0)
        deadline = time.monotonic() + _GREETING_TIMEOUT_S
        while line := lines.readline(4096):  # login scripts may print first
            if line.startswith(messages.GREETING):
                self.greeted_as = (
                    line.removeprefix(messages.GREETING).decode(errors="replace").strip()
                )
                return
            if time.monotonic() > deadline:
                raise TimeoutError

    def _relay(self, deliver: Deliver) -> None:
        assert self._socket is not None
        self._socket.settimeout(self._options.call_timeout_s)
        agent: Channel[messages.FromAgent] = Channel(self._socket, messages.FromAgent)
        for message in agent.messages(self._options.call_timeout_s):
            self.last_heard = time.monotonic()
            if isinstance(message, messages.FactsReady):
                self._owes_facts_as = message.hostname
                self.send(messages.Asked(messages.FACTS_REQUEST_ID, messages.SendFacts()))
            elif isinstance(message, messages.Answered):
                self._owes_facts_as = None
            deliver(message)
        if agent.is_open:
            raise TimeoutError

    def _command(self) -> list[str]:
        agent = [self._options.python, "-I", "-S", "-c", _BOOTSTRAP]
        if lines := self._options.setup_commands:
            agent = ["bash", "-c", "; ".join([*map(_guarded, lines), 'exec "$@"']), "bash", *agent]
        if self._allocation:
            return [*step_command(self._allocation, self.entry.name), *agent]
        if self.is_local:
            return agent
        key = ["-i", self._options.ssh_key] if self._options.ssh_key else []
        user = ["-l", self.entry.user] if self.entry.user else []
        port = ["-p", str(self.entry.port)] if self.entry.port else []
        return [
            "ssh",
            *_SSH_OPTIONS,
            *key,
            *user,
            *port,
            self.entry.name,
            f"exec {shlex.join(agent)}",
        ]


def _guarded(line: str) -> str:
    """Kept off the agent's own input and output."""
    refuse = f"echo {shlex.quote(f'failed: {line}')} >&2; exit {SETUP_FAILED_STATUS}"
    return f"eval {shlex.quote(line)} </dev/null >&2 || {{ {refuse}; }}"
