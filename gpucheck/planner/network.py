"""The choice among tested networks."""

from statistics import median

from gpucheck.model.facts import Host
from gpucheck.model.network import Network
from gpucheck.planner.candidates import holds
from gpucheck.planner.paths import working_hosts

_CLEARLY_FASTER = 2.0


def contenders(networks: list[Network], host_count: int) -> list[Network]:
    """Networks that work for most hosts or, failing that, for as many as any does."""
    sizes = [len(working_hosts(network)) for network in networks]
    needed = max(2, min(host_count // 2 + 1, max(sizes, default=0)))
    return [network for network, size in zip(networks, sizes, strict=True) if size >= needed]


def choose_network(networks: list[Network], hosts: list[Host]) -> Network | None:
    """Of the networks that no other clearly beats: most hosts, then the hostfile's own."""
    viable = contenders(networks, len(hosts))
    fast = [one for one in viable if not any(_clearly_faster(other, one) for other in viable)]
    return max(fast, key=lambda one: (len(working_hosts(one)), listed_on(one, hosts)), default=None)


def listed_on(network: Network, hosts: list[Host]) -> int:
    """How many hosts were listed by an address on this network."""
    return sum(
        holds(nic, host.listed_address)
        for host in hosts
        if host.name in network.endpoints
        for nic in host.known.nics
        if nic.name == network.endpoints[host.name].interface
    )


def _clearly_faster(one: Network, other: Network) -> bool:
    """A collective moves at its slowest hop. Noise only slows a trial, so `other` gets its best."""
    if not one.speeds_gbit_s or not other.speeds_gbit_s:
        return False
    usual = min(map(median, one.speeds_gbit_s.values()))
    return usual > _CLEARLY_FASTER * min(map(max, other.speeds_gbit_s.values()))
