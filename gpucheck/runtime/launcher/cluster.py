"""The agents of all hosts, asked in parallel. Leaving the `with` block ends them all."""

import itertools
import os
import queue
import resource
import secrets
import sys
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TYPE_CHECKING, Self, TypeVar

from msgspec.structs import replace

from gpucheck.model.facts import ContactFailure, Host
from gpucheck.model.hostfile import HostEntry
from gpucheck.model.options import Options
from gpucheck.planner.identity import identify
from gpucheck.runtime.launcher.connection import Connection
from gpucheck.runtime.launcher.copying.copier import Copier
from gpucheck.runtime.launcher.job_log import LogFile
from gpucheck.runtime.launcher.transports import choose_transport
from gpucheck.runtime.protocol import messages

if TYPE_CHECKING:
    from gpucheck.runtime.join.leader import Leader

M = TypeVar("M", bound=messages.Message)
Incoming = messages.FromAgent | ContactFailure

_FACTS_TIMEOUT_S = 120.0  # a backstop: every call that reads a GPU has its own deadline
_CLOSE_TIMEOUT_S = 3.0
_FILES_PER_HOST = 3
_MOST_UNREAD = 500
# More logins at once than this, and a busy launcher would time out its own handshakes.
_STARTING_AT_ONCE = max(32, 8 * (os.cpu_count() or 1))


class Cluster:
    def __init__(
        self,
        options: Options,
        on_stage: Callable[[str], None],
        on_copy: Callable[[int, int], None],
        leader: "Leader | None" = None,
    ) -> None:
        self.hosts: list[Host] = []
        self.by_name: dict[str, Host] = {}
        self.stage = "starting"
        self.owed: Iterable[str] = []  # the hosts that the current stage still waits for
        self.log_file, self.first_dial_s = LogFile(), options.first_dial_s
        self._on_stage = on_stage
        self._entries = options.hosts or [HostEntry("localhost")]
        self.copier = Copier(on_copy)
        choose = partial(choose_transport, options=options, leader=leader)
        token = secrets.token_hex(16)
        self._connections = {
            entry.label: Connection(entry, options, token, self.copier, choose)
            for entry in self._entries
            if entry.slots != 0
        }
        self._names = {label: label for label in self._connections}  # label -> host name
        self._labels = dict(self._names)
        self._failures: dict[str, ContactFailure] = {}
        self._inbox: queue.SimpleQueue[tuple[str, Incoming]] = queue.SimpleQueue()
        self._closing = threading.Event()
        self._request_ids = itertools.count(messages.FACTS_REQUEST_ID + 1)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._closing.set()
        for connection in self._connections.values():
            connection.hang_up()
        deadline = time.monotonic() + _CLOSE_TIMEOUT_S
        for connection in self._connections.values():
            connection.wait(max(0.0, deadline - time.monotonic()))
            connection.kill()

    def connect(self) -> list[Host]:
        """Start every agent and collect its facts."""
        _allow_open_files(_FILES_PER_HOST * len(self._connections) + 256)
        self.begin("reading the hosts")
        starting = threading.Semaphore(_STARTING_AT_ONCE)
        threading.Thread(target=self._beat, daemon=True).start()
        for label, connection in self._connections.items():
            deliver = partial(self._deliver, label)
            threading.Thread(target=connection.run, args=[deliver, starting], daemon=True).start()
        replies = self._collect(
            self._connections, messages.FACTS_REQUEST_ID, messages.Facts, _FACTS_TIMEOUT_S
        )

        answered = {}
        for label, connection in self._connections.items():
            entry = connection.entry
            facts = replies[label].facts if label in replies else None
            failure = self._failures.get(label)
            answered[entry] = Host(
                host=entry.name,
                name=label,
                hostname=facts.hostname if facts else failure.owed_facts_as if failure else None,
                user=entry.user,
                port=entry.port,
                slots=entry.slots,
                local=connection.transport.is_local,
                access=connection.transport.access,
                copied_from=sys.executable if connection.runs_a_copy else None,
                sent_bytes=connection.sent_bytes,
                listed_address=connection.local_address or (facts.ssh_address if facts else None),
                facts=facts,
                failure=failure,
            )
        by_label = identify(answered, [entry for entry in self._entries if entry.slots == 0])
        self.hosts = list(by_label.values())
        self.by_name = {host.name: host for host in self.hosts}
        self._names = {label: host.name for label, host in by_label.items()}
        self._labels = {name: label for label, name in self._names.items()}
        return self.hosts

    def clean(self) -> list[tuple[Host, str]]:
        """Remove gpucheck's copies from every host, and give each host with the outcome."""
        _allow_open_files(_FILES_PER_HOST * len(self._connections) + 256)
        self.begin("cleaning the hosts")

        def clean(connection: Connection) -> tuple[Host, str]:
            outcome, entry = connection.clean(), connection.entry
            connection.hang_up()
            host = Host(host=entry.name, name=entry.label, access=connection.transport.access)
            return (
                (host, outcome)
                if isinstance(outcome, str)
                else (replace(host, failure=outcome), "")
            )

        with ThreadPoolExecutor(_STARTING_AT_ONCE) as pool:
            return list(pool.map(clean, self._connections.values()))

    def begin(self, stage: str) -> None:
        self.stage, self.owed = stage, []
        self._on_stage(stage)

    def label(self, name: str) -> str:
        """Return the name that a host's agent was given, which is the one it was listed under."""
        return self._labels[name]

    def ask(
        self, requests: Mapping[str, messages.Request], reply_type: type[M], timeout_s: float
    ) -> dict[str, M]:
        """Send each host its request, and collect the replies.

        A host that gives no reply is missing from the result, and has its `failure` set.
        """
        request_id = next(self._request_ids)
        for name, request in requests.items():
            self.send(name, messages.Asked(request_id, request))
        return self._collect(requests, request_id, reply_type, timeout_s)

    def send(self, name: str, message: messages.ToAgent) -> None:
        self._connections[self._labels[name]].send(message)

    def receive(self, timeout_s: float) -> tuple[str, Incoming] | None:
        try:
            label, message = self._inbox.get(timeout=max(0.0, timeout_s))
        except queue.Empty:
            return None
        if label not in self._names:  # a second name of some host
            return None
        if isinstance(message, ContactFailure):
            self._record(self._names[label], message)
        return self._names[label], message

    def is_caught_up(self) -> bool:
        return self._inbox.empty()

    def silence_s(self, name: str) -> float:
        return time.monotonic() - self._connections[self._labels[name]].last_heard

    def give_up_on(self, name: str, silent_s: float) -> None:
        connection = self._connections[self._labels[name]]
        self._record(name, ContactFailure(greeted_as=connection.greeted_as, silent_s=silent_s))
        connection.kill()

    def _collect(
        self, names: Iterable[str], request_id: int, reply_type: type[M], timeout_s: float
    ) -> dict[str, M]:
        replies: dict[str, M] = {}
        owed = {name: None for name in names if self._labels[name] not in self._failures}
        self.owed = owed
        deadline = time.monotonic() + timeout_s
        while owed and time.monotonic() < deadline:
            name, message = self.receive(deadline - time.monotonic()) or ("", None)
            is_answer = isinstance(message, messages.Answered) and message.id == request_id
            if name in owed and (is_answer or isinstance(message, ContactFailure)):
                if isinstance(message, messages.Answered):
                    assert isinstance(message.reply, reply_type)
                    replies[name] = message.reply
                del owed[name]
                deadline = time.monotonic() + timeout_s
            deadline = max(deadline, self.copier.last_progress + timeout_s)
        for name in owed:
            self.give_up_on(name, timeout_s)
        self.owed = []
        return replies

    def _record(self, name: str, failure: ContactFailure) -> None:
        failure = self._failures.setdefault(self._labels[name], replace(failure, stage=self.stage))
        if name in self.by_name:
            self.by_name[name].failure = failure

    def _deliver(self, label: str, message: Incoming) -> None:
        # Holding up the reader holds up the job's own writes, as a full pipe would.
        match message:
            case messages.FromJob(_, messages.FromRank(_, messages.Printed())):
                while self._inbox.qsize() > _MOST_UNREAD and not self._closing.wait(0.01):
                    pass
        self._inbox.put((label, message))

    def _beat(self) -> None:
        # In a thread, so that a blocked stdout (a pager) does not make the agents give up.
        while not self._closing.wait(messages.HEARTBEAT_S):
            for connection in self._connections.values():
                connection.send(messages.Heartbeat(), unless_busy=True)


def _allow_open_files(needed: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft < needed:
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(needed, hard), hard))
