"""The path that every command shares: probe, check, choose a network, plan, try the GPUs."""

from msgspec.structs import replace

from gpucheck.api.install import this_install
from gpucheck.api.network import settle_network
from gpucheck.checks.contact import check_contact
from gpucheck.checks.hosts import check_hosts, check_libraries
from gpucheck.checks.job import check_trial
from gpucheck.checks.request import check_anything_left, check_request, check_strict
from gpucheck.model.findings import Finding, overall_status
from gpucheck.model.network import Endpoint
from gpucheck.model.options import Options
from gpucheck.model.plan import Plan
from gpucheck.model.report import Report
from gpucheck.planner.devices import choose_backend, usable_gpus
from gpucheck.planner.plan import gpu_env, make_plan
from gpucheck.runtime import messages
from gpucheck.runtime.cluster import Cluster

_REPLY_MARGIN_S = 15.0


class Preparation:
    """Keeps `report` current at every step, so that an interrupted run still has one."""

    def __init__(self, cluster: Cluster, options: Options, report: Report) -> None:
        self._cluster, self._options, self._report = cluster, options, report
        self._install = this_install()
        self._findings: list[Finding] = []
        self._library_findings: list[Finding] = []
        self._endpoints: dict[str, list[Endpoint]] = {}

    def plan(self) -> None:
        """Puts no work on a GPU."""
        report, options = self._report, self._options
        report.hosts = hosts = self._cluster.connect()
        self._findings = check_hosts(hosts, options)
        usable = usable_gpus(hosts, self._findings)
        fit = [host for host in hosts if host.name in usable]
        if choose_backend(hosts, options) == "nccl":
            self._library_findings = check_libraries(fit, self._install)
        self._replan()
        if fit:
            self._endpoints, report.networks, findings = settle_network(
                self._cluster, fit, options.interface
            )
            self._findings += findings
            self._replan()

    def try_gpus(self) -> None:
        """Leave in the plan only GPUs that have computed and run NCCL."""
        if not self._report.plan or self._report.plan.backend != "nccl":
            return
        self._library_findings = [replace(f, left_out=f.hosts) for f in self._library_findings]
        tried: set[tuple[str, str]] = set()
        # Under -g, a spare takes the place of a GPU that fails, and is tried in its turn.
        while (plan := self._replan()) and (
            untried := {(host.name, gpu) for host in plan.hosts for gpu in host.gpus} - tried
        ):
            self._run_trials(plan, untried)
            tried |= untried

    def lost_hosts(self) -> list[Finding]:
        """Findings for hosts that were lost after planning."""
        contact = check_contact(self._report.hosts, self._options.python, self._install)
        return [finding for finding in contact if finding not in self._report.findings]

    def _replan(self) -> Plan | None:
        report, options = self._report, self._options
        findings = check_contact(report.hosts, options.python, self._install)
        findings += self._findings + self._library_findings
        plan = make_plan(report.hosts, findings, self._endpoints, options)
        answers = list(check_request(plan, report.hosts, findings, options)) if plan else []
        answers += check_anything_left(report.hosts, findings, options)
        answers += check_strict(findings, options)
        report.findings = findings + answers
        report.plan = None if overall_status(answers) == "fail" else plan
        return report.plan

    def _run_trials(self, plan: Plan, untried: set[tuple[str, str]]) -> None:
        self._cluster.begin("trying each GPU")
        hosts = {host.name: host for host in self._report.hosts}
        timeout_s = self._options.timeout_s
        requests = {}
        for planned in plan.hosts:
            facts = hosts[planned.name].known
            envs = {
                str(gpu.uuid): planned.env | gpu_env(facts, [gpu])
                for gpu in facts.gpus
                if (planned.name, gpu.uuid) in untried
            }
            if envs:
                requests[planned.name] = messages.TryGpus(envs, timeout_s)
        replies = self._cluster.ask(requests, messages.Tried, timeout_s + _REPLY_MARGIN_S)
        for name in filter(replies.__contains__, requests):
            for trial in replies[name].trials:
                hosts[name].trials.append(trial)
                self._findings += check_trial(hosts[name], trial)
