"""A rank's part in training: validate its device, join those that passed, and run the rounds."""

import os
import sys
import time
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from mpi4py import MPI

from gpucheck.collectives.communicator import Communicator
from gpucheck.collectives.mpi import gather_numbers
from gpucheck.model.causes import Cause
from gpucheck.model.training import CHECKPOINT_FILE, Mishap, Round
from gpucheck.runtime import messages
from gpucheck.runtime.courier import Outbox
from gpucheck.runtime.errors import mishap_of

if TYPE_CHECKING:
    from gpucheck.train.federation import Federation

_BEAT_S = 1.0
_FAILED = -1

Connect = Callable[[MPI.Intracomm], AbstractContextManager[Communicator]]


class TrainRank:
    def __init__(
        self,
        job: messages.Job,
        world: MPI.Intracomm,
        emit: Callable[[messages.RankEvent], None],
        announce: Callable[[str, bool], None],
    ) -> None:
        """`announce` takes a stage, and whether it is a new step."""
        assert job.training is not None
        self._job, self._order, self._world = job, job.training, world
        self._emit, self._announce = emit, announce
        self._folder = os.environ[messages.SESSION_FOLDER_VARIABLE]
        self._outbox = Outbox(self._folder)
        self._stage, self._last_beat = "", 0.0

    def run(self, connect: Connect) -> None:
        federation = self._validate(self._share_checkpoint())
        self.begin("waiting for the other devices' validation")
        fingerprints = gather_numbers(
            self._world, [federation.fingerprint if federation else _FAILED]
        )
        members = self._members(fingerprints[:, 0].tolist())
        is_member = self._world.rank in members
        group = self._world.Split(0 if is_member else MPI.UNDEFINED, self._world.rank)
        if federation and is_member:
            with connect(MPI.Intracomm(group)) as comm:
                self._train(federation, comm, MPI.Intracomm(group))

    def begin(self, stage: str) -> None:
        self._stage = stage
        self._announce(stage, True)

    def detail(self, stage: str) -> None:
        self._stage = stage
        self._announce(stage, False)

    def failed(self, work: str, error: Exception) -> None:
        self._emit(messages.WorkFailed(self._world.rank, work, mishap_of(error)))

    def finished(self, result: Round) -> None:
        self._emit(messages.RoundDone(result))

    def save(self, name: str, data: bytes) -> None:
        self._outbox.put(name, data)

    def _beat(self) -> None:
        if (now := time.monotonic()) - self._last_beat >= _BEAT_S:
            self._last_beat = now
            self.detail(self._stage)

    def _share_checkpoint(self) -> bytearray:
        saved, size = Path(self._folder, CHECKPOINT_FILE), np.zeros(1, np.int64)
        data = bytearray(saved.read_bytes() if self._world.rank == 0 and saved.exists() else b"")
        size[0] = len(data)
        self._world.Bcast(size)
        data = data or bytearray(int(size[0]))
        for start in range(0, len(data), 1 << 30):  # an MPI count has 31 bits
            self._world.Bcast(memoryview(data)[start : start + (1 << 30)])
        return data

    def _validate(self, saved: bytearray) -> "Federation | None":
        order, rank = self._order, self._world.rank
        self.begin("loading torch")
        sys.path[:0] = order.module_folders
        try:
            from gpucheck.train.binding import bind
            from gpucheck.train.federation import Federation

            self.detail("loading the model and data")
            device = bind(self._job.gpus[rank], order.settings.threads)
            federation = Federation(order.settings, device, self._beat)
            self.detail("a real batch, forward and backward")
            federation.check_device()
            if saved:
                federation.restore(bytes(saved))
        except (Exception, SystemExit) as error:
            self._emit(messages.Validated(rank, mishap_of(error)))
            return None
        return federation

    def _members(self, fingerprints: list[float]) -> list[int]:
        """Every rank works out the same answer; it is empty if those that passed are too few."""
        order, rank = self._order, self._world.rank
        counts = Counter(own for own in fingerprints if own != _FAILED)
        usual = counts.most_common(1)[0][0] if counts else None
        if fingerprints[rank] != _FAILED:
            differs = Mishap("its data, client map or model is unlike the other ranks'")
            self._emit(messages.Validated(rank, None if fingerprints[rank] == usual else differs))
        bad = {
            device for device, own in zip(order.devices, fingerprints, strict=True) if own != usual
        }
        members = [number for number, device in enumerate(order.devices) if device not in bad]
        return members if len(set(order.devices) - bad) >= order.least_devices else []

    def _train(self, federation: "Federation", comm: Communicator, group: MPI.Intracomm) -> None:
        from gpucheck.train.exchange import Exchange
        from gpucheck.train.rounds import Rounds

        self.begin("the checked all-reduce")
        exchange = Exchange(comm, through_host=self._job.backend == "mpi")
        if wrong := int(gather_numbers(group, [exchange.count_wrong()]).sum()):
            self._emit(
                messages.Stopped(
                    Cause.WRONG_VALUES, f"the checked all-reduce got {wrong} values wrong"
                )
            )
            return
        if comm.rank == 0:
            self._emit(messages.Started(federation.describe()))
        try:
            reason = Rounds(federation, exchange, group, self).run()
        except Exception as error:
            self._emit(
                messages.Crashed(self._world.rank, mishap_of(error), _still_works(federation))
            )
            raise
        if reason and comm.rank == 0:
            self._emit(messages.Stopped(Cause.NO_UPDATE, reason))
        self.begin("sending the results")
        self._outbox.wait_until_sent(self._beat)


def _still_works(federation: "Federation") -> bool:
    try:
        federation.check_device()
    except Exception:
        return False
    return True
