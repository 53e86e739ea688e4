"""Files between a rank and the launcher, so that hosts need no shared disk.

A rank drops a file in its outbox and goes on; its agent sends it. A file that is replaced before
it is sent is never sent.
"""

import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

from gpucheck.model.units import MIB
from gpucheck.runtime.protocol.messages import FilePart

_POLL_S = 0.05


def parts_of(name: str, file: BinaryIO) -> Iterator[FilePart]:
    size_bytes = os.fstat(file.fileno()).st_size
    for offset in range(0, max(1, size_bytes), MIB):
        yield FilePart(name, offset, file.read(MIB), is_last=offset + MIB >= size_bytes)


def store(part: FilePart, folder: Path) -> bool:
    """Store a part, and return whether the file is whole. Only then does it replace another."""
    unfinished = folder / f".{part.name}.part"
    with unfinished.open("ab" if part.offset else "wb") as file:
        file.write(part.data)
        if part.is_last:
            file.flush()
            os.fsync(file.fileno())
    if part.is_last:
        unfinished.replace(folder / part.name)
    return part.is_last


class Outbox:
    def __init__(self, session_folder: str) -> None:
        self._folder = Path(session_folder)

    def put(self, name: str, data: bytes) -> None:
        (self._folder / "unfinished").write_bytes(data)
        (self._folder / "unfinished").replace(self._folder / f"ready-{name}")

    def wait_until_sent(self, beat: Callable[[], object]) -> None:
        # In this order, since a file goes from the one to the other.
        while any(self._folder.glob("ready-*")) or (self._folder / "sending").exists():
            time.sleep(_POLL_S)
            beat()

    def deliver(self, send: Callable[[FilePart], None]) -> None:
        """Send each file that becomes ready, until the job's folder is removed."""
        sending = self._folder / "sending"
        try:
            while self._folder.exists():
                for ready in sorted(self._folder.glob("ready-*")):
                    with ready.replace(sending).open("rb") as file:
                        for part in parts_of(ready.name.removeprefix("ready-"), file):
                            send(part)
                    sending.unlink()
                time.sleep(_POLL_S)
        except FileNotFoundError:
            return
