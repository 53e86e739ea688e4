"""The worker that tries one GPU: a checked computation, one-rank NCCL, and the exercise."""

import time
from statistics import median_high
from typing import TYPE_CHECKING

from gpucheck.model.trial import Exercise, Figures
from gpucheck.runtime.agent.worker import Progress, serve
from gpucheck.runtime.protocol.messages import TrialOrder

if TYPE_CHECKING:
    from gpucheck.device.cuda import CudaDevice

_ELEMENTS = 1 << 20
_FREE_MEMORY_SHARE = 0.8
_PATTERN_PERIOD_S = 30.0
_LEAST_ROUNDS = 3


def _try_gpu(order: TrialOrder, progress: Progress) -> None:
    progress.begin("CUDA start-up")
    import numpy as np

    from gpucheck.collectives import nccl, validation
    from gpucheck.collectives.call import Call
    from gpucheck.collectives.table import COLLECTIVES
    from gpucheck.device.cuda import CudaDevice
    from gpucheck.model.sweep import Case

    device = CudaDevice(order.uuid)

    progress.begin("a checked computation")
    send, receive = device.allocate(4 * _ELEMENTS), device.allocate(4 * _ELEMENTS)
    values = np.arange(4093, dtype=np.float32)  # their squares are exact in a float
    device.fill(send, _ELEMENTS, values.view(np.uint32))
    # Also shows that the comparison can fail on this GPU.
    expected = (values * values + 1).view(np.uint32)
    wrong = _ELEMENTS - device.count_wrong(send, _ELEMENTS, expected)
    device.run("square_plus_one", send, _ELEMENTS)
    if wrong := wrong + device.count_wrong(send, _ELEMENTS, expected):
        raise RuntimeError(f"{wrong} of {_ELEMENTS} results are wrong")

    progress.begin("a one-rank NCCL all-reduce")
    with nccl.explained_errors():
        comm = nccl.NcclCommunicator(device, 1, 0, nccl.new_unique_id())
        call = Call(Case("float", "sum"), send, receive, _ELEMENTS)
        if wrong := validation.count_wrong(comm, COLLECTIVES["allreduce"], call, seed=0):
            raise RuntimeError(f"{wrong} of {_ELEMENTS} results are wrong")
    if order.exercise:
        progress.publish(_exercise(device, order.index, order.exercise, progress))


def _exercise(
    device: "CudaDevice", nvml_index: int, exercise: Exercise, progress: Progress
) -> Figures:
    from gpucheck.device.workloads import MemoryBlock, Product
    from gpucheck.probes.nvml_health import LoadWatch

    progress.begin("a checked matrix product")
    watch = LoadWatch(nvml_index)
    single, half = Product(device, "float32"), Product(device, "float16")
    for product in (single, half):  # cuBLAS allocates on first use, so before memory is taken
        product.checked_tflop_s(lambda: None)

    progress.begin("a memory pattern")
    room_bytes = int(_FREE_MEMORY_SHARE * device.free_bytes())
    block = MemoryBlock(device, min(room_bytes, exercise.memory_limit_bytes or room_bytes))
    block.check_patterns(seed=0)
    progress.begin("a copy within its memory")
    memory_gb_s = block.copy_gb_s()
    progress.begin("a copy from host memory")
    upload_gb_s = block.upload_gb_s(watch.sample_copy)

    start, speeds, patterns = time.monotonic(), list[float](), 0
    while (elapsed_s := time.monotonic() - start) < exercise.load_s or len(speeds) < _LEAST_ROUNDS:
        if elapsed_s // _PATTERN_PERIOD_S > patterns:  # memory fails more readily when hot
            progress.begin("a memory pattern")
            block.check_patterns(seed=(patterns := patterns + 1))
        progress.begin("a checked matrix product")
        speeds.append(single.checked_tflop_s(watch.sample_compute))
        half.checked_tflop_s(watch.sample_compute)
    return Figures(
        tested_bytes=block.size_bytes,
        memory_gb_s=round(memory_gb_s, 2),
        host_to_device_gb_s=round(upload_gb_s, 2),
        matmul_tflop_s=round(median_high(speeds[len(speeds) // 2 :]), 3),  # once it is warm
        load=watch.load,
    )


if __name__ == "__main__":
    serve(TrialOrder, _try_gpu)
