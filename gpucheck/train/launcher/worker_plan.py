"""Fits a plan to the processes that worker_ips asks for, less the ranks that have failed."""

from collections import Counter
from collections.abc import Mapping

from msgspec.structs import replace

from gpucheck.model.facts import Host
from gpucheck.model.plan import HostPlan, Plan
from gpucheck.planner.devices import visibility


def with_workers(
    plan: Plan, hosts: Mapping[str, Host], processes: dict[str, list[int]], failed: Counter[str]
) -> Plan | None:
    """`processes` is by host label. `failed` counts each host's failed ranks on CPUs."""
    shaped = (
        _shape(host, hosts[host.name], processes.get(hosts[host.name].label), failed[host.name])
        for host in plan.hosts
    )
    members = [host for host in shaped if host.ranks > 0]
    if not members:
        return None
    uniform_gpus = min(len(set(host.gpus)) for host in members)
    return replace(
        plan, hosts=members, ranks=sum(host.ranks for host in members), uniform_gpus=uniform_gpus
    )


def device_numbers(plan: Plan) -> list[int]:
    """Number each rank's device. Ranks that share a GPU get the same number."""
    numbers: dict[object, int] = {}
    keys = ((host.name, gpu or rank) for rank, (host, gpu) in enumerate(plan.placements()))
    return [numbers.setdefault(key, len(numbers)) for key in keys]


def _shape(planned: HostPlan, host: Host, counts: list[int] | None, failed: int) -> HostPlan:
    if not planned.gpus:
        return replace(planned, ranks=(sum(counts) if counts else planned.ranks) - failed)
    if not counts:
        return planned
    by_position = zip(visibility(host.known).gpus, counts, strict=False)
    gpus = [
        str(gpu.uuid)
        for gpu, count in by_position
        if gpu.uuid in planned.gpus
        for _ in range(count)
    ]
    return replace(planned, ranks=len(gpus), gpus=gpus)
