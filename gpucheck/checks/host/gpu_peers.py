"""Compares each GPU's links and settings with those of the same model in the cluster."""

from collections.abc import Iterator

from gpucheck.checks.check import Coverage, Run, check, passed_if
from gpucheck.checks.host.gpu_issue import RESEAT, GpuIssue, gpus_gave, reset_command
from gpucheck.checks.peers import Card, cards, grouped, usual
from gpucheck.model import nvml
from gpucheck.model.causes import DIFFERENCES, Cause
from gpucheck.model.facts import Gpu, Host
from gpucheck.model.findings import Finding, Status, worst
from gpucheck.model.options import Options

_POWER_LIMIT = Cause.new(
    "power-limit-drift", DIFFERENCES, "a GPU has a lower power limit than others",
    """The GPU's power limit is more than 10% below the usual one for its model in this cluster.""",
    "sudo nvidia-smi -i UUID -pl WATTS",
)  # fmt: skip
_ECC_MODE = Cause.new(
    "ecc-mode-drift", DIFFERENCES, "a GPU has another ECC mode than others",
    """ECC is on for this GPU and off for most of its model, or the other way round.""",
    "sudo nvidia-smi -i UUID -e 1 && sudo reboot   # or -e 0, as the others have it",
)  # fmt: skip


def _has_peers(field: str) -> Coverage:
    """Let a check pass only where every GPU gave this field, and has a peer of its model."""

    def coverage(host: Host, run: Run) -> Status:
        gpus = [gpu for _, gpu in cards([host])]
        is_compared = all(getattr(gpu, field) and run.gpu_models[gpu.name] > 1 for gpu in gpus)
        return worst([gpus_gave(field)(host, run), passed_if(is_compared)], "pass")

    return coverage


@check("gpu-settings", _has_peers("power_limit_w"), _POWER_LIMIT, _ECC_MODE)
def check_gpu_settings(hosts: list[Host], options: Options) -> Iterator[Finding]:
    """Each GPU has the power limit and the ECC mode that are usual for its model."""
    for alike in grouped(cards(hosts), lambda card: card[1].name):
        yield from _power_limits([card for card in alike if card[1].power_limit_w])
        yield from _ecc_modes([card for card in alike if card[1].ecc_enabled is not None])


@check("pcie", gpus_gave("pcie_lanes", "pcie_lanes_now"))
def check_pcie(hosts: list[Host], options: Options) -> Iterator[Finding]:
    """Each GPU runs on as many PCIe lanes as its card and slot allow, or as its peers do."""
    with_lanes = (card for card in cards(hosts) if card[1].pcie_lanes and card[1].pcie_lanes_now)
    for alike in grouped(with_lanes, lambda card: (card[1].name, _allowed_lanes(card))):
        yield from _pcie_widths(alike)


@check("nvlink", _has_peers("nvlink_peers"))
def check_nvlinks(hosts: list[Host], options: Options) -> Iterator[Finding]:
    """Each GPU has as many NVLinks up as others of its model."""
    # A virtual machine that is given fewer of a board's GPUs has fewer of its links.
    for alike in grouped(cards(hosts), lambda card: (card[1].name, len(card[0].known.gpus))):
        yield from _nvlinks(alike)


def is_on_a_switch(host: Host, gpu: Gpu) -> bool:
    others = {other.pci for other in host.known.gpus}
    others |= {other.address for other in host.known.pci_gpus or []}
    return any(peer not in others for peer in gpu.nvlink_peers)


def _power_limits(alike: list[Card]) -> Iterator[Finding]:
    usual_w = usual(gpu.power_limit_w or 0 for _, gpu in alike) if alike else 0
    for host, gpu in alike:
        # Board makers ship one model with limits that differ by a tenth.
        if (gpu.power_limit_w or 0) < 0.9 * usual_w:
            predicate = f"is limited to {gpu.power_limit_w} W; its peers, to {usual_w} W"
            command = f"sudo nvidia-smi -i {gpu.uuid} -pl {usual_w}"
            yield GpuIssue(_POWER_LIMIT, "warn", predicate, command).against(host, gpu)


def _ecc_modes(alike: list[Card]) -> Iterator[Finding]:
    is_usual = bool(alike) and usual(bool(gpu.ecc_enabled) for _, gpu in alike)
    for host, gpu in alike:
        if gpu.ecc_enabled != is_usual:
            predicate = f"has ECC {'on' if gpu.ecc_enabled else 'off'}, unlike its peers"
            command = f"sudo nvidia-smi -i {gpu.uuid} -e {int(is_usual)} && sudo reboot"
            yield GpuIssue(_ECC_MODE, "warn", predicate, command).against(host, gpu)


def _is_virtual(host: Host) -> bool:
    return bool(host.known.system and host.known.system.is_virtual)


def _allowed_lanes(card: Card) -> int:
    """Give the lanes that both card and slot have. A virtual machine's slots do not count."""
    host, gpu = card
    slots = [device.slot_lanes for device in host.known.pci_gpus or [] if device.address == gpu.pci]
    return min(filter(None, [gpu.pcie_lanes, *([] if _is_virtual(host) else slots)]))


def _pcie_widths(alike: list[Card]) -> Iterator[Finding]:
    allowed = _allowed_lanes(alike[0])
    widest = max(gpu.pcie_lanes_now or 0 for _, gpu in alike)
    for host, gpu in alike:
        if (lanes := gpu.pcie_lanes_now or 0) >= allowed:
            continue
        predicate = f"runs on {lanes} PCIe lanes, where card and slot allow {allowed}"
        if lanes < widest or (len(alike) == 1 and not _is_virtual(host)):
            found = GpuIssue(Cause.PCIE_DEGRADED, "warn", predicate, "", RESEAT)
        else:
            found = GpuIssue(Cause.PCIE_DEGRADED, "skip", f"{predicate}; no peer has more")
        yield found.against(host, gpu)


def _nvlinks(alike: list[Card]) -> Iterator[Finding]:
    linked = [(host, gpu) for host, gpu in alike if gpu.nvlink_peers]
    if not linked:
        return
    usual_links = usual(len(gpu.nvlink_peers) for _, gpu in linked)
    switched = is_on_a_switch(*linked[0])
    is_sxm = switched or "SXM" in (linked[0][1].name or "")
    status: Status = "fail" if is_sxm else "warn"
    # A PCIe card without a bridge shows every link down.
    for host, gpu in alike if is_sxm else linked:
        # Without a switch, a lost GPU takes its neighbours' links with it.
        beside_a_lost_gpu = not switched and any(map(nvml.is_unopenable, host.known.gpus))
        if len(gpu.nvlink_peers) < usual_links and not gpu.mig_enabled and not beside_a_lost_gpu:
            predicate = f"has {len(gpu.nvlink_peers)} NVLinks up; its peers have {usual_links}"
            advice = "Reset it, restart nvidia-fabricmanager if there is one, or have it serviced"
            found = GpuIssue(Cause.NVLINK_ERROR, status, predicate, reset_command(gpu), advice)
            yield found.against(host, gpu)
