"""Inputs whose right answer is exact, whatever order a reduction takes."""

import numpy as np

from gpucheck.device.base import Tile

# A prime, so that data landing a chunk or a page away from its place does not match.
PERIOD = 8191
ELEMENT_BYTES = 4
_LANES = 16
_LARGEST_VALUE = 1000


class Pattern:
    """Small whole numbers that differ by rank, position and seed.

    At each position up to 16 ranks hold a random value and the others hold 1, so the answer
    costs the same to work out on any number of ranks.
    """

    def __init__(self, seed: int, ranks: int, count: int) -> None:
        random = np.random.default_rng(seed)
        length = max(1, min(count, PERIOD))
        self._ranks = ranks
        self._values = random.integers(2, _LARGEST_VALUE, (min(ranks, _LANES), length))
        self._first_rank = random.integers(0, ranks, length)

    def input(self, rank: int) -> Tile:
        lanes, length = self._values.shape
        lane = (rank - self._first_rank) % self._ranks
        return _bits(np.where(lane < lanes, self._values[lane % lanes, np.arange(length)], 1))

    def reduced(self) -> Tile:
        return _bits(self._values.sum(axis=0) + self._ranks - len(self._values))


def _bits(values: Tile) -> Tile:
    return values.astype(np.float32).view(np.uint32)
