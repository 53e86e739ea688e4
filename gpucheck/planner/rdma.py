"""The RDMA ports that NCCL would use on a host."""

from gpucheck.model.facts import HostFacts, RdmaPort
from gpucheck.planner.user_choice import nccl_selects


def wants_rdma(facts: HostFacts) -> bool:
    disabled = _setting(facts, "NCCL_IB_DISABLE") == "1"
    return not disabled and _setting(facts, "NCCL_NET").lower() != "socket"


def selected_ports(facts: HostFacts) -> list[RdmaPort]:
    """Give the ports, up or down. SR-IOV functions are for a host's guests, unless chosen."""
    chosen = _setting(facts, "NCCL_IB_HCA")
    return [
        port
        for port in facts.rdma_ports
        if (nccl_selects(chosen, port.name) if chosen else not port.is_virtual_function)
    ]


def rdma_env(facts: HostFacts, avoided: set[str]) -> dict[str, str]:
    if not avoided:
        return {}
    kept = [p.name for p in selected_ports(facts) if p.active and p.name not in avoided]
    # Without the leading =, mlx5_1 would match mlx5_10 too.
    everything = ",".join(port.name for port in facts.rdma_ports)
    return {"NCCL_IB_HCA": f"={','.join(kept)}" if kept else f"^={everything}"}


def _setting(facts: HostFacts, name: str) -> str:
    return facts.system.nccl_settings.get(name, "").strip() if facts.system else ""
