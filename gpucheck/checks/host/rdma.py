"""Checks InfiniBand and RoCE ports, and compares them with the same ports on other hosts."""

from collections import defaultdict
from collections.abc import Iterator

from gpucheck.checks.check import Run, check, passed_if
from gpucheck.checks.fixes import on_host
from gpucheck.checks.host.system import limits_fix
from gpucheck.checks.peers import usual
from gpucheck.model.causes import Cause
from gpucheck.model.facts import Host, RdmaPort
from gpucheck.model.findings import Finding, Status
from gpucheck.model.options import Options
from gpucheck.model.units import MIB, format_size
from gpucheck.planner.rdma import selected_ports, wants_rdma

_HOPELESS_MEMLOCK_BYTES = MIB
_WITHOUT_GPUDIRECT = ("GeForce", "TITAN")
_PORT_ADVICE = {"INIT": "Start a subnet manager", "ARMED": "Check the subnet manager"}


def _coverage(host: Host, run: Run) -> Status:
    facts = host.known
    is_used = facts.system and wants_rdma(facts) and any(p.active for p in selected_ports(facts))
    return passed_if(is_used and any(wants_rdma(h.known) for h in run.read if h is not host))


@check("rdma", _coverage)
def check_rdma(hosts: list[Host], options: Options) -> Iterator[Finding]:
    """The RDMA ports that NCCL would use are up, as fast as other hosts', and usable."""
    users = [host for host in hosts if wants_rdma(host.known)]
    ports = {host.name: selected_ports(host.known) for host in users}
    if len(users) < 2 or not any(port.active for its_ports in ports.values() for port in its_ports):
        return
    yield from _compare_ports(users, ports)
    for host in users:
        if active := [port for port in ports[host.name] if port.active]:
            yield from _gids(host, active)
            yield from _prerequisites(host)


def _compare_ports(hosts: list[Host], ports: dict[str, list[RdmaPort]]) -> Iterator[Finding]:
    """Compare each host's total rate, so that it may be cabled on other ports than the rest."""
    rates_by_port = defaultdict(list)
    for port in (port for its_ports in ports.values() for port in its_ports):
        rates_by_port[port.name].append(_gbit_s(port))
    usual_gbit_s = {name: usual(rates) for name, rates in rates_by_port.items()}
    totals = {name: sum(map(_gbit_s, its_ports)) for name, its_ports in ports.items()}
    usual_sum = usual(totals.values())
    # Much slower ports are for management or storage.
    least_gbit_s = max(usual_gbit_s.values()) / 2
    for host in hosts:
        if totals[host.name] >= usual_sum:
            continue
        short = [
            port
            for port in ports[host.name]
            if _gbit_s(port) < usual_gbit_s[port.name] >= least_gbit_s
        ]
        yield from (_short_port(host, port, usual_gbit_s[port.name]) for port in short)
        if not short and totals[host.name] <= usual_sum - least_gbit_s:
            total = totals[host.name]
            yield Finding(
                Cause.RDMA_PORT_DOWN if total else Cause.RDMA_UNAVAILABLE,
                "fail" if total else "warn",
                [host.name],
                f"its active RDMA ports add up to {total:g} Gb/s; other hosts', to {usual_sum:g}",
                fix=f"Look for a missing NIC or driver: {on_host(host, 'ibstat')}",
            )


def _gbit_s(port: RdmaPort) -> float:
    return port.rate_gbit_s if port.active else 0.0


def _short_port(host: Host, port: RdmaPort, usual_gbit_s: float) -> Finding:
    advice = _PORT_ADVICE.get(port.state.partition(",")[0], "Check its cable and switch port")
    fix = f"{advice}: {on_host(host, 'ibstat ' + port.name.replace(':', ' '))}"
    names = [host.name]
    if port.active:
        summary = f"{port.name} runs at {port.rate_gbit_s:g} Gb/s; on other hosts, {usual_gbit_s:g}"
        return Finding(Cause.LINK_SPEED_DRIFT, "warn", names, summary, fix=fix, subject=port.name)
    summary = f"{port.name} is {port.state}; on other hosts it is active"
    left_out = [] if any(other.active for other in selected_ports(host.known)) else names
    return Finding(Cause.RDMA_PORT_DOWN, "fail", names, summary, [], fix, None, left_out, port.name)


def _gids(host: Host, active: list[RdmaPort]) -> Iterator[Finding]:
    system, names = host.known.system, [host.name]
    index = system.nccl_settings.get("NCCL_IB_GID_INDEX", "").strip() if system else ""
    for port in active:
        if port.link_layer != "Ethernet":
            continue
        if not port.roce_v2_gids:
            summary = f"{port.name} has no RoCE v2 address, so the plan avoids it"
            fix = f"Give its network interface an IP address: {on_host(host, 'rdma link')}"
            yield Finding(Cause.ROCE_GID, "warn", names, summary, fix=fix, rdma_port=port.name)
        elif index.isdecimal() and int(index) not in port.roce_v2_gids:
            yield Finding(
                Cause.ROCE_GID,
                "fail",
                names,
                f"NCCL_IB_GID_INDEX={index} is not a RoCE v2 address of {port.name}",
                [f"those are at {', '.join(map(str, port.roce_v2_gids))}"],
                "unset NCCL_IB_GID_INDEX; from 2.21, NCCL picks it on each host",
                subject=port.name,
            )


def _prerequisites(host: Host) -> Iterator[Finding]:
    facts, names = host.known, [host.name]
    if (system := facts.system) is None:
        return
    if not system.has_verbs:
        summary = "it has an active RDMA port but no /dev/infiniband/uverbs*, so NCCL will use TCP"
        load = on_host(host, "sudo modprobe ib_uverbs")
        fix = f"Start the container with --device /dev/infiniband, or: {load}"
        yield Finding(Cause.RDMA_UNAVAILABLE, "warn", names, summary, fix=fix)
        return
    if (limit_bytes := system.memlock_bytes) is not None:
        status: Status = "fail" if limit_bytes <= _HOPELESS_MEMLOCK_BYTES else "warn"
        summary = f"a rank may lock {format_size(limit_bytes)}; RDMA wants no limit"
        fix = limits_fix(host, "memlock", "unlimited")
        yield Finding(Cause.MEMLOCK_LIMIT, status, names, summary, fix=fix)
    models = [gpu.name for gpu in facts.gpus if gpu.name]
    is_capable = any(all(word not in model for word in _WITHOUT_GPUDIRECT) for model in models)
    if is_capable and not system.gpudirect:
        summary = "without nvidia-peermem or DMA-BUF, RDMA is copied through host memory"
        fix = on_host(host, "sudo modprobe nvidia-peermem")
        yield Finding(Cause.GPUDIRECT_RDMA, "warn", names, summary, fix=fix)
