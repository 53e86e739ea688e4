"""Each GPU's links and settings, beside those of the same model in the cluster."""

from collections.abc import Iterator

from gpucheck.checks.host.gpu_issue import GpuIssue, reset_command
from gpucheck.checks.peers import Card, cards, grouped, usual
from gpucheck.model import nvml
from gpucheck.model.causes import Cause
from gpucheck.model.facts import Gpu, Host
from gpucheck.model.findings import Finding, Status

RESEAT = "Reseat the card and its riser, and check the slot's BIOS settings"


def check_gpu_peers(hosts: list[Host]) -> Iterator[Finding]:
    for alike in grouped(cards(hosts), lambda card: card[1].name):
        yield from _power_limits([card for card in alike if card[1].power_limit_w])
        yield from _ecc_modes([card for card in alike if card[1].ecc_enabled is not None])
        with_lanes = (card for card in alike if card[1].pcie_lanes and card[1].pcie_lanes_now)
        for in_like_slots in grouped(with_lanes, _allowed_lanes):
            yield from _pcie_widths(in_like_slots)
        # A virtual machine that is given fewer of a board's GPUs has fewer of its links.
        for on_like_boards in grouped(alike, lambda card: len(card[0].known.gpus)):
            yield from _nvlinks(on_like_boards)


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
            yield GpuIssue(Cause.POWER_LIMIT_DRIFT, "warn", predicate, command).against(host, gpu)


def _ecc_modes(alike: list[Card]) -> Iterator[Finding]:
    is_usual = bool(alike) and usual(bool(gpu.ecc_enabled) for _, gpu in alike)
    for host, gpu in alike:
        if gpu.ecc_enabled != is_usual:
            predicate = f"has ECC {'on' if gpu.ecc_enabled else 'off'}, unlike its peers"
            command = f"sudo nvidia-smi -i {gpu.uuid} -e {int(is_usual)} && sudo reboot"
            yield GpuIssue(Cause.ECC_MODE_DRIFT, "warn", predicate, command).against(host, gpu)


def _is_virtual(host: Host) -> bool:
    return bool(host.known.system and host.known.system.is_virtual)


def _allowed_lanes(card: Card) -> int:
    """What both ends can do. A virtual machine's slots are made up."""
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
