"""One device's work: train a client from the global weights, or test them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpucheck.train.arrays import Indices
from gpucheck.train.clients.task import Task
from gpucheck.train.config.settings import Settings
from gpucheck.train.pytorch.flat_model import FlatModel
from gpucheck.train.pytorch.seeding import seed_everything


class Feedback(NamedTuple):
    mean_loss: float
    rms_loss: float  # smoothed over the first pass
    norm: float  # of the update; not finite if any of it is not
    samples: int


class Learner:
    def __init__(
        self, settings: Settings, task: Task, device: torch.device, beat: Callable[[], object]
    ) -> None:
        """`beat` is called after each batch, as a sign of life."""
        self.task, self.model = task, FlatModel(task.model, device)
        self._settings, self._device, self._beat = settings, device, beat
        self._velocity = torch.zeros_like(self.model.parameters)
        self._is_proximal = settings.proxy_avg or settings.gradient_policy == "fedprox"

    def check(self, weights: Tensor, clients: list[int]) -> None:
        """The real model, forward and backward on a real batch, and then as testing runs it."""
        for client in clients:  # a bad sample is one client's fault, and not the device's
            try:
                if np.isfinite(self.train(weights, client, 0, steps=1, dropout=0)).all():
                    break
                raise FloatingPointError(f"a batch of client {client + 1} gives NaN or infinity")
            except (FloatingPointError, OSError):
                if client == clients[-1]:
                    raise
        self.test(weights, 0, ranks=len(self.task.test))

    def train(
        self, weights: Tensor, client: int, round_number: int, steps: int, dropout: float
    ) -> Feedback:
        """Leaves the client's update, its weights less the global ones, in `model.weights`."""
        settings, model = self._settings, self.model
        random = np.random.default_rng([settings.seed, round_number, client])
        seed_everything(int(random.integers(2**63)), self._device)
        samples = self.task.clients.samples_of(client)
        rows = shuffled_batches(samples, settings.batch_size, steps, random)
        rate, count = settings.learning_rate_in(round_number), len(model.parameters)
        model.load(weights)
        model.module.train()
        self._velocity.zero_()
        losses = []
        for inputs, targets in self.task.train.batches(rows):
            model.gradient.zero_()
            loss = self.task.loss(model.module(inputs), targets)
            loss.mean().backward()
            model.reclaim()
            losses.append(loss.detach())
            # torch.optim.SGD's rule, on the whole vector at once.
            model.gradient.add_(model.parameters, alpha=settings.weight_decay)
            torch.add(model.gradient, self._velocity, alpha=settings.momentum, out=self._velocity)
            model.parameters.sub_(self._velocity, alpha=rate)
            if self._is_proximal:
                model.parameters.lerp_(weights[:count], rate * settings.proxy_mu)
            self._beat()

        model.weights.sub_(weights)
        norm = float(model.parameters.norm() + 0 * model.weights[count:].sum())
        if dropout:
            is_dropped = random.random(len(model.sizes)) < dropout
            for tensor, drop in zip(model.parameters.split(model.sizes), is_dropped, strict=True):
                if drop:
                    tensor.zero_()
        return self._feedback(losses, rows, len(samples), norm)

    def test(self, weights: Tensor, rank: int, ranks: int) -> tuple[float, float, int]:
        """Sums over this rank's share of the batches: loss, right answers, and samples judged."""
        test, size = self.task.test, self._settings.test_bsz
        self.model.load(weights)
        self.model.module.eval()
        sums, judged = torch.zeros(2, dtype=torch.float64, device=self._device), 0
        for start in range(rank * size, len(test), ranks * size):
            seed_everything(start, self._device)
            ((inputs, targets),) = test.batches(
                np.arange(start, min(len(test), start + size))[None]
            )
            with torch.no_grad():
                outputs = self.model.module(inputs)
                sums[0] += self.task.loss(outputs, targets).mean() * len(targets)
            if is_classification(outputs, targets):
                sums[1] += (outputs.argmax(1) == targets).sum()
                judged += len(targets)
            self._beat()
        loss, right = sums.tolist()
        return loss, right, judged

    def _feedback(self, losses: list[Tensor], rows: Indices, samples: int, norm: float) -> Feedback:
        # A loss may come as one number, one for each sample, or more.
        means = [own if own.ndim <= 1 else own.flatten(1).mean(1) for own in losses]
        values = torch.stack(means).reshape(len(losses), -1).cpu().numpy().astype(np.float64)
        first_pass = np.square(values[: samples // rows.shape[1]]).mean(1).tolist()
        smoothed, decay = first_pass[0], self._settings.loss_decay
        for squared in first_pass[1:]:
            smoothed = (1 - decay) * smoothed + decay * squared
        return Feedback(float(values.mean()), smoothed**0.5, norm, rows.size)


def shuffled_batches(
    samples: Indices, size: int, steps: int, random: np.random.Generator
) -> Indices:
    """Reshuffled for each pass, without a pass's incomplete last batch."""
    size = min(size, len(samples))
    per_pass = len(samples) // size
    passes = [random.permutation(samples)[: per_pass * size] for _ in range(-(-steps // per_pass))]
    return np.concatenate(passes).reshape(-1, size)[:steps]


def is_classification(outputs: Any, targets: Tensor) -> bool:
    is_scores = isinstance(outputs, Tensor) and outputs.ndim == 2 and outputs.shape[1] > 1
    return is_scores and targets.ndim == 1 and not targets.is_floating_point()
