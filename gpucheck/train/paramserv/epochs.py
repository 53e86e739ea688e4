"""The parameter server's run. Under BSP every site holds the server, and pushes are all-reduced."""

import math
import time
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import torch
from mpi4py import MPI
from torch import Tensor

from gpucheck.collectives.communicator import Communicator
from gpucheck.model.causes import Cause
from gpucheck.model.job import StepKind
from gpucheck.model.training import Round
from gpucheck.train.file_names import CHECKPOINT_FILE, MODEL_FILE
from gpucheck.train.paramserv.async_server import AsyncServer
from gpucheck.train.paramserv.mpi_server import MpiServer, RemoteLine, take_knocks, unpack
from gpucheck.train.paramserv.worker import LOSS, apply_pushes, metrics_of
from gpucheck.train.pytorch.exchange import Exchange
from gpucheck.train.sites.site import StopError

if TYPE_CHECKING:
    from gpucheck.train.paramserv.trainer import Paramserv


class Epochs:
    def __init__(self, own: "Paramserv", comm: Communicator, group: MPI.Intracomm) -> None:
        self._own, self._group, self._settings = own, group, own.settings
        self._observer, self._leads = own.observer, group.rank == 0
        self._exchange = Exchange(comm, through_host=not own.place.has_nccl)
        self._parameter_count = len(own.worker.model.parameters)
        self._started = time.monotonic() - (own.history[-1].wall_s if own.history else 0)

    def run(self) -> None:
        own = self._own
        self._share_weights()  # one seed may give other initial weights with another torch
        if len(own.history) < self._settings.rounds:
            if self._settings.update_type == "BSP":
                self._run_in_step()
            else:
                self._run_freely()
        if self._leads:
            self._observer.save(MODEL_FILE, own.model_file())

    def _run_in_step(self) -> None:
        own, observer, pushes = self._own, self._observer, self._own.worker.schedule.pushes
        epochs = range(len(own.history) + 1, self._settings.rounds + 1)
        for epoch in epochs:
            losses = own.weights.new_zeros(2, dtype=torch.float64)
            for number in range((epoch - 1) * pushes, epoch * pushes):
                observer.begin(f"epoch {epoch}")
                total = own.worker.push(own.weights, number)
                observer.begin(f"the all-reduce of epoch {epoch}", "exchange")
                self._exchange.sum(total)
                apply_pushes(self._settings, own.weights, self._parameter_count, total)
                losses += total[LOSS:]
            own.positions = [epoch * pushes] * len(own.positions)
            self._end_epoch_together(epoch, {"train_loss": float(losses[0] / losses[1])})
        observer.site_done(len(epochs) * pushes, 0, self._elapsed_s())

    def _run_freely(self) -> None:
        own, observer = self._own, self._observer
        line: MpiServer | RemoteLine
        observer.begin("serving the other sites")
        if self._leads:
            counts = [schedule.pushes for schedule in own.schedules]
            weights = own.weights.cpu().clone()
            server = AsyncServer(
                self._settings, weights, self._parameter_count, counts, own.positions
            )
            line = MpiServer(self._group, server, partial(self._end_epochs_alone, server))
        else:
            line = RemoteLine(self._group, len(own.weights), observer.beat)
        finished_s = self._push_until_done(line)

        tallies, metrics = np.zeros((2, self._group.size), np.int64), {}
        if isinstance(line, MpiServer):
            line.join()
            own.weights.copy_(server.weights)
            own.positions, metrics = server.positions, server.take_train_loss()
            tallies[:] = server.used, server.late
        observer.begin("the all-reduce of the last weights", "exchange")
        self._group.Bcast(tallies)
        used, late = tallies[:, self._group.rank].tolist()
        observer.site_done(used, late, finished_s)
        self._share_weights()
        self._end_epoch_together(self._settings.rounds, metrics)

    def _push_until_done(self, line: MpiServer | RemoteLine) -> float:
        worker, observer = self._own.worker, self._observer
        waiting = "serving the other sites" if self._leads else "waiting for the server"
        kind: StepKind = "work" if self._leads else "waiting-for-rank-0"
        observer.detail(waiting, kind, is_unwatched=not self._leads)
        weights, number = unpack(line.ask(None))
        while number is not None:
            observer.detail(f"epoch {number // worker.schedule.pushes + 1}", is_unwatched=True)
            push = worker.push(weights, number).cpu()
            observer.detail(waiting, kind, is_unwatched=not self._leads)
            weights, number = unpack(line.ask(push))
        return self._elapsed_s()

    def _end_epochs_alone(self, server: AsyncServer) -> None:
        """In the server's thread, which can test only on rows that its own host has."""
        own, settings = self._own, self._settings
        while len(own.history) < min(server.epochs_done, settings.rounds - 1):
            if not server.weights.isfinite().all():
                server.is_stopping = True
                return
            metrics, test = server.take_train_loss(), own.material.test
            is_due = (len(own.history) + 1) % settings.eval_interval == 0
            if is_due and test and own.holding.eval and not own.holding.eval.is_private:
                rows = np.arange(len(test))
                metrics |= metrics_of(own.test(server.weights, rows, self._beat_while_serving))
            self._record(len(own.history) + 1, metrics, server.weights, server.positions)

    def _beat_while_serving(self) -> None:
        take_knocks(self._group)
        self._observer.beat()

    def _end_epoch_together(self, epoch: int, metrics: dict[str, float]) -> None:
        own, settings = self._own, self._settings
        if not own.weights.isfinite().all():
            reason = f"the weights became NaN or infinite in epoch {len(own.history) + 1}"
            raise StopError(
                Cause.UPDATE_NOT_FINITE, reason, "Lower learning_rate, or scale the features"
            )
        if epoch % settings.eval_interval == 0 or epoch == settings.rounds:
            self._observer.begin(f"the test after epoch {epoch}")
            sums = own.test(own.weights, own.material.test_rows, self._observer.beat)
            self._observer.begin(f"the all-reduce of the test after epoch {epoch}", "exchange")
            self._exchange.sum(sums)
            metrics |= metrics_of(sums)
        self._record(epoch, metrics, own.weights, own.positions)
        if epoch == settings.rounds and not all(map(math.isfinite, metrics.values())):
            reason = "the last loss is NaN or infinite"
            raise StopError(Cause.UPDATE_NOT_FINITE, reason, "Lower learning_rate")

    def _record(
        self, epoch: int, metrics: dict[str, float], weights: Tensor, positions: list[int]
    ) -> None:
        own, settings = self._own, self._settings
        own.history.append(Round.of_sites(epoch, self._elapsed_s(), metrics))
        if self._leads:
            self._observer.finished(own.history[-1])
            if epoch % settings.checkpoint_interval == 0 or epoch == settings.rounds:
                self._observer.save(CHECKPOINT_FILE, own.checkpoint_file(weights, positions))

    def _share_weights(self) -> None:
        weights = self._own.weights
        total = weights.double() if self._leads else torch.zeros_like(weights, dtype=torch.float64)
        self._exchange.sum(total)
        weights.copy_(total)

    def _elapsed_s(self) -> float:
        return time.monotonic() - self._started
