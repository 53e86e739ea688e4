"""The cores that each rank runs on."""

from collections import Counter

from gpucheck.model.cpus import parse_cpus
from gpucheck.model.facts import Gpu, HostFacts
from gpucheck.planner.topology import numa_node_of

_LEAST_SHARE = 0.5


def bind_near_gpus(facts: HostFacts, rank_gpus: list[Gpu]) -> dict[str, str]:
    """Give each GPU, by UUID, the job's CPUs on its NUMA node. Linux then takes memory there too.

    A GPU is left unbound if its ranks would get under half of their share of the job's CPUs, as
    when a scheduler has given the job cores on the other socket.
    """
    if len(facts.numa_cpus) < 2 or not rank_gpus:
        return {}
    nodes = [numa_node_of(facts, gpu.pci) for gpu in rank_gpus]
    share = facts.cpu_count / max(len(rank_gpus), len(facts.gpus))
    roomy = {
        node: cpus
        for node, ranks in Counter(nodes).items()
        if node is not None
        and (cpus := facts.numa_cpus.get(node, ""))
        and len(parse_cpus(cpus)) >= ranks * _LEAST_SHARE * share
    }
    placed = zip(rank_gpus, nodes, strict=True)
    return {gpu.uuid or gpu.label: roomy[node] for gpu, node in placed if node in roomy}
