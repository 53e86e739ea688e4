"""A rank that simulates clients: validate its device, join those that passed, run the rounds."""

from collections import Counter
from typing import TYPE_CHECKING

from mpi4py import MPI

from gpucheck.collectives.communicator import Communicator
from gpucheck.collectives.mpi import gather_numbers
from gpucheck.model.causes import Cause
from gpucheck.train import protocol
from gpucheck.train.config.settings import Settings
from gpucheck.train.protocol import Mishap, mishap_of
from gpucheck.train.rank import TrainRank

if TYPE_CHECKING:
    from gpucheck.train.clients.federation import Federation

_FAILED = -1


class ClientsRank(TrainRank):
    def run(self) -> None:
        federation = self._validate(self._share_checkpoint())
        self.begin("waiting for the other devices' validation")
        fingerprints = gather_numbers(
            self._world, [federation.fingerprint if federation else _FAILED]
        )
        members = self._members(fingerprints[:, 0].tolist())
        is_member = self._world.rank in members
        group = self._world.Split(0 if is_member else MPI.UNDEFINED, self._world.rank)
        if federation and is_member:
            with self._context.connect(MPI.Intracomm(group)) as comm:
                self._train(federation, comm, MPI.Intracomm(group))

    def failed(self, work: str, error: Exception) -> None:
        self._emit(protocol.WorkFailed(self._world.rank, work, mishap_of(error)))

    def _validate(self, saved: bytes) -> "Federation | None":
        order, rank = self._order, self._world.rank
        self.begin("loading torch")
        assert isinstance(order.settings, Settings)
        try:
            from gpucheck.train.clients.federation import Federation
            from gpucheck.train.pytorch.binding import bind

            self.detail("loading the model and data")
            device = bind(self._job.gpus[rank], order.settings.threads)
            federation = Federation(order.settings, device, self.beat)
            self.detail("a real batch, forward and backward")
            federation.check_device()
            if saved:
                federation.restore(saved)
        except (Exception, SystemExit) as error:
            self._emit(protocol.Validated(rank, mishap_of(error)))
            return None
        return federation

    def _members(self, fingerprints: list[float]) -> list[int]:
        """Every rank works out the same answer; it is empty if those that passed are too few."""
        order, rank = self._order, self._world.rank
        counts = Counter(own for own in fingerprints if own != _FAILED)
        usual = counts.most_common(1)[0][0] if counts else None
        if fingerprints[rank] != _FAILED:
            differs = Mishap("its data, client map or model is unlike the other ranks'")
            self._emit(protocol.Validated(rank, None if fingerprints[rank] == usual else differs))
        bad = {
            device for device, own in zip(order.devices, fingerprints, strict=True) if own != usual
        }
        members = [number for number, device in enumerate(order.devices) if device not in bad]
        return members if len(set(order.devices) - bad) >= order.least_devices else []

    def _train(self, federation: "Federation", comm: Communicator, group: MPI.Intracomm) -> None:
        from gpucheck.train.clients.rounds import Rounds
        from gpucheck.train.pytorch.exchange import Exchange

        if not self._all_reduce_is_right(comm, group):
            return
        if comm.rank == 0:
            self._emit(protocol.Started(federation.describe()))
        exchange = Exchange(comm, through_host=self._job.backend == "mpi")
        with self._training(federation.check_device):
            reason = Rounds(federation, exchange, group, self).run()
            if reason and comm.rank == 0:
                self._emit(protocol.Stopped(Cause.NO_UPDATE, reason))
