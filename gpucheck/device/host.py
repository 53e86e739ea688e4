"""Host memory, through NumPy."""

import ctypes
from collections.abc import Iterator
from typing import Any

import numpy as np

from gpucheck.device.base import Tile
from gpucheck.device.free_memory import free_host_bytes

_TILES_PER_BLOCK = 16  # keeps the temporaries of a comparison in cache
_ALIGNMENT_BYTES = 4096


class HostDevice:
    def __init__(self) -> None:
        self._allocations: list[Tile] = []

    def free_bytes(self) -> int:
        return free_host_bytes()

    def allocate(self, size_bytes: int) -> int:
        memory = np.zeros(size_bytes + _ALIGNMENT_BYTES, np.uint8)
        self._allocations.append(memory)
        return int(memory.ctypes.data + -memory.ctypes.data % _ALIGNMENT_BYTES)

    def fill(self, address: int, count: int, tile: Tile) -> None:
        for block, values in _blocks(address, count, tile):
            block[:] = values

    def count_wrong(self, address: int, count: int, tile: Tile, tolerance_ulp: int = 0) -> int:
        def differs(block: Tile, values: Tile) -> Any:
            if not tolerance_ulp:
                return block != values
            return np.maximum(block, values) - np.minimum(block, values) > tolerance_ulp

        return sum(int(np.count_nonzero(differs(*pair))) for pair in _blocks(address, count, tile))


def _blocks(address: int, count: int, tile: Tile) -> Iterator[tuple[Tile, Tile]]:
    if not count:
        return
    memory = (ctypes.c_char * (count * tile.itemsize)).from_address(address)
    elements = np.frombuffer(memoryview(memory), tile.dtype)
    values = np.tile(tile, min(_TILES_PER_BLOCK, -(-count // len(tile))))
    for start in range(0, count, len(values)):
        block = elements[start : start + len(values)]
        yield block, values[: len(block)]
