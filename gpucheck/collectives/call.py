"""One operation's arguments, and where its buffers lie."""

from dataclasses import dataclass

from gpucheck.collectives.table import Collective
from gpucheck.model.datatypes import DATA_TYPES, DataType
from gpucheck.model.sweep import Case

_CHUNK_ALIGNMENT_BYTES = 16


@dataclass(frozen=True)
class Call:
    collective: Collective
    case: Case
    send: int  # addresses
    receive: int
    count: int  # elements in one chunk
    in_place: bool = False

    @property
    def dtype(self) -> DataType:
        return DATA_TYPES[self.case.dtype]

    @property
    def chunk_bytes(self) -> int:
        return self.count * self.dtype.width_bytes


def chunks(collective: Collective, ranks: int) -> int:
    """How many the larger of its two buffers has."""
    return ranks if collective.sends_chunks or collective.receives_chunks else 1


def chunk_count(collective: Collective, size_bytes: int, width_bytes: int, ranks: int) -> int:
    """Elements in a chunk, rounded as nccl-tests rounds them."""
    if not (collective.sends_chunks or collective.receives_chunks):
        return size_bytes // width_bytes
    chunk_bytes = size_bytes // ranks
    return (chunk_bytes - chunk_bytes % _CHUNK_ALIGNMENT_BYTES) // width_bytes


def in_place_addresses(collective: Collective, buffer: int, own_chunk: int) -> tuple[int, int]:
    """The smaller buffer is the rank's own chunk of the larger."""
    send_is_smaller = collective.receives_chunks and not collective.sends_chunks
    receive_is_smaller = collective.sends_chunks and not collective.receives_chunks
    return own_chunk if send_is_smaller else buffer, own_chunk if receive_is_smaller else buffer
