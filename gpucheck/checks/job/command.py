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
        listed = ", ".join(map(str, stragglers[:8])) + ", ..." * (len(stragglers) > 8)
        summary += f"; still running, and so perhaps hung: rank {listed}"
    hosts = list(dict.fromkeys(placements[rank][0].name for rank in stragglers))
    fix = "See where those ranks stand next time: py-spy dump --pid PID" if stragglers else ""
    return Finding(
        Cause.PEER_DIED, "fail", hosts if len(hosts) == 1 else [], summary, fault.output, fix
    )


def without_culprit(finding: Finding, plan: Plan, options: Options) -> Finding:
    """Leave the finding's GPU out of the next plan, if --min-gpus allows that."""
    gpus = sum(len(set(host.gpus)) for host in plan.hosts)
    is_allowed = finding.gpu and options.min_gpus and gpus > options.min_gpus and not options.strict
    return replace(finding, left_out=finding.hosts) if is_allowed else finding
