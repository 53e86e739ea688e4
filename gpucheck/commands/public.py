"""The Python API, which `gpucheck` re-exports. docs/python.md describes it."""

import os
from typing import Literal, Unpack

from msgspec.structs import replace

from gpucheck.inputs.options import ClusterOptions, StrPath, make_options
from gpucheck.model.errors import InputError
from gpucheck.model.report import EXIT_INTERRUPTED, EXIT_PASSED, Report
from gpucheck.model.spelling import nearest
from gpucheck.stages.progress import Progress, Silent

LevelName = Literal["quick", "standard", "long"]
_SILENT = Silent()
_FINDINGS_SHOWN = 10


class UnfitError(RuntimeError):
    """The cluster did not pass preflight. The message has each host, cause and fix."""

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self.report = report

    def __str__(self) -> str:
        lines = ["the cluster is not fit for a job:"]
        for own in [one for one in self.report.findings if one.is_problem][:_FINDINGS_SHOWN]:
            hosts = f"{', '.join(own.hosts[:8])}: " if own.hosts else ""
            lines.append(f"  {hosts}{own.summary} [{own.id}]")
            lines += [f"    fix: {own.fix}"] * bool(own.fix)
        return "\n".join(lines)


def probe(
    *, compute: bool = False, _progress: Progress = _SILENT, **cluster: Unpack[ClusterOptions]
) -> Report:
    """Read every host, test the network, and plan."""
    from gpucheck.commands.probe import probe

    return _finished(probe(make_options(**cluster), _progress, compute=compute), _progress)


def preflight(
    *,
    level: LevelName | None = None,
    duration_s: float | None = None,
    allow_cpu: bool = False,
    policy: StrPath | None = None,
    _progress: Progress = _SILENT,
    **cluster: Unpack[ClusterOptions],
) -> Report:
    """Run every check, test each GPU, and prove an all-reduce and a broadcast."""
    from gpucheck.commands.preflight import preflight
    from gpucheck.inputs.policy import read_policy
    from gpucheck.model.levels import choose_level

    options, chosen = make_options(**cluster), choose_level(level, duration_s)
    if policy is not None:
        options = replace(options, policy=read_policy(os.fspath(policy)))
    return _finished(preflight(chosen, options, _progress, allow_cpu=allow_cpu), _progress)


def require_fit(
    *,
    level: LevelName = "quick",
    allow_cpu: bool = False,
    policy: StrPath | None = None,
    **cluster: Unpack[ClusterOptions],
) -> Report:
    """As `preflight`, but raises UnfitError unless it passes."""
    if cluster.get("dry_run"):
        raise InputError("a dry run cannot show that the cluster is fit")
    report = preflight(level=level, allow_cpu=allow_cpu, policy=policy, **cluster)
    if report.exit_code != EXIT_PASSED:
        raise UnfitError(report)
    return report


def benchmark(
    collective: str = "allreduce",
    *,
    min_bytes: int | None = None,
    max_bytes: int | None = None,
    step_factor: int = 2,
    iterations: int = 20,
    min_busbw_gb_s: float | None = None,
    **cluster: Unpack[ClusterOptions],
) -> Report:
    """Validate the devices, then time and check a collective of floats at each size."""
    from gpucheck.collectives.table import COLLECTIVES
    from gpucheck.commands.benchmark import benchmark
    from gpucheck.inputs.benchmark import read_gates
    from gpucheck.model.sweep import Loop, make_sweep

    if collective not in COLLECTIVES:
        raise InputError(f"{collective} is not a collective{nearest(collective, COLLECTIVES)}")
    counts = [own for own in (min_bytes, max_bytes, iterations, step_factor) if own is not None]
    if not all(isinstance(own, int) and own >= 1 for own in counts) or step_factor < 2:
        raise InputError("sizes and iterations are whole numbers from 1, and step_factor from 2")
    if min_busbw_gb_s is not None and not min_busbw_gb_s > 0:
        raise InputError("min_busbw_gb_s must be above 0")
    options = make_options(**cluster)
    sweep = make_sweep(
        min_bytes, max_bytes, step_factor, None, collective=collective, loop=Loop(iterations)
    )
    gates = read_gates(min_busbw_gb_s, None, options.env)
    return _finished(benchmark(sweep, gates, options, _SILENT), _SILENT)


def _finished(report: Report, progress: Progress) -> Report:
    """The command line prints an interrupted run's report; a program expects the exception."""
    if report.exit_code == EXIT_INTERRUPTED and progress is _SILENT:
        raise KeyboardInterrupt
    return report
