"""Workflow commands, which GitHub Actions turns into annotations."""

from collections import Counter
from collections.abc import Iterator

from gpucheck.model.report import Report
from gpucheck.render.folding import fold_findings
from gpucheck.render.text import printable

_KINDS = {"fail": "error", "unknown": "error", "warn": "warning", "ignored": "notice"}
_SHOWN_OF_A_KIND = 10  # GitHub drops the rest


def annotations(report: Report) -> Iterator[str]:
    counts: Counter[str] = Counter()
    for group in fold_findings(report.findings):
        if (kind := _KINDS.get(group.status)) and counts[kind] < _SHOWN_OF_A_KIND:
            counts[kind] += 1
            lines = (printable(x).replace("%", "%25") for x in [group.headline, *group.details])
            yield f"::{kind} title=gpucheck {group.first.id}::{'%0A'.join(lines)}"
