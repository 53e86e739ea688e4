"""The arguments of one operation, whatever its collective and back end."""

from dataclasses import dataclass

from gpucheck.model.datatypes import DATA_TYPES, DataType
from gpucheck.model.sweep import Case


@dataclass(frozen=True)
class Call:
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
