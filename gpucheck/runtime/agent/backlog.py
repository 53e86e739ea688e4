"""The events of the user's job that the launcher has not yet dealt with: in memory, then on disk.

The job is never made to wait for its output to be read, since its peers would time out.
"""

import os
import shutil
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator

from gpucheck.model.units import GIB, KIB, MIB
from gpucheck.probes.isolation.channel import frame
from gpucheck.runtime.protocol import messages

_IN_MEMORY_BYTES = 512 * KIB  # which is also the most that is on its way to the launcher
_ON_DISK_BYTES = GIB
_FREE_BYTES_LEFT = 64 * MIB  # for the job's own files
# A job that prints without pause is slowed to its reader's speed, so long as that reads at all.
_FLOOD_BYTES, _PACING_S, _STALLED_S = 16 * KIB, 0.05, 1.0
_LENGTH_BYTES = 4


class Backlog:
    def __init__(self, job_id: int, most_on_disk_bytes: int = _ON_DISK_BYTES) -> None:
        self._job_id, self._most_on_disk_bytes = job_id, most_on_disk_bytes
        self._changed = threading.Condition()
        self._count = self._acknowledged = self._dropped_bytes = 0
        self._acknowledged_at = time.monotonic()
        # The events lie in these three places, from the oldest to the newest.
        self._head: deque[bytes] = deque()
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._tail: deque[bytes] = deque()  # those that are no output, once the disk is full
        self._head_bytes = self._file_start = self._file_end = 0
        self._outcomes: dict[int, messages.JobEvent] = {}

    def add(self, event: messages.JobEvent) -> None:
        size_bytes = _output_bytes(event)
        with self._changed:
            is_read = time.monotonic() - self._acknowledged_at < _STALLED_S
            if size_bytes >= _FLOOD_BYTES and is_read:
                self._changed.wait_for(self._has_room, _PACING_S)
            if not self._keep(event, may_drop=bool(size_bytes)):
                self._dropped_bytes += size_bytes
            elif not size_bytes and not _is_about_input(event):
                self._outcomes[self._count] = event
            self._changed.notify_all()

    def acknowledge(self, number: int) -> None:
        with self._changed:
            while self._acknowledged < number and self._head:
                self._head_bytes -= len(self._head.popleft())
                self._acknowledged, self._acknowledged_at = self._acknowledged + 1, time.monotonic()
            while self._head_bytes < _IN_MEMORY_BYTES and (line := self._next_kept()):
                self._head.append(line)
                self._head_bytes += len(line)
            self._changed.notify_all()

    def outcomes(self) -> list[messages.JobEvent]:
        """Give the acknowledged events but for output, which a new launcher has to know of."""
        with self._changed:
            return [event for n, event in self._outcomes.items() if n <= self._acknowledged]

    def lines(self, is_wanted: Callable[[], bool]) -> Iterator[bytes]:
        """Yield each event that is not acknowledged, waiting for more while `is_wanted`."""
        sent = 0
        while is_wanted():
            with self._changed:
                sent = max(sent, self._acknowledged)
                if (position := sent - self._acknowledged) == len(self._head):
                    self._changed.wait(_STALLED_S)
                    continue
                line, sent = self._head[position], sent + 1
            yield line

    def _has_room(self) -> bool:
        return self._head_bytes < _IN_MEMORY_BYTES and not (self._file_end or self._tail)

    def _keep(self, event: messages.JobEvent, *, may_drop: bool) -> bool:
        if self._dropped_bytes and (self._has_room() or not may_drop):
            dropped, self._dropped_bytes = messages.Dropped(self._dropped_bytes), 0
            self._keep(dropped, may_drop=False)
        line = frame(messages.FromJob(self._job_id, event, self._count + 1))
        if self._has_room():
            self._head.append(line)
            self._head_bytes += len(line)
        elif self._tail or not self._write(line):
            if may_drop:
                return False
            self._tail.append(line)
        self._count += 1
        return True

    def _write(self, line: bytes) -> bool:
        record = len(line).to_bytes(_LENGTH_BYTES) + line
        try:
            has_room = shutil.disk_usage(tempfile.gettempdir()).free > _FREE_BYTES_LEFT
            if not has_room or self._file_end + len(record) > self._most_on_disk_bytes:
                return False
            if os.pwrite(self._file.fileno(), record, self._file_end) < len(record):
                return False
        except OSError:
            return False
        self._file_end += len(record)
        return True

    def _next_kept(self) -> bytes | None:
        if not self._file_end:
            return self._tail.popleft() if self._tail else None
        length = int.from_bytes(os.pread(self._file.fileno(), _LENGTH_BYTES, self._file_start))
        line = os.pread(self._file.fileno(), length, self._file_start + _LENGTH_BYTES)
        self._file_start += _LENGTH_BYTES + length
        if self._file_start == self._file_end:
            self._file_start = self._file_end = self._file.truncate(0)
        return line


def _output_bytes(event: messages.JobEvent) -> int:
    match event:
        case messages.FromRank(_, messages.Printed(data)):
            return len(data)
        case messages.Output(line):
            return len(line) + 1
    return 0


def _is_about_input(event: messages.JobEvent) -> bool:
    return isinstance(event, messages.FromRank) and isinstance(event.event, messages.InputTaken)
