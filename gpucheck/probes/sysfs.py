"""Reads the kernel's one-value files, which may be absent or, on a link that is down, fail."""

from pathlib import Path


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8", errors="replace").strip()
    except OSError:
        return ""


def read_number(path: Path) -> int | None:
    text = read_text(path)
    return int(text) if text.isdigit() else None


def link_name(path: Path) -> str | None:
    """Give the last part of what a link points to, such as a driver's name."""
    return path.readlink().name if path.is_symlink() else None
