"""Markdown, for a merge request or GitHub's step summary."""

import re
from collections.abc import Iterator

from gpucheck.model.report import Report
from gpucheck.render import summary
from gpucheck.render.folding import fold_findings
from gpucheck.render.measured import measured_lines
from gpucheck.render.performance import performance_lines
from gpucheck.render.text import printable
from gpucheck.render.verdict import verdict

_MOST_FINDINGS = 200  # GitHub refuses a summary of over 1 MiB
_MARKUP = re.compile(r"[\\`*_\[\]<>&|~$@#!]|(?<=\w):(?=[\w/])|(?<=www)\.")


def to_markdown(report: Report) -> str:
    return "\n\n".join(_blocks(report)) + "\n"


def _blocks(report: Report) -> Iterator[str]:
    yield f"## gpucheck {_text(report.command)}"
    yield f"**{_text(verdict(report))}**"
    folded = fold_findings(report.findings)
    for group in folded[:_MOST_FINDINGS]:
        yield f"**{group.status.upper()}** `{group.first.id}` {_text(group.headline)}"
        if group.details:
            yield _verbatim(group.details)
    if len(folded) > _MOST_FINDINGS:
        yield f"{len(folded) - _MOST_FINDINGS} more findings are in the JSON report."
    lines = [line.plain for line in summary.host_lines(report)]
    lines += [line.plain for line in summary.plan_lines(report)]
    lines += measured_lines(report)
    lines += performance_lines(report)
    if lines:
        yield _verbatim(lines)


def _text(outside: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", printable(outside))


def _verbatim(lines: list[str]) -> str:
    text = "\n".join(map(printable, lines))
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}text\n{text}\n{fence}"
