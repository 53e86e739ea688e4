"""The fallback back end, on host memory; also how ranks of either back end compare notes."""

import ctypes
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

from gpucheck.collectives.table import Call, Collective, Launch
from gpucheck.device.host import HostDevice


class MpiCommunicator:
    world: MPI.Intracomm
    dtype: MPI.Datatype
    op: MPI.Op

    def __init__(self, world: MPI.Intracomm) -> None:
        self.world = world
        self.rank, self.size = world.rank, world.size
        self.device = HostDevice()
        self.dtype, self.op = MPI.FLOAT, MPI.SUM

    def bind(self, collective: Collective, call: Call) -> Launch:
        return collective.mpi(self, call)

    def wait(self) -> None:
        """MPI's collectives block, so nothing is ever outstanding."""

    def message(self, address: int, count: int) -> list[Any]:
        return [MPI.buffer.fromaddress(address, count * self.dtype.size), count, self.dtype]

    def input(self, call: Call) -> Any:
        return MPI.IN_PLACE if call.send == call.receive else self.message(call.send, call.count)

    def copier(self, target: int, source: int, count: int) -> Launch:
        return partial(ctypes.memmove, target, source, count * self.dtype.size)


def gather_numbers(world: MPI.Intracomm, own: Sequence[float]) -> NDArray[np.float64]:
    """A row for each rank. Buffers, not objects: no pickle passes between hosts."""
    everyone = np.empty((world.size, len(own)))
    world.Allgather(np.array(own, np.float64), everyone)
    return everyone
