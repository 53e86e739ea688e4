"""A command's output as it happens: a progress bar on a terminal, plain lines in a pipe."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from rich.console import Console
from rich.text import Text

from gpucheck.model.findings import Finding
from gpucheck.model.report import Report
from gpucheck.model.sweep import Row
from gpucheck.render import rows, summary
from gpucheck.render.summary import line

if TYPE_CHECKING:
    from gpucheck.render.bar import Bar


class Terminal:
    def __init__(self, *, to_stderr: bool, show_launch: bool) -> None:
        self._status = Console(stderr=True, soft_wrap=True)
        self._out = self._status if to_stderr else Console(soft_wrap=True)
        self._show_launch = show_launch
        self._shown: list[Finding] = []
        self._rows_shown = 0
        self._bar: Bar | None = None
        if self._status.is_interactive:
            from gpucheck.render.bar import Bar as _Bar

            self._bar = _Bar(self._status)

    def stage(self, stage: str) -> None:
        if self._bar:
            self._bar.describe(stage)
        else:
            self._status.print(line(f"gpucheck: {stage}"))

    def planned(self, report: Report) -> None:
        self._print(summary.host_lines(report.hosts))
        self._print_new_findings(report)
        if plan := report.plan:
            self._print(summary.plan_lines(plan))
            if report.nccl_tests_command:
                self._print(summary.nccl_tests_lines(plan, report.nccl_tests_command))
            if self._show_launch and report.launch:
                self._print(summary.launch_lines(plan, report.launch))
        if self._bar and report.sweep:
            self._bar.expect(len(report.sweep.sizes_bytes()))

    def row(self, row: Row) -> None:
        header = [line(text.rstrip(), "bold") for text in rows.HEADER if not self._rows_shown]
        self._rows_shown += 1
        is_wrong = row.out_of_place.wrong or row.in_place.wrong
        self._print([*header, line(rows.format_row(row), "red" if is_wrong else "")], gap=False)
        if self._bar:
            self._bar.advance(row.collective)

    def output(self, text: str) -> None:
        # The user asked for NCCL's log; the rest is shown only as evidence of a failure.
        if "NCCL " in text:
            self._status.print(line(text))

    def close(self) -> None:
        if self._bar:
            self._bar.stop()
            self._bar = None

    def finish(self, report: Report) -> None:
        if self._rows_shown:
            self._out.print()
        self._print_new_findings(report)
        self._print([summary.verdict_line(report)], gap=False)

    def _print_new_findings(self, report: Report) -> None:
        shown = set(map(id, self._shown))
        new = [finding for finding in report.findings if id(finding) not in shown]
        self._shown += new
        self._print(summary.finding_lines(new))

    def _print(self, lines: Iterable[Text], *, gap: bool = True) -> None:
        if block := list(lines):
            # Through the bar's console where both are on the terminal, so that it stays below.
            console = self._status if self._bar and self._out.is_terminal else self._out
            console.print(Text("\n").join(block + [Text()] * gap))
