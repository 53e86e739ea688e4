"""All the facts about this host."""

import os
import socket
from pathlib import Path

from gpucheck.model.facts import HostFacts
from gpucheck.probes import nics, nvml, pci, rdma, software

_CUDA_VARIABLES = ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER")


def read_host(site_mpirun: str | None, call_timeout_s: float) -> HostFacts:
    driver = nvml.read_driver(call_timeout_s)
    gpus = nvml.read_gpus(driver.gpu_count or 0, call_timeout_s)
    pci_gpus = pci.read_pci_gpus()
    pci.locate_unopened(gpus, pci_gpus or [])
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
        software=software.read_software(site_mpirun, has_gpus=bool(gpus)),
        nics=nics.read_nics(),
        routes=nics.read_routes(),
        home=os.path.expanduser("~"),  # noqa: PTH111 (Path.home() raises where there is none)
        rdma_ports=rdma.read_rdma_ports(),
        ssh_address=ssh_connection[2] if len(ssh_connection) == 4 else None,
    )
