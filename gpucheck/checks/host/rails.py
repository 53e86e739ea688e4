"""Compares each host's rails with the same rails on the other hosts."""

from collections.abc import Iterator

from gpucheck.checks.fixes import on_host
from gpucheck.checks.peers import usual
from gpucheck.model.causes import Cause
from gpucheck.model.facts import Host, RdmaPort
from gpucheck.model.findings import Finding
from gpucheck.planner.rails import Rails, own_ports, rail_id, usual_rates_gbit_s, working_gbit_s
from gpucheck.planner.rdma import are_cabled_directly

_PORT_ADVICE = {"INIT": "Start a subnet manager", "ARMED": "Check the subnet manager"}


def compare_rails(hosts: list[Host], rails: Rails) -> Iterator[Finding]:
    """Compare each host's total rate, so that it may be cabled on other ports than the rest."""
    rates_gbit_s = usual_rates_gbit_s({host.name: host.known for host in hosts}, rails)
    working = {h.name: [p for p in rails[h.name] if working_gbit_s(h.known, p)] for h in hosts}
    totals = {name: sum(port.rate_gbit_s for port in ports) for name, ports in working.items()}
    usual_total = usual(totals.values())
    model = next(ports for name, ports in working.items() if totals[name] == usual_total)
    expected = set(map(rail_id, model))
    short = {
        host.name: [
            port
            for port in rails[host.name]
            if working_gbit_s(host.known, port) < rates_gbit_s[rail_id(port)]
            and rail_id(port) in expected
        ]
        for host in hosts
        if totals[host.name] < usual_total
    }
    dead = {rail_id(port) for name in short for port in short[name] if port not in working[name]}
    # The plan drops a dead rail on every host, unless that costs more than half of them.
    drops_hosts = 2 * len(dead) > len(model) or are_cabled_directly(hosts, rails)
    for host in (host for host in hosts if host.name in short):
        for port in short[host.name]:
            if port in working[host.name]:
                yield _slow_port(host, port, rates_gbit_s[rail_id(port)])
            else:
                yield _dead_port(host, port, leave_out=drops_hosts or any(p.is_efa for p in model))
        accounted = totals[host.name] + sum(
            rates_gbit_s[rail_id(port)] - working_gbit_s(host.known, port)
            for port in short[host.name]
        )
        if accounted <= usual_total - min(port.rate_gbit_s for port in model) / 2:
            yield _too_few_ports(host, totals[host.name], model)


def without_addresses(host: Host) -> Finding | None:
    """Judge a host that has no working rail, if that is because its ports lack addresses."""
    ports = [port for port in own_ports(host.known) if port.active and port.is_roce]
    if not ports or any(working_gbit_s(host.known, port) for port in ports):
        return None
    summary = f"{describe_port(ports[0])} has no RoCE v2 address, so the plan avoids it"
    return Finding(Cause.ROCE_GID, "warn", [host.name], summary, fix=_address_fix(host, ports[0]))


def describe_port(port: RdmaPort) -> str:
    """Name a port with what finds its card and cable."""
    details = ", ".join(filter(None, [port.interface, port.pci]))
    return f"{port.name} ({details})" if details else port.name


def port_fix(host: Host, port: RdmaPort, advice: str = "Check its cable and switch port") -> str:
    if port.is_efa:
        return "Stop and start the instance, which moves it to other hardware"
    advice = _PORT_ADVICE.get(port.state.partition(",")[0], advice)
    return f"{advice}: {on_host(host, 'ibstat ' + port.name.replace(':', ' '))}"


def _address_fix(host: Host, port: RdmaPort) -> str:
    if port.interface:
        look = on_host(host, f"ip addr show {port.interface}")
        return f"Give {port.interface} its IP address: {look}"
    return "Its network interface is not in this container; use the host's network, or SR-IOV"


def _slow_port(host: Host, port: RdmaPort, usual_gbit_s: float) -> Finding:
    summary = (
        f"{describe_port(port)} runs at {port.rate_gbit_s:g} Gb/s; on other hosts, {usual_gbit_s:g}"
    )
    fix = port_fix(host, port)
    return Finding(Cause.LINK_SPEED_DRIFT, "warn", [host.name], summary, fix=fix, subject=port.name)


def _dead_port(host: Host, port: RdmaPort, *, leave_out: bool) -> Finding:
    cause, fix = Cause.RDMA_PORT_DOWN, port_fix(host, port)
    summary = f"{describe_port(port)} is {port.state}; on other hosts it is active"
    if port.active:
        cause, fix = Cause.ROCE_GID, _address_fix(host, port)
        summary = f"{describe_port(port)} has no RoCE v2 address; on other hosts it has one"
    evidence = [] if leave_out else ["the plan does without this rail, on every host"]
    left_out = [host.name] if leave_out else []
    return Finding(cause, "fail", [host.name], summary, evidence, fix, None, left_out, port.name)


def _too_few_ports(host: Host, total_gbit_s: float, model: list[RdmaPort]) -> Finding:
    ports, names = own_ports(host.known), [host.name]
    absent = [port for port in model if rail_id(port) not in map(rail_id, ports)]
    evidence = [f"other hosts have {describe_port(port)}, and this one does not" for port in absent]
    if len(absent) == len(model):  # it is another kind of machine
        evidence = [f"{describe_port(port)} is {port.state}" for port in ports if not port.active]
    usual_gbit_s = sum(port.rate_gbit_s for port in model)
    summary = f"its rails add up to {total_gbit_s:g} Gb/s; other hosts', to {usual_gbit_s:g}"
    fix = f"Look for a missing NIC or driver: {on_host(host, 'ibv_devinfo; lspci')}"
    if not total_gbit_s:
        absence = Finding(Cause.RDMA_UNAVAILABLE, "warn", names, summary, evidence[:4], fix)
        return without_addresses(host) or absence
    left_out = names if 0 < len(absent) < len(model) else []
    return Finding(Cause.RDMA_PORT_DOWN, "fail", names, summary, evidence[:4], fix, None, left_out)
