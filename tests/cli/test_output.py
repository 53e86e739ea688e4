import json

import msgspec
import pytest

from gpucheck.model.causes import Cause
from gpucheck.model.findings import Finding
from gpucheck.model.report import Report
from gpucheck.render.document import to_json
from gpucheck.render.terminal import Terminal
from tests.builders import gpu, host
from tests.running import REPOSITORY


def test_outside_text_stays_text(capsys):
    hostile = "[red]\x1b]0;owned\x07\n:smile:"
    finding = Finding(Cause.GPU_LOST, "fail", [hostile], hostile, [hostile], hostile)
    hosts = [host(hostile, [gpu(0, name=hostile)])]
    Terminal(as_json=False, show_launch=False).planned(
        Report(command="probe", hosts=hosts, findings=[finding])
    )
    shown = capsys.readouterr().out
    assert shown.count(r"[red]\x1b]0;owned\x07\n:smile:") == 6
    assert "\x1b" not in shown


@pytest.mark.parametrize(
    "path", sorted((REPOSITORY / "tests/fixtures").glob("*.json")), ids=lambda p: p.name
)
def test_stored_reports_open_whole(path):
    def assert_holds(stored, reopened):
        if isinstance(stored, dict):
            for key, value in stored.items():
                assert_holds(value, reopened[key])
        elif isinstance(stored, list):
            for pair in zip(stored, reopened, strict=True):
                assert_holds(*pair)
        else:
            assert stored == reopened

    report = msgspec.json.decode(path.read_bytes(), type=Report)
    assert_holds(msgspec.json.decode(path.read_bytes()), json.loads(to_json(report)))
