"""The NCCL back end, through CuPy's binding."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from cupy.cuda import nccl

from gpucheck.collectives.table import Call, Collective, Launch
from gpucheck.device.cuda import CudaDevice

UNIQUE_ID_BYTES = 128


class NcclCommunicator:
    raw: Any  # CuPy's communicator
    stream: int
    dtype: int
    op: int

    def __init__(self, device: CudaDevice, size: int, rank: int, unique_id: bytes) -> None:
        self.device = device
        self.rank, self.size = rank, size
        self.stream = device.stream_pointer
        self.dtype, self.op = nccl.NCCL_FLOAT32, nccl.NCCL_SUM
        self.raw = nccl.NcclCommunicator(size, unique_id, rank)

    def bind(self, collective: Collective, call: Call) -> Launch:
        return collective.nccl(self, call)

    def wait(self) -> None:
        while not self.device.is_idle():
            self.raw.check_async_error()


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
