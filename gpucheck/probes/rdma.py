"""InfiniBand and RoCE ports."""

import contextlib
from pathlib import Path

from gpucheck.model.facts import RdmaPort


def read_rdma_ports() -> list[RdmaPort]:
    ports = []
    for port in sorted(Path("/sys/class/infiniband").glob("*/ports/*")):
        rate_gbit_s = 0.0
        with contextlib.suppress(OSError):  # reading it fails on a port that is down
            rate_gbit_s = float((port / "rate").read_text().split()[0])
        is_active = "ACTIVE" in (port / "state").read_text()
        ports.append(RdmaPort(f"{port.parent.parent.name}:{port.name}", is_active, rate_gbit_s))
    return ports
