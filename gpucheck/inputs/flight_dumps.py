"""Loads the dumps of PyTorch's flight recorder. They are pickles, so only plain data is taken."""

import io
import pickle
import re
from collections.abc import Iterable
from typing import NoReturn

import msgspec

from gpucheck.explain.flight_recorder import Dump
from gpucheck.model.units import MIB, format_size

_MOST_BYTES = 256 * MIB
_PICKLE = re.compile(rb"\x80[\x02-\x05]")
_RANK_IN_NAME = re.compile(r"([0-9]{1,7})(\.[A-Za-z]+)*$")


class DumpError(Exception):
    """Its text goes after the file's name."""


class _PlainData(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        """A pickle can call only what it has looked up here."""
        raise DumpError(f"asks to run {module[:40]}.{name[:40]}, so it was not loaded")


def is_pickle(start: bytes | bytearray) -> bool:
    return bool(_PICKLE.match(start))


def is_dump(start: bytes) -> bool:
    if is_pickle(start):
        return b"pg_config" in start or b"entries" in start
    return (
        start.lstrip().startswith(b"{") and b'"entries"' in start and b'"profiling_name"' in start
    )


def load_dump(name: str, chunks: Iterable[bytes]) -> tuple[int, Dump]:
    """Give the rank, which only the file's name holds, and its dump."""
    data = bytearray()
    for chunk in chunks:
        data += chunk
        if len(data) > _MOST_BYTES:
            raise DumpError(f"is a dump of over {format_size(_MOST_BYTES)}, which is the limit")
    try:
        plain = (
            _PlainData(io.BytesIO(data)).load() if is_pickle(data) else msgspec.json.decode(data)
        )
        dump = msgspec.convert(plain, Dump)
    except DumpError:
        raise
    except Exception as error:  # a damaged pickle can raise almost anything
        raise DumpError(f"is a flight-recorder dump that is cut off or damaged: {error}") from None
    if not (rank := _RANK_IN_NAME.search(name.rpartition("/")[2])):
        raise DumpError("is a flight-recorder dump, but its name does not end in its rank")
    return int(rank[1]), dump
