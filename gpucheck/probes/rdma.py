"""InfiniBand and RoCE ports."""

from pathlib import Path

from gpucheck.model.facts import RdmaPort
from gpucheck.probes.sysfs import read_number, read_text

_COUNTERS = (
    "counters/link_downed",
    "counters/local_link_integrity_errors",
    "counters/excessive_buffer_overrun_errors",
    "counters/symbol_error",
    "counters/link_error_recovery",
    "counters/port_rcv_errors",
    "counters/port_xmit_discards",
    "hw_counters/rnr_nak_retry_err",
    "hw_counters/local_ack_timeout_err",
)


def read_rdma_ports() -> list[RdmaPort]:
    return [_describe(port) for port in sorted(Path("/sys/class/infiniband").glob("*/ports/*"))]


def _describe(port: Path) -> RdmaPort:
    device = port.parent.parent
    # As in "4: ACTIVE" and "5: LinkUp".
    logical, physical = (read_text(port / f).partition(": ")[2] for f in ("state", "phys_state"))
    counters = {Path(name).name: read_number(port / name) for name in _COUNTERS}
    return RdmaPort(
        f"{device.name}:{port.name}",
        active=logical == "ACTIVE" and physical in ("LinkUp", ""),
        rate_gbit_s=float(read_text(port / "rate").partition(" ")[0] or 0),
        state=f"{logical}, {physical}",
        link_layer=read_text(port / "link_layer"),
        is_virtual_function=(device / "device/physfn").exists(),
        roce_v2_gids=sorted(
            int(kind.name)
            for kind in port.glob("gid_attrs/types/*")
            if read_text(kind) == "RoCE v2" and read_text(port / "gids" / kind.name).strip("0:")
        ),
        counters={name: value for name, value in counters.items() if value is not None},
    )
