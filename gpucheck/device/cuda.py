"""GPU memory, kernels and a stream, through CuPy. Only a GPU can run this, so it is kept thin."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial

import cupy
import numpy as np

from gpucheck.device import kernels
from gpucheck.device.base import Tile
from gpucheck.device.ordinals import ordinal_of

_THREADS_PER_BLOCK = 256
_MAX_BLOCKS = 4096
_CUDA_NOT_READY = 600


class CudaDevice:
    def __init__(self, planned_uuid: str) -> None:
        # Counting first lets CuPy name the error if CUDA cannot start.
        cupy.cuda.runtime.getDeviceCount()
        self.ordinal = ordinal_of(planned_uuid)
        cupy.cuda.Device(self.ordinal).use()
        self._stream = cupy.cuda.Stream(non_blocking=True)
        self._stream.use()
        self.stream_pointer: int = self._stream.ptr
        self._kernels = cupy.RawModule(code=kernels.SOURCE)
        self._allocations: list[object] = []

    def use(self) -> None:
        """Make this the current GPU. Only a process with several GPUs needs to."""
        cupy.cuda.Device(self.ordinal).use()
        self._stream.use()

    def free_bytes(self) -> int:
        return int(cupy.cuda.runtime.memGetInfo()[0])

    def allocate(self, size_bytes: int) -> int:
        memory = cupy.cuda.Memory(size_bytes)
        self._allocations.append(memory)
        cupy.cuda.runtime.memsetAsync(memory.ptr, 0, size_bytes, self.stream_pointer)
        return int(memory.ptr)

    def allocate_pinned(self, size_bytes: int) -> int:
        return int(cupy.cuda.runtime.hostAlloc(size_bytes, 0))

    def copy(self, target: int, source: int, size_bytes: int) -> None:
        """Queue a copy between any two kinds of memory."""
        by_address = cupy.cuda.runtime.memcpyDefault
        cupy.cuda.runtime.memcpyAsync(target, source, size_bytes, by_address, self.stream_pointer)

    def bind_matmul(self, left: Tile, right: Tile) -> tuple[Callable[[], object], int]:
        """Return a call that queues a product of two square matrices, and the result's address."""
        a, b, product = cupy.asarray(left), cupy.asarray(right), cupy.asarray(np.zeros_like(left))
        return partial(cupy.dot, a, b, product), int(product.data.ptr)

    def seconds(self, queue: Callable[[], object], meanwhile: Callable[[], object]) -> float:
        """Time work by the GPU's own clock, which a busy host does not slow."""
        start = self._stream.record()
        queue()
        end = self._stream.record()
        meanwhile()
        self._stream.synchronize()
        return float(cupy.cuda.get_elapsed_time(start, end)) / 1000

    def can_reach(self, peer: "CudaDevice") -> bool:
        return bool(cupy.cuda.runtime.deviceCanAccessPeer(self.ordinal, peer.ordinal))

    @contextmanager
    def reaching(self, peer: "CudaDevice") -> Iterator[None]:
        """Open access to one peer at a time, since PCIe allows only eight."""
        self.use()
        cupy.cuda.runtime.deviceEnablePeerAccess(peer.ordinal)
        yield
        self._stream.synchronize()
        cupy.cuda.runtime.deviceDisablePeerAccess(peer.ordinal)

    def fill(self, address: int, count: int, tile: Tile) -> None:
        self.run(f"fill_{tile.itemsize}", address, count, cupy.asarray(tile), np.uint64(len(tile)))

    def count_wrong(self, address: int, count: int, tile: Tile, tolerance_ulp: int = 0) -> int:
        wrong = cupy.asarray(np.zeros(1, np.uint64))
        expected = cupy.asarray(tile), np.uint64(len(tile)), np.uint64(tolerance_ulp)
        self.run(f"count_wrong_{tile.itemsize}", address, count, *expected, wrong)
        return int(wrong.get()[0])

    def capture(self, launches: Iterable[Callable[[], object]]) -> Callable[[], object]:
        self._stream.begin_capture()
        for launch in launches:
            launch()
        graph = self._stream.end_capture()
        return partial(graph.launch, self._stream)

    def run(self, kernel: str, address: int, count: int, *arguments: object) -> None:
        blocks = min(_MAX_BLOCKS, count // _THREADS_PER_BLOCK + 1)
        self._kernels.get_function(kernel)(
            (blocks,), (_THREADS_PER_BLOCK,), (np.uint64(address), np.uint64(count), *arguments)
        )
        self._stream.synchronize()

    def is_idle(self) -> bool:
        # Stream.done would read a CUDA error as "not ready", for ever.
        status = cupy.cuda.runtime.streamQuery(self.stream_pointer)
        if status not in (0, _CUDA_NOT_READY):
            raise cupy.cuda.runtime.CUDARuntimeError(status)
        return bool(status == 0)
