"""The links that a collective crosses, with their nominal speeds in one direction."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

from gpucheck.model.facts import Gpu, Host
from gpucheck.model.performance import Link
from gpucheck.model.plan import HostPlan, Plan
from gpucheck.model.sweep import Sweep
from gpucheck.planner.user_choice import nccl_selects

# By PCIe generation, after line coding.
_PCIE_LANE_GB_S = {1: 0.25, 2: 0.5, 3: 0.985, 4: 1.969, 5: 3.938, 6: 7.563}


class Traffic(NamedTuple):
    """How a run used the network. The last two fields come from the table of collectives."""

    transports: set[str]
    rdma_setting: str = ""  # NCCL_IB_HCA
    network_load: Callable[[int, int], float] = lambda here, n: 1
    uses_every_nic: bool = True


def slowest_link(plan: Plan, sweep: Sweep, hosts: list[Host], traffic: Traffic) -> Link | None:
    """Find the slowest link of rank 0's communicator. An unknown speed counts as the slowest."""
    gpus_by_host: defaultdict[str, list[str | None]] = defaultdict(list)
    for rank, (planned, uuid) in enumerate(plan.placements()):
        if sweep.group_of(rank) == sweep.group_of(0):
            gpus_by_host[planned.name].append(uuid)
    by_name = {host.name: host for host in hosts}
    crosses_hosts = len(gpus_by_host) > 1
    ranks = sum(map(len, gpus_by_host.values()))

    links: list[Link] = []
    for planned in plan.hosts:
        host, uuids = by_name[planned.name], gpus_by_host.get(planned.name, [])
        if uuids and crosses_hosts:
            link = _network(host, planned, traffic)
            load = traffic.network_load(len(uuids), ranks)
            links.append(Link(link.name, link.gb_s and link.gb_s / load))
        if plan.backend == "nccl" and uuids:
            gpus = [gpu for gpu in host.known.gpus if gpu.uuid in uuids]
            links += _gpu_links(host, gpus, crosses_hosts)
        elif len(uuids) > 1 and not crosses_hosts:
            links.append(Link(f"shared memory on {host.name}", None))
    return min(links, key=lambda link: link.gb_s or 0, default=None)


def _network(host: Host, planned: HostPlan, traffic: Traffic) -> Link:
    if "sockets" in traffic.transports:
        return _sockets(host, planned)
    if "RDMA" in traffic.transports:
        return _rdma(host, planned, traffic)
    return Link(f"the link from {host.name} to the other hosts", None)


def _sockets(host: Host, planned: HostPlan) -> Link:
    names = planned.env["NCCL_SOCKET_IFNAME"].removeprefix("=").split(",")
    speeds = [nic.speed_mbit_s for nic in host.known.nics if nic.name in names]
    name = f"NIC {'+'.join(names)} on {host.name}"
    if not all(speeds):
        return Link(name, None)
    gbit_s = sum(filter(None, speeds)) / 1000
    return Link(f"{name} ({gbit_s:g} Gb/s)", gbit_s / 8)


def _rdma(host: Host, planned: HostPlan, traffic: Traffic) -> Link:
    setting = planned.env.get("NCCL_IB_HCA") or traffic.rdma_setting or "^"
    ports = [p for p in host.known.rdma_ports if p.active and nccl_selects(setting, p.name)]
    if not traffic.uses_every_nic:
        ports = sorted(ports, key=lambda port: port.rate_gbit_s)[-1:]
    gbit_s = sum(port.rate_gbit_s for port in ports)
    if not gbit_s:
        return Link(f"the RDMA ports of {host.name}", None)
    names = "+".join(port.name for port in ports)
    return Link(f"RDMA {names} on {host.name} ({gbit_s:g} Gb/s)", gbit_s / 8)


def _gpu_links(host: Host, gpus: list[Gpu], crosses_hosts: bool) -> Iterator[Link]:
    pcie = [_pcie(host, gpu) for gpu in gpus]
    if len(gpus) == 1:
        yield from pcie if crosses_hosts else []
        return
    unplanned = {gpu.pci for gpu in host.known.gpus} - {gpu.pci for gpu in gpus}
    peers = {
        gpu.label: [peer for peer in gpu.nvlink_peers if peer not in unplanned] for gpu in gpus
    }
    if not _all_joined(peers):
        yield from pcie
        return
    for gpu in gpus:
        count, each_gb_s = len(peers[gpu.label]), _nvlink_gb_s(gpu)
        yield Link(f"{count} NVLinks of GPU {gpu.label} on {host.name}", count * each_gb_s)
    if crosses_hosts and all(link.gb_s for link in pcie):
        total_gb_s = sum(link.gb_s or 0 for link in pcie)
        yield Link(f"the PCIe links of {len(gpus)} GPUs on {host.name}", total_gb_s)


def _pcie(host: Host, gpu: Gpu) -> Link:
    lane_gb_s = _PCIE_LANE_GB_S.get(gpu.pcie_generation or 0)
    if not lane_gb_s or not gpu.pcie_lanes:
        return Link(f"PCIe of GPU {gpu.label} on {host.name}", None)
    kind = f"PCIe {gpu.pcie_generation}.0 x{gpu.pcie_lanes}"
    return Link(f"{kind} of GPU {gpu.label} on {host.name}", lane_gb_s * gpu.pcie_lanes)


def _nvlink_gb_s(gpu: Gpu) -> float:
    capability = gpu.compute_capability or (7, 0)
    if capability >= (10, 0):
        return 50.0
    return {(6, 0): 20.0, (8, 6): 14.06}.get(capability, 25.0)


def _all_joined(peers: dict[str, list[str]]) -> bool:
    """Whether NVLink alone connects these GPUs. A far end that is no GPU is a switch."""
    if all(any(peer not in peers for peer in ends) for ends in peers.values()):
        return True
    reached, frontier = set(), [next(iter(peers))]
    while frontier:
        if (gpu := frontier.pop()) in peers and gpu not in reached:
            reached.add(gpu)
            frontier += peers[gpu]
    return len(reached) == len(peers)
