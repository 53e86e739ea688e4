"""What a training rank does in every mode: report, get the checkpoint, check the all-reduce."""

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from mpi4py import MPI

from gpucheck.collectives import validation
from gpucheck.collectives.call import Call
from gpucheck.collectives.communicator import Communicator
from gpucheck.collectives.mpi import gather_numbers
from gpucheck.collectives.table import COLLECTIVES
from gpucheck.model.causes import Cause
from gpucheck.model.job import StepKind
from gpucheck.model.sweep import Case
from gpucheck.model.training import Round
from gpucheck.runtime.protocol import messages
from gpucheck.runtime.protocol.file_transfer import Outbox
from gpucheck.runtime.rank.context import RankContext
from gpucheck.train import protocol
from gpucheck.train.file_names import CHECKPOINT_FILE
from gpucheck.train.protocol import mishap_of

_BEAT_S = 1.0
_CHECKED_ELEMENTS = 1 << 18


class TrainRank:
    def __init__(
        self, context: RankContext, order: protocol.TrainOrder, world: MPI.Intracomm
    ) -> None:
        self._context, self._job, self._order, self._world = context, context.job, order, world
        self._emit, self._rank = context.report, world.rank
        self._folder = os.environ[messages.SESSION_FOLDER_VARIABLE]
        self._outbox = Outbox(self._folder)
        self._stage, self._is_unwatched, self._last_beat = "", False, 0.0
        self._kind: StepKind = "work"
        sys.path[:0] = self._order.module_folders

    def begin(self, stage: str, kind: StepKind = "work") -> None:
        self._stage, self._kind, self._is_unwatched = stage, kind, False
        self._context.begin(stage, kind)

    def detail(self, stage: str, kind: StepKind = "work", *, is_unwatched: bool = False) -> None:
        self._stage, self._kind, self._is_unwatched = stage, kind, is_unwatched
        self._context.describe_step(stage, kind, is_unwatched=is_unwatched)

    def beat(self) -> None:
        if (now := time.monotonic()) - self._last_beat >= _BEAT_S:
            self._last_beat = now
            self.detail(self._stage, self._kind, is_unwatched=self._is_unwatched)

    def finished(self, result: Round) -> None:
        self._emit(protocol.RoundDone(result))

    def save(self, name: str, data: bytes) -> None:
        self._outbox.put(name, data)

    def _share_checkpoint(self) -> bytes:
        saved, size = Path(self._folder, CHECKPOINT_FILE), np.zeros(1, np.int64)
        data = bytearray(saved.read_bytes() if self._rank == 0 and saved.exists() else b"")
        size[0] = len(data)
        self._world.Bcast(size)
        data = data or bytearray(int(size[0]))
        for start in range(0, len(data), 1 << 30):  # an MPI count has 31 bits
            self._world.Bcast(memoryview(data)[start : start + (1 << 30)])
        return bytes(data)

    def _all_reduce_is_right(self, comm: Communicator, group: MPI.Intracomm) -> bool:
        self.begin("the checked all-reduce", "connecting")
        send, receive = (comm.device.allocate(8 * _CHECKED_ELEMENTS) for _ in range(2))
        call = Call(Case("double", "sum"), send, receive, _CHECKED_ELEMENTS)
        wrong_here = validation.count_wrong(comm, COLLECTIVES["allreduce"], call, seed=0)
        if wrong := int(gather_numbers(group, [wrong_here]).sum()):
            reason = f"the checked all-reduce got {wrong} values wrong"
            self._emit(protocol.Stopped(Cause.WRONG_VALUES, reason))
        return not wrong

    @contextmanager
    def _training(self, check_device: Callable[[], object] | None = None) -> Iterator[None]:
        """With `check_device`, a crash also says whether the device still works."""
        try:
            yield
        except Exception as error:
            still_works = check_device is not None and _succeeds(check_device)
            self._emit(protocol.Crashed(self._rank, mishap_of(error), still_works))
            raise
        self.begin("sending the results")
        self._outbox.wait_until_sent(self.beat)


def _succeeds(work: Callable[[], object]) -> bool:
    try:
        work()
    except Exception:
        return False
    return True
