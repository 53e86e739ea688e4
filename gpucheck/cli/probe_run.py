"""From probe's flags to its files and its exit code."""

from pathlib import Path
from typing import Any

from gpucheck.cli.running import run
from gpucheck.commands import public
from gpucheck.inputs.files import write_atomically
from gpucheck.model.causes import Cause
from gpucheck.model.errors import InputError
from gpucheck.model.findings import Finding
from gpucheck.model.report import EXIT_BAD_INPUT, Report
from gpucheck.render.export import FILES, HEADING, exported_files
from gpucheck.render.terminal import Terminal


def run_probe(flags: dict[str, Any]) -> int:
    export = flags.pop("export")

    def command(terminal: Terminal) -> Report:
        folder = None if export is None else _export_folder(export, flags["hostfile"])
        report = public.probe(_progress=terminal, **flags)
        if folder:
            _export(report, folder, terminal)
        return report

    return run(command, flags, Terminal)


def _export_folder(export: str, hostfile: str | None) -> Path:
    folder = Path(export)
    if hostfile and Path(hostfile).resolve() in {(folder / name).resolve() for name in FILES}:
        raise InputError(f"--export {export} would overwrite {hostfile}; give another folder")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        script = folder / "env.sh"
        is_ours = script.exists() and script.read_bytes().startswith(HEADING.encode())
        if not is_ours and (theirs := [name for name in FILES if (folder / name).exists()]):
            raise InputError(f"--export {export} would overwrite your {theirs[0]}")
    except OSError as error:
        raise InputError(f"--export {export}: {error.strerror}") from None
    return folder


def _export(report: Report, folder: Path, terminal: Terminal) -> None:
    files = exported_files(report.plan, report.hosts) if report.plan else {}
    try:
        for name in FILES:
            if name in files:
                write_atomically(str(folder / name), files[name])
            else:  # or an earlier plan would stand for this one
                (folder / name).unlink(missing_ok=True)
    except OSError as error:
        summary = f"--export {folder}: {error.strerror}"
        report.findings.append(Finding(Cause.BAD_INPUT, "fail", [], summary))
        report.conclude(report.exit_code or EXIT_BAD_INPUT)
    else:
        terminal.note(f"wrote {', '.join(files) or 'nothing, as there is no plan,'} to {folder}")
