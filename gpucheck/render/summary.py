"""Hosts, findings, plan and verdict, as lines for a terminal. Alike hosts share a line."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from rich.text import Text

from gpucheck.model.facts import Host
from gpucheck.model.findings import Finding, worst_first
from gpucheck.model.hostnames import fold
from gpucheck.model.plan import Plan
from gpucheck.model.report import EXIT_PASSED, EXIT_UNKNOWN, Report
from gpucheck.model.units import counted, dotted
from gpucheck.planner.mpirun import shell_lines
from gpucheck.render.text import printable

_STYLES = {"fail": "red", "unknown": "magenta", "warn": "yellow", "skip": "cyan", "pass": "green"}
_INDENT = " " * 8


def line(text: str, style: str = "") -> Text:
    return Text(printable(text), style)


def host_lines(hosts: list[Host]) -> Iterator[Text]:
    yield line("Hosts", "bold")
    yield from _grouped((host.name, _describe_host(host)) for host in hosts)


def finding_lines(findings: list[Finding]) -> Iterator[Text]:
    alike: defaultdict[tuple[str, ...], list[Finding]] = defaultdict(list)
    for finding in worst_first(findings):
        alike[finding.status, finding.id, finding.summary, finding.fix].append(finding)
    for first, *others in alike.values():
        hosts = fold(name for finding in (first, *others) for name in finding.hosts)
        yield Text.assemble(
            (first.status.upper().ljust(len(_INDENT)), f"bold {_STYLES[first.status]}"),
            line(f"{hosts}: " if hosts else "", "bold"),
            line(first.summary),
            (f" [{first.id}]", "dim"),
        )
        if first.is_problem:
            yield from (line(_INDENT + evidence, "dim") for evidence in first.evidence)
        if first.fix:
            yield line(f"{_INDENT}fix: {first.fix}")


def plan_lines(plan: Plan) -> Iterator[Text]:
    where = "NCCL on GPUs" if plan.backend == "nccl" else "MPI on host memory (no GPU is tested)"
    size = f"{counted(plan.ranks, 'rank')} on {counted(len(plan.hosts), 'host')}"
    yield line(f"Plan: {size}, {where}", "bold")
    yield from _grouped(
        (
            host.name,
            f"{counted(host.ranks, 'rank')}, NCCL_SOCKET_IFNAME={host.env['NCCL_SOCKET_IFNAME']}",
        )
        for host in plan.hosts
    )
    left_out = defaultdict(list)
    for exclusion in plan.excluded:
        left_out[exclusion.gpu, exclusion.finding].append(exclusion.host)
    for (gpu, cause), names in left_out.items():
        yield line(f"  left out: {f'GPU {gpu} of ' if gpu else ''}{fold(names)} ({cause})")


def nccl_tests_lines(plan: Plan, command: str) -> Iterator[Text]:
    heading = f"For your own nccl-tests, use -g {plan.uniform_gpus}. On {plan.hosts[0].name}, run:"
    yield line(heading, "bold")
    yield from map(line, command.split("\n"))


def launch_lines(plan: Plan, command: list[str]) -> Iterator[Text]:
    yield line(f"The launch, on {plan.hosts[0].name}; gpucheck's agents start its daemons:", "bold")
    yield from map(line, shell_lines(command).split("\n"))


def verdict_line(report: Report) -> Text:
    counts = Counter(finding.status for finding in report.findings if finding.is_problem)
    words = {"fail": "failure", "unknown": "unknown", "warn": "warning"}
    problems = ", ".join(counted(n, words[status]) for status, n in counts.items())
    if report.exit_code == EXIT_UNKNOWN:
        return line(f"UNKNOWN: {problems}", "bold magenta")
    if report.exit_code != EXIT_PASSED:
        nothing_ran = report.sweep and report.job is None
        return line(f"FAILED: {problems}{'; nothing was launched' * bool(nothing_ran)}", "bold red")
    notes = [f"{problems} above"] if problems else []
    if report.sweep and report.job is None:
        return line("; ".join(["DRY RUN: nothing was launched", *notes]), "bold")
    if report.sweep and report.plan:
        checked = "no wrong value" if report.sweep.check_rounds else "values not checked (-c 0)"
        backend = "NCCL" if report.plan.backend == "nccl" else "MPI on host memory"
        ranks = counted(report.plan.ranks, "rank")
        notes.insert(0, f"{report.command} on {ranks} over {backend}, {checked}")
    return line("PASSED" + ": " * bool(notes) + "; ".join(notes), f"bold {_STYLES[report.status]}")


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
        "CuPy": next((v for name, v in software.packages.items() if name.startswith("cupy")), None),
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
