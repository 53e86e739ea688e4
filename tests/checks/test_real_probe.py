"""The checks, on what a healthy H200 really reported. Its paths and UUID were replaced."""

import msgspec
from msgspec.structs import replace

from gpucheck.checks.host.growth import check_growth
from gpucheck.checks.registry import check_hosts
from gpucheck.model.report import Report
from tests.builders import options, plan_for
from tests.running import REPOSITORY

STORED = (REPOSITORY / "tests/fixtures/schema1-probe-h200.json").read_bytes()
(HOST,) = msgspec.json.decode(STORED, type=Report).hosts


def test_it_raises_no_alarm_and_is_planned():
    """It has an old PCIe replay, unsupported counters and an interrupt in the kernel's log."""
    assert [*check_hosts([HOST], options()), *check_growth(HOST, [], options())] == []
    plan = plan_for([HOST])
    assert (plan.backend, plan.hosts[0].gpus) == ("nccl", [HOST.known.gpus[0].uuid])


def test_one_bad_counter_in_it_is_found():
    worn = replace(HOST.known.gpus[0], uncorrected_ecc_errors=1)
    findings = check_hosts([replace(HOST, facts=replace(HOST.known, gpus=[worn]))], options())
    assert [(finding.id, finding.status) for finding in findings] == [("gpu-ecc", "fail")]
