"""A training run: launch, and after a failure probe again and go on from the last checkpoint."""

from collections.abc import Iterable
from functools import partial

from msgspec.structs import replace

from gpucheck.checks.job.launch import check_fault
from gpucheck.checks.request import check_strict
from gpucheck.inputs.environment import interface_choice
from gpucheck.inputs.install import this_install
from gpucheck.model.causes import Cause
from gpucheck.model.errors import InputError
from gpucheck.model.facts import Host
from gpucheck.model.findings import Finding
from gpucheck.model.job import JobFault
from gpucheck.model.options import Options
from gpucheck.model.plan import Plan
from gpucheck.model.report import EXIT_BAD_INPUT, EXIT_FAILED, EXIT_PASSED, Report
from gpucheck.model.training import Training
from gpucheck.planner.mpirun import launch_command
from gpucheck.runtime.launcher.cluster import Cluster
from gpucheck.stages.network import retest_planned_network
from gpucheck.stages.preparation import Preparation
from gpucheck.stages.progress import TrainProgress
from gpucheck.train.config.settings import Settings
from gpucheck.train.launcher import checks
from gpucheck.train.launcher.blame import Blame
from gpucheck.train.launcher.job import TrainJob
from gpucheck.train.launcher.launch import TrainLaunch
from gpucheck.train.launcher.run_folder import RunFolder, make_run_folder
from gpucheck.train.launcher.worker_plan import with_workers


class TrainRun:
    def __init__(self, job: TrainJob, progress: TrainProgress) -> None:
        settings = job.settings
        dialect = settings.dialect if isinstance(settings, Settings) else None
        self.training = Training(mode=settings.mode, dialect=dialect, rounds=settings.rounds)
        self.report = Report(command="train", training=self.training)
        self.options, self.may_go_on = job.options, False
        self.folder: RunFolder | None = None
        self._job, self._progress = job, progress
        self._blame = Blame()
        self._remarks: list[Finding] = []
        self._without_nccl: Finding | None = None

    def attempt(self, cluster: Cluster) -> int:
        report, hosts = self.report, cluster.connect()
        options = self._options_for(hosts)
        blame, shape = self._blame, partial(self._shape, cluster)
        preparation = Preparation(cluster, options, report, shape, blame.findings, self._vet)
        preparation.plan(hosts)
        preparation.add(self._notes(cluster))
        if plan := report.plan:
            report.launch = launch_command(plan, cluster.by_name, options)
        self._progress.planned(report)
        if plan is None or options.dry_run:
            return EXIT_PASSED if plan else EXIT_FAILED

        def leave_out(finding: Finding) -> None:
            self._device_failed(finding)
            preparation.replan()

        report.job = "fail"
        folder, sites = self._open_folder(), self._site_names(plan)
        launch = TrainLaunch(
            cluster, plan, self._job, sites, options, folder, report, self._progress, leave_out
        )
        try:
            launch.run()
        finally:
            self._remarks += launch.remarks()
        return (
            self._judge(launch) if launch.finished else self._recover(launch, preparation, cluster)
        )

    def conclude(self) -> Report:
        report = self.report
        later = [*{repr(own): own for own in self._remarks}.values(), *self._review()]
        report.findings = later + report.findings
        if report.exit_code == EXIT_PASSED and (refusal := list(check_strict(later, self.options))):
            report.findings += refusal
            report.exit_code = EXIT_FAILED
        report.conclude(report.exit_code)
        if self.folder:
            self.folder.write_report("report.json", report)
        return report

    def _shape(self, cluster: Cluster, plan: Plan) -> Plan | None:
        return with_workers(plan, cluster.by_name, self._job.processes, self._blame.failed_ranks)

    def _vet(self, plan: Plan | None, findings: list[Finding]) -> Iterable[Finding]:
        return ()

    def _site_names(self, plan: Plan) -> list[str]:
        return []

    def _notes(self, cluster: Cluster) -> list[Finding]:
        notes = [Finding(Cause.CONFIG_NOTICE, "skip", [], text) for text in self._job.notices]
        notes += checks.check_workers(cluster.hosts, self._job.processes)
        return [*notes, *filter(None, [self._without_nccl])]

    def _device_failed(self, finding: Finding) -> None:
        self._blame.device(finding, self.report.plan)

    def _review(self) -> Iterable[Finding]:
        return checks.check_history(self.training.history)

    def _recover(self, launch: TrainLaunch, preparation: Preparation, cluster: Cluster) -> int:
        lost = preparation.lost_hosts()
        may_go_on = self._settle(launch, launch.fault, cluster) if launch.fault else True
        self.may_go_on = preparation.replan() is not None and may_go_on
        # The next probe does not dial them, which would only cost ssh's timeout.
        self._forget([cluster.by_name[name] for finding in lost for name in finding.hosts])
        self._blame.findings += lost
        return EXIT_FAILED

    def _options_for(self, hosts: list[Host]) -> Options:
        options = self.options
        if options.setup_commands and not options.interface:
            systems = (host.facts.system for host in hosts if host.facts and host.facts.system)
            exported = {
                system.nccl_settings.get("NCCL_SOCKET_IFNAME", ""): None for system in systems
            }
            first, *others = [*filter(None, exported)] or [""]
            names = ",".join([first, *(other.lstrip("^=") for other in others)])
            options = replace(
                options, interface=interface_choice(None, {"NCCL_SOCKET_IFNAME": names})
            )
        if options.backend == "mpi":
            return options
        why = self._without_nccl or checks.why_not_nccl(
            hosts, self._job.processes, options, this_install()
        )
        if why and options.backend == "nccl" and why.status == "skip":
            raise InputError("--backend nccl cannot put two processes on one GPU")
        self._without_nccl = why if options.backend == "auto" else None
        return replace(options, backend="mpi") if self._without_nccl else options

    def _open_folder(self) -> RunFolder:
        if self.folder is None:
            job = self._job
            self.folder = RunFolder(job.resumed or make_run_folder(job.settings), job.settings)
            self.training.output_dir = str(self.folder.path)
        return self.folder

    def _judge(self, launch: TrainLaunch) -> int:
        if launch.stopped:
            self.report.findings.append(launch.stopped)
        if launch.has_started and not launch.stopped:
            self.report.job = "pass"
            return EXIT_PASSED
        causes = {finding.id for finding in self._blame.findings if finding.is_problem}
        return (
            EXIT_BAD_INPUT if causes == {Cause.BAD_INPUT} and not self.report.plan else EXIT_FAILED
        )

    def _settle(self, launch: TrainLaunch, fault: JobFault, cluster: Cluster) -> bool:
        """Records who is at fault, and gives whether another launch could do better."""
        plan, blame = launch.plan, self._blame
        finding = check_fault(fault, plan, cluster.hosts)
        if _is_an_exchange(fault) and (cut_off := retest_planned_network(cluster, plan)):
            blame.findings += cut_off  # the next probe finds it again, and plans around it
            return True
        may_use_mpi = plan.backend == "nccl" and self.options.backend == "auto"
        if may_use_mpi and fault.step_kind == "connecting":
            self._without_nccl = checks.without_nccl(finding)
            return True
        if crash := launch.crashes.get(fault.rank):
            evidence = [crash.mishap.error, *crash.mishap.traceback]
            finding = replace(finding, evidence=evidence, fix="")
        return self._blame_for(finding, launch, fault, cluster)

    def _blame_for(
        self, finding: Finding, launch: TrainLaunch, fault: JobFault, cluster: Cluster
    ) -> bool:
        blame, crash = self._blame, launch.crashes.get(fault.rank)
        if (
            crash and crash.device_works
        ):  # another device would do no better, unless it was the link
            blame.findings.append(finding)
            return _is_an_exchange(fault)
        if not _is_an_exchange(fault) and blame.follows_the_work(finding, fault):
            return False
        blame.fault(finding, fault, launch.plan, cluster.by_name)
        return True

    def _forget(self, lost: list[Host]) -> None:
        gone = {(host.host, host.port) for host in lost}
        if entries := self.options.hosts:
            kept = [entry for entry in entries if (entry.name, entry.port) not in gone]
            self.options = replace(self.options, hosts=kept or entries)


def _is_an_exchange(fault: JobFault) -> bool:
    return fault.step_kind in ("connecting", "exchange", "waiting-for-rank-0")
