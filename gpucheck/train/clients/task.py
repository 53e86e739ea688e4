"""Loads the model and the data, built in or from the user's function, and splits the data."""

from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch

from gpucheck.train.clients import partition
from gpucheck.train.clients.settings import ClientsSettings
from gpucheck.train.data.datasets import read_tensors
from gpucheck.train.data.image_folder import default_side, list_images
from gpucheck.train.data.samples import Images, Samples, Tensors
from gpucheck.train.data.tables import TextRows, read_table
from gpucheck.train.pytorch.models import build_model
from gpucheck.train.pytorch.seeding import seed_everything
from gpucheck.train.pytorch.task import Task, call_task

ClientMap = dict[Any, Any] | TextRows | None


def load_task(settings: ClientsSettings, device: torch.device) -> tuple[Task, partition.Partition]:
    seed_everything(settings.seed, device)
    client_map = read_table(settings.data_map_file, 3) if settings.data_map_file else None
    if settings.task:
        task = call_task(settings.task, msgspec.to_builtins(settings), device)
    else:
        task = _built_in_task(settings, client_map, device)
    train, path = task.train, str(settings.data_map_file)
    if task.clients is not None:
        return task, partition.from_lists(task.clients, len(train))
    if client_map is None or settings.enforce_random:
        return task, partition.split(settings, len(train), train.labels)
    if isinstance(client_map, list):
        return task, partition.from_csv(client_map, len(train), path)
    files = train.files if isinstance(train, Images) else []
    return task, partition.from_pickle(client_map, files, path)


def _built_in_task(settings: ClientsSettings, client_map: ClientMap, device: torch.device) -> Task:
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
    classes = 1 + int(np.concatenate([np.asarray(part.labels) for part in (train, test)]).max())
    images, _ = next(test.batches(np.zeros((1, 1), np.int64)))
    return Task(build_model(settings.model, tuple(images.shape[1:]), classes), train, test)
