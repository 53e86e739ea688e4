"""Judges preflight's work on the GPUs: their speeds, their state under load, and their copies."""

from collections import Counter
from collections.abc import Callable, Iterator
from operator import itemgetter
from typing import NamedTuple

from gpucheck.checks.check import Run, check, passed_if
from gpucheck.checks.fixes import on_host
from gpucheck.checks.host.gpu_health import heat, throttled_by
from gpucheck.checks.host.gpu_issue import COOLING, RESEAT, GpuIssue
from gpucheck.checks.host.gpu_peers import allowed_lanes, narrows_when_idle
from gpucheck.checks.peers import Card, cards, grouped
from gpucheck.model import nvml
from gpucheck.model.causes import Cause
from gpucheck.model.facts import Gpu, Host
from gpucheck.model.findings import Finding, Status
from gpucheck.model.plan import Plan
from gpucheck.model.policy import Policy, Thresholds
from gpucheck.model.trial import Figures, Load, PeerCopy
from gpucheck.planner.devices import visibility

_SAMPLES_TO_BE_SUSTAINED = 3
P2P_FIX = "Turn ACS off or boot with iommu=pt; until then, export NCCL_P2P_DISABLE=1"


class _Measure(NamedTuple):
    field: str  # of Figures, and of Expectations where there is one
    words: str
    unit: str
    advice: str
    is_a_link: bool = False
    pick: Callable[[list[float]], float] = max  # among a GPU's trials

    def slow_ratio(self, limits: Thresholds) -> float:
        return limits.slow_link_ratio if self.is_a_link else limits.slow_gpu_ratio


MEASURES = (
    # A second, short trial would clear a GPU that slows down only once it is hot.
    _Measure("matmul_tflop_s", "multiplies matrices", "TFLOP/s", COOLING, pick=itemgetter(0)),
    _Measure("memory_gb_s", "copies within its memory", "GB/s", COOLING),
    _Measure("host_to_device_gb_s", "copies from the host", "GB/s", RESEAT, is_a_link=True),
)


def _were_compared(host: Host, run: Run) -> Status:
    are_timed = 0 < len(_timed([host])) == len(visibility(host.known).gpus)
    return passed_if(are_timed and (host.name, Cause.SLOW_GPU) not in run.notes)


@check("gpu-speed", _were_compared, Cause.SLOW_GPU)
def check_speeds(hosts: list[Host], policy: Policy) -> Iterator[Finding]:
    """In `preflight`, each GPU computes and copies about as fast as others of its model."""
    timed = _timed(hosts)
    for measure in MEASURES:
        # The slot limits a copy from the host, and does nothing to the rest.
        def kind(card: Card, by_slot: bool = measure.is_a_link) -> object:
            gpu = card[1]
            return gpu.name, by_slot and (gpu.pcie_generation, gpu.pcie_lanes_now)

        for alike in grouped(timed, kind):
            yield from _slow_among(alike, measure, policy)
    for host, gpu in (alike[0] for alike in grouped(timed, _model) if len(alike) == 1):
        summary = f"GPU {gpu.label} has no peer of its model to compare its speed with"
        yield Finding(Cause.SLOW_GPU, "skip", [host.name], summary, gpu=gpu.label)


def check_unmeasured(plan: Plan, hosts: list[Host], policy: Policy) -> Iterator[Finding]:
    if not (policy.expect.memory_gb_s or policy.expect.host_to_device_gb_s):
        return
    timed = {(host.name, gpu.uuid) for host, gpu in _timed([h for h in hosts if h.facts])}
    untimed = (host.name for host, uuid in plan.placements() if (host.name, uuid) not in timed)
    if names := list(dict.fromkeys(untimed)):
        summary = "the policy's GPU speeds cannot be judged, as a GPU was shared or not tested"
        fix = "Drop --share-gpus and --backend mpi, or those expectations"
        yield Finding(Cause.SLOW_GPU, "unknown", names, summary, fix=fix)


def _were_sampled(host: Host, run: Run) -> Status:
    trials = [_figures(host, gpu) for gpu in visibility(host.known).gpus]
    return passed_if(trials and all(figures and figures[0].load.samples for figures in trials))


@check("gpu-load", _were_sampled)
def check_loads(hosts: list[Host], thresholds: Thresholds) -> Iterator[Finding]:
    """In `preflight`, no GPU overheats, throttles or slows its PCIe link under load."""
    for host, gpu in cards(hosts):
        if figures := _figures(host, gpu):
            load = figures[0].load
            issues = [*_under_load(gpu, load, thresholds), *_link_under_load(host, gpu, load)]
            yield from (issue.against(host, gpu) for issue in issues)


@check("gpu-copies", lambda host, run: passed_if(host.peer_copies and host.peer_copies.copies))
def check_peer_copies(host: Host) -> Iterator[Finding]:
    """In `preflight`, direct copies between the host's planned GPUs arrive intact."""
    if (tested := host.peer_copies) is None:
        return
    bad = [copy for copy in tested.copies if copy.wrong != 0]
    if tested.finished and not bad:
        return
    ending = tested.error or "it hung"
    evidence = [
        f"{host.gpu_label(copy.source)} -> {host.gpu_label(copy.target)}: "
        + (f"{copy.wrong} words arrived wrong" if copy.wrong else ending)
        for copy in bad[:4]
    ]
    summary, gpu, fix = "direct copies between its GPUs fail", None, P2P_FIX
    if tested.finished and (uuid := _common_gpu(bad, tested.copies)):
        gpu = host.gpu_label(uuid)
        summary = f"direct copies with GPU {gpu} arrive wrong; those among the others do not"
        fix = f"Reset and reseat it: {on_host(host, f'sudo nvidia-smi --gpu-reset -i {uuid}')}"
    names = [host.name]
    yield Finding(Cause.P2P_BLOCKED, "fail", names, summary, evidence or [ending], fix, gpu, names)


def _timed(hosts: list[Host]) -> list[Card]:
    """Give the GPUs whose speeds count: those that were timed with no other process on them."""
    return [(h, g) for h, g in cards(hosts) if _figures(h, g) and not g.process_ids]


def _model(card: Card) -> str | None:
    return card[1].name


def _figures(host: Host, gpu: Gpu) -> list[Figures]:
    return [trial.figures for trial in host.trials if trial.uuid == gpu.uuid and trial.figures]


def _slow_among(alike: list[Card], measure: _Measure, policy: Policy) -> Iterator[Finding]:
    speeds = [measure.pick([getattr(f, measure.field) for f in _figures(*card)]) for card in alike]
    # Nothing makes a GPU too fast, so a high rank is safe, and still works if most are slow.
    peers = sorted(speeds)[3 * len(speeds) // 4]
    ratio = measure.slow_ratio(policy.thresholds)
    expected = getattr(policy.expect, measure.field, None) or 0
    for (host, gpu), speed in zip(alike, speeds, strict=True):
        if speed < max(ratio * peers, expected):
            wanted = f"the policy expects {expected:g}"
            wanted = wanted if speed < expected else f"its peers reach {peers:.4g}"
            predicate = f"{measure.words} at {speed:.4g} {measure.unit}; {wanted}"
            issue = GpuIssue(Cause.SLOW_GPU, "fail", predicate, "", measure.advice, measure.field)
            yield issue.against(host, gpu)


def _under_load(gpu: Gpu, load: Load, thresholds: Thresholds) -> Iterator[GpuIssue]:
    why = throttled_by(load.clock_reasons)
    if load.slowdown_samples >= max(_SAMPLES_TO_BE_SUSTAINED, load.samples / 10):
        share = f"{load.slowdown_samples / load.samples:.0%}"
        predicate = f"was slowed by {why or 'its hardware'} for {share} of the time under load"
        yield GpuIssue(Cause.GPU_THROTTLED, "fail", predicate, "", COOLING)
    elif why:
        predicate = f"was slowed by {why} under load"
        yield GpuIssue(Cause.GPU_THROTTLED, "warn", predicate, "", COOLING, "under load")
    if load.hottest_c and gpu.temperature_c:
        yield from heat("core", (load.hottest_c, gpu.temperature_c[1]), thresholds)


def _link_under_load(host: Host, gpu: Gpu, load: Load) -> Iterator[GpuIssue]:
    if nvml.is_coherent(gpu):
        return
    if narrows_when_idle(gpu) and gpu.pcie_lanes and (lanes := load.pcie_lanes):
        allowed = allowed_lanes((host, gpu))
        peers = (f.load.pcie_lanes or 0 for trial in host.trials if (f := trial.figures))
        if lanes < allowed and (len(host.known.gpus) == 1 or lanes < max(peers)):
            predicate = f"copies on {lanes} PCIe lanes, where card and slot allow {allowed}"
            yield GpuIssue(Cause.PCIE_DEGRADED, "warn", predicate, "", RESEAT, "lanes")
    if load.pcie_generation and load.pcie_generation < (gpu.pcie_generation or 0):
        predicate = (
            f"copies at PCIe generation {load.pcie_generation}, "
            f"where card and slot allow {gpu.pcie_generation}"
        )
        yield GpuIssue(Cause.PCIE_DEGRADED, "warn", predicate, "", RESEAT, "generation")


def _common_gpu(bad: list[PeerCopy], copies: list[PeerCopy]) -> str | None:
    """Find the GPU that is in every bad copy, if the others work without it."""
    counts = Counter(uuid for copy in bad for uuid in (copy.source, copy.target))
    common = [uuid for uuid, count in counts.items() if count == len(bad)]
    if len(common) == 1 and any(common[0] not in (copy.source, copy.target) for copy in copies):
        return common[0]
    return None
