"""`mode: paramserv` on one site: its rows, its model and its copy of the run's state."""

import copy
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
import safetensors.torch
import torch

from gpucheck.collectives.communicator import Communicator
from gpucheck.model.errors import InputError
from gpucheck.model.training import Round
from gpucheck.train.arrays import Indices
from gpucheck.train.paramserv.schedule import make_schedules, refuse_a_wait_without_end
from gpucheck.train.paramserv.site_data import FileData, SampleData
from gpucheck.train.paramserv.worker import Worker, sum_test
from gpucheck.train.pytorch.binding import bind
from gpucheck.train.pytorch.flat_model import FlatModel
from gpucheck.train.pytorch.seeding import seed_everything
from gpucheck.train.sites import site
from gpucheck.train.sites.settings import ParamservSettings
from gpucheck.train.sites.site_schema import SiteSchema

if TYPE_CHECKING:
    from mpi4py import MPI


class Paramserv:
    def __init__(
        self, settings: ParamservSettings, place: site.Place, observer: site.Observer
    ) -> None:
        self.settings, self.place, self.observer = settings, place, observer
        self._device, self.is_on_gpu = bind(place.gpu, settings.threads), place.gpu is not None
        seed_everything(settings.seed, self._device)
        self._data: FileData | SampleData
        if settings.train_data and not settings.task:
            self._data = FileData(settings, place, observer.beat)
        else:
            self._data = SampleData(settings, place, self._device)
        self.holding = self._data.holding
        self.history: list[Round] = []

    def prepare(self, schema: SiteSchema, saved: bytes) -> None:
        settings, place, self.schema = self.settings, self.place, schema
        self.names = [own.site for own in schema.holdings]
        refuse_a_wait_without_end(settings, self.names, schema.row_counts)
        self.schedules = make_schedules(settings, schema.row_counts)
        self.material = material = self._data.material(schema, self._device)
        # The server's thread must not test on the model that this site is training.
        has_thread = place.rank == 0 and settings.update_type != "BSP"
        spare = FlatModel(copy.deepcopy(material.model), self._device) if has_thread else None
        schedule, beat = self.schedules[place.rank], self.observer.beat
        self.worker = Worker(settings, material, schedule, place.number, self._device, beat)
        self._tested_model = spare or self.worker.model
        self.weights = self.worker.model.weights.clone()
        self._initial_weights = self.weights.cpu().clone()
        self._check_device()
        self.positions = [0] * len(self.names)  # each site's next push
        if saved:
            self._restore(saved)

    def _check_device(self) -> None:
        if not self.worker.steps(self._initial_weights, [0]).isfinite().all():
            if self.is_on_gpu and self.worker.is_finite_on_cpu(self._initial_weights):
                raise FloatingPointError("its first batch gives NaN or infinity, and not on a CPU")
            raise InputError(
                f"site {self.place.name}: its first batch gives NaN or infinity; scale the features"
            )
        self.test(
            self._initial_weights,
            self.material.test_rows[: self.settings.test_bsz],
            self.observer.beat,
        )

    def describe(self) -> str:
        own = self.settings
        averaging = ", averaging models" * own.model_averaging
        features = f"; {self.schema.features_note}" * isinstance(self._data, FileData)
        return (
            f"{own.update_type}, frequency {own.frequency}, balancing {own.runtime_balancing}"
            f"{averaging}; {len(self.worker.model.parameters):,} parameters{features}"
        )

    def run(self, comm: Communicator, group: "MPI.Intracomm") -> None:
        from gpucheck.train.paramserv.epochs import Epochs

        Epochs(self, comm, group).run()

    def test(
        self, weights: torch.Tensor, rows: Indices, beat: Callable[[], object]
    ) -> torch.Tensor:
        size = self.settings.test_bsz
        return sum_test(self._tested_model, self.material, weights, rows, size, beat)

    def model_file(self) -> bytes:
        self.worker.model.load(self.weights)
        return safetensors.torch.save(self.worker.model.named_tensors())

    def checkpoint_file(self, weights: torch.Tensor, positions: list[int]) -> bytes:
        arrays = {
            f"pushes/{n}": np.array([at]) for n, at in zip(self.names, positions, strict=True)
        }
        state = arrays | {"weights": weights.cpu().numpy()}
        return site.encode(self.settings, self.schema, self.history, state)

    def _restore(self, saved: bytes) -> None:
        self.history, arrays = site.decode(saved, self.schema)
        if len(weights := arrays.pop("weights")) != len(self.weights):
            raise InputError("the checkpoint is from a run with another model")
        self.weights.copy_(torch.from_numpy(weights))
        if arrays.keys() == {f"pushes/{name}" for name in self.names}:
            self.positions = [int(arrays[f"pushes/{name}"][0]) for name in self.names]
        else:  # split rows, among other sites than before
            self.positions = [len(self.history) * own.pushes for own in self.schedules]
