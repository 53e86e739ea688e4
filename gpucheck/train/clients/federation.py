"""One rank's copy of a run's state, which is all that a checkpoint holds."""

import zlib
from collections.abc import Callable

import msgspec
import numpy as np
import safetensors.torch
import torch

from gpucheck.model.errors import InputError
from gpucheck.model.training import Round
from gpucheck.train import checkpoint
from gpucheck.train.clients.coordinator import Coordinator
from gpucheck.train.clients.learner import Learner
from gpucheck.train.clients.server import Server
from gpucheck.train.clients.task import load_task
from gpucheck.train.config.local_paths import with_local_paths
from gpucheck.train.config.settings import Settings


class Federation:
    def __init__(
        self, settings: Settings, device: torch.device, beat: Callable[[], object]
    ) -> None:
        self.settings, local = settings, with_local_paths(settings)
        self.learner = Learner(settings, task := load_task(local, device), device, beat)
        model = self.learner.model
        self.server = Server(settings, model.weights.clone(), len(model.parameters))
        # Every rank has one, since any of them may turn out to be the first that works.
        self.coordinator = Coordinator(local, task.clients.sizes, 4 * len(model.weights))
        self._initial_weights = model.weights.cpu().clone()
        self.history: list[Round] = []
        labels = [own.labels for own in (task.train, task.test) if own.labels is not None]
        counts = [len(task.train), len(task.test), len(model.weights)]
        self.fingerprint = zlib.crc32(
            np.concatenate([counts, task.clients.sizes, *labels]).tobytes()
        )

    def check_device(self) -> None:
        """With the initial weights, since later ones may have diverged on any device."""
        usable = np.flatnonzero(self.coordinator.usable)
        clients = np.unique(usable[[0, len(usable) // 2, -1]]).tolist()
        self.learner.check(self._initial_weights.to(self.server.weights.device), clients)

    def describe(self) -> str:
        task, usable = self.learner.task, self.coordinator.usable
        return (
            f"{len(task.train):,} training and {len(task.test):,} test samples; "
            f"{usable.sum():,} of {len(usable):,} clients pass the size filter; "
            f"{len(self.learner.model.parameters):,} parameters"
        )

    def model_file(self) -> bytes:
        self.learner.model.load(self.server.weights)
        return safetensors.torch.save(self.learner.model.named_tensors())

    def checkpoint_file(self) -> bytes:
        tensors = {"weights": self.server.weights, **self.server.moments}
        arrays = {name: tensor.cpu().numpy() for name, tensor in tensors.items()}
        settings = msgspec.to_builtins(self.settings)
        progress = checkpoint.Progress(settings, self.fingerprint, self.history)
        return checkpoint.encode(progress, arrays | self.coordinator.state())

    def restore(self, data: bytes) -> None:
        progress, arrays = checkpoint.decode(data)
        if progress.fingerprint != self.fingerprint:
            raise InputError("the checkpoint is from a run with other data, clients or model")
        self.history, weights = progress.history, self.server.weights
        weights.copy_(torch.from_numpy(arrays["weights"]))
        moments = {name: arrays[name] for name in ("m", "v") if name in arrays}
        self.server.moments = {
            n: torch.from_numpy(m).to(weights.device) for n, m in moments.items()
        }
        self.coordinator.restore(arrays)
