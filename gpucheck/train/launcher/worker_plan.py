"""A training plan: worker_ips' processes on each GPU, less the ranks that have failed."""

from collections import Counter
from collections.abc import Mapping

from msgspec.structs import replace

from gpucheck.model.facts import Host
from gpucheck.model.plan import HostPlan, Plan
from gpucheck.planner.devices import visibility


def with_workers(
    plan: Plan, hosts: Mapping[str, Host], processes: dict[str, list[int]], failed: Counter[str]
) -> Plan | None:
    """`processes` is by label. `failed` counts ranks on CPUs, which have no UUID."""
    shaped = (
        _shape(own, hosts[own.name], processes.get(hosts[own.name].label), failed[own.name])
        for own in plan.hosts
    )
    members = [own for own in shaped if own.ranks > 0]
    if not members:
        return None
    uniform_gpus = min(len(set(own.gpus)) for own in members)
    return replace(
        plan, hosts=members, ranks=sum(own.ranks for own in members), uniform_gpus=uniform_gpus
    )


def device_numbers(plan: Plan) -> list[int]:
    """For each rank. Ranks that share a GPU share a number, and stand or fall together."""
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
