"""Writing a report to the files that were asked for, and to GitHub when run there."""

import os
import pkgutil
from pathlib import Path
from typing import Any

import click

from gpucheck.cli.output_options import FORMATS
from gpucheck.inputs.files import is_writable, why_unwritable, write_atomically
from gpucheck.model.errors import InputError
from gpucheck.model.report import Report
from gpucheck.render.github import annotations
from gpucheck.render.markdown import to_markdown


class Outputs:
    def __init__(self, flags: dict[str, Any], inputs: list[str | None]) -> None:
        """This removes the formats' flags from `flags`. No output may overwrite one of `inputs`."""
        self._paths: dict[str, str] = {}
        self._mistakes: list[str] = []
        self._keep_stdout_clean = flags["as_json"]
        taken = {os.path.realpath(path) for path in inputs if path}
        for name in FORMATS:
            if (path := flags.pop(name)) is None:
                continue
            if not is_writable(path):
                self._mistakes.append(f"--{name} {path}: a file cannot be written there")
            elif (real := os.path.realpath(path)) in taken and not path.startswith("/dev/"):
                self._mistakes.append(f"--{name} {path}: this command already uses that file")
            else:
                self._paths[name] = path
                taken.add(real)

    def refuse_mistakes(self) -> None:
        """Call this before the run, so that a slip in a path does not cost the results."""
        if self._mistakes:
            raise InputError(*self._mistakes)

    def write(self, report: Report) -> list[str]:
        """Write the files, and give each one that could not be written, with why."""
        failures = []
        for name, path in self._paths.items():
            # Loaded by name, so that only the libraries in use are imported.
            render = pkgutil.resolve_name(f"gpucheck.render.{name}:to_{name}")
            try:
                write_atomically(path, render(report))
            except OSError as error:
                failures.append(f"--{name} {path}: {why_unwritable(error)}")
        if os.environ.get("GITHUB_ACTIONS") == "true":
            self._tell_github(report)
        return failures

    def _tell_github(self, report: Report) -> None:
        for command in annotations(report):
            click.echo(command, err=self._keep_stdout_clean)
        if path := os.environ.get("GITHUB_STEP_SUMMARY"):
            try:
                with Path(path).open("a", encoding="utf-8") as summary:
                    summary.write(to_markdown(report))
            except OSError as error:  # a container may lack the runner's folder
                click.echo(f"gpucheck: no step summary: {error.strerror}", err=True)
