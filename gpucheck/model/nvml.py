"""NVML's codes (nvml.h), and what they say about a GPU."""

from gpucheck.model.facts import Gpu, ReadError

NOT_SUPPORTED = 3
NO_PERMISSION = 4
DRIVER_NOT_LOADED = 9
LIBRARY_NOT_FOUND = 12
FUNCTION_NOT_FOUND = 13
GPU_IS_LOST = 15
RESET_REQUIRED = 16
LIB_RM_VERSION_MISMATCH = 18

COMPUTE_PROHIBITED = 2
COMPUTE_EXCLUSIVE = 3


def does_not_apply(error: ReadError) -> bool:
    return error.nvml_code in (NOT_SUPPORTED, NO_PERMISSION, FUNCTION_NOT_FOUND)


def is_lost(gpu: Gpu) -> bool:
    opening = gpu.errors.get("opened")
    if opening and opening.nvml_code != NO_PERMISSION:
        return True
    return any(error.nvml_code in (GPU_IS_LOST, RESET_REQUIRED) for error in gpu.errors.values())


def is_unopenable(gpu: Gpu) -> bool:
    """NVML counts it, but NCCL's start-up, which opens every GPU, would fail or hang on it."""
    return not gpu.opened or gpu.stuck_in is not None or is_lost(gpu)
