"""How a collective's buffers are divided into chunks, a chunk for each rank."""

from gpucheck.collectives.table import Collective

_CHUNK_ALIGNMENT_BYTES = 16


def chunks(collective: Collective, ranks: int) -> int:
    """Count the chunks in the larger of the two buffers."""
    return ranks if collective.sends_chunks or collective.receives_chunks else 1


def chunk_count(collective: Collective, size_bytes: int, width_bytes: int, ranks: int) -> int:
    """Count the elements in a chunk, rounded as nccl-tests rounds them."""
    if not (collective.sends_chunks or collective.receives_chunks):
        return size_bytes // width_bytes
    chunk_bytes = size_bytes // ranks
    return (chunk_bytes - chunk_bytes % _CHUNK_ALIGNMENT_BYTES) // width_bytes


def in_place_addresses(collective: Collective, buffer: int, chunk: int) -> tuple[int, int]:
    """Return the send and receive addresses. The smaller buffer is this rank's `chunk`."""
    send_is_smaller = collective.receives_chunks and not collective.sends_chunks
    receive_is_smaller = collective.sends_chunks and not collective.receives_chunks
    return chunk if send_is_smaller else buffer, chunk if receive_is_smaller else buffer
