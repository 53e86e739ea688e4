"""One operation on known inputs, compared with the known answer."""

from gpucheck.collectives.communicator import Communicator
from gpucheck.collectives.patterns import Pattern
from gpucheck.collectives.table import Call, Collective


def count_wrong(comm: Communicator, collective: Collective, call: Call, seed: int) -> int:
    """Every rank calls this with the same seed; each gets the number of its own wrong elements."""
    pattern = Pattern(seed, comm.size, call.count)
    source = collective.source(call.root)
    expected = pattern.reduced() if source is None else pattern.input(source)
    # Poisoned first, so that an element which is never written cannot pass.
    comm.device.fill(call.receive, call.count, ~expected)
    if source in (None, comm.rank) or call.send != call.receive:
        comm.device.fill(call.send, call.count, pattern.input(comm.rank))
    comm.bind(collective, call)()
    comm.wait()
    return comm.device.count_wrong(call.receive, call.count, expected)
