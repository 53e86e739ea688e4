"""A job's model, data and loss: built in, or from the user's own function."""

import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch
from torch import Tensor, nn

from gpucheck.model.errors import InputError
from gpucheck.model.spelling import nearest
from gpucheck.train.clients import partition
from gpucheck.train.config.settings import Settings
from gpucheck.train.data.datasets import read_tensors
from gpucheck.train.data.image_folder import default_side, list_images
from gpucheck.train.data.samples import Images, Items, Samples, Tensors
from gpucheck.train.data.tables import TextRows, read_table
from gpucheck.train.pytorch.models import build_model
from gpucheck.train.pytorch.seeding import seed_everything

CROSS_ENTROPY = partial(nn.functional.cross_entropy, reduction="none")
_NEEDED, _OPTIONAL = ("model", "train_data", "test_data"), ("loss", "clients")

Loss = Callable[[Any, Tensor], Tensor]
ClientMap = dict[Any, Any] | TextRows | None


@dataclass
class Task:
    model: nn.Module
    train: Samples
    test: Samples
    clients: partition.Partition
    loss: Loss = CROSS_ENTROPY


def load_task(settings: Settings, device: torch.device) -> Task:
    seed_everything(settings.seed, device)
    client_map = read_table(settings.data_map_file, 3) if settings.data_map_file else None
    if settings.task:
        return _users_task(settings, client_map, device)
    train: Samples
    test: Samples
    if settings.data_set in ("openImg", "image_folder"):
        rows = client_map if isinstance(client_map, list) else None
        first, second = list_images(Path(str(settings.data_dir)), rows, settings.data_map_file)
        side = settings.image_size or default_side(first.files[0])
        train = Images(*first, side, device, flips=True)
        test = Images(*second, side, device, flips=False)
    else:
        both = read_tensors(settings.data_set, str(settings.data_dir))
        train, test = (Tensors(*part, device) for part in both)
    classes = 1 + int(np.concatenate([np.asarray(own.labels) for own in (train, test)]).max())
    images, _ = next(test.batches(np.zeros((1, 1), np.int64)))
    model = build_model(settings.model, tuple(images.shape[1:]), classes)
    return Task(model, train, test, _clients(settings, client_map, train))


def call_task(name: str, settings: dict[str, Any], device: torch.device) -> dict[str, Any]:
    """What the user's function returns, with its data and loss made ready for `device`."""
    made = pkgutil.resolve_name(name)(settings)
    if not isinstance(made, Mapping) or not all(key in made for key in _NEEDED):
        raise InputError(f"{name} must return a dict with {', '.join(_NEEDED)}")
    for key in made.keys() - {*_NEEDED, *_OPTIONAL}:
        raise InputError(f"{name} returned {key!r}{nearest(str(key), _NEEDED + _OPTIONAL)}")
    data = {key: _samples(made[key], key, device) for key in ("train_data", "test_data")}
    loss = made.get("loss") or CROSS_ENTROPY
    return {**made, **data, "loss": loss.to(device) if isinstance(loss, nn.Module) else loss}


def _users_task(settings: Settings, client_map: ClientMap, device: torch.device) -> Task:
    made = call_task(str(settings.task), msgspec.to_builtins(settings), device)
    train = made["train_data"]
    if made.get("clients") is None:
        clients = _clients(settings, client_map, train)
    else:
        clients = partition.from_lists(made["clients"], len(train))
    return Task(made["model"], train, made["test_data"], clients, made["loss"])


def _samples(data: Any, key: str, device: torch.device) -> Samples:
    if isinstance(data, torch.utils.data.TensorDataset):
        data = data.tensors
    if not isinstance(data, tuple):
        samples: Samples = Items(data, device)
    elif len(data) == 2 and len(data[0]) == len(data[1]):
        inputs, targets = (
            x.float() if x.is_floating_point() else x for x in map(torch.as_tensor, data)
        )
        samples = Tensors(inputs, targets, device)
    else:
        raise InputError(f"the task's {key} must be a Dataset, or inputs and as many targets")
    if not len(samples):
        raise InputError(f"the task's {key} is empty")
    return samples


def _clients(settings: Settings, client_map: ClientMap, train: Samples) -> partition.Partition:
    path = str(settings.data_map_file)
    if client_map is None or settings.enforce_random:
        return partition.split(settings, len(train), train.labels)
    if isinstance(client_map, list):
        return partition.from_csv(client_map, len(train), path)
    return partition.from_pickle(client_map, train.files if isinstance(train, Images) else [], path)
