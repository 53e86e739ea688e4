"""gpucheck allreduce, and the other collectives."""

from msgspec.structs import replace

from gpucheck.checks.job.baseline import check_baseline, require_comparable
from gpucheck.checks.job.launch import check_fault, check_rows
from gpucheck.checks.job.performance import (
    assess,
    check_gates,
    check_transport,
    mpi_transports,
    require_judgeable,
)
from gpucheck.checks.request import check_strict
from gpucheck.collectives.table import COLLECTIVES
from gpucheck.model.causes import Cause
from gpucheck.model.findings import Finding, overall_status
from gpucheck.model.job import JobFault
from gpucheck.model.options import Options
from gpucheck.model.performance import Gates
from gpucheck.model.plan import Plan
from gpucheck.model.report import EXIT_FAILED, EXIT_PASSED, Report, exit_code_for
from gpucheck.model.sweep import Case, Sweep
from gpucheck.model.units import format_size
from gpucheck.planner.cases import plan_cases
from gpucheck.planner.links import Traffic, slowest_link
from gpucheck.planner.mpirun import launch_command
from gpucheck.runtime.launcher.cluster import Cluster
from gpucheck.runtime.launcher.launch import Launch, run_together
from gpucheck.runtime.protocol import messages
from gpucheck.stages.lifetime import on_cluster
from gpucheck.stages.network import retest_planned_network
from gpucheck.stages.preparation import Preparation
from gpucheck.stages.progress import Progress

_ROWS_KEPT_WHEN_ENDLESS = 100_000


def benchmark(sweep: Sweep, gates: Gates, options: Options, progress: Progress) -> Report:
    run = _BenchmarkRun(sweep, gates, options, progress)
    return on_cluster(run.report, options, progress, run.work)


class _BenchmarkRun:
    def __init__(self, sweep: Sweep, gates: Gates, options: Options, progress: Progress) -> None:
        self.report = Report(command=sweep.collective, sweep=sweep)
        self._sweep, self._gates, self._options, self._progress = sweep, gates, options, progress
        self._transports: set[str] = set()

    def work(self, cluster: Cluster) -> int:
        report, options = self.report, self._options
        preparation = Preparation(cluster, options, report)
        preparation.plan()
        if not options.dry_run:
            preparation.try_gpus()
        if plan := report.plan:
            report.cases = self._cases(plan)
            report.launch = launch_command(plan, cluster.by_name, options)
        self._progress.planned(report)
        if plan is None or options.dry_run:
            return EXIT_PASSED if plan else EXIT_FAILED

        report.job = "fail"
        tasks = [messages.Task(self._sweep, report.cases)]
        launch = Launch(cluster, plan, messages.benchmark_program(tasks), options, self._record)
        try:
            run_together(cluster, [launch], "mpirun start-up")
        finally:  # wrong values count in an interrupted run too
            verdicts = list(check_rows(report.results, plan))
            report.findings = verdicts + report.findings
        if launch.finished:
            later = self._judge(plan)
        else:
            later = self._explain(launch.fault, cluster, plan) if launch.fault else []
            later = preparation.lost_hosts() + later
        report.findings = later + report.findings
        if not launch.finished:
            return EXIT_FAILED
        exit_code = exit_code_for(overall_status(verdicts + later))
        report.job = "fail" if exit_code == EXIT_FAILED else "pass"
        return exit_code

    def _cases(self, plan: Plan) -> list[Case]:
        sweep, collective = self._sweep, COLLECTIVES[self._sweep.collective]
        require_judgeable(self._gates, sweep, plan)
        if self._gates.baseline:
            require_comparable(self._gates.baseline, plan, sweep)
        hosts, options = self.report.hosts, self._options
        return plan_cases(
            sweep, plan, hosts, options, reduces=collective.reduces, rooted=collective.rooted
        )

    def _explain(self, fault: JobFault, cluster: Cluster, plan: Plan) -> list[Finding]:
        finding = check_fault(fault, plan, self.report.hosts)
        # A hang or an error shows first on whoever was waiting, not where a link went down.
        may_be_a_link = fault.kind in ("timeout", "rank-failed")
        cut_off = retest_planned_network(cluster, plan) if may_be_a_link else []
        dated = [replace(one, summary=f"{one.summary}, since: {fault.stage}") for one in cut_off]
        return dated or [finding]

    def _judge(self, plan: Plan) -> list[Finding]:
        rows, hosts, gates = self.report.results, self.report.hosts, self._gates
        collective = COLLECTIVES[self._sweep.collective]
        traffic = Traffic(
            self._transports if plan.backend == "nccl" else mpi_transports(plan),
            self._options.env.get("NCCL_IB_HCA", ""),
            collective.network_load,
            collective.uses_every_nic,
        )
        performance = assess(
            rows, slowest_link(plan, self._sweep, hosts, traffic), traffic.transports
        )
        self.report.performance = performance
        findings = list(check_transport(performance, plan, hosts, self._options.env))
        findings += check_strict(findings + self.report.findings, self._options)
        findings += check_gates(rows, performance, gates)
        if gates.baseline:
            findings += check_baseline(rows, gates.baseline, plan.backend)
        return findings

    def _record(self, event: messages.Heard) -> None:
        report = self.report
        match event:
            case messages.Joined(rank, pid):
                report.rank_pids[rank] = pid
            case messages.Measured(row):
                report.results.append(row)
                self._progress.row(row)
                is_overlong = (
                    not self._sweep.cycles and len(report.results) > _ROWS_KEPT_WHEN_ENDLESS
                )
                if is_overlong and not report.results[0].wrong:
                    del report.results[0]
            case messages.Capped(max_bytes):
                report.capped_bytes = max_bytes
                summary = f"sizes above {format_size(max_bytes)} were left out, to fit free memory"
                report.findings.append(Finding(Cause.SIZES_CAPPED, "skip", [], summary))
            case messages.Transport(name):
                self._transports.add(name)
            case messages.Output(line):
                self._progress.output(line)
