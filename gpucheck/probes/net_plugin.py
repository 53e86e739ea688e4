"""NCCL's network plugin, and the site's libraries that it needs."""

import os
import re
import subprocess
import sys

from gpucheck.model.facts import NetPlugin

# The embedded MPI has libraries of these names too. They are loaded in this order.
_ALSO_IN_MPI = ("libucm.so.0", "libucs.so.0", "libuct.so.0", "libucp.so.0", "libfabric.so.1")
_LOADER_TIMEOUT_S = 20.0


def read_net_plugin(setting: str) -> NetPlugin | None:
    """Find the plugin as NCCL does. `setting` is NCCL_NET_PLUGIN."""
    if setting.lower() == "none":
        return None
    given = filter(None, setting.split(","))
    names = [form for name in given for form in (name, f"libnccl-net-{name}.so")]
    for name in [*names, "libnccl-net.so"]:
        listing = _loader_listing(name)
        paths = dict(re.findall(r"^\t(\S+) => (/\S+)", listing, re.MULTILINE))
        if name in paths or f"\t{name} (" in listing:
            libraries = [paths[library] for library in _ALSO_IN_MPI if library in paths]
            missing = re.findall(r"^\t(\S+) => not found", listing, re.MULTILINE)
            return NetPlugin(paths.get(name, name), libraries, missing)
    return None


def _loader_listing(library: str) -> str:
    """Have the dynamic loader list what it would load, as ldd does. No library's code runs."""
    try:
        return subprocess.run(
            [sys.executable, "--version"],
            env=os.environ | {"LD_TRACE_LOADED_OBJECTS": "1", "LD_PRELOAD": library},
            capture_output=True,
            errors="replace",
            timeout=_LOADER_TIMEOUT_S,
            check=False,
        ).stdout
    except subprocess.TimeoutExpired:  # a network disk on the library path has hung
        return ""
