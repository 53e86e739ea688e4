"""gpucheck preflight."""

import contextlib

from msgspec.structs import replace

from gpucheck.checks.gate import apply_gate
from gpucheck.checks.job import proof as proof_checks
from gpucheck.checks.job.exercise import check_loads, check_speeds, check_unmeasured
from gpucheck.checks.job.performance import check_transport
from gpucheck.checks.slurm import nodes_to_exclude
from gpucheck.model.causes import Cause
from gpucheck.model.findings import Finding, overall_status
from gpucheck.model.levels import QUICK, Level
from gpucheck.model.options import Options
from gpucheck.model.plan import Plan
from gpucheck.model.proof import Proof
from gpucheck.model.report import Report, exit_code_for
from gpucheck.planner.mpirun import launch_command
from gpucheck.runtime.launcher.cluster import Cluster
from gpucheck.stages import gpu_work
from gpucheck.stages.collective_test import CollectiveTest
from gpucheck.stages.culprit import CulpritSearch
from gpucheck.stages.lifetime import on_cluster
from gpucheck.stages.network import retest_planned_network
from gpucheck.stages.network_speeds import time_networks
from gpucheck.stages.preparation import Preparation
from gpucheck.stages.progress import Progress
from gpucheck.stages.retests import HostLostError, Retests

_MOST_PROOFS = 3


def preflight(level: Level, options: Options, progress: Progress, *, allow_cpu: bool) -> Report:
    report = Report(command="preflight", level=level.name)

    def work(cluster: Cluster) -> int:
        # Under --strict too, one run should show everything that is wrong.
        proven = _Preflight(cluster, level, replace(options, strict=False), progress, report).run()
        report.findings = apply_gate(report.findings, proven, options, allow_cpu=allow_cpu)
        if options.allocation:
            report.slurm_exclude = nodes_to_exclude(
                options.allocation, report.hosts, report.findings
            )
        progress.planned(report)
        return exit_code_for(overall_status(report.findings))

    return on_cluster(report, options, progress, work)


class _Preflight:
    def __init__(
        self, cluster: Cluster, level: Level, options: Options, progress: Progress, report: Report
    ) -> None:
        self._cluster, self._level, self._options, self._report = cluster, level, options, report
        self._preparation = Preparation(cluster, options, report)
        self._collective_test = CollectiveTest(cluster, options, progress)
        self._slow_ratio = options.policy.thresholds.slow_link_ratio
        self._has_compared_hosts = False
        self._judged: set[tuple[str, str]] = set()

    def run(self) -> Plan | None:
        """The plan that passed, if one did."""
        report, preparation = self._report, self._preparation
        preparation.plan()
        if self._options.dry_run:
            report.launch = self._launch_command(report.plan) if report.plan else None
            return None
        preparation.add(time_networks(self._cluster, report.networks, self._slow_ratio))
        # What is left after a culprit is a new plan, and has to be proven in its turn.
        for _ in range(_MOST_PROOFS):
            self._exercise_gpus()
            if (plan := report.plan) is None:
                break
            proof = self._prove(plan)
            preparation.read_again()
            if report.plan and report.plan.hosts == plan.hosts:
                return self._accept(proof) if proof.passed else None
        return None

    def _exercise_gpus(self) -> None:
        """Until the plan has none that is new: under -g, a spare replaces one that is left out."""
        report, preparation, options = self._report, self._preparation, self._options
        while (
            report.plan and report.plan.backend == "nccl" and _gpus_in(report.plan) - self._judged
        ):
            preparation.try_gpus(self._level.exercise)
            if (plan := report.plan) is None:
                return
            self._judged |= _gpus_in(plan)
            self._time_suspects_alone(plan)
            hosts = [host for host in report.hosts if host.trials]
            preparation.add(check_loads(hosts, options.policy.thresholds))
            preparation.add(check_speeds(hosts, options.policy))
            if report.plan and _gpus_in(report.plan) <= self._judged:
                preparation.add_failures(
                    gpu_work.copy_between_gpus(self._cluster, report.plan, options)
                )

    def _time_suspects_alone(self, plan: Plan) -> None:
        """Neighbours that share a PCIe switch or a power supply can make a good GPU look slow."""
        hosts = [self._cluster.by_name[host.name] for host in plan.hosts]
        slow = {
            (f.hosts[0], f.gpu) for f in check_speeds(hosts, self._options.policy) if f.left_out
        }
        queues = [
            [
                (host.name, str(gpu.uuid))
                for gpu in host.known.gpus
                if (host.name, gpu.label) in slow
            ]
            for host in hosts
        ]
        while turn := {queue.pop() for queue in queues if queue}:
            self._cluster.begin("timing slow GPUs alone")
            failures = gpu_work.run_trials(self._cluster, plan, turn, QUICK.exercise, self._options)
            self._preparation.add_failures(failures)

    def _prove(self, plan: Plan) -> Proof:
        report, level = self._report, self._level
        report.job, report.launch = "fail", self._launch_command(plan)
        (proof,) = self._collective_test.prove([plan], level, "a checked all-reduce and broadcast")
        report.results = proof.rows
        report.performance = proof_checks.performance_of(proof, report.hosts, self._options)
        if proof.passed and (seconds := level.link_burn_in_s(on_gpus=plan.backend == "nccl")):
            burn_in = self._collective_test.burn_in(proof, level, seconds)
            proof = proof if burn_in.passed else burn_in
        if not proof.lost_a_host and (not proof.passed or self._wants_comparison(proof)):
            with contextlib.suppress(HostLostError):
                self._find_culprits(proof)
        return proof

    def _wants_comparison(self, proof: Proof) -> bool:
        """Whether to look for a straggler, which one figure for the whole plan cannot show."""
        report, policy = self._report, self._options.policy
        if self._has_compared_hosts:
            return False
        self._has_compared_hosts = True
        if overall_status(proof_checks.check_bandwidth(report.performance, policy)) != "pass":
            return True
        is_doubted = proof_checks.looks_slow(report, self._slow_ratio)
        return len(proof.plan.hosts) > 2 and (self._level.always_in_pairs or is_doubted)

    def _find_culprits(self, proof: Proof) -> None:
        cluster, preparation = self._cluster, self._preparation
        if proof.fault and (cut_off := retest_planned_network(cluster, proof.plan)):
            preparation.add_failures(map(_leave_out_if_alone, cut_off))
            return
        retests = Retests(self._collective_test, proof, self._level, cluster.by_name, self._report)
        for finding in CulpritSearch(retests, proof, cluster.by_name, self._slow_ratio).run():
            is_an_opinion = finding.id in (Cause.SLOW_HOST, Cause.SLOW_GPU, Cause.SLOW_LINK)
            (preparation.add if is_an_opinion else preparation.add_failures)([finding])

    def _accept(self, proof: Proof) -> Plan:
        report, options = self._report, self._options
        assert report.performance is not None
        report.job = "pass"
        self._preparation.add(
            check_transport(report.performance, proof.plan, report.hosts, options.env)
        )
        self._preparation.add(proof_checks.check_bandwidth(report.performance, options.policy))
        self._preparation.add(check_unmeasured(proof.plan, report.hosts, options.policy))
        return proof.plan

    def _launch_command(self, plan: Plan) -> list[str]:
        return launch_command(plan, self._cluster.by_name, self._options)


def _gpus_in(plan: Plan) -> set[tuple[str, str]]:
    return {(host.name, gpu) for host in plan.hosts for gpu in host.gpus}


def _leave_out_if_alone(finding: Finding) -> Finding:
    return replace(finding, left_out=finding.hosts) if len(finding.hosts) == 1 else finding
