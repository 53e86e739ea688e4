"""The stage after a job fails: was the rank that failed only the first to notice a host's fault?"""

from typing import NamedTuple

from msgspec.structs import replace

from gpucheck.checks.job.launch import check_fault
from gpucheck.model.findings import Finding
from gpucheck.model.job import JobFault
from gpucheck.model.network import Endpoint
from gpucheck.model.plan import Plan
from gpucheck.runtime.launcher.cluster import Cluster
from gpucheck.stages.network import retest_network


class Diagnosis(NamedTuple):
    symptom: Finding  # what the watchdog saw
    host_faults: list[Finding]  # if there are any, they caused it

    @property
    def findings(self) -> list[Finding]:
        return self.host_faults or [self.symptom]


def diagnose(cluster: Cluster, plan: Plan, fault: JobFault) -> Diagnosis:
    """Test the plan's network again, since a link that went down makes healthy ranks fail."""
    symptom = check_fault(fault, plan, cluster.hosts)
    endpoints = {host.name: Endpoint(host.interface, host.address) for host in plan.hosts}
    cut_off = [
        replace(finding, summary=f"{finding.summary}, since: {fault.stage}")
        for finding in retest_network(cluster, "the planned network", endpoints)
    ]
    return Diagnosis(symptom, cut_off)
