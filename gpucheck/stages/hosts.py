"""The stage that judges each host by the facts that its agent read."""

from typing import NamedTuple

from gpucheck.checks.gate import apply_ignores
from gpucheck.checks.registry import check_hosts, check_libraries
from gpucheck.model.facts import Host
from gpucheck.model.findings import Finding
from gpucheck.model.install import Install
from gpucheck.model.options import Options
from gpucheck.planner.devices import choose_backend, usable_gpus


class HostVerdict(NamedTuple):
    fit: list[Host]
    findings: list[Finding]
    library_findings: list[Finding]  # these leave a host out only if its GPUs are to be tried


def judge_hosts(hosts: list[Host], options: Options, install: Install) -> HostVerdict:
    findings = check_hosts(hosts, options)
    usable = usable_gpus(hosts, apply_ignores(findings, options.policy))
    fit = [host for host in hosts if host.name in usable]
    needs_libraries = choose_backend(hosts, options) == "nccl"
    return HostVerdict(fit, findings, check_libraries(fit, install) if needs_libraries else [])
