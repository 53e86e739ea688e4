"""Sets of CPUs, in the kernel's notation: 0-3,8."""

from collections.abc import Iterable
from itertools import groupby


def parse_cpus(text: str) -> set[int]:
    spans = (span.partition("-") for span in text.split(",") if span)
    return {cpu for first, _, last in spans for cpu in range(int(first), int(last or first) + 1)}


def format_cpus(cpus: Iterable[int]) -> str:
    runs = groupby(enumerate(sorted(cpus)), key=lambda pair: pair[1] - pair[0])
    spans = ([cpu for _, cpu in run] for _, run in runs)
    return ",".join(f"{span[0]}-{span[-1]}" if span[1:] else str(span[0]) for span in spans)
