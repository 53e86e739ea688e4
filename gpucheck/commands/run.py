"""gpucheck run: validate, start the user's command on the plan, and restart it if asked."""

import os
import secrets
import signal
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from gpucheck.checks.job import command as checks
from gpucheck.checks.job.launch import check_fault
from gpucheck.checks.slurm import nodes_to_exclude
from gpucheck.model.causes import Cause
from gpucheck.model.errors import InputError
from gpucheck.model.findings import Finding, Status
from gpucheck.model.options import Options
from gpucheck.model.plan import Plan
from gpucheck.model.report import EXIT_FAILED, EXIT_PASSED, Report, Run
from gpucheck.planner.mpirun import may_use_rdma
from gpucheck.runtime.launcher import job_signals
from gpucheck.runtime.launcher.cluster import Cluster
from gpucheck.runtime.launcher.command_launch import STAGE, CommandLaunch
from gpucheck.runtime.launcher.launch import run_together
from gpucheck.runtime.protocol import messages
from gpucheck.stages.lifetime import on_cluster
from gpucheck.stages.network import retest_planned_network
from gpucheck.stages.preparation import Preparation
from gpucheck.stages.progress import RunProgress

# The job waits for this. Only a spare network that is dead for all gets no second, longer try.
_FIRST_DIAL_S = 0.5
_CALLERS_VARIABLES = ("PYTHONPATH", "VIRTUAL_ENV", "CONDA_PREFIX", "OMP_NUM_THREADS")


def run(words: Sequence[str], max_restarts: int, options: Options, progress: RunProgress) -> Report:
    options = replace(options, runs_users_job=True, first_dial_s=_FIRST_DIAL_S)
    job = _Job(words, max_restarts, options, progress)
    # A notice that is meant for the job must not end gpucheck while there is none.
    with job_signals.handled(job_signals.NOTICES, lambda _: None):
        while True:
            on_cluster(job.report, options, progress, job.attempt)
            if not job.may_restart or job.outcome.restarts == max_restarts:
                return job.report
            progress.warn(job.report)
            job.outcome.restarts += 1
            progress.note(f"restart {job.outcome.restarts} of {max_restarts}")


class _Job:
    def __init__(
        self, words: Sequence[str], max_restarts: int, options: Options, progress: RunProgress
    ) -> None:
        self.outcome, self.may_restart = Run(), False
        self.report = Report(command="run", run=self.outcome)
        self._words, self._options, self._progress = words, options, progress
        self._max_restarts, self._run_id = max_restarts, secrets.token_hex(8)
        self._failures: list[Finding] = []
        try:
            self._folder = bytes(Path.cwd())
        except FileNotFoundError:
            raise InputError("the current folder no longer exists") from None

    def attempt(self, cluster: Cluster) -> int:
        report, options, self.may_restart = self.report, self._options, False
        left_out = [own for own in self._failures if own.left_out]
        vet = partial(checks.check_whole_cluster, options)
        preparation = Preparation(cluster, options, report, failures=left_out, vet=vet)
        preparation.plan()
        if not options.dry_run:
            preparation.try_gpus()
        report.findings += [own for own in self._failures if not own.left_out]
        if options.allocation and report.plan is None:
            report.slurm_exclude = nodes_to_exclude(
                options.allocation, report.hosts, report.findings
            )
        launch = self._launch(cluster, report.plan) if report.plan else None
        report.launch = launch.command() if launch else None
        self._progress.planned(report)
        if launch is None or options.dry_run:
            return EXIT_PASSED if launch else self.outcome.exit_status or EXIT_FAILED

        report.job, self._current = "fail", launch
        self._progress.close()
        with job_signals.passed_on(launch):
            run_together(cluster, [launch], "starting the job")
        self.outcome.exit_status = EXIT_PASSED if launch.finished else launch.status
        self.outcome.failed_rank = launch.fault.rank if launch.fault else None
        if launch.was_interrupted:
            status: Status = "warn" if launch.finished else "fail"
            summary = "the job was sent a signal to end"
            report.findings.insert(0, Finding(Cause.INTERRUPTED, status, [], summary))
        elif not launch.finished:
            report.findings[:0] = preparation.lost_hosts() + self._blame(launch, cluster)
            self.may_restart = True
        report.job = "pass" if launch.finished else "fail"
        return EXIT_PASSED if launch.finished else launch.status or EXIT_FAILED

    def _blame(self, launch: CommandLaunch, cluster: Cluster) -> list[Finding]:
        if (fault := launch.fault) is None:
            return []
        if launch.status is None:  # it was mpirun or a shim that went, and not the user's program
            fault = replace(fault, stage=STAGE) if launch.has_started else fault
            findings = [check_fault(fault, launch.plan, cluster.hosts)]
        elif fault.rank in launch.victims:
            waited = checks.only_victims_failed(fault, launch.plan, launch.stragglers)
            findings = [*filter(None, [fault.explained]), waited]
        else:
            first = checks.failed_first(fault, launch.plan, cluster.by_name)
            # What fails on several ranks at once is the program, and no one device.
            if self.outcome.restarts < self._max_restarts and len(launch.culprits) == 1:
                first = checks.without_culprit(first, launch.plan, self._options)
            findings = [*filter(None, [fault.explained]), first]
        # The first to fail may only have been the first to notice that a link went down.
        if cut_off := retest_planned_network(cluster, launch.plan):
            findings = cut_off + [replace(own, left_out=[]) for own in findings]
        self._failures += findings
        return findings

    def _launch(self, cluster: Cluster, plan: Plan) -> CommandLaunch:
        first, options = plan.hosts[0], self._options
        ports = cluster.ask({first.name: messages.FindPort()}, messages.FreePort, options.timeout_s)
        env: dict[str, str | None] = {
            name: value
            for name, value in os.environ.items()
            if name not in options.env and _is_for_the_job(name)
        }
        folders = [
            options.env.get("PATH") or os.environ.get("PATH"),
            str(Path(options.python).parent),
        ]
        env |= {
            "PATH": ":".join(own for own in folders if own and own != "."),
            "MASTER_ADDR": first.address,
            "MASTER_PORT": str(ports[first.name].port) if ports else None,
            "TORCHELASTIC_RUN_ID": self._run_id,
            "TORCHELASTIC_RESTART_COUNT": str(self.outcome.restarts),
            "TORCHELASTIC_MAX_RESTARTS": str(self._max_restarts),
        }
        if may_use_rdma(plan, cluster.by_name):  # the site's own choice of transport is in these
            env["OMPI_MCA_mca_base_param_files"] = None
        starts = [0]
        for host in plan.hosts[:-1]:
            starts.append(starts[-1] + host.ranks)
        words = list(map(os.fsencode, self._words))
        order = messages.CommandOrder(words, self._folder, env, starts, bool(options.allocation))
        return CommandLaunch(cluster, plan, order, options, self._record)

    def _record(self, event: messages.Heard) -> None:
        match event:
            case messages.Printed(data, is_stderr):
                try:
                    self._progress.printed(data, is_stderr=is_stderr)
                except BrokenPipeError:
                    signal.raise_signal(signal.SIGTERM)
            case messages.Output(line) if self._current.has_started:
                self._progress.output(line)


def _is_for_the_job(name: str) -> bool:
    is_mpi_setting = name.startswith("OMPI_MCA_") and not name.endswith(("_include", "_exclude"))
    return is_mpi_setting or name in _CALLERS_VARIABLES
