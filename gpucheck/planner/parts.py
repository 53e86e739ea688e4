"""Makes plans for some of another plan's hosts or GPUs, for the search for a culprit."""

from collections.abc import Iterable
from typing import NamedTuple

from msgspec.structs import replace

from gpucheck.model.plan import HostPlan, Plan


class Member(NamedTuple):
    host: str
    gpu: str | None = None  # a UUID; None: the whole host


class Parts:
    def __init__(self, whole: Plan) -> None:
        self._whole = whole
        self._hosts = {host.name: host for host in whole.hosts}

    def hosts(self) -> list[Member]:
        return list(map(Member, self._hosts))

    def gpus(self, host: str) -> list[Member]:
        is_on_gpus = self._whole.backend == "nccl"
        return [Member(host, uuid) for uuid in self._hosts[host].gpus if is_on_gpus]

    def plan(self, members: Iterable[Member]) -> Plan:
        """Plan for these members. The environment is kept, as each rank finds its GPU by UUID."""
        chosen: dict[str, HostPlan] = {}
        for name, gpu in members:
            host = self._hosts[name]
            if gpu:
                gpus = [*chosen[name].gpus, gpu] if name in chosen else [gpu]
                host = replace(host, ranks=len(gpus), gpus=gpus)
            chosen[name] = host
        hosts = list(chosen.values())
        return replace(self._whole, hosts=hosts, ranks=sum(host.ranks for host in hosts))


def with_env(plan: Plan, env: dict[str, str]) -> Plan:
    return replace(plan, hosts=[replace(host, env=host.env | env) for host in plan.hosts])
