"""Identifies this build of gpucheck. Each host runs this before its agent, so it imports little."""

import os
import zlib

import gpucheck

_known: list[str] = []


def build_id() -> str:
    """Give the version and a digest of the source, since git installs share a version."""
    if not _known:
        digest = 0
        for folder, subfolders, files in os.walk(gpucheck.__path__[0]):
            subfolders[:] = sorted(set(subfolders) - {"__pycache__"})
            for name in sorted(name for name in files if name.endswith(".py")):
                with open(f"{folder}/{name}", "rb") as file:  # noqa: PTH123
                    digest = zlib.crc32(file.read(), digest)
        _known.append(f"{gpucheck.__version__}+{digest:08x}")
    return _known[0]


if __name__ == "__main__":
    print(build_id())
