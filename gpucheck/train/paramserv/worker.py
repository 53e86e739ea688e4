"""A site's steps, the push that they add up to, and what the server does with pushes."""

import copy
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from gpucheck.train.arrays import Indices
from gpucheck.train.clients.learner import is_classification
from gpucheck.train.paramserv.schedule import Schedule, arrange
from gpucheck.train.paramserv.site_data import Material
from gpucheck.train.pytorch.flat_model import FlatModel
from gpucheck.train.pytorch.seeding import seed_everything
from gpucheck.train.sites.settings import ParamservSettings

# A push is as long as the weights, and then has these. Pushes are summed whole.
WEIGHT, LOSS, ROWS = -3, -2, -1


class Worker:
    def __init__(
        self,
        settings: ParamservSettings,
        material: Material,
        schedule: Schedule,
        site_number: int,
        device: torch.device,
        beat: Callable[[], object],
    ) -> None:
        self.model, self.schedule = FlatModel(material.model, device), schedule
        self._settings, self._material, self._beat = settings, material, beat
        self._seed, self._device = [settings.seed, site_number], device
        own, random = material.train_rows, np.random.default_rng(self._seed)
        self._order = own[arrange(settings.scheme, len(own), schedule.rows, random)]
        self._push = self.model.weights.new_zeros(len(self.model.weights) + 3, dtype=torch.float64)

    def push(self, weights: Tensor, number: int) -> Tensor:
        """Valid until the next call."""
        if number % self.schedule.pushes == 0:
            seed = np.random.SeedSequence([*self._seed, number]).generate_state(1)
            seed_everything(int(seed[0]), self._device)
        return self.steps(weights, self.schedule.batches_of(number))

    def steps(self, weights: Tensor, batches: list[int]) -> Tensor:
        model, push, count = self.model, self._push.zero_(), len(self.model.parameters)
        model.load(weights)
        model.module.train()
        rows_seen = 0
        for batch in batches:
            rows = self._order[self.schedule.span(batch)]
            ((inputs, targets),) = self._material.train.batches(rows[None])
            model.gradient.zero_()
            loss = self._material.loss(model.module(inputs), targets).mean()
            loss.backward()
            model.reclaim()
            push[:count].add_(model.gradient)
            push[LOSS].add_(loss.detach(), alpha=len(rows))
            model.parameters.sub_(model.gradient, alpha=self._settings.learning_rate)
            rows_seen += len(rows)
            self._beat()
        # Buffers have no gradient, so they go as values.
        start = 0 if self._settings.model_averaging else count
        push[start:WEIGHT] = model.weights[start:]
        push[WEIGHT] = 1
        push[:LOSS] *= self.schedule.weight
        push[ROWS] = rows_seen
        return push

    def is_finite_on_cpu(self, weights: Tensor) -> bool:
        """Of the first batch: tells a bad GPU from bad rows."""
        self.model.load(weights)
        module, loss_of = copy.deepcopy(self.model.module).cpu(), self._material.loss
        if isinstance(loss_of, nn.Module):
            loss_of = copy.deepcopy(loss_of).cpu()
        ((inputs, targets),) = self._material.train.batches(
            self._order[None, self.schedule.span(0)]
        )
        loss = loss_of(module(inputs.cpu()), targets.cpu()).mean()
        trained = [own for own in module.parameters() if own.requires_grad]
        gradients = torch.autograd.grad(loss, trained, materialize_grads=True)
        return all(own.isfinite().all() for own in (loss, *gradients))


def apply_pushes(
    settings: ParamservSettings,
    weights: Tensor,
    parameter_count: int,
    total: Tensor,
    pull: float = 1,
) -> None:
    """`pull` is how far the averaged values move towards the pushes' mean."""
    start = 0 if settings.model_averaging else parameter_count
    weights[:start].sub_(total[:start], alpha=settings.learning_rate)
    if start < len(weights):
        weights[start:].lerp_((total[start:WEIGHT] / total[WEIGHT]).float(), pull)


def sum_test(
    model: FlatModel,
    material: Material,
    weights: Tensor,
    rows: Indices,
    batch_size: int,
    beat: Callable[[], object],
) -> Tensor:
    """Loss, rows, right answers, and rows judged."""
    sums = model.weights.new_zeros(4, dtype=torch.float64)
    model.load(weights)
    model.module.eval()
    for start in range(0, len(rows), batch_size):
        assert material.test is not None
        ((inputs, targets),) = material.test.batches(rows[None, start : start + batch_size])
        with torch.no_grad():
            outputs = model.module(inputs)
            sums[0] += material.loss(outputs, targets).mean() * len(targets)
        sums[1] += len(targets)
        if is_classification(outputs, targets):
            sums[2] += (outputs.argmax(1) == targets).sum()
            sums[3] += len(targets)
        beat()
    return sums


def metrics_of(sums: Tensor) -> dict[str, float]:
    loss, rows, right, judged = sums.tolist()
    accuracy = {"test_accuracy": right / judged} if judged else {}
    return accuracy | ({"test_loss": loss / rows} if rows else {})
