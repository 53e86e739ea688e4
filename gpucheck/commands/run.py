"""gpucheck run: validate the devices, start the user's command, and restart it if asked."""

import os
import secrets
from collections.abc import Iterable, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Unpack

from msgspec.structs import replace

from gpucheck.checks.job import command as checks
from gpucheck.checks.slurm import nodes_to_exclude
from gpucheck.inputs.environment import job_env
from gpucheck.inputs.files import why_unwritable
from gpucheck.inputs.options import ClusterOptions, StrPath, checked_restarts, make_options
from gpucheck.inputs.program import mpirun_for, read_command
from gpucheck.model.causes import Cause
from gpucheck.model.errors import InputError
from gpucheck.model.findings import Finding, Status
from gpucheck.model.job import JobFault
from gpucheck.model.options import Options
from gpucheck.model.plan import Plan
from gpucheck.model.report import EXIT_BAD_INPUT, EXIT_FAILED, EXIT_PASSED, Report, Run
from gpucheck.planner.mpirun import may_use_rdma
from gpucheck.runtime.launcher import job_signals
from gpucheck.runtime.launcher.cluster import Cluster
from gpucheck.runtime.launcher.command_launch import STAGE, CommandLaunch
from gpucheck.runtime.launcher.launch import run_together
from gpucheck.runtime.protocol import messages
from gpucheck.stages.command import Command, Outcome
from gpucheck.stages.pipeline import Pipeline
from gpucheck.stages.progress import SILENT, Progress

# The job waits for this. Only a spare network that is dead for all gets no second, longer try.
_FIRST_DIAL_S = 0.5


def run(
    command: Sequence[StrPath],
    *,
    max_restarts: int = 0,
    _progress: Progress = SILENT,
    **cluster: Unpack[ClusterOptions],
) -> Report:
    """Validate the devices, then start `command` once for each GPU. Its output is passed on."""
    words = read_command(command)
    cluster["mpirun"] = cluster.get("mpirun") or mpirun_for(words)
    options = replace(make_options(**cluster), runs_users_job=True, first_dial_s=_FIRST_DIAL_S)
    with job_signals.notices_ignored():
        return _Run(options, _progress, checked_restarts(max_restarts), words).execute()


class _Run(Command):
    name = "run"

    def __init__(
        self, options: Options, progress: Progress, max_restarts: int, words: list[str]
    ) -> None:
        super().__init__(options, progress, max_restarts)
        self._words, self._run_id = list(map(os.fsencode, words)), secrets.token_hex(8)
        try:
            self._folder = bytes(Path.cwd())
        except FileNotFoundError:
            raise InputError("the current folder no longer exists") from None
        self._command: list[str] | None = None
        self._launch: CommandLaunch | None = None  # the latest that was started
        self._failures: list[Finding] = []  # of every launch so far
        self._ending: list[Finding] = []  # why the latest launch ended, if not by its own failure
        self._unwritten: dict[str, Finding] = {}  # by stream

    def failures(self) -> list[Finding]:
        return [finding for finding in self._failures if finding.left_out]

    def vet(self, plan: Plan | None, findings: list[Finding]) -> Iterable[Finding]:
        return checks.check_whole_cluster(self.options, plan, findings)

    def attempt(self, pipeline: Pipeline) -> Outcome:
        self._ending = []
        pipeline.try_gpus()
        launch = self._new_launch(pipeline.cluster, pipeline.plan) if pipeline.plan else None
        self._command = launch.command() if launch else None
        self.progress.planned(self.report(pipeline))
        if launch is None:
            return Outcome(self._outcome().exit_status or EXIT_FAILED)
        if self.options.dry_run:
            return Outcome(EXIT_PASSED)

        self._launch = launch
        self.progress.close()
        with job_signals.passed_on(launch):
            run_together(pipeline.cluster, [launch], "starting the job")
        if launch.was_interrupted and not self._unwritten:  # or else gpucheck sent the signal
            status: Status = "warn" if launch.finished else "fail"
            self._ending = [
                Finding(Cause.INTERRUPTED, status, [], "the job was sent a signal to end")
            ]
        elif not (launch.finished or launch.was_interrupted):
            self._failures += self._blame(pipeline, launch, launch.fault) if launch.fault else []
            self._ending = pipeline.lost_hosts()
        if launch.finished:
            return Outcome(EXIT_BAD_INPUT if self._unwritten else EXIT_PASSED)
        return Outcome(launch.status or EXIT_FAILED, may_restart=not launch.was_interrupted)

    def describe(self, pipeline: Pipeline) -> Report:
        launch, allocation = self._launch, self.options.allocation
        failures = [finding for finding in self._failures if finding not in pipeline.findings]
        findings = [*self._unwritten.values(), *self._ending, *failures, *pipeline.findings]
        exclude = None
        if allocation and pipeline.plan is None:
            exclude = nodes_to_exclude(allocation, pipeline.hosts, findings)
        return Report(
            command=self.name,
            job=None if launch is None else "pass" if launch.finished else "fail",
            findings=findings,
            launch=self._command,
            run=self._outcome(),
            slurm_exclude=exclude,
        )

    def _outcome(self) -> Run:
        if (launch := self._launch) is None:
            return Run(restarts=self.restarts)
        exit_status = EXIT_PASSED if launch.finished else launch.status
        return Run(exit_status, launch.fault.rank if launch.fault else None, self.restarts)

    def _blame(self, pipeline: Pipeline, launch: CommandLaunch, fault: JobFault) -> list[Finding]:
        plan = launch.plan
        fault = replace(fault, stage=STAGE) if launch.has_started else fault
        diagnosis = pipeline.diagnose(plan, fault)
        if diagnosis.host_faults or launch.status is None:  # None: mpirun ended, and not the job
            return diagnosis.findings
        if fault.rank in launch.victims:
            first = checks.only_victims_failed(fault, plan, launch.stragglers)
        else:
            first = checks.failed_first(fault, launch.status, plan, pipeline.cluster.by_name)
            # What fails on several ranks at once is the program, and no one device.
            if self.restarts < self.max_restarts and len(launch.culprits) == 1:
                first = checks.without_culprit(first, plan, self.options)
        return [*filter(None, [fault.explained]), first]

    def _new_launch(self, cluster: Cluster, plan: Plan) -> CommandLaunch:
        first, options = plan.hosts[0], self.options
        ports = cluster.ask({first.name: messages.FindPort()}, messages.FreePort, options.timeout_s)
        env: dict[str, str | None] = {
            **job_env(options),
            "MASTER_ADDR": first.address,
            "MASTER_PORT": str(ports[first.name].port) if ports else None,
            "TORCHELASTIC_RUN_ID": self._run_id,
            "TORCHELASTIC_RESTART_COUNT": str(self.restarts),
            "TORCHELASTIC_MAX_RESTARTS": str(self.max_restarts),
        }
        if may_use_rdma(plan, cluster.by_name):  # the site's own choice of transport is in these
            env["OMPI_MCA_mca_base_param_files"] = None
        first_ranks = [0, *accumulate(host.ranks for host in plan.hosts[:-1])]
        order = messages.CommandOrder(
            self._words, self._folder, env, first_ranks, bool(options.allocation)
        )
        return CommandLaunch(cluster, plan, order, options, self._record)

    def _record(self, event: messages.Heard) -> None:
        assert self._launch is not None
        match event:
            case messages.Printed(data, is_stderr):
                try:
                    self.progress.printed(data, is_stderr=is_stderr)
                except OSError as error:
                    self._output_lost("error" if is_stderr else "output", error)
                    # A full disk is no reason to end the job. A reader that has gone is.
                    if isinstance(error, BrokenPipeError):
                        job_signals.end(self._launch)
            case messages.Output(line) if self._launch.has_started:
                self.progress.output(line)

    def _output_lost(self, stream: str, error: OSError) -> None:
        if stream not in self._unwritten:
            summary = f"the job's standard {stream} is being lost: {why_unwritable(error)}"
            self._unwritten[stream] = Finding(Cause.BAD_INPUT, "fail", [], summary)
            self.progress.note(summary)
