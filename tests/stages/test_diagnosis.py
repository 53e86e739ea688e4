"""A job that fails on a host whose /dev/shm is full gets no second, wrong cause."""

import pytest

from gpucheck.model.causes import Cause
from gpucheck.model.findings import Finding
from gpucheck.model.job import JobFault
from gpucheck.stages.diagnosis import after_full_shm
from tests.builders import host, plan_for

FULL = Finding(Cause.SHM_TOO_SMALL, "fail", ["b"], "/dev/shm is full")


@pytest.mark.parametrize(
    ("kind", "step_kind", "where", "symptom", "is_put_down_to_it"),
    [
        ("rank-failed", "starting-mpi", "a", Cause.RANK_FAILED, True),
        ("rank-died", "work", "b", Cause.RANK_DIED, True),
        ("rank-died", "work", "a", Cause.RANK_DIED, False),
        ("rank-failed", "work", "b", Cause.RANK_FAILED, False),
        ("rank-failed", "connecting", "b", Cause.GPU_LOST, False),
    ],
)
def test_a_failure_is_put_down_to_it_only_if_it_could_be_the_cause(
    kind, step_kind, where, symptom, is_put_down_to_it
):
    plan = plan_for([host("a"), host("b")])
    fault = JobFault(kind=kind, stage="a stage", step_kind=step_kind, hosts=[where])
    seen = Finding(symptom, "fail", [where], "a rank ended")
    findings = after_full_shm(seen, fault, plan, [FULL])
    expected = [(Cause.CONSEQUENCE, "skip", ["b"])] * is_put_down_to_it
    assert [(finding.id, finding.status, finding.hosts) for finding in findings] == expected
    assert after_full_shm(seen, fault, plan, []) == []
