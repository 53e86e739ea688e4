"""The stage that times TCP between pairs of hosts, on every network that works."""

from functools import partial

from gpucheck.checks.network.speeds import check_slow_networks, slow_links, slow_on_network
from gpucheck.model.findings import Finding
from gpucheck.model.network import Network
from gpucheck.planner.paths import Pair, working_hosts
from gpucheck.planner.search import Outcome, find_culprits, run_searches
from gpucheck.runtime.launcher.cluster import Cluster
from gpucheck.stages.survey import Survey

_LEAST_PAIRINGS = 7  # every pair, up to eight hosts


def time_networks(cluster: Cluster, networks: list[Network], slow_ratio: float) -> list[Finding]:
    working = [network for network in networks if working_hosts(network)]
    if not working:
        return []
    findings = []
    survey = Survey(cluster, working)
    with survey.listening("timing the network"):
        for network in working:
            names = working_hosts(network)
            pairings = max(_LEAST_PAIRINGS, 2 * len(names).bit_length())
            search = find_culprits(names, slow_ratio=slow_ratio, pairings=pairings)
            (verdict,) = run_searches([search], partial(_time_pairs, survey, network))
            for name, slowness in verdict.slow.items():
                findings.append(slow_on_network(cluster.by_name[name], network, slowness))
            findings += slow_links(f"TCP on {network.name}", verdict.slow_pairs, "Gb/s")
    return findings + list(check_slow_networks(working, slow_ratio))


def _time_pairs(survey: Survey, network: Network, pairs: list[Pair]) -> list[Outcome]:
    hops = survey.time_hops(network, pairs) + survey.time_hops(network, [(b, a) for a, b in pairs])
    network.hops += hops
    received = {hop.target: hop.link_gbit_s for hop in hops}
    return [
        Outcome(True, min(received[a], received[b]))
        if a in received and b in received
        else Outcome(False)
        for a, b in pairs
    ]
