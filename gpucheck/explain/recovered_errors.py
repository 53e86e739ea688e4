"""Tells whether the job went on after an alarming line. If so, that line did not end it."""

import re
from collections import defaultdict
from pathlib import PurePath

from gpucheck.explain.scanner import Sighting
from gpucheck.model.causes import Cause

HARDWARE = {
    *(Cause.GPU_LOST, Cause.GPU_ECC, Cause.NVLINK_ERROR, Cause.FABRIC_MANAGER),
    *(Cause.DRIVER_MISMATCH, Cause.HOST_LOST),
}
_NEVER_SURVIVED = {*HARDWARE, Cause.MPI_MISMATCH}  # ranks that never met still finish
_WARNING = re.compile(r"Warning|WARNING|warnings\.warn|\[W[ \d]|\bW\d{4} |: [WI] ")
_AT_TEARDOWN = re.compile(r"NCCL WARN|TCPStore")


class Recoveries:
    """The alarming lines that the job recovered from."""

    def __init__(self, sightings: list[Sighting]) -> None:
        self._last: defaultdict[tuple[str, str], int] = defaultdict(int)
        for line in sightings:
            key = line.file, line.signature.name
            self._last[key] = max(self._last[key], line.last_number)
        # A job's .err has no progress of its own, and its .out says how it ended.
        self._finished_stems = {_stem(file) for file, name in self._last if name == "success"}
        self._was_ended = any(line.signature.role in ("symptom", "aftermath") for line in sightings)

    def includes(self, line: Sighting) -> bool:
        role = line.signature.role
        if role in ("fact", "noise", "symptom", "aftermath"):
            return False
        if role in ("doubt", "harmless", "clue"):
            return self._went_on(line) or (
                self._last[line.file, "success"] > 0 and bool(_AT_TEARDOWN.search(line.text))
            )
        if line.signature.cause in _NEVER_SURVIVED:
            return False
        if _WARNING.search(line.text):
            return self._went_on(line)
        # Not mere progress: a buffered stdout is written after the error that ends the process.
        return not self._was_ended and self._last[line.file, "success"] > line.last_number

    def _went_on(self, line: Sighting) -> bool:
        signs = ["success", "progress", "milestone", *["init-done"] * ("NCCL INFO" in line.text)]
        if latest := max(self._last[line.file, name] for name in signs):
            return latest > line.last_number
        return _stem(line.file) in self._finished_stems


def _stem(file: str) -> PurePath:
    path = PurePath(file)
    return path.with_suffix("") if path.suffix in (".out", ".err") else path
