"""All the facts about this host."""

import os
import socket
import time
from pathlib import Path

from gpucheck.model.facts import Counters, HostFacts
from gpucheck.probes import nics, nvml, pci, rdma, software, system
from gpucheck.probes.kernel_log import read_kernel_log

_CUDA_VARIABLES = ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER")


def read_host(
    site_mpirun: str | None, call_timeout_s: float, salt: str, *, is_a_copy: bool = False
) -> HostFacts:
    """Read this host. `salt` is the secret with which the run hides settings' values."""
    driver = nvml.read_driver(call_timeout_s)
    gpus = nvml.read_gpus(range(driver.gpu_count or 0), call_timeout_s)
    pci_gpus = pci.read_pci_gpus()
    pci.locate_unopened(gpus, pci_gpus or [])
    rdma_ports = rdma.read_rdma_ports()
    ssh_connection = os.environ.get("SSH_CONNECTION", "").split()
    return HostFacts(
        hostname=socket.gethostname(),
        boot_id=Path("/proc/sys/kernel/random/boot_id").read_text().strip(),
        network_namespace=str(Path("/proc/self/ns/net").readlink()),
        cpu_count=len(os.sched_getaffinity(0)),
        driver=driver,
        gpus=gpus,
        pci_gpus=pci_gpus,
        confined=pci.is_confined(driver, len(pci_gpus or [])),
        cuda_env={name: os.environ[name] for name in _CUDA_VARIABLES if name in os.environ},
        software=software.read_software(site_mpirun, has_gpus=bool(gpus), is_a_copy=is_a_copy),
        nics=nics.read_nics(),
        routes=nics.read_routes(),
        home=os.path.expanduser("~"),  # noqa: PTH111 (Path.home() raises where there is none)
        rdma_ports=rdma_ports,
        system=system.read_system(salt),
        peer_access=nvml.read_peer_access(gpus, call_timeout_s),
        kernel_log=read_kernel_log(call_timeout_s) if gpus or pci_gpus or rdma_ports else [],
        clock_s=time.monotonic(),
        ssh_address=ssh_connection[2] if len(ssh_connection) == 4 else None,
    )


def read_counters(gpu_indices: list[int], call_timeout_s: float) -> Counters:
    return Counters(
        gpus=nvml.read_gpus(gpu_indices, call_timeout_s),
        rdma_ports=rdma.read_rdma_ports(),
        kernel_log=read_kernel_log(call_timeout_s),
        clock_s=time.monotonic(),
    )
