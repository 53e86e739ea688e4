"""Writing the files of `probe --export`."""

from pathlib import Path

from gpucheck.inputs.files import write_atomically
from gpucheck.model.errors import InputError
from gpucheck.model.report import Report
from gpucheck.render.export import FILES, HEADING, exported_files
from gpucheck.render.terminal import Terminal


def export_folder(export: str, hostfile: str | None) -> Path:
    """Make the folder, and refuse one in which a file of the user's would be overwritten."""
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


def write_export(report: Report, folder: Path, terminal: Terminal) -> Report:
    files = exported_files(report.plan, report.hosts) if report.plan else {}
    try:
        for name in FILES:
            if name in files:
                write_atomically(str(folder / name), files[name])
            else:  # or an earlier plan would stand for this one
                (folder / name).unlink(missing_ok=True)
    except OSError as error:
        return report.with_unwritten([f"--export {folder}: {error.strerror}"])
    terminal.note(f"wrote {', '.join(files) or 'nothing, as there is no plan,'} to {folder}")
    return report
