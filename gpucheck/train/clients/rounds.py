"""The round loop. A client's result depends on the seed alone, whichever rank trains it."""

import heapq
import math
import time
from typing import TYPE_CHECKING, Protocol

import numpy as np
import torch

from gpucheck.model.job import StepKind
from gpucheck.model.training import Round
from gpucheck.train.arrays import Floats, Indices
from gpucheck.train.clients.coordinator import Work
from gpucheck.train.clients.federation import Federation
from gpucheck.train.clients.learner import Feedback
from gpucheck.train.file_names import CHECKPOINT_FILE, MODEL_FILE
from gpucheck.train.pytorch.exchange import Exchange

if TYPE_CHECKING:
    from mpi4py import MPI

_UPDATED, _NON_FINITE, _FAILED = 1, 2, 3
_COLUMNS = 1 + len(Feedback._fields)  # the outcome comes first
_NAN_ROUNDS, _NAN_ROUNDS_AT_THE_END = 10, 2  # in a row, with no other update


class Observer(Protocol):
    def begin(self, stage: str, kind: StepKind = "work") -> None:
        """Every rank calls this equally often, so the one that is behind can be found."""

    def detail(self, stage: str) -> None: ...

    def failed(self, work: str, error: Exception) -> None: ...

    def finished(self, result: Round) -> None: ...

    def save(self, name: str, data: bytes) -> None: ...


class Rounds:
    def __init__(
        self, federation: Federation, exchange: Exchange, group: "MPI.Intracomm", observer: Observer
    ) -> None:
        self._federation, self._exchange, self._group = federation, exchange, group
        self._observer, self._settings = observer, federation.settings
        self._weights = federation.server.weights
        # The updates' sum, then a row of feedback for each client: one all-reduce carries both.
        count = len(self._weights) + _COLUMNS * self._settings.num_participants
        self._totals = torch.zeros(count, dtype=torch.float64, device=self._weights.device)
        self._leads = exchange.rank == 0

    def run(self) -> str | None:
        """Gives the reason, if it had to stop early."""
        federation, settings, observer = self._federation, self._settings, self._observer
        history = federation.history
        self._share_weights()
        started = time.monotonic() - (history[-1].wall_s if history else 0)
        for number in range(len(history) + 1, settings.rounds + 1):
            history.append(self._round(number, started))
            if self._leads:
                observer.finished(history[-1])
            if reason := _reason_to_stop(history, is_last=number == settings.rounds):
                return reason
            if (
                self._leads
                and number % settings.checkpoint_interval == 0
                and number < settings.rounds
            ):
                observer.save(CHECKPOINT_FILE, federation.checkpoint_file())
        if self._leads:
            observer.save(CHECKPOINT_FILE, federation.checkpoint_file())
            observer.save(MODEL_FILE, federation.model_file())
        if "test_loss" not in history[-1].metrics:
            return "the last test failed or gave NaN, so the saved model is unproven"
        return None

    def _share_weights(self) -> None:
        """One seed may give other initial weights on a host with another torch."""
        self._totals.zero_()
        if self._leads:
            self._totals[: len(self._weights)] = self._weights
        self._exchange.sum(self._totals)
        self._weights.copy_(self._totals[: len(self._weights)])

    def _round(self, number: int, started: float) -> Round:
        federation, observer, settings = self._federation, self._observer, self._settings
        work = self._agree_on_work(number)
        observer.begin(f"round {number}")
        self._totals.zero_()
        updates, table = self._totals[: len(self._weights)], self._totals[len(self._weights) :]
        rows = np.zeros((settings.num_participants, _COLUMNS))
        shares = self._shares(work.clients)
        for slot in assign(work.steps, self._exchange.size)[self._exchange.rank]:
            rows[slot] = self._train(number, work, slot)
            if rows[slot, 0] == _UPDATED:
                updates.add_(federation.learner.model.weights, alpha=float(shares[slot]))
        table.copy_(torch.from_numpy(rows.ravel()))
        observer.begin(f"the all-reduce of round {number}", "exchange")
        self._exchange.sum(self._totals)

        rows = table.cpu().numpy().reshape(-1, _COLUMNS)[: len(work.clients)]
        outcomes, mean_losses, *feedback = rows.T
        metrics = {}
        if (updated := outcomes == _UPDATED).any():
            federation.server.apply(updates.div_(float(shares[updated].sum())).float())
            metrics["train_loss"] = float(mean_losses[updated].mean())
        if self._leads:
            federation.coordinator.hear(number, *feedback)
        if number % settings.eval_interval == 0 or number == settings.rounds:
            metrics |= self._test(number)
        return Round(
            round=number,
            clock_s=federation.coordinator.clock_s,
            wall_s=time.monotonic() - started,
            metrics=metrics,
            clients=(work.clients + 1).tolist(),
            non_finite=int((outcomes == _NON_FINITE).sum()),
            failed=int((outcomes == _FAILED).sum()),
        )

    def _agree_on_work(self, number: int) -> Work:
        """One rank chooses, since hosts may round differently and so choose differently."""
        table = np.full((len(Work._fields), self._settings.num_participants), -1.0)
        if self._leads:
            work = self._federation.coordinator.begin(number)
            table[:, : len(work.clients)] = work
        self._group.Bcast(table)
        clients, steps, dropout = table[:, table[0] >= 0]
        return Work(clients.astype(np.int64), steps.astype(np.int64), dropout)

    def _shares(self, clients: Indices) -> Floats:
        sizes = self._federation.learner.task.clients.sizes[clients]
        return np.ones(len(clients)) if self._settings.is_even_avg else sizes.astype(np.float64)

    def _train(self, number: int, work: Work, slot: int) -> list[float]:
        client, learner = int(work.clients[slot]), self._federation.learner
        self._observer.detail(f"round {number}, client {client + 1}")
        nothing = [0.0] * len(Feedback._fields)
        try:
            feedback = learner.train(
                self._weights, client, number, int(work.steps[slot]), float(work.dropout[slot])
            )
        except Exception as error:
            self._observer.failed(f"client {client + 1} of round {number}", error)
            outcome = _FAILED
        else:
            if np.isfinite(feedback).all():
                return [_UPDATED, *feedback]
            outcome = _NON_FINITE
        # If it was the device and not the client, this raises too, and the rank is replaced.
        self._federation.check_device()
        return [outcome, *nothing]

    def _test(self, number: int) -> dict[str, float]:
        learner, exchange = self._federation.learner, self._exchange
        self._observer.begin(f"the test after round {number}")
        sums = self._totals.new_full([3], math.nan)
        try:
            sums = sums.new_tensor(learner.test(self._weights, exchange.rank, exchange.size))
        except Exception as error:  # a bad test sample must not cost the training
            self._observer.failed(f"the test after round {number}", error)
            self._federation.check_device()
        self._observer.begin(f"the all-reduce of the test after round {number}", "exchange")
        exchange.sum(sums)
        loss, right, judged = sums.tolist()
        if not math.isfinite(loss):
            return {}
        accuracy = {"test_accuracy": right / judged} if judged else {}
        return accuracy | {"test_loss": loss / len(learner.task.test)}


def assign(steps: Indices, ranks: int) -> list[list[int]]:
    """The longest first, each to the rank with the least so far."""
    slots: list[list[int]] = [[] for _ in range(ranks)]
    loads = [(0, rank) for rank in range(ranks)]
    for slot in np.argsort(-steps, kind="stable").tolist():
        load, rank = loads[0]
        slots[rank].append(slot)
        heapq.heapreplace(loads, (load + int(steps[slot]), rank))
    return slots


def _reason_to_stop(history: list[Round], *, is_last: bool) -> str | None:
    latest, patience = history[-1], _NAN_ROUNDS_AT_THE_END if is_last else _NAN_ROUNDS
    if latest.clients and latest.failed == len(latest.clients):
        return f"every client of round {latest.round} failed"
    recent = history[-patience:]
    if len(recent) == patience and all(one.non_finite and not one.updates for one in recent):
        return f"every update was NaN or infinite, in rounds {recent[0].round} to {latest.round}"
    if is_last and not any(one.updates for one in history):
        return "no round gave an update"
    return None
