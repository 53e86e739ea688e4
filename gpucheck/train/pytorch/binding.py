"""Puts torch on the device that the plan gave this rank."""

import torch

from gpucheck.device.ordinals import ordinal_of


def bind(uuid: str | None, threads: int) -> torch.device:
    torch.set_num_threads(threads)
    if uuid is None:
        return torch.device("cpu")
    torch.cuda.init()  # first, so that torch names its own fault
    device = torch.device("cuda", ordinal_of(uuid))
    torch.cuda.set_device(device)
    torch.backends.cudnn.deterministic = True
    return device
