"""Programs written against the latest release still work, and its reports still open."""

import json
import os

import msgspec
import pytest

import gpucheck
from gpucheck.inputs.files import read_report
from gpucheck.render.document import to_json
from tests.running import REPOSITORY
from tests.surface import surface

FIXTURES = REPOSITORY / "tests/fixtures"


def test_every_released_command_flag_name_key_and_cause_is_still_there():
    released = set((FIXTURES / "released-surface.txt").read_text().splitlines())
    assert "flag allreduce -b value" in released
    assert sorted(released - surface()) == []


def test_the_api_still_takes_every_shared_keyword():
    report = gpucheck.benchmark(
        "broadcast",
        hostfile=None,
        hosts="localhost",
        gpus_per_host="auto",
        min_gpus=None,
        strict=False,
        interface="lo",
        backend="mpi",
        ranks_per_host=3,
        python=None,
        mpirun=None,
        timeout_s=30.0,
        env={"A": "b"},
        share_gpus=False,
        dry_run=True,
    )
    assert (report.command, report.exit_code, report.plan.ranks) == ("broadcast", 0, 3)


def assert_holds(stored, reopened):
    if isinstance(stored, dict):
        for key, value in stored.items():
            assert_holds(value, reopened[key])
    elif isinstance(stored, list):
        for pair in zip(stored, reopened, strict=True):
            assert_holds(*pair)
    else:
        assert stored == reopened


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("*.json")), ids=lambda path: path.name)
def test_stored_reports_open_whole(path):
    reopened = json.loads(to_json(read_report(os.fspath(path))))
    assert_holds(msgspec.json.decode(path.read_bytes()), reopened)
