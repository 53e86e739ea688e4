"""Work that tests one GPU. It raises an error if a result is wrong."""

from collections.abc import Callable

import numpy as np

from gpucheck.device.base import Tile
from gpucheck.device.cuda import CudaDevice
from gpucheck.device.host import HostDevice
from gpucheck.model.units import MIB, format_size

_WORD_BYTES = 8
# Prime, so that an address bit that is stuck moves a word to where another is expected.
_TILE_WORDS = 4093
_STRIPES = 0x5555_5555_5555_5555
_COPY_BYTES, _UPLOAD_BYTES = 512 * MIB, 64 * MIB
_COPIES_PER_TIMING, _TIMINGS = 4, 3
_LARGEST_ORDER = 4096
_DISTINCT_ROWS = 61
_PRODUCTS_PER_CHECK = 8
# Small enough that every partial sum is exact, so the order of summing cannot matter.
_LARGEST_ENTRY = {"float32": 63, "float16": 1}

Watch = Callable[[], object]  # called while the GPU works


def random_tile(seed: int) -> Tile:
    return np.random.default_rng(seed).integers(0, 2**64, _TILE_WORDS, np.uint64)


class MemoryBlock:
    def __init__(self, device: CudaDevice, size_bytes: int) -> None:
        self.size_bytes = size_bytes - size_bytes % (2 * _WORD_BYTES)
        self._device, self._address = device, device.allocate(size_bytes)

    def check_patterns(self, seed: int) -> None:
        """Write and read back patterns that set every bit both ways, beside varied neighbours."""
        words = self.size_bytes // _WORD_BYTES
        solid, stripes = (np.array([word], np.uint64) for word in (0, _STRIPES))
        for tile in (solid, stripes, random_tile(seed)):
            for pattern in (tile, ~tile):
                self._device.fill(self._address, words, pattern)
                self._require(self.size_bytes, pattern)

    def copy_gb_s(self) -> float:
        """Time a copy. Bytes read and bytes written both count, as in quoted bandwidths."""
        size_bytes, tile = min(_COPY_BYTES, self.size_bytes // 2), random_tile(1)
        source = self._address + size_bytes
        self._device.fill(source, size_bytes // _WORD_BYTES, tile)
        return 2 * self._checked_copy_gb_s(source, size_bytes, tile, lambda: None)

    def upload_gb_s(self, watch: Watch) -> float:
        size_bytes, tile = min(_UPLOAD_BYTES, self.size_bytes), random_tile(2)
        source = self._device.allocate_pinned(size_bytes)
        HostDevice().fill(source, size_bytes // _WORD_BYTES, tile)
        return self._checked_copy_gb_s(source, size_bytes, tile, watch)

    def _checked_copy_gb_s(self, source: int, size_bytes: int, tile: Tile, watch: Watch) -> float:
        def copy() -> None:
            for _ in range(_COPIES_PER_TIMING):
                self._device.copy(self._address, source, size_bytes)

        self._device.fill(self._address, size_bytes // _WORD_BYTES, ~tile)
        best_s = min(self._device.seconds(copy, watch) for _ in range(_TIMINGS))
        self._require(size_bytes, tile)
        return _COPIES_PER_TIMING * size_bytes / best_s / 1e9

    def _require(self, size_bytes: int, tile: Tile) -> None:
        if wrong := self._device.count_wrong(self._address, size_bytes // _WORD_BYTES, tile):
            raise RuntimeError(f"{wrong} words of {format_size(size_bytes)} read back wrong")


class Product:
    """A checked matrix product. The left matrix repeats a few rows, so checking is cheap."""

    def __init__(self, device: CudaDevice, dtype: str) -> None:
        order = _LARGEST_ORDER
        while 64 * order**2 > device.free_bytes() and order > _DISTINCT_ROWS:
            order //= 2
        random = np.random.default_rng(0)
        rows, right = (
            random.integers(0, _LARGEST_ENTRY[dtype] + 1, (height, order), np.uint8).astype("f4")
            for height in (_DISTINCT_ROWS, order)
        )
        answer = (rows @ right).astype(dtype).ravel()
        left = np.resize(rows.astype(dtype), (order, order))
        self._device, self._order, self._dtype = device, order, dtype
        self._expected = answer.view(f"u{answer.itemsize}")
        self._multiply, self._address = device.bind_matmul(left, right.astype(dtype))

    def checked_tflop_s(self, watch: Watch) -> float:
        def multiply() -> None:
            for _ in range(_PRODUCTS_PER_CHECK):
                self._multiply()

        count = self._order**2
        self._device.fill(self._address, count, ~self._expected)
        seconds = self._device.seconds(multiply, watch)
        if wrong := self._device.count_wrong(self._address, count, self._expected):
            raise RuntimeError(f"{wrong} of {count} entries of a {self._dtype} product are wrong")
        return _PRODUCTS_PER_CHECK * 2 * self._order**3 / seconds / 1e12
