"""NVIDIA GPUs as the PCI bus lists them, whatever the driver makes of them."""

import os
from pathlib import Path

from gpucheck.model.facts import Driver, Gpu, PciGpu
from gpucheck.model.nvml import LIBRARY_NOT_FOUND

_NVIDIA_VENDOR = "0x10de"
_GPU_CLASSES = ("0x0300", "0x0302")  # VGA and 3D controllers
_CONTAINER_FILES = ("/.dockerenv", "/run/.containerenv", "/.singularity.d")
_CONTAINER_VARIABLES = ("NVIDIA_VISIBLE_DEVICES", "KUBERNETES_SERVICE_HOST")


def read_pci_gpus() -> list[PciGpu] | None:
    devices = sorted(Path("/sys/bus/pci/devices").glob("*"))
    if not devices:
        return None
    return [
        PciGpu(device.name, driver.readlink().name if driver.is_symlink() else None)
        for device in devices
        if (device / "vendor").read_text().strip() == _NVIDIA_VENDOR
        and (device / "class").read_text().startswith(_GPU_CLASSES)
        for driver in [device / "driver"]
    ]


def is_confined(driver: Driver, gpus_on_bus: int) -> bool:
    """Whether this process was given only some of the host's GPUs, on purpose."""
    nodes = list(Path("/dev").glob("nvidia[0-9]*"))
    # access() obeys the device cgroup and, unlike open(), does not touch the GPU.
    if not all(os.access(node, os.R_OK | os.W_OK) for node in nodes):
        return True
    in_container = any(Path(marker).exists() for marker in _CONTAINER_FILES)
    if not in_container and os.environ.keys().isdisjoint(_CONTAINER_VARIABLES):
        return False
    if (error := driver.errors.get("loaded")) and error.nvml_code == LIBRARY_NOT_FOUND:
        return True  # a container that is given any GPU is given the library too
    was_given_all = os.environ.get("NVIDIA_VISIBLE_DEVICES") == "all"
    return Path("/dev/nvidiactl").exists() and len(nodes) < gpus_on_bus and not was_given_all


def locate_unopened(gpus: list[Gpu], pci_gpus: list[PciGpu]) -> None:
    """Give a GPU that NVML cannot open its address, where the bus leaves only one answer."""
    addresses = [device.address for device in pci_gpus if device.driver == "nvidia"]
    if len(addresses) != len(gpus):
        addresses = [device.address for device in pci_gpus]
    if len(addresses) == len(gpus) and all(gpu.pci in (None, addresses[gpu.index]) for gpu in gpus):
        for gpu in gpus:
            gpu.pci = addresses[gpu.index]
