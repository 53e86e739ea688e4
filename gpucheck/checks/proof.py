"""What the figures of preflight's own all-reduce amount to."""

from collections.abc import Iterator

from gpucheck.checks.performance import assess, check_transport, mpi_transports
from gpucheck.model.causes import Cause
from gpucheck.model.facts import Host
from gpucheck.model.findings import Finding
from gpucheck.model.options import Options
from gpucheck.model.performance import Performance
from gpucheck.model.proof import Proof
from gpucheck.model.report import Report
from gpucheck.model.sweep import Sweep
from gpucheck.planner.links import Traffic, slowest_link


def performance_of(proof: Proof, hosts: list[Host], options: Options) -> Performance | None:
    if not proof.passed:
        return None
    plan = proof.plan
    transports = proof.transports if plan.backend == "nccl" else mpi_transports(plan)
    traffic = Traffic(transports, options.env.get("NCCL_IB_HCA", ""))
    link = slowest_link(plan, Sweep(collective="allreduce"), hosts, traffic)
    return assess(proof.allreduce_rows, link, transports)


def looks_slow(proof: Proof, report: Report, slow_ratio: float) -> bool:
    """Grounds to compare hosts, and no more than that."""
    if any(finding.id == Cause.SLOW_HOST for finding in report.findings):
        return True
    # Timed TCP has already compared the hosts' sockets, which rarely come near a NIC's rate.
    performance = report.performance
    if not performance or not performance.slowest_link or "sockets" in performance.transports:
        return False
    return proof.busbw_gb_s < slow_ratio * (performance.slowest_link.gb_s or float("inf"))


def check_passed(proof: Proof, report: Report, options: Options) -> Iterator[Finding]:
    if (performance := report.performance) is None:
        return
    yield from check_transport(performance, proof.plan, report.hosts, options.env)
    if (expected_gb_s := options.policy.expect.busbw_gb_s) is None:
        return
    if (link := performance.slowest_link) is None:
        summary = "busbw_gb_s cannot be judged: with one rank, no link was measured"
        yield Finding(Cause.LOW_BANDWIDTH, "unknown", [], summary, fix="Use two ranks or more")
        return
    summary = (
        f"all-reduce reaches {proof.busbw_gb_s:.3g} GB/s; the policy expects {expected_gb_s:g}"
    )
    if proof.busbw_gb_s >= expected_gb_s:
        yield Finding(Cause.LOW_BANDWIDTH, "pass", [], summary)
    else:
        fix = f"Start with the slowest link, {link.name}"
        yield Finding(Cause.LOW_BANDWIDTH, "fail", [], summary, fix=fix)
