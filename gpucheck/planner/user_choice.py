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
    setting = choice.value or site_choice(host)
    return [nic for nic in nics if nccl_selects(setting, nic.name, exact=exact)]


def nccl_selects(setting: str, name: str, *, exact: bool = False) -> bool:
    """Match a NIC or a port as NCCL does: an optional ^, an optional =, then a list."""
    entry = matching_entry(setting.removeprefix("^"), name, exact=exact)
    return bool(entry) != setting.startswith("^")


def matching_entry(listed: str, name: str, *, exact: bool = False) -> list[str] | None:
    """Give the fields of the first NAME[:PORT[:RAIL[:PLANE]]] that matches. Any may be empty."""
    exact = exact or listed.startswith("=")
    device, _, port = name.partition(":")
    for entry in listed.removeprefix("=").split(","):
        wanted, *numbers = fields = entry.split(":")
        is_device = device == wanted if exact else device.startswith(wanted)
        if wanted and is_device and (not port or numbers[:1] in ([], [""], [port])):
            return fields
    return None


def site_choice(host: Host) -> str:
    """Give the NICs that the host's own nccl.conf or environment names, if it names any."""
    setting = host.known.nccl_setting("NCCL_SOCKET_IFNAME")
    return setting if len(setting) > 1 else ""  # NCCL reads a shorter one as unset


def chosen_networks(nics_by_host: dict[str, list[Nic]]) -> list[Network]:
    """Give networks that together cover every chosen NIC, since NCCL may listen on any of them."""
    ordered = {name: sorted(nics, key=primary) for name, nics in nics_by_host.items()}
    return [
        as_network({name: nics[min(position, len(nics) - 1)] for name, nics in ordered.items()})
        for position in range(max(map(len, ordered.values())))
    ]
