"""Gives NCCL's network plugin the site's libfabric and UCX, beside the embedded MPI's own.

The loader would hand the plugin the MPI's, which have the same names and know no fast network.
But it looks for each symbol in globally loaded libraries first, and MPI's are loaded locally.
"""

import contextlib
import ctypes
import os
import re
from collections.abc import Iterator
from pathlib import Path

from gpucheck.runtime.protocol.messages import Job


@contextlib.contextmanager
def around_mpi_start(job: Job) -> Iterator[None]:
    # Versions are checked against the first library of a name to load, so that must be the newer.
    if job.wheel_library:
        wheels = Path(job.wheel_library).with_name("openmpi")
        for library in map(Path, job.site_libraries):
            if _libfabric_abi(library) > _libfabric_abi(wheels / library.name):
                _load(str(library), os.RTLD_LOCAL)
    yield
    for path in job.site_libraries:
        _load(path, os.RTLD_GLOBAL)


def _load(path: str, scope: int) -> None:
    """Load lazily, which ctypes cannot, as two of UCX's libraries call each other.

    If this fails, NCCL falls back to sockets, and that is reported.
    """
    ctypes.CDLL(None).dlopen(os.fsencode(path), os.RTLD_LAZY | scope)


def _libfabric_abi(library: Path) -> int:
    if not library.name.startswith("libfabric"):
        return 0
    return max(map(int, re.findall(rb"\0FABRIC_1\.(\d+)(?=\0)", library.read_bytes())), default=0)
