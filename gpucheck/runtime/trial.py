"""A GPU's trial, in a process of its own: a checked computation, then one-rank NCCL.

It prints each stage as it begins, so that a hang or a crash can be placed.
"""

import os
import sys

from gpucheck.runtime.errors import describe

STAGE, ERROR, PASSED = "gpucheck-stage ", "gpucheck-error ", "gpucheck-passed"
_ELEMENTS = 1 << 20


def _try_gpu(uuid: str) -> None:
    _say(STAGE + "CUDA start-up")
    import numpy as np

    from gpucheck.collectives import nccl, validation
    from gpucheck.collectives.call import Call
    from gpucheck.collectives.table import COLLECTIVES
    from gpucheck.device.cuda import CudaDevice
    from gpucheck.model.sweep import Case

    device = CudaDevice(uuid)

    _say(STAGE + "a checked computation")
    send, receive = device.allocate(4 * _ELEMENTS), device.allocate(4 * _ELEMENTS)
    values = np.arange(4093, dtype=np.float32)  # their squares are exact in a float
    device.fill(send, _ELEMENTS, values.view(np.uint32))
    # Also shows that the comparison can fail on this GPU.
    expected = (values * values + 1).view(np.uint32)
    wrong = _ELEMENTS - device.count_wrong(send, _ELEMENTS, expected)
    device.run("square_plus_one", send, _ELEMENTS)
    if wrong := wrong + device.count_wrong(send, _ELEMENTS, expected):
        raise RuntimeError(f"{wrong} of {_ELEMENTS} results are wrong")

    _say(STAGE + "a one-rank NCCL all-reduce")
    with nccl.explained_errors():
        comm = nccl.NcclCommunicator(device, 1, 0, nccl.new_unique_id())
        call = Call(COLLECTIVES["allreduce"], Case("float", "sum"), send, receive, _ELEMENTS)
        if wrong := validation.count_wrong(comm, call, seed=0):
            raise RuntimeError(f"{wrong} of {_ELEMENTS} results are wrong")


def _say(line: str) -> None:
    print(f"\n{line}", flush=True)


if __name__ == "__main__":
    try:
        _try_gpu(sys.argv[1])
        _say(PASSED)
    except Exception as error:
        _say(ERROR + describe(error))
    os._exit(0)  # destructors can block after a fault
