"""Where this gpucheck was installed from (PEP 610)."""

import json
import sys
from pathlib import Path
from urllib.parse import unquote, urlparse

import gpucheck
from gpucheck.model.install import Install
from gpucheck.probes.build import build_id


def this_install() -> Install:
    records = (
        record
        for entry in sys.path
        for record in Path(entry).glob("gpucheck-*.dist-info/direct_url.json")
    )
    record = next(records, None)
    if record is None:  # run from a source tree
        return Install(build_id(), str(Path(gpucheck.__file__).parent.parent))
    origin = json.loads(record.read_text())
    url = urlparse(origin["url"])
    if vcs := origin.get("vcs_info"):
        return Install(build_id(), f"{vcs['vcs']}+{origin['url']}@{vcs['commit_id']}")
    return Install(build_id(), unquote(url.path) if url.scheme == "file" else origin["url"])
