"""The NCCL back end, through CuPy's binding."""

import ctypes
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from cupy.cuda import nccl

from gpucheck.collectives.call import Call
from gpucheck.collectives.communicator import in_turn
from gpucheck.collectives.table import Launch
from gpucheck.device.cuda import CudaDevice
from gpucheck.model.datatypes import OPS
from gpucheck.model.units import GIB

UNIQUE_ID_BYTES = 128
_RESERVE_BYTES = 4 * GIB  # NCCL allocates its own buffers on first use, after ours


class NcclCall:
    """A call's arguments, as the plain integers that CuPy's communicator takes."""

    raw: Any
    rank: int
    size: int
    stream: int
    root: int
    is_root: bool
    op: int
    buffers: tuple[int, int, int, int]  # send, receive, count, type

    def __init__(self, raw: Any, rank: int, size: int, stream: int, call: Call) -> None:
        self._call = call
        self.raw, self.rank, self.size, self.stream = raw, rank, size, stream
        self.root, self.is_root = call.case.root or 0, rank == call.case.root
        self.op = OPS.index(call.case.op or "sum")
        self.buffers = call.send, call.receive, call.count, call.dtype.nccl_code

    def exchange(self, to: Iterable[int], sources: Iterable[int]) -> Launch:
        """Send successive chunks to some ranks and receive successive chunks from some, at once."""
        call = self._call
        shape = call.count, call.dtype.nccl_code
        transfers = [
            partial(method, buffer + chunk * call.chunk_bytes, *shape, peer, self.stream)
            for method, buffer, peers in (
                (self.raw.send, call.send, to),
                (self.raw.recv, call.receive, sources),
            )
            for chunk, peer in enumerate(peers)
        ]
        return _grouped(transfers)


class NcclCommunicator:
    exchanges_in_place = False
    max_count = 2**62

    def __init__(self, device: CudaDevice, size: int, rank: int, unique_id: bytes) -> None:
        self.device = device
        self.rank, self.size = rank, size
        self._raw = nccl.NcclCommunicator(size, unique_id, rank)

    def fitting_bytes(self, free_bytes: int) -> int:
        return (free_bytes - min(_RESERVE_BYTES, free_bytes // 4)) // 2

    def bind(self, call: Call) -> Launch:
        stream = self.device.stream_pointer
        return call.collective.nccl(NcclCall(self._raw, self.rank, self.size, stream, call))

    def fuse(self, launches: Sequence[Launch]) -> Launch:
        return _grouped(launches)

    def capture(self, launches: Iterable[Launch]) -> Launch:
        return self.device.capture(launches)

    def wait(self) -> None:
        while not self.device.is_idle():
            self._raw.check_async_error()


def _grouped(launches: Sequence[Launch]) -> Launch:
    return in_turn(nccl.groupStart, *launches, nccl.groupEnd)


def new_unique_id() -> bytes:
    if not nccl.available:
        raise ImportError("CuPy could not load libnccl.so.2")
    return bytes(nccl.get_unique_id())


@contextmanager
def explained_errors() -> Iterator[None]:
    """Add NCCL's own account of an error, which CuPy leaves out."""
    try:
        yield
    except KeyError as error:  # CuPy has no name for NCCL's statuses above 6
        raise RuntimeError(f"NCCL status {error}: {_last_error()}") from None
    except RuntimeError as error:
        if type(error).__name__ != "NcclError":
            raise
        raise RuntimeError(f"{error}: {_last_error()}") from None


def _last_error() -> str:
    last_error = ctypes.CDLL("libnccl.so.2").ncclGetLastError
    last_error.restype = ctypes.c_char_p
    return str(last_error(None).decode(errors="replace").strip())
