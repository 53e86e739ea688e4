"""gpucheck explain."""

import os
from collections.abc import Iterable

from gpucheck.explain import verdict
from gpucheck.inputs.logs import scan_logs
from gpucheck.model.findings import overall_status
from gpucheck.model.report import Report, exit_code_for


def explain(logs: str | os.PathLike[str] | Iterable[str | os.PathLike[str]]) -> Report:
    """Find the root cause in one job's logs. Each is a file, a .gz file or a folder."""
    paths = [logs] if isinstance(logs, str | os.PathLike) else logs
    scanner, unread = scan_logs([os.fspath(path) for path in paths])
    findings = verdict.explain(scanner) + unread
    report = Report(command="explain", findings=findings)
    return report.concluded(exit_code_for(overall_status(findings)))
