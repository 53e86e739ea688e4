"""Calls that may never return, made in child processes: a blocked C call cannot be cancelled."""

import contextlib
import ctypes
import os
import select
import signal
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import BinaryIO, TypeVar

import msgspec

from gpucheck.model.facts import ReadError, Reading

R = TypeVar("R", bound=Reading)
# Field name -> the call that reads it. If the first call fails, the rest are not made.
Calls = Mapping[str, Callable[[], object]]

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_prctl = ctypes.CDLL(None).prctl


def die_with_parent() -> None:
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def adopt_orphans() -> None:
    """Keep descendants in this process's tree when their parent dies, so they can be found."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def fork_writer(write: Callable[[BinaryIO], object]) -> tuple[int, int]:
    """Run `write` in a child; give its pid and the pipe to read. Needs a single-threaded caller."""
    reading_end, writing_end = os.pipe()
    if pid := os.fork():
        os.close(writing_end)
        return pid, reading_end
    try:
        die_with_parent()
        with os.fdopen(writing_end, "wb") as pipe:
            write(pipe)
    except Exception as error:
        print(repr(error), file=sys.stderr, flush=True)
    finally:
        os._exit(0)


def read_isolated(work: Sequence[tuple[R, Calls]], call_timeout_s: float) -> list[R]:
    """Fill each record in a process of its own, all at once, keeping what a stuck one had read."""
    children = [fork_writer(partial(_fill, record, calls)) for record, calls in work]
    received = {pipe: b"" for _, pipe in children}
    deadlines = dict.fromkeys(received, time.monotonic() + call_timeout_s)
    ended = set()
    while deadlines:
        wait_s = max(0.0, min(deadlines.values()) - time.monotonic())
        for pipe in select.select(list(deadlines), [], [], wait_s)[0]:
            data = os.read(pipe, 65536)
            received[pipe] += data
            deadlines[pipe] = time.monotonic() + call_timeout_s
            if not data:
                ended.add(pipe)
        now = time.monotonic()
        deadlines = {p: end for p, end in deadlines.items() if end > now and p not in ended}

    records = []
    for (record, calls), (pid, pipe) in zip(work, children, strict=True):
        # Not waited for: a process stuck in the driver may never exit.
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
        os.close(pipe)
        record.stuck_in = next(iter(calls))
        if states := received[pipe].split(b"\n")[:-1]:
            record = msgspec.json.decode(states[-1], type=type(record))
        record.crashed = record.stuck_in is not None and pipe in ended
        records.append(record)
    return records


def _fill(record: Reading, calls: Calls, pipe: BinaryIO) -> None:
    def publish(next_field: str | None) -> None:
        record.stuck_in = next_field
        pipe.write(msgspec.json.encode(record) + b"\n")
        pipe.flush()

    for position, (field, call) in enumerate(calls.items()):
        publish(field)
        try:
            setattr(record, field, call())
        except Exception as error:  # pynvml raises more kinds than NVMLError
            record.errors[field] = ReadError(str(error), getattr(error, "value", None))
            if position == 0:
                break
    publish(None)
