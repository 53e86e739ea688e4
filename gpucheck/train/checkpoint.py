"""A checkpoint: one safetensors file. docs/train.md gives the format."""

from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import safetensors
import safetensors.numpy

from gpucheck.model.errors import InputError
from gpucheck.model.training import Round
from gpucheck.train.arrays import State
from gpucheck.train.config.settings import PATH_KEYS, CommonSettings

FORMAT = 1
# A resumed run with other values for these is still the same run.
_FREE_TO_CHANGE = {
    *("rounds", "eval_interval", "checkpoint_interval", "test_bsz", "threads"),
    *("job_name", "log_path", "sites", *PATH_KEYS),
}


class Progress(msgspec.Struct):
    settings: dict[str, Any]
    fingerprint: int  # of the model's shape and the clients' data
    history: list[Round]


def encode(progress: Progress, arrays: State) -> bytes:
    # As an array, because safetensors limits the size of its metadata.
    described = np.frombuffer(msgspec.json.encode(progress), np.uint8)
    return safetensors.numpy.save(arrays | {"progress": described}, {"format": str(FORMAT)})


def decode(data: bytes) -> tuple[Progress, State]:
    arrays = {name: array.copy() for name, array in safetensors.numpy.load(data).items()}
    return msgspec.json.decode(arrays.pop("progress").tobytes(), type=Progress), arrays


def read_progress(path: Path) -> Progress:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            if (found := (file.metadata() or {}).get("format")) != str(FORMAT):
                raise InputError(f"{path} is not a checkpoint of format {FORMAT} (it has {found})")
            return msgspec.json.decode(file.get_tensor("progress").tobytes(), type=Progress)
    except (OSError, safetensors.SafetensorError, msgspec.DecodeError) as error:
        raise InputError(f"{path} cannot be read as a checkpoint: {error}") from None


def require_same_job(progress: Progress, settings: CommonSettings, path: Path) -> None:
    now = msgspec.to_builtins(settings)
    if (mode := progress.settings.get("mode")) != settings.mode:
        raise InputError(f"{path} is from another job: mode was {mode}, and is now {settings.mode}")
    changes = [
        f"{key} was {old}, and is now {now[key]}"
        for key, old in progress.settings.items()
        if key in now
        and (
            bool(old) != bool(now[key])
            if key in PATH_KEYS
            else key not in _FREE_TO_CHANGE and old != now[key]
        )
    ]
    if changes:
        raise InputError(f"{path} is from another job:", *changes)
    if (done := len(progress.history)) > settings.rounds:
        raise InputError(f"{path} is already at round {done}, of {settings.rounds}")
