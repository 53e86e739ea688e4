"""On PYTHONPATH, this loads the NCCL double and puts CuPy's device calls on host memory.

gpucheck's own device layer, its kernels (compiled for the CPU) and cupy.cuda.nccl stay real.
"""

import ctypes
import os
import sys


def put_cupy_on_host():
    from types import SimpleNamespace
    from unittest.mock import patch

    import cupy
    import numpy as np

    class Array(np.ndarray):
        def get(self):
            return np.array(self)

    class Memory:
        def __init__(self, size):
            self.array = np.empty(size, np.uint8)
            self.ptr = self.array.ctypes.data

    def device_count():
        count, driver = ctypes.c_int(), ctypes.CDLL("libcuda.so.1")
        driver.cuInit(0)
        driver.cuDeviceGetCount(ctypes.byref(count))
        return count.value

    def get_function(name):
        def launch(grid, block, arguments):
            if (
                os.environ.get("NCCL_DOUBLE_FAULT")
                == f"{name}@{os.environ['CUDA_VISIBLE_DEVICES']}"
            ):
                return
            words = [a.ctypes.data if isinstance(a, Array) else int(a) for a in arguments]
            ctypes.CDLL("libkernels.so")[name](*map(ctypes.c_uint64, words))

        return launch

    def nothing():
        pass

    class Stream:
        """The NCCL double runs each call at once, even under capture, so a replay adds nothing."""

        ptr = 0
        use = synchronize = begin_capture = staticmethod(nothing)

        def __init__(self, non_blocking):
            pass

        def end_capture(self):
            return SimpleNamespace(launch=lambda stream: None)

    # patch() refuses a name that the real CuPy lacks.
    for target, double in {
        "asarray": lambda values: np.array(values).view(Array),
        "RawModule": lambda code: SimpleNamespace(get_function=get_function),
        "cuda.Device": lambda ordinal: SimpleNamespace(use=nothing),
        "cuda.Stream": Stream,
        "cuda.Memory": Memory,
        "cuda.runtime.getDeviceCount": device_count,
        "cuda.runtime.memGetInfo": lambda: (1 << 30, 1 << 30),
        "cuda.runtime.memsetAsync": lambda ptr, byte, size, stream: ctypes.memset(ptr, byte, size),
        "cuda.runtime.streamQuery": lambda stream: 0,
    }.items():
        patch(f"{cupy.__name__}.{target}", double).start()


ctypes.CDLL("libnccl.so.2", ctypes.RTLD_GLOBAL)
if {"gpucheck.runtime.rank", "gpucheck.runtime.trial"} & set(sys.orig_argv):
    put_cupy_on_host()
