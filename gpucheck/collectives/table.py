"""The collectives, as data. It imports nothing heavy, because --help reads it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from gpucheck.collectives.mpi import MpiCommunicator
    from gpucheck.collectives.nccl import NcclCommunicator

Launch = Callable[[], object]


@dataclass(frozen=True)
class Call:
    """One operation's arguments; buffers are addresses."""

    send: int
    receive: int
    count: int
    root: int = 0


class Collective(NamedTuple):
    name: str
    description: str
    bus_factor: Callable[[int], float]  # of the number of ranks
    source: Callable[[int], int | None]  # root -> whose input comes out; None: all, reduced
    nccl: Callable[["NcclCommunicator", Call], Launch]
    mpi: Callable[["MpiCommunicator", Call], Launch]


def _mpi_broadcast(mpi: "MpiCommunicator", call: Call) -> Launch:
    spread = partial(mpi.world.Bcast, mpi.message(call.receive, call.count), call.root)
    if mpi.rank != call.root or call.send == call.receive:
        return spread
    # MPI's broadcast has one buffer, so out of place the root also makes its own copy.
    copy = mpi.copier(call.receive, call.send, call.count)
    return lambda: (copy(), spread())


COLLECTIVES: dict[str, Collective] = {
    collective.name: collective
    for collective in (
        Collective(
            "allreduce",
            "Sum a buffer over all ranks, onto every rank.",
            bus_factor=lambda n: 2 * (n - 1) / n,
            source=lambda root: None,
            nccl=lambda nccl, c: partial(
                nccl.raw.allReduce, c.send, c.receive, c.count, nccl.dtype, nccl.op, nccl.stream
            ),
            mpi=lambda mpi, c: partial(
                mpi.world.Allreduce, mpi.input(c), mpi.message(c.receive, c.count), mpi.op
            ),
        ),
        Collective(
            "broadcast",
            "Copy the root's buffer to every rank.",
            bus_factor=lambda n: 1,
            source=lambda root: root,
            nccl=lambda nccl, c: partial(
                nccl.raw.broadcast, c.send, c.receive, c.count, nccl.dtype, c.root, nccl.stream
            ),
            mpi=_mpi_broadcast,
        ),
    )
}
