"""The NICs that --interface or NCCL_SOCKET_IFNAME select on each host."""

from ipaddress import IPv4Network

from gpucheck.model.facts import Host, Nic
from gpucheck.model.network import InterfaceChoice, Network
from gpucheck.planner.candidates import as_network, preferred_nic, primary, selectable_nics


def chosen_nics(choice: InterfaceChoice, host: Host) -> list[Nic]:
    nics = selectable_nics(host.known)
    if choice.source == "--interface" and "/" in choice.value:
        subnet = IPv4Network(choice.value, strict=False)
        inside = [nic for nic in nics if primary(nic).ip in subnet]
        return [preferred_nic(host, inside)] if inside else []

    # NCCL's grammar: an optional ^, an optional =, then names or prefixes.
    excluding = choice.value.startswith("^")
    listed = choice.value.removeprefix("^")
    exact = listed.startswith("=") or choice.source == "--interface"
    names = tuple(entry.partition(":")[0] for entry in listed.removeprefix("=").split(",") if entry)
    return [
        nic
        for nic in nics
        if (nic.name in names if exact else nic.name.startswith(names)) != excluding
    ]


def chosen_networks(nics_by_host: dict[str, list[Nic]]) -> list[Network]:
    """Networks that together cover every chosen NIC, since NCCL may listen on any of them."""
    ordered = {name: sorted(nics, key=primary) for name, nics in nics_by_host.items()}
    return [
        as_network({name: nics[min(position, len(nics) - 1)] for name, nics in ordered.items()})
        for position in range(max(map(len, ordered.values())))
    ]
