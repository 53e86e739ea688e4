"""The collectives, as data. It imports nothing heavy, because --help reads it.

A buffer is one chunk, or one chunk for each rank. Each row says where every chunk of a rank's
output comes from, which is all that validation needs, and how each back end is called.
"""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from gpucheck.collectives.mpi import MpiCall
    from gpucheck.collectives.nccl import NcclCall

Launch = Callable[[], object]
REDUCED = -1  # in place of a rank: the reduction over all of them
Origins = list[tuple[int, int]]  # for each chunk of the output: a rank, and a chunk of its input


class Collective(NamedTuple):
    name: str
    nccl_tests_name: str
    description: str
    bus_factor: Callable[[int], float]  # of the number of ranks
    origins: Callable[[int, int, int], Origins]  # of rank, number of ranks and root
    nccl: Callable[["NcclCall"], Launch]
    mpi: Callable[["MpiCall"], Launch]
    reduces: bool = False
    rooted: bool = False
    sends_chunks: bool = False
    receives_chunks: bool = False
    exchanges: bool = False  # in place, a rank would receive over what it has still to send


def _all_but_own(ranks: int) -> float:
    return (ranks - 1) / ranks


def _mpi_broadcast(c: "MpiCall") -> Launch:
    spread = partial(c.world.Bcast, c.output, c.root)
    # MPI's broadcast has one buffer, so out of place the root also makes its own copy.
    return c.in_turn(c.copy(c.receive, c.send), spread) if c.is_root and not c.in_place else spread


def _mpi_reduce(c: "MpiCall") -> Launch:
    if not c.is_root:
        return partial(c.world.Reduce, c.input, None, c.op, c.root)
    return c.averaged(partial(c.world.Reduce, c.input_or_in_place, c.output, c.op, c.root))


def _mpi_reduce_scatter(c: "MpiCall") -> Launch:
    if not c.in_place:
        return c.averaged(partial(c.world.Reduce_scatter, c.input, c.output, c.counts, c.op))
    # MPI leaves the result at the start of the buffer; NCCL, in the rank's own chunk.
    reduce = partial(c.world.Reduce_scatter, c.input_or_in_place, c.input, c.counts, c.op)
    return c.averaged(c.in_turn(reduce, c.copy(c.receive, c.send)) if c.rank else reduce)


def _mpi_sendrecv(c: "MpiCall") -> Launch:
    after, before = (c.rank + 1) % c.size, (c.rank - 1) % c.size
    if c.in_place:
        return partial(c.world.Sendrecv_replace, c.output, after, 0, before, 0)
    return partial(c.world.Sendrecv, c.input, after, 0, c.output, before, 0)


_ROWS = (
    Collective(
        "allreduce",
        "all_reduce",
        "Reduce a buffer over all ranks, onto every rank.",
        bus_factor=lambda n: 2 * _all_but_own(n),
        origins=lambda rank, n, root: [(REDUCED, 0)],
        nccl=lambda c: partial(c.raw.allReduce, *c.buffers, c.op, c.stream),
        mpi=lambda c: c.averaged(partial(c.world.Allreduce, c.input_or_in_place, c.output, c.op)),
        reduces=True,
    ),
    Collective(
        "broadcast",
        "broadcast",
        "Copy the root's buffer to every rank.",
        bus_factor=lambda n: 1,
        origins=lambda rank, n, root: [(root, 0)],
        nccl=lambda c: partial(c.raw.broadcast, *c.buffers, c.root, c.stream),
        mpi=_mpi_broadcast,
        rooted=True,
    ),
    Collective(
        "reduce",
        "reduce",
        "Reduce a buffer over all ranks, onto the root.",
        bus_factor=lambda n: 1,
        origins=lambda rank, n, root: [(REDUCED, 0)] if rank == root else [],
        nccl=lambda c: partial(c.raw.reduce, *c.buffers, c.op, c.root, c.stream),
        mpi=_mpi_reduce,
        reduces=True,
        rooted=True,
    ),
    Collective(
        "allgather",
        "all_gather",
        "Collect every rank's chunk on every rank.",
        bus_factor=_all_but_own,
        origins=lambda rank, n, root: [(peer, 0) for peer in range(n)],
        nccl=lambda c: partial(c.raw.allGather, *c.buffers, c.stream),
        mpi=lambda c: partial(c.world.Allgather, c.input_or_in_place, c.output),
        receives_chunks=True,
    ),
    Collective(
        "reducescatter",
        "reduce_scatter",
        "Reduce over all ranks, leaving each one chunk.",
        bus_factor=_all_but_own,
        origins=lambda rank, n, root: [(REDUCED, rank)],
        nccl=lambda c: partial(c.raw.reduceScatter, *c.buffers, c.op, c.stream),
        mpi=_mpi_reduce_scatter,
        reduces=True,
        sends_chunks=True,
    ),
    Collective(
        "alltoall",
        "alltoall",
        "Send a different chunk from every rank to every rank.",
        bus_factor=_all_but_own,
        origins=lambda rank, n, root: [(peer, rank) for peer in range(n)],
        nccl=lambda c: c.exchange(to=range(c.size), sources=range(c.size)),
        mpi=lambda c: partial(c.world.Alltoall, c.input_or_in_place, c.output),
        sends_chunks=True,
        receives_chunks=True,
        exchanges=True,
    ),
    Collective(
        "sendrecv",
        "sendrecv",
        "Pass a buffer to the next rank, around a ring.",
        bus_factor=lambda n: 1,
        origins=lambda rank, n, root: [((rank - 1) % n, 0)],
        nccl=lambda c: c.exchange(to=[(c.rank + 1) % c.size], sources=[(c.rank - 1) % c.size]),
        mpi=_mpi_sendrecv,
        exchanges=True,
    ),
    Collective(
        "gather",
        "gather",
        "Collect every rank's chunk on the root.",
        bus_factor=_all_but_own,
        origins=lambda rank, n, root: [(peer, 0) for peer in range(n)] if rank == root else [],
        nccl=lambda c: c.exchange(to=[c.root], sources=range(c.size) if c.is_root else []),
        mpi=lambda c: partial(
            c.world.Gather, c.input_or_in_place if c.is_root else c.input, c.output, c.root
        ),
        rooted=True,
        receives_chunks=True,
    ),
    Collective(
        "scatter",
        "scatter",
        "Send each rank its own chunk of the root's buffer.",
        bus_factor=_all_but_own,
        origins=lambda rank, n, root: [(root, rank)],
        nccl=lambda c: c.exchange(to=range(c.size) if c.is_root else [], sources=[c.root]),
        mpi=lambda c: partial(
            c.world.Scatter, c.input, c.output_or_in_place if c.is_root else c.output, c.root
        ),
        rooted=True,
        sends_chunks=True,
    ),
)
COLLECTIVES: dict[str, Collective] = {collective.name: collective for collective in _ROWS}
