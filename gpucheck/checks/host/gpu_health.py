"""Wear, heat and the driver's own verdict, on a GPU that opens. Every issue counts."""

from collections.abc import Callable, Iterator

from gpucheck.checks.host.gpu_issue import GpuIssue, reset_command
from gpucheck.model import nvml
from gpucheck.model.causes import Cause
from gpucheck.model.facts import Gpu, Host
from gpucheck.model.findings import Finding
from gpucheck.model.policy import Thresholds
from gpucheck.model.units import counted

_MOST_UNCORRECTED_REMAPS = 512
_MOST_RETIRED_PAGES = 63
_REPLACE = "Have the card replaced"
COOLING = "Check its fans, airflow and power cables"
_RECOVERY_ACTIONS = {
    1: "a reset",
    2: "a reboot",
    3: "peer traffic to be drained",
    4: "its work to be drained, then a reset",
    5: "the IMEX domain to be recovered",
    6: "a bus reset",
    7: "a reboot of the whole system",
}
_THROTTLES = {
    nvml.CLOCKS_THERMAL: "overheating",
    nvml.CLOCKS_POWER_BRAKE: "the power brake",
    nvml.CLOCKS_SOFT_THERMAL: "its temperature",
}

GpuIssues = Iterator[GpuIssue]


def check_health(host: Host, gpu: Gpu, thresholds: Thresholds) -> Iterator[Finding]:
    return (found.against(host, gpu) for rule in _RULES for found in rule(gpu, thresholds))


def throttled_by(clock_reasons: int) -> str:
    """The bare hardware flag is left out, since it flickers when clocks change."""
    return " and ".join(words for bit, words in _THROTTLES.items() if clock_reasons & bit)


def heat(part: str, reading_c: tuple[int, int] | None, thresholds: Thresholds) -> GpuIssues:
    """Against the card's own limit, as no fixed one suits two models."""
    now_c, limit_c = reading_c or (0, 0)
    if limit_c and now_c >= limit_c - thresholds.temperature_margin_c:
        predicate = f"has its {part} at {now_c} C; it slows down at {limit_c} C"
        yield GpuIssue(
            Cause.GPU_HOT, "fail" if now_c >= limit_c else "warn", predicate, "", COOLING
        )


def _recovery(gpu: Gpu, thresholds: Thresholds) -> GpuIssues:
    if action := gpu.recovery_action:
        predicate = f"needs {_RECOVERY_ACTIONS.get(action, f'action {action}')}, says the driver"
        command = reset_command(gpu) if action in (1, 4) else "sudo reboot"
        yield GpuIssue(Cause.GPU_NEEDS_RECOVERY, "fail", predicate, command)


def _ecc(gpu: Gpu, thresholds: Thresholds) -> GpuIssues:
    if gpu.uncorrected_ecc_errors:
        errors = counted(gpu.uncorrected_ecc_errors, "uncorrected ECC error")
        predicate = f"has {errors} since the driver loaded; expected none"
        advice = "Reset it, and replace it if this recurs"
        yield GpuIssue(Cause.GPU_ECC, "fail", predicate, reset_command(gpu), advice)
    if gpu.sram_threshold_exceeded:
        yield GpuIssue(Cause.GPU_ECC, "fail", "is past its limit of SRAM errors", "", _REPLACE)


def _remapping(gpu: Gpu, thresholds: Thresholds) -> GpuIssues:
    worn, rows = Cause.GPU_MEMORY_WORN, gpu.remapped_rows
    if rows and rows.failed:
        yield GpuIssue(worn, "fail", "failed to remap a bad memory row", "", _REPLACE)
    elif rows and rows.uncorrected >= _MOST_UNCORRECTED_REMAPS:
        predicate = f"has remapped {rows.uncorrected} rows; the limit is {_MOST_UNCORRECTED_REMAPS}"
        yield GpuIssue(worn, "fail", predicate, "", _REPLACE)
    elif rows and rows.pending:  # NVML documents this as safe to run on
        predicate = "has a memory row waiting to be remapped"
        yield GpuIssue(worn, "warn", predicate, reset_command(gpu), "When it is idle")
    if gpu.repair_pending:
        yield GpuIssue(worn, "warn", "has a repair waiting", reset_command(gpu), "When it is idle")


def _retirement(gpu: Gpu, thresholds: Thresholds) -> GpuIssues:
    worn, pages = Cause.GPU_MEMORY_WORN, gpu.retired_pages or 0
    predicate = f"has retired {pages} memory pages; the limit is {_MOST_RETIRED_PAGES}"
    if pages >= _MOST_RETIRED_PAGES:
        yield GpuIssue(worn, "fail", predicate, "", _REPLACE)
    elif gpu.retirement_pending:
        yield GpuIssue(worn, "fail", "is still using a page that it must retire", "sudo reboot")
    elif pages > thresholds.retired_pages:
        yield GpuIssue(worn, "warn", predicate, "", "Plan to replace the card")


def _throttling(gpu: Gpu, thresholds: Thresholds) -> GpuIssues:
    reasons = gpu.clock_reasons or 0
    if reasons & nvml.CLOCKS_IDLE:
        reasons &= ~nvml.CLOCKS_SOFT_THERMAL  # its clocks are low anyway
    if why := throttled_by(reasons):
        yield GpuIssue(Cause.GPU_THROTTLED, "warn", f"is slowed by {why}", "", COOLING)


def _temperature(gpu: Gpu, thresholds: Thresholds) -> GpuIssues:
    yield from heat("core", gpu.temperature_c, thresholds)
    yield from heat("memory", gpu.memory_temperature_c, thresholds)


def _settings(gpu: Gpu, thresholds: Thresholds) -> GpuIssues:
    if gpu.mig_pending and not gpu.mig_enabled:
        command = f"sudo nvidia-smi -i {gpu.uuid} -mig 0"
        yield GpuIssue(Cause.GPU_MIG, "warn", "will be split by MIG at its next reset", command)
    if gpu.inforom_valid is False:
        advice = "Ask the vendor to flash it again"
        yield GpuIssue(Cause.GPU_INFOROM, "warn", "has a corrupt InfoROM", "", advice)


_RULES: tuple[Callable[[Gpu, Thresholds], GpuIssues], ...] = (
    _recovery,
    _ecc,
    _remapping,
    _retirement,
    _throttling,
    _temperature,
    _settings,
)
