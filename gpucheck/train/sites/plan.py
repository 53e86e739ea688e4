"""A plan with one rank for each named site, on the host that holds its rows."""

from collections import Counter
from collections.abc import Iterable, Mapping
from itertools import cycle, islice

from msgspec.structs import replace

from gpucheck.inputs.hostfile import parse_host_list
from gpucheck.model.facts import Host
from gpucheck.model.hostfile import HostEntry
from gpucheck.model.plan import Plan


def entries_for(sites: Mapping[str, str], listed: list[HostEntry] | None) -> list[HostEntry]:
    """The hosts to probe. A listed host that is surely no site's is not one of them."""
    wanted = {entry.label: entry for text in sites.values() for entry in parse_host_list(text)}
    if listed is None:
        return list(wanted.values())
    kept = [entry for entry in listed if entry.label in wanted]
    return kept if len(kept) == len(wanted) else listed


def hosts_of(sites: Mapping[str, str], hosts: Iterable[Host]) -> dict[str, str | None]:
    """The name of each site's host, which the config may give as listed or by its hostname."""
    names: dict[str, str] = {}
    for host in hosts:
        names |= dict.fromkeys((own.lower() for own in (host.name, *host.aliases)), host.name)
    names |= {host.label.lower(): host.name for host in hosts}
    return {site: names.get(parse_host_list(text)[0].label.lower()) for site, text in sites.items()}


def with_sites(plan: Plan, homes: Mapping[str, str | None], failed: Counter[str]) -> Plan | None:
    """Sites share a GPU where the host has too few. `failed` counts ranks on CPUs."""
    counts = Counter(homes.values())
    members = [
        replace(own, ranks=counts[own.name], gpus=list(islice(cycle(own.gpus), counts[own.name])))
        for own in plan.hosts
        if counts[own.name] and not failed[own.name]
    ]
    if not members:
        return None
    has_own_gpus = all(len(set(own.gpus)) == own.ranks for own in members)
    return replace(
        plan,
        backend=plan.backend if has_own_gpus else "mpi",
        hosts=members,
        ranks=sum(own.ranks for own in members),
        uniform_gpus=min(len(set(own.gpus)) for own in members),
    )


def site_names(plan: Plan, homes: Mapping[str, str | None]) -> list[str]:
    """In rank order."""
    if not homes:
        return [str(rank) for rank in range(plan.ranks)]
    return [site for own in plan.hosts for site, home in homes.items() if home == own.name]
