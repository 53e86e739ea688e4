"""Helps to compare hosts and GPUs that should be alike."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, TypeVar

from gpucheck.model import nvml
from gpucheck.model.facts import Gpu, Host
from gpucheck.planner.devices import visibility

T = TypeVar("T")
Card = tuple[Host, Gpu]


def usual(values: Iterable[T]) -> T:
    """Give the commonest value, or in a tie the greatest."""
    counts: Counter[Any] = Counter(values)
    commonest: T = max(counts, key=lambda value: (counts[value], value))
    return commonest


def cards(hosts: Iterable[Host]) -> Iterator[Card]:
    """Give the GPUs that open and that this job may see."""
    for host in hosts:
        yield from ((host, g) for g in visibility(host.known).gpus if not nvml.is_unopenable(g))


def grouped(things: Iterable[T], kind: Callable[[T], Hashable]) -> list[list[T]]:
    groups = defaultdict(list)
    for thing in things:
        groups[kind(thing)].append(thing)
    return list(groups.values())
