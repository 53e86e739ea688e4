"""Hosts, findings, plan and verdict, as lines for a terminal. Alike hosts share a line."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from rich.text import Text

from gpucheck.model.causes import Cause
from gpucheck.model.facts import Host
from gpucheck.model.findings import Finding
from gpucheck.model.hostnames import fold
from gpucheck.model.plan import Plan
from gpucheck.model.report import EXIT_PASSED, EXIT_UNKNOWN, Report
from gpucheck.model.units import counted, dotted
from gpucheck.planner.mpirun import shell_lines
from gpucheck.render.folding import IN_FULL, fold_findings
from gpucheck.render.text import printable
from gpucheck.render.verdict import verdict

_STYLES = {"fail": "red", "unknown": "magenta", "warn": "yellow", "skip": "cyan", "pass": "green"}
_INDENT = " " * 8
_SHOWN_OF_MANY = 2


def line(text: str, style: str = "") -> Text:
    return Text(printable(text), style)


def host_lines(hosts: list[Host]) -> Iterator[Text]:
    yield line("Hosts", "bold")
    yield from _grouped((host.name, _describe_host(host)) for host in hosts)


def finding_lines(findings: list[Finding]) -> Iterator[Text]:
    """A long list of one kind is shortened to fit a screen, but still names every device."""
    by_kind = defaultdict(list)
    for group in fold_findings(findings):
        by_kind[group.status, group.first.id].append(group)
    for (status, cause), groups in by_kind.items():
        is_short = len(groups) <= IN_FULL or cause == Cause.HARMLESS
        shown = groups if is_short else groups[:_SHOWN_OF_MANY]
        for group in shown:
            yield _headline(status, group.hosts, group.first.summary, cause)
            # The dash keeps a CI runner from taking a quoted line for one of its commands.
            yield from (line(f"{_INDENT}- {text}", "dim") for text in group.evidence)
            if group.first.fix:
                yield line(f"{_INDENT}{group.fix_label}: {group.first.fix}")
        if rest := groups[len(shown) :]:
            devices = _devices((name, more.first) for more in rest for name in more.names)
            yield _headline(status, "", f"{len(rest)} more of this kind{devices}", cause)


def _devices(findings: Iterable[tuple[str, Finding]]) -> str:
    """Give, for example, ": GPU 0 of node[1-3]; mlx5_1 of node4"."""
    hosts = defaultdict(list)
    for name, finding in findings:
        hosts[f"GPU {finding.gpu}" if finding.gpu else finding.rdma_port].append(name)
    named = [f"{part} of {fold(names)}" if part else fold(names) for part, names in hosts.items()]
    return f": {'; '.join(named)}" if named else ""


def _headline(status: str, hosts: str, summary: str, cause: str) -> Text:
    return Text.assemble(
        (status.upper().ljust(len(_INDENT)), f"bold {_STYLES.get(status, 'cyan')}"),
        line(f"{hosts}: " if hosts else "", "bold"),
        line(summary),
        (f" [{cause}]", "dim"),
    )


def plan_lines(report: Report) -> Iterator[Text]:
    if (plan := report.plan) is None:
        return
    where = "NCCL on GPUs" if plan.backend == "nccl" else "MPI on host memory (no GPU is tested)"
    if report.run:
        where = "on GPUs" if plan.uniform_gpus else "on CPUs"
    elif report.training and report.training.mode == "xgboost" and plan.backend == "mpi":
        where = f"XGBoost on {'a GPU' if plan.uniform_gpus and plan.ranks == 1 else 'CPUs'}"
    elif report.training and plan.backend == "mpi":
        where = f"training on {'GPUs' if plan.uniform_gpus else 'CPUs'}, over MPI"
    size = f"{counted(plan.ranks, 'rank')} on {counted(len(plan.hosts), 'host')}"
    yield line(f"Plan: {size}, {where}", "bold")
    yield from _grouped(
        (
            host.name,
            f"{counted(host.ranks, 'rank')}, NCCL_SOCKET_IFNAME={host.env['NCCL_SOCKET_IFNAME']}",
        )
        for host in plan.hosts
    )
    left_out: defaultdict[Cause, dict[str | None, list[str]]] = defaultdict(dict)
    for exclusion in plan.excluded:
        left_out[exclusion.finding].setdefault(exclusion.gpu, []).append(exclusion.host)
    for cause, hosts in left_out.items():
        parts = (f"GPU {gpu} of {fold(on)}" if gpu else fold(on) for gpu, on in hosts.items())
        yield line(f"  left out: {'; '.join(parts)} ({cause})")


def nccl_tests_lines(plan: Plan, command: str) -> Iterator[Text]:
    heading = f"For your own nccl-tests, use -g {plan.uniform_gpus}. On {plan.hosts[0].name}, run:"
    yield line(heading, "bold")
    yield from map(line, command.split("\n"))


def launch_lines(plan: Plan, command: list[str]) -> Iterator[Text]:
    yield line(f"The launch, on {plan.hosts[0].name}; gpucheck's agents start its daemons:", "bold")
    yield from map(line, shell_lines(command).split("\n"))


def verdict_line(report: Report) -> Text:
    tone = {EXIT_PASSED: report.status, EXIT_UNKNOWN: "unknown"}.get(report.exit_code, "fail")
    return line(verdict(report), f"bold {_STYLES[tone]}")


def finished_at(report: Report) -> str:
    if report.finished_unix_s is None:
        return ""
    return time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(report.finished_unix_s))


def _describe_host(host: Host) -> str:
    if host.facts is None:
        return "not read"
    driver, software = host.facts.driver, host.facts.software
    models = Counter(gpu.name or "unreadable GPU" for gpu in host.facts.gpus)
    parts = [" + ".join(f"{count} x {model}" for model, count in sorted(models.items()))]
    parts[0] = parts[0] or "no GPU seen"
    versions = {
        "driver": driver.version,
        "CUDA": driver.cuda_version and dotted(driver.cuda_version),
        "NCCL": software.nccl and software.nccl.version and dotted(software.nccl.version),
        "CuPy": software.cupy_version,
        "gpucheck": software.gpucheck.partition("+")[0],
    }
    return ", ".join(parts + [f"{name} {version}" for name, version in versions.items() if version])


def _grouped(descriptions: Iterable[tuple[str, str]]) -> Iterator[Text]:
    names = defaultdict(list)
    for name, description in descriptions:
        names[description].append(name)
    labels = {description: fold(group) for description, group in names.items()}
    width = min(32, max(map(len, labels.values()), default=0))
    for description, label in labels.items():
        yield line(f"  {label:<{width}}  {description}")
