"""The JSON report."""

import json

import msgspec

from gpucheck.model.report import Report


def to_json(report: Report) -> str:
    # ASCII only, so that no locale or terminal can read anything into a name.
    return json.dumps(msgspec.to_builtins(report), indent=2)
