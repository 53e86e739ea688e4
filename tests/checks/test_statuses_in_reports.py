"""The `checks` key, as the real commands write it and as `gpucheck report` reads it."""

import json

import pytest

from gpucheck.checks.registry import CHECKS
from tests.running import REPOSITORY, gpucheck

NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}
NAMES = [check.name for check in CHECKS]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "job"),
    [
        (["probe"], "skip"),
        (["preflight", "--allow-cpu", "--level", "quick"], "pass"),
        (["allreduce", "-b", "8", "-e", "8", "-n", "1"], "pass"),
        (["allreduce", "--dry-run"], "skip"),
        (["run", "true"], "pass"),
        (["run", "false"], "fail"),
    ],
    ids=lambda value: value if isinstance(value, str) else " ".join(value[:2]),
)
def test_each_command_gives_every_checks_status(arguments, job):
    report = gpucheck(arguments[0], "--json", *arguments[1:], env=NO_GPU).report
    (host,) = report["hosts"]
    assert list(report["checks"]) == [host["name"]]
    statuses = report["checks"][host["name"]]
    assert list(statuses) == NAMES
    assert (statuses["contact"], statuses["job"]) == ("pass", job)
    assert (statuses["gpu-ecc"], statuses["network"]) == ("skip", "skip")


@pytest.mark.lab("plain", hosts=2)
def test_a_fault_or_an_unread_field_marks_only_its_host(lab):
    lab.give_gpus("node1", "ok ok")
    for second_gpu, expected in (("ok", "pass"), ("ecc", "fail"), ("ecc-unreadable", "unknown")):
        lab.give_gpus("node2", f"ok {second_gpu}")
        checks = lab.run("probe").report["checks"]
        assert (checks["node1"]["gpu-ecc"], checks["node2"]["gpu-ecc"]) == ("pass", expected)
        assert {*checks["node1"].values()} == {"pass", "skip"}
        assert (checks["node2"]["network"], checks["node2"]["gpu-trial"]) == ("pass", "skip")


def test_a_report_from_before_the_key_opens_and_claims_no_check():
    stored = REPOSITORY / "tests/fixtures/schema1-lab-preflight-doubles.json"
    assert "checks" not in json.loads(stored.read_text())
    result = gpucheck("report", stored, "--json")
    assert (result.exit_code, json.loads(result.stdout)["checks"]) == (0, {})
