"""Reads a pickle of plain data and NumPy arrays without running any code that it names."""

import io
import pickle
from collections import OrderedDict
from pathlib import Path
from typing import Any

import numpy as np

from gpucheck.model.errors import InputError


def unpickle_dict(data: bytes, path: str | Path) -> dict[Any, Any]:
    try:
        loaded = _DataUnpickler(io.BytesIO(data), encoding="latin1").load()
    except Exception as error:  # a damaged pickle can raise anything
        raise InputError(f"{path} is not a pickle of plain data: {error}") from None
    if not isinstance(loaded, dict) or not loaded:
        raise InputError(f"{path}: expected a pickled dictionary, with entries")
    return loaded


class _NumberType:
    """Stands in for numpy.dtype, which could also describe pointers."""

    def __init__(self, code: str, *_: object) -> None:
        self.dtype = np.dtype(code)
        if self.dtype.kind not in "biuf":
            raise pickle.UnpicklingError(f"it holds NumPy values of type {code}")

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


def _numbers(raw: str | bytes, kind: _NumberType, shape: Any = -1, order: Any = "C") -> Any:
    data = raw.encode("latin1") if isinstance(raw, str) else raw
    return np.frombuffer(data, kind.dtype).reshape(shape, order=order)


class _Array:
    def __init__(self, *_: object) -> None:
        self._values = np.empty(0)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _, shape, kind, is_fortran, raw = state
        self._values = _numbers(raw, kind, shape, "F" if is_fortran else "C")

    def __array__(self, dtype: Any = None, copy: object = None) -> Any:
        return self._values.astype(dtype or self._values.dtype)


_STAND_INS = {
    ("collections", "OrderedDict"): OrderedDict,
    ("_codecs", "encode"): lambda text, _: text.encode("latin1"),
    ("numpy", "dtype"): _NumberType,
    ("numpy", "ndarray"): None,
    ("numpy", "scalar"): lambda kind, raw: _numbers(raw, kind).item(),
    ("numpy", "_reconstruct"): _Array,
    ("numpy", "_frombuffer"): _numbers,
}


class _DataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (key := (module.partition(".")[0], name)) not in _STAND_INS:
            raise pickle.UnpicklingError(f"it would run {module}.{name}")
        return _STAND_INS[key]
