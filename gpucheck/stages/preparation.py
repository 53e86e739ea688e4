"""The path that every command shares: probe, check, choose a network, plan, try the GPUs."""

from collections.abc import Callable, Iterable

from msgspec.structs import replace

from gpucheck.checks.gate import apply_ignores
from gpucheck.checks.host.contact import check_contact
from gpucheck.checks.host.drift import check_links
from gpucheck.checks.host.growth import check_growth
from gpucheck.checks.registry import check_hosts, check_libraries
from gpucheck.checks.request import check_anything_left, check_request, check_strict
from gpucheck.inputs.install import this_install
from gpucheck.model.facts import Host
from gpucheck.model.findings import Finding, overall_status
from gpucheck.model.network import Endpoint
from gpucheck.model.options import Options
from gpucheck.model.plan import Plan
from gpucheck.model.report import Report
from gpucheck.model.trial import Exercise
from gpucheck.planner.devices import choose_backend, usable_gpus
from gpucheck.planner.plan import make_plan
from gpucheck.runtime.launcher.cluster import Cluster
from gpucheck.stages import gpu_work
from gpucheck.stages.network import settle_network


class Preparation:
    """Keeps `report` current at every step, so that an interrupted run still has one."""

    def __init__(
        self,
        cluster: Cluster,
        options: Options,
        report: Report,
        shape: Callable[[Plan], Plan | None] = lambda plan: plan,
        failures: list[Finding] | None = None,
        vet: Callable[[Plan | None, list[Finding]], Iterable[Finding]] = lambda *_: (),
    ) -> None:
        """A caller that goes on changing `failures` calls `replan` after.

        A failure from `vet` refuses the plan.
        """
        self._cluster, self._options, self._report = cluster, options, report
        self._shape, self._vet = shape, vet
        self._install = this_install()
        self._findings: list[Finding] = []
        self._library_findings: list[Finding] = []
        self._failures = [] if failures is None else failures
        self._endpoints: dict[str, list[Endpoint]] = {}
        self._tried: set[tuple[str, str]] = set()

    def plan(self, hosts: list[Host] | None = None) -> None:
        """Puts no work on a GPU. `hosts` is given where the cluster is already connected."""
        report, options = self._report, self._options
        report.hosts = hosts = hosts or self._cluster.connect()
        self._findings = check_hosts(hosts, options)
        usable = usable_gpus(hosts, apply_ignores(self._findings, options.policy))
        fit = [host for host in hosts if host.name in usable]
        if choose_backend(hosts, options) == "nccl":
            self._library_findings = check_libraries(fit, self._install)
        self.replan()
        if fit:
            self._endpoints, report.networks, findings = settle_network(
                self._cluster, fit, options.interface
            )
            self._findings += findings
            self.add(check_links(fit, self._endpoints))

    def try_gpus(self, exercise: Exercise | None = None) -> None:
        """Leave in the plan only GPUs that have computed and run NCCL."""
        if not self._report.plan or self._report.plan.backend != "nccl":
            return
        self._library_findings = [replace(f, left_out=f.hosts) for f in self._library_findings]
        # Under -g, a spare takes the place of a GPU that fails, and is tried in its turn.
        while (plan := self.replan()) and (
            untried := {(host.name, gpu) for host in plan.hosts for gpu in host.gpus} - self._tried
        ):
            load_s = round(exercise.load_s) if exercise else 0
            load = f", under load for {load_s} s" if load_s else ""
            self._cluster.begin(f"trying each GPU{load}")
            self._failures += gpu_work.run_trials(
                self._cluster, plan, untried, exercise, self._options
            )
            self._tried |= untried

    def read_again(self) -> None:
        """Judge the counters by their growth since the hosts were first read."""
        findings = list(gpu_work.read_again(self._cluster, self._options))
        for host in self._report.hosts:
            findings += check_growth(host, self._options)
        self.add(findings)

    def add(self, findings: Iterable[Finding]) -> None:
        """Verdicts that a policy may ignore. One that only repeats an earlier one is dropped."""
        known = set(map(_subject, self._findings))
        self._findings += [finding for finding in findings if _subject(finding) not in known]
        self.replan()

    def add_failures(self, findings: Iterable[Finding]) -> None:
        """Work that went wrong, which no policy can ignore."""
        self._failures += findings
        self.replan()

    def lost_hosts(self) -> list[Finding]:
        """Findings for hosts that were lost after planning."""
        contact = check_contact(self._report.hosts, self._options.python, self._install)
        return [finding for finding in contact if finding not in self._report.findings]

    def replan(self) -> Plan | None:
        report, options = self._report, self._options
        findings = check_contact(report.hosts, options.python, self._install)
        findings += self._findings + self._library_findings
        findings = [*apply_ignores(findings, options.policy), *self._failures]
        plan = make_plan(report.hosts, findings, self._endpoints, options)
        plan = self._shape(plan) if plan else None
        answers = list(check_request(plan, report.hosts, findings, options)) if plan else []
        answers += check_anything_left(report.hosts, findings, options)
        answers += check_strict(findings, options)
        answers += self._vet(plan, findings)
        report.findings = findings + answers
        report.plan = None if overall_status(answers) == "fail" else plan
        return report.plan


def _subject(finding: Finding) -> tuple[object, ...]:
    # A figure in the summary, such as a count or a temperature, may have moved since.
    wording = "".join(char for char in finding.summary if not char.isdigit())
    return finding.id, finding.status, finding.gpu, wording, *finding.hosts
