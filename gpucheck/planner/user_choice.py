"""The NICs that --interface or NCCL_SOCKET_IFNAME select on each host."""

from ipaddress import ip_network

from gpucheck.model.facts import Host, Nic
from gpucheck.model.network import InterfaceChoice, Network
from gpucheck.planner.candidates import as_network, preferred_nic, primary, selectable_nics


def chosen_nics(choice: InterfaceChoice, hosts: list[Host]) -> dict[str, list[Nic]]:
    """Give each host's NICs with their IPv4 addresses, or with IPv6 if that suits more hosts."""
    both = ({host.name: _nics_of(choice, host, version) for host in hosts} for version in (4, 6))
    return max(both, key=lambda nics_by_host: sum(map(bool, nics_by_host.values())))


def _nics_of(choice: InterfaceChoice, host: Host, ip_version: int) -> list[Nic]:
    nics = selectable_nics(host.known, ip_version)
    if choice.source == "--interface" and "/" in choice.value:
        subnet = ip_network(choice.value, strict=False)
        inside = [nic for nic in nics if primary(nic).ip in subnet]
        return [preferred_nic(host, inside)] if inside else []
    exact = choice.source == "--interface"
    return [nic for nic in nics if nccl_selects(choice.value, nic.name, exact=exact)]


def nccl_selects(setting: str, name: str, *, exact: bool = False) -> bool:
    """Match a NIC or a port as NCCL does: an optional ^, an optional =, then names[:port]."""
    listed = setting.removeprefix("^")
    exact = exact or listed.startswith("=")
    device, _, port = name.partition(":")
    is_listed = any(
        (device == wanted if exact else device.startswith(wanted))
        and (not port or not ports or port == ports[0])
        for wanted, *ports in (entry.split(":") for entry in listed.removeprefix("=").split(","))
        if wanted
    )
    return is_listed != setting.startswith("^")


def chosen_networks(nics_by_host: dict[str, list[Nic]]) -> list[Network]:
    """Give networks that together cover every chosen NIC, since NCCL may listen on any of them."""
    ordered = {name: sorted(nics, key=primary) for name, nics in nics_by_host.items()}
    return [
        as_network({name: nics[min(position, len(nics) - 1)] for name, nics in ordered.items()})
        for position in range(max(map(len, ordered.values())))
    ]
