"""Keeps the user's job going while its launcher is away, and lets a launcher in again.

A launcher comes back by starting a new agent, which hands its stdin and stdout to the old one.
"""

import contextlib
import hmac
import math
import os
import socket
import threading
import time
import zlib
from collections.abc import Callable

import msgspec

from gpucheck.probes.build import build_id
from gpucheck.probes.isolation.channel import Channel
from gpucheck.probes.isolation.processes import peer_of
from gpucheck.runtime.agent.backlog import Backlog
from gpucheck.runtime.agent.tcp import TcpTester
from gpucheck.runtime.protocol import messages

Launcher = Channel[messages.ToAgent]

_HAND_OVER_S = 5.0
_MOST_REQUEST_BYTES = 4096


def hand_over(request: messages.Rejoin, stdin: int, stdout: int) -> bool:
    """Give this connection to the agent that has the job, and return once that is done with it."""
    with socket.socket(socket.AF_UNIX) as holder:
        if holder.connect_ex(_address(request.run_id)) or peer_of(holder)[1] != os.getuid():
            return False
        socket.send_fds(holder, [msgspec.json.encode(request)], [stdin, stdout])
        with contextlib.suppress(OSError):
            holder.recv(1)
    return True


class HeldJob:
    def __init__(
        self, job_id: int, hold: messages.Hold, token: str, launcher: Launcher, tcp: TcpTester
    ) -> None:
        self.backlog = Backlog(job_id)
        self.has_started = False  # until then, it ends with its launcher as any job does
        self.orders_done = 0
        self._job_id, self._hold, self._token, self._tcp = job_id, hold, token, tcp
        self._launcher: Launcher | None = launcher
        self._heard_at = self._left_at = time.monotonic()
        self._listener = socket.create_server(_address(hold.run_id), family=socket.AF_UNIX)
        launcher.send(messages.Clock(time.monotonic()))
        _start(self._deliver, launcher)

    def hears(self, launcher: Launcher, message: messages.ToAgent) -> bool:
        """Note a message, and say whether to obey it: another launcher may own the job by now."""
        if is_owned := self._is_owned_by(launcher):
            self._heard_at = time.monotonic()
            if isinstance(message, messages.Heartbeat):
                self.backlog.acknowledge(message.acknowledged)
        return is_owned

    def lost(self, launcher: Launcher) -> None:
        if self._is_owned_by(launcher):
            self._launcher, self._left_at = None, time.monotonic()

    def let_launchers_in(self, serve: Callable[[Launcher, bool], None]) -> None:
        """`serve` is also told whether the launcher is a new one. It returns when that has gone."""
        while True:
            _start(self._let_in, self._listener.accept()[0], serve)

    def wait_until_abandoned(self) -> None:
        """A launcher that is connected owns the job however long it is silent, as after Ctrl-Z."""
        cut_off_at = math.inf
        while self._launcher or time.monotonic() - self._left_at < self._hold.grace_s:
            time.sleep(messages.HEARTBEAT_S)
            now = time.monotonic()
            is_silent = self.has_started and now - self._heard_at > messages.SUSPICIOUS_SILENCE_S
            if not (is_silent and self._hold.peers) or any(map(self._answers, self._hold.peers)):
                cut_off_at = math.inf
            elif now - (cut_off_at := min(cut_off_at, now)) >= self._hold.cut_off_s:
                return  # or its ranks would go on beside those of a restart

    def _is_owned_by(self, launcher: Launcher) -> bool:
        return launcher is self._launcher

    def _answers(self, peer: messages.Peer) -> bool:
        return self._tcp.dial(peer, messages.HEARTBEAT_S).outcome in ("ok", "stalled")

    def _let_in(self, link: socket.socket, serve: Callable[[Launcher, bool], None]) -> None:
        with link, contextlib.suppress(OSError, ValueError):
            if peer_of(link)[1] != os.getuid():
                return
            link.settimeout(_HAND_OVER_S)
            encoded, (stdin, stdout), *_ = socket.recv_fds(link, _MOST_REQUEST_BYTES, 2)
            streams = os.fdopen(stdin, "rb", 0), os.fdopen(stdout, "wb", 0)
            launcher: Launcher = Channel(streams[0], messages.ToAgent, streams[1])
            with contextlib.closing(launcher):
                request = msgspec.json.decode(encoded, type=messages.Rejoin)
                if refusal := self._refusal(request):
                    record = self._hold.record if refusal == "only-looked" else b""
                    launcher.send(messages.Rejoined(refusal, record, socket.gethostname()))
                    return
                self._adopt(launcher, request)
                serve(launcher, request.wish == "take-over")

    def _refusal(self, request: messages.Rejoin) -> messages.Refusal | None:
        if not self.has_started:
            return "no-job"
        if request.build != build_id():
            return "other-build"
        if request.wish == "look":
            return "only-looked"
        is_the_owner = hmac.compare_digest(request.token, self._token)
        return None if is_the_owner or request.wish == "take-over" else "taken-over"

    def _adopt(self, launcher: Launcher, request: messages.Rejoin) -> None:
        launcher.send(messages.Rejoined())
        launcher.send(messages.Clock(time.monotonic()))
        earlier, self._launcher = self._launcher, launcher
        if request.wish == "take-over":
            self._token, self.orders_done = request.token, 0
            for event in self.backlog.outcomes():
                launcher.send(messages.FromJob(self._job_id, event))
            if earlier:
                _start(_dismiss, earlier)
        _start(self._deliver, launcher)

    def _deliver(self, launcher: Launcher) -> None:
        with contextlib.suppress(OSError, ValueError):  # it has gone, and may come back
            for line in self.backlog.lines(lambda: self._is_owned_by(launcher)):
                launcher.send_framed(line)


def _dismiss(launcher: Launcher) -> None:
    with contextlib.suppress(OSError, ValueError):
        launcher.send(messages.Rejoined("taken-over"))


def _address(run_id: str) -> str:
    # Containers on the host's network share these names.
    return f"\0gpucheck-job-{run_id}-{zlib.crc32(os.fsencode(socket.gethostname())):08x}"


def _start(task: Callable[..., object], *arguments: object) -> None:
    threading.Thread(target=task, args=arguments, daemon=True).start()
