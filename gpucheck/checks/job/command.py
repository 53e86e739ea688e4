"""Findings about the user's own job."""

from collections.abc import Iterator, Mapping

from msgspec.structs import replace

from gpucheck.checks.fixes import on_host
from gpucheck.model.causes import Cause
from gpucheck.model.facts import Host
from gpucheck.model.findings import Finding
from gpucheck.model.job import JobFault
from gpucheck.model.options import Options
from gpucheck.model.plan import Plan
from gpucheck.model.units import format_size, numbered

_NOT_FOUND_STATUSES = (126, 127)  # a shell's, for a program that it cannot start


def check_whole_cluster(
    options: Options, plan: Plan | None, findings: list[Finding]
) -> Iterator[Finding]:
    """Refuse a plan that leaves devices out, since the user's job may depend on its size."""
    out = [name for finding in findings if finding.is_problem for name in finding.left_out]
    if plan and out and not options.min_gpus:
        gpus = sum(len(set(host.gpus)) for host in plan.hosts)
        fix = f"give --min-gpus {gpus}" if gpus else "take those hosts off the list"
        summary = "devices are left out, and the job was not allowed to run on fewer"
        yield Finding(
            Cause.TOO_FEW_GPUS, "fail", [*dict.fromkeys(out)], summary, [], f"Repair them, or {fix}"
        )


def failed_first(
    fault: JobFault, exit_status: int, plan: Plan, hosts: Mapping[str, Host]
) -> Finding:
    assert fault.rank is not None
    host, uuid = plan.placements()[fault.rank]
    cause = Cause.RANK_DIED if fault.kind == "rank-died" else Cause.RANK_FAILED
    summary = f"rank {fault.rank} failed first: it {fault.detail}"
    fix = ""
    if cause == Cause.RANK_DIED:
        fix = f"Look for a kill or a crash: {on_host(hosts[host.name], 'sudo dmesg | tail')}"
    elif exit_status in _NOT_FOUND_STATUSES:
        fix = "Every host needs the program at one path. Start a script as: python SCRIPT"
    label = hosts[host.name].gpu_label(uuid)
    return Finding(cause, "fail", [host.name], summary, fault.output, fix, label)


def only_victims_failed(fault: JobFault, plan: Plan, stragglers: list[int]) -> Finding:
    placements = plan.placements()
    summary = f"rank {fault.rank} {fault.detail}, but had only lost or waited for a peer"
    if stragglers:
        summary += f"; still running, and so perhaps hung: {numbered(stragglers)}"
    hosts = list(dict.fromkeys(placements[rank][0].name for rank in stragglers))
    fix = "Give --hang-timeout, which finds out where those ranks stand" if stragglers else ""
    return Finding(
        Cause.PEER_DIED, "fail", hosts if len(hosts) == 1 else [], summary, fault.output, fix
    )


def without_culprit(finding: Finding, plan: Plan, options: Options) -> Finding:
    """Leave the finding's GPU out of the next plan, if --min-gpus allows that."""
    gpus = sum(len(set(host.gpus)) for host in plan.hosts)
    is_allowed = finding.gpu and options.min_gpus and gpus > options.min_gpus and not options.strict
    return replace(finding, left_out=finding.hosts) if is_allowed else finding


def output_dropped(dropped_bytes: Mapping[str, int]) -> Iterator[Finding]:
    for name, size_bytes in dropped_bytes.items():
        summary = f"{format_size(size_bytes)} of the job's output was lost, as nothing took it"
        yield Finding(Cause.OUTPUT_LOST, "warn", [name], summary, [], Cause.OUTPUT_LOST.about.fix)


def culprit_hosts(findings: list[Finding], ranks_that_failed: int) -> set[str]:
    """Give the hosts that a spare should replace. A failure of many ranks is the program's."""
    of_one_rank = (Cause.RANK_FAILED, Cause.RANK_DIED)
    return {
        finding.hosts[0]
        for finding in findings
        if finding.status == "fail" and len(finding.hosts) == 1
        if finding.id not in of_one_rank or ranks_that_failed <= 1
    }
