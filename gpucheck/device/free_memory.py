"""How much host memory this process may still take."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

from gpucheck.model.units import KIB

# By the controllers named in /proc/self/cgroup: the mount, the limit, and what cannot be evicted.
_CGROUP_FILES = {
    "": ("/sys/fs/cgroup", "memory.max", "anon"),
    "memory": ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", "total_rss"),
}


def free_host_bytes() -> int:
    """Give the free memory, within the limit of a container or a scheduler's job."""
    available_kib = _field(Path("/proc/meminfo"), "MemAvailable:")
    return min([available_kib * KIB, *_cgroup_room_bytes()])


def _cgroup_room_bytes() -> Iterator[int]:
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, cgroup = line.split(":", 2)
        if controllers in _CGROUP_FILES:
            mount, limit, used = _CGROUP_FILES[controllers]
            for group in (Path(cgroup), *Path(cgroup).parents):
                folder = Path(f"{mount}{group}")
                with contextlib.suppress(OSError, ValueError):  # no limit at this level
                    yield int((folder / limit).read_text()) - _field(folder / "memory.stat", used)


def _field(path: Path, name: str) -> int:
    match = re.search(rf"^{name}\s+(\d+)", path.read_text(), re.MULTILINE)
    return int(match[1]) if match else 0
