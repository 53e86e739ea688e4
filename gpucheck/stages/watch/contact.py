"""Tells a host that is lost from one that gpucheck alone cannot reach, by asking its peers."""

import threading
import time

from gpucheck.model.hostnames import fold
from gpucheck.runtime.launcher.cluster import Cluster
from gpucheck.runtime.launcher.command_launch import CommandLaunch
from gpucheck.runtime.protocol import messages
from gpucheck.stages.progress import Progress

_WITNESSES = 3
_DIAL_S, _REPLY_TIMEOUT_S = 1.5, 10.0


class ContactWatch:
    def __init__(self, cluster: Cluster, launch: CommandLaunch, progress: Progress) -> None:
        self._cluster, self._launch, self._progress = cluster, launch, progress
        self._peers = dict(zip(launch.names, launch.hold.peers, strict=False))
        self._reconnections = dict.fromkeys(launch.names, 0)
        # Counted from when this thread saw it, since this process may have been suspended.
        self._silent_since: dict[str, float] = {}
        self._cut_off_since: dict[str, float] = {}

    def run(self, stop: threading.Event) -> None:
        suspects: list[str] = []
        while not stop.wait(messages.HEARTBEAT_S):
            earlier, suspects = (
                set(suspects),
                list(filter(self._cluster.is_silent, self._launch.names)),
            )
            silent = [name for name in suspects if name in earlier]
            self._say_what_changed(silent)
            self._silent_since = {n: self._silent_since.get(n, time.monotonic()) for n in silent}
            for name in self._lost(silent) if silent else []:
                if not stop.is_set():
                    self._cluster.give_up_on(name, round(self._cluster.silence_s(name)))
            self._cut_off_since = {n: t for n, t in self._cut_off_since.items() if n in silent}

    def _lost(self, silent: list[str]) -> list[str]:
        hold, now, lost = self._launch.hold, time.monotonic(), []
        witnesses = [name for name in self._launch.names if name not in silent][:_WITNESSES]
        dial = messages.Dial([self._peers[name] for name in silent if name in self._peers], _DIAL_S)
        asked = dict.fromkeys(witnesses, dial)
        replies = self._cluster.ask(asked, messages.Dialled, _REPLY_TIMEOUT_S).values()
        for position, name in enumerate(silent):
            outcomes = {reply.results[position].outcome for reply in replies}
            if outcomes and outcomes <= {"refused", "unreachable"}:
                self._cut_off_since.setdefault(name, now)
            else:
                self._cut_off_since.pop(name, None)
            is_cut_off = now - self._cut_off_since.get(name, now) >= hold.cut_off_s
            if is_cut_off or now - self._silent_since[name] >= hold.grace_s:
                lost.append(name)
        return lost

    def _say_what_changed(self, silent: list[str]) -> None:
        counts = {name: self._cluster.connection(name).reconnections for name in self._launch.names}
        if new := [name for name in silent if name not in self._silent_since]:
            self._progress.note(
                f"no word from {fold(new)}; the job goes on, and gpucheck keeps trying"
            )
        if back := [
            name
            for name, count in counts.items()
            if name not in silent
            and (count > self._reconnections[name] or name in self._silent_since)
        ]:
            self._progress.note(f"the connection to {fold(back)} was lost, and is back")
        self._reconnections = counts
