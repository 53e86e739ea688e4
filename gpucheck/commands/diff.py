"""gpucheck diff."""

import os

from gpucheck.checks.changes.reports import compare_reports
from gpucheck.inputs.files import read_report
from gpucheck.inputs.options import StrPath
from gpucheck.model.errors import InputError
from gpucheck.model.report import EXIT_FAILED, EXIT_INTERRUPTED, EXIT_PASSED, Report


def diff(old: Report | StrPath, new: Report | StrPath) -> Report:
    """Say what changed between two reports, or the files that --json saved."""
    changes = list(compare_reports(_comparable(old), _comparable(new)))
    is_worse = any(change.is_problem for change in changes)
    return Report(command="diff").concluded(EXIT_FAILED if is_worse else EXIT_PASSED, changes)


def _comparable(given: Report | StrPath) -> Report:
    report = given if isinstance(given, Report) else read_report(os.fspath(given))
    name = "a report" if isinstance(given, Report) else os.fspath(given)
    if not report.hosts:
        raise InputError(f"{name} describes no host; save one with `gpucheck probe --json`")
    if report.exit_code == EXIT_INTERRUPTED:
        raise InputError(f"{name} is of a run that was interrupted, so it is incomplete")
    return report
