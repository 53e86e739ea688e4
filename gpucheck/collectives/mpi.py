"""The fallback back end, on host memory; also how ranks of either back end compare notes."""

import ctypes
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

from gpucheck.collectives.call import Call
from gpucheck.collectives.communicator import in_turn
from gpucheck.collectives.table import Launch
from gpucheck.device.host import HostDevice

_OPS = {"sum": MPI.SUM, "prod": MPI.PROD, "max": MPI.MAX, "min": MPI.MIN, "avg": MPI.SUM}


class MpiCall:
    """A call's arguments, in the forms that mpi4py takes fastest."""

    world: MPI.Intracomm
    rank: int
    size: int
    root: int
    is_root: bool
    op: MPI.Op
    input: Any
    output: Any
    input_or_in_place: Any
    output_or_in_place: Any
    in_turn = staticmethod(in_turn)

    def __init__(self, world: MPI.Intracomm, call: Call) -> None:
        self._call = call
        self.world, self.rank, self.size = world, world.rank, world.size
        self.root, self.is_root = call.case.root or 0, world.rank == call.case.root
        self.send, self.receive, self.in_place = call.send, call.receive, call.in_place
        self.op = _OPS[call.case.op or "sum"]
        datatype = getattr(MPI, str(call.dtype.mpi_name))
        self.input, self.output = (
            (
                MPI.buffer.fromaddress(address, call.chunk_bytes * (self.size if many else 1)),
                datatype,
            )
            for address, many in (
                (call.send, call.collective.sends_chunks),
                (call.receive, call.collective.receives_chunks),
            )
        )
        self.input_or_in_place = MPI.IN_PLACE if call.in_place else self.input
        self.output_or_in_place = MPI.IN_PLACE if call.in_place else self.output

    @property
    def counts(self) -> list[int]:
        return [self._call.count] * self.size

    def copy(self, target: int, source: int) -> Launch:
        return partial(ctypes.memmove, target, source, self._call.chunk_bytes)

    def averaged(self, reduce: Launch) -> Launch:
        """MPI has no average, so its sum is divided afterwards."""
        dtype = self._call.dtype
        if self._call.case.op != "avg":
            return reduce
        kind, divide = ("u", np.floor_divide) if dtype.mantissa_bits is None else ("f", np.divide)
        sums = np.frombuffer(self.output[0], f"{kind}{dtype.width_bytes}")
        divisor = np.uint64(self.size) if kind == "u" else self.size
        return in_turn(reduce, partial(divide, sums, divisor, out=sums, casting="unsafe"))


class MpiCommunicator:
    exchanges_in_place = True
    max_count = 2**31 - 1
    memory_per_byte = 4

    def __init__(self, world: MPI.Intracomm) -> None:
        self._world = world
        self.rank, self.size = world.rank, world.size
        self.device = HostDevice()

    def bind(self, call: Call) -> Launch:
        return call.collective.mpi(MpiCall(self._world, call))

    def fuse(self, launches: Sequence[Launch]) -> Launch:
        return in_turn(*launches)

    def capture(self, launches: Iterable[Launch]) -> Launch:
        raise ValueError("CUDA graphs need the NCCL back end")

    def wait(self) -> None:
        """MPI's collectives block, so nothing is ever outstanding."""


def gather_numbers(world: MPI.Intracomm, own: Sequence[float]) -> NDArray[np.float64]:
    """A row for each rank. Buffers, not objects: no pickle passes between hosts."""
    everyone = np.empty((world.size, len(own)))
    world.Allgather(np.array(own, np.float64), everyone)
    return everyone
