"""The stage after a job fails: was the rank that failed only the first to notice a host's fault?"""

from typing import NamedTuple

from msgspec.structs import replace

from gpucheck.checks.job.launch import check_fault
from gpucheck.model.causes import Cause
from gpucheck.model.findings import Finding
from gpucheck.model.job import JobFault
from gpucheck.model.plan import Plan
from gpucheck.runtime.launcher.cluster import Cluster
from gpucheck.stages.network import retest_planned_network

_WITHOUT_A_CAUSE = (Cause.MPI_DAEMON_DIED, Cause.RANK_DIED, Cause.RANK_FAILED, Cause.JOB_TIMEOUT)


class Diagnosis(NamedTuple):
    symptom: Finding  # what the watchdog saw
    host_faults: list[Finding]  # if there are any, they caused it

    @property
    def findings(self) -> list[Finding]:
        return self.host_faults or [self.symptom]


def diagnose(cluster: Cluster, plan: Plan, fault: JobFault, known: list[Finding]) -> Diagnosis:
    """Test the plan's network again, and look for the cause among the `known` findings."""
    symptom = check_fault(fault, plan, cluster.hosts)
    cut_off = [
        replace(finding, summary=f"{finding.summary}, since: {fault.stage}")
        for finding in retest_planned_network(cluster, plan)
    ]
    return Diagnosis(symptom, cut_off or after_full_shm(symptom, fault, plan, known))


def after_full_shm(
    symptom: Finding, fault: JobFault, plan: Plan, known: list[Finding]
) -> list[Finding]:
    """Put the failure down to a full /dev/shm, if one is known and could have caused it."""
    planned = {host.name for host in plan.hosts}
    full = [
        name
        for finding in known
        if (finding.id, finding.status) == (Cause.SHM_TOO_SMALL, "fail")
        for name in planned.intersection(finding.hosts)
    ]
    is_in_output = fault.explained is not None and fault.explained.id == Cause.SHM_TOO_SMALL
    # A rank that gave an error of its own in the middle of its work had some other reason.
    is_likely = fault.step_kind in ("starting-mpi", "connecting") or (
        fault.kind != "rank-failed" and set(fault.hosts) <= set(full)
    )
    has_other_cause = symptom.id not in (*_WITHOUT_A_CAUSE, Cause.SHM_TOO_SMALL)
    if not full or has_other_cause or not (is_in_output or is_likely):
        return []
    summary = f"the full /dev/shm made the job fail during: {fault.stage}"
    evidence = [symptom.summary, *symptom.evidence]
    return [Finding(Cause.CONSEQUENCE, "skip", full, summary, evidence)]
