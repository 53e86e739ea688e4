"""Files that are either a pickle or CSV. Published ones have no extension, so content decides."""

import csv
import io
import pickle
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from gpucheck.model.errors import InputError

_PICKLE_STARTS = (b"\x80", b"(d", b"}")

Rows = list[tuple[int, list[str]]]  # each with its line number; the header is left out


def read_table(path: str, columns: int, names: Sequence[str] = ()) -> dict[Any, Any] | Rows:
    """Where the header has all of `names`, they go after the id, in that order."""
    data = read_bytes(path)
    if data.startswith(_PICKLE_STARTS):
        return unpickle_dict(data, path)
    try:
        rows = list(_rows(data.decode("utf-8-sig")))
    except (UnicodeDecodeError, csv.Error) as error:
        raise InputError(f"{path} is neither a pickle nor CSV in UTF-8: {error}") from None
    for line, row in rows:
        if len(row) < columns:
            raise InputError(f"{path}:{line}: expected {columns} columns, with commas between")
    has_header = bool(rows) and not _is_number(rows[0][1][-1])
    if len(rows) == has_header:
        raise InputError(f"{path} has no rows")
    header = [name.lower() for name in rows[0][1]]
    if names and set(names) < set(header) and all(len(row) == len(header) for _, row in rows):
        order = [i for i, name in enumerate(header) if name and name not in names][:1]
        order += map(header.index, names)
        rows = [(line, [row[i] for i in order]) for line, row in rows]
    return rows[has_header:]


def read_bytes(path: str | Path) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None


def unpickle_dict(data: bytes, path: str | Path) -> dict[Any, Any]:
    try:
        loaded = _DataUnpickler(io.BytesIO(data), encoding="latin1").load()
    except Exception as error:  # a damaged pickle can raise anything
        raise InputError(f"{path} is not a pickle of plain data: {error}") from None
    if not isinstance(loaded, dict) or not loaded:
        raise InputError(f"{path}: expected a pickled dictionary, with entries")
    return loaded


def _rows(text: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text, newline=""), skipinitialspace=True)
    return ((reader.line_num, [c.strip() for c in row]) for row in reader if "".join(row).strip())


def _is_number(text: str) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return True


class _NumberType:
    """In place of numpy.dtype, whose real one could describe pointers."""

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
