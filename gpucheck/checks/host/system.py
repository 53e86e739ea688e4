"""Limits and settings where the ranks will run."""

from collections.abc import Iterator

from gpucheck.checks.fixes import on_host
from gpucheck.checks.host.gpu_peers import is_on_a_switch
from gpucheck.model import nvml
from gpucheck.model.causes import Cause
from gpucheck.model.facts import Host, System
from gpucheck.model.findings import Finding, Status
from gpucheck.model.options import Options
from gpucheck.model.units import MIB, format_size

_FULL_SHM_BYTES = 8 * MIB  # less than one NCCL connection takes
# From these versions on, NCCL shares host memory through CUDA.
_NCCL_WITHOUT_SHM, _CUDA_WITHOUT_SHM = (2, 24, 0), (12, 6)
_FILES_PER_RANK = 4
_NO_LIMIT = -1


def check_systems(hosts: list[Host], options: Options) -> Iterator[Finding]:
    systems = [(host, host.known.system) for host in hosts if host.known.system]
    most_shm_bytes = max((system.shm_free_bytes or 0 for _, system in systems), default=0)
    ranks = sum(max(1, len(host.known.gpus)) for host in hosts)
    for host, system in systems:
        yield from _shared_memory(host, system, options, most_shm_bytes)
        yield from _open_files(host, system, options, ranks)
        yield from _debug_variables(host, system, options)
        yield from _fabric(host)
        if not system.is_virtual:  # a virtual machine needs both ACS and the IOMMU
            yield from _peer_paths(host, system, spans_hosts=len(hosts) > 1)


def _shared_memory(
    host: Host, system: System, options: Options, most_bytes: int
) -> Iterator[Finding]:
    free_bytes, wanted_bytes = system.shm_free_bytes, int(options.policy.thresholds.shm_mib * MIB)
    if free_bytes is not None and free_bytes >= wanted_bytes:
        return
    summary = "/dev/shm cannot be written"
    if free_bytes is not None:
        summary = f"/dev/shm has {format_size(free_bytes)} free; wanted {format_size(wanted_bytes)}"
    facts, nccl = host.known, host.known.software.nccl
    status: Status = "warn"
    if (free_bytes or 0) < _FULL_SHM_BYTES:
        status = "fail"
    elif len(facts.gpus) < 2 and most_bytes < wanted_bytes:
        return  # a container's default, with no GPUs to connect through it
    elif (
        nccl
        and (nccl.version or ()) >= _NCCL_WITHOUT_SHM
        and (facts.driver.cuda_version or ()) >= _CUDA_WITHOUT_SHM
        and system.nccl_settings.get("NCCL_CUMEM_HOST_ENABLE") != "0"
    ):
        status, summary = "skip", f"{summary}, but this NCCL and driver hardly use it"
    size = f"{max(wanted_bytes // MIB, 1)}m"
    remount = on_host(host, f"sudo mount -o remount,rw,size={size} /dev/shm")
    fix = f"Clear it, start the container with --shm-size={size}, or: {remount}"
    yield Finding(Cause.SHM_TOO_SMALL, status, [host.name], summary, fix=fix * (status != "skip"))


def _open_files(host: Host, system: System, options: Options, ranks: int) -> Iterator[Finding]:
    soft, hard = system.open_files
    least = int(options.policy.thresholds.open_files)
    # NCCL raises its own limit to the hard one, so only that must grow with the job.
    for limit, wanted in ((soft, least), (hard, _FILES_PER_RANK * ranks)):
        if limit != _NO_LIMIT and limit < wanted:
            yield Finding(
                Cause.OPEN_FILES_LIMIT,
                "warn",
                [host.name],
                f"a rank may open {limit} files; wanted {wanted}",
                [f"soft limit {soft}, hard limit {hard}"],
                limits_fix(host, "nofile", str(max(wanted, 65536))),
            )
            return


def limits_fix(host: Host, limit: str, value: str) -> str:
    command = f'echo "* - {limit} {value}" | sudo tee /etc/security/limits.d/{limit}.conf'
    in_docker = f"--ulimit {limit}={value.replace('unlimited', '-1')}"
    return f"Start the container with {in_docker}, or: {on_host(host, command)}"


def _debug_variables(host: Host, system: System, options: Options) -> Iterator[Finding]:
    # One that was passed with --env is meant.
    if names := [name for name in system.debug_variables if name not in options.env]:
        summary = f"{', '.join(names)} attaches a profiler or a debugger to every CUDA program"
        fix = f"unset {' '.join(names)}, in that host's shell start-up files too"
        yield Finding(Cause.DEBUG_VARIABLES, "warn", [host.name], summary, fix=fix)


def _fabric(host: Host) -> Iterator[Finding]:
    broken = [
        f"GPU {gpu.label}: fabric state {fabric.state}, status {fabric.status}"
        for gpu in host.known.gpus
        if (fabric := gpu.fabric)
        and (
            fabric.state == nvml.FABRIC_NOT_STARTED
            or (fabric.state == nvml.FABRIC_COMPLETED and fabric.status)
        )
    ]
    if broken:
        start = on_host(host, "sudo systemctl restart nvidia-fabricmanager")
        yield Finding(
            Cause.FABRIC_MANAGER,
            "fail",
            [host.name],
            "its GPUs have not joined the NVSwitch fabric",
            broken[:2],
            f"With a fabric manager of the driver's version, {host.known.driver.version}: {start}",
            left_out=[host.name],
        )


def _peer_paths(host: Host, system: System, *, spans_hosts: bool) -> Iterator[Finding]:
    facts, names = host.known, [host.name]
    over_pcie = bool(
        facts.peer_access
        and facts.peer_access.supported
        and system.nccl_settings.get("NCCL_P2P_DISABLE") != "1"
        and not all(is_on_a_switch(host, gpu) for gpu in facts.gpus)
    )
    over_rdma = spans_hosts and system.gpudirect and any(p.active for p in facts.rdma_ports)
    own = {gpu.pci for gpu in facts.gpus}
    devices = [device for device in facts.pci_gpus or [] if device.address in own]
    if over_pcie and any(device.iommu in ("DMA", "DMA-FQ") for device in devices):
        summary = "the IOMMU translates addresses, which can hang or corrupt copies between GPUs"
        fix = "Add iommu=pt to the kernel's command line, and reboot"
        yield Finding(Cause.IOMMU_ENABLED, "warn", names, summary, fix=fix)
    if not (over_pcie or over_rdma):
        return
    if bridges := sorted({name for device in devices for name in device.acs_bridges or []}):
        loop = f"for b in {' '.join(bridges)}; do sudo setpci -s $b ECAP_ACS+6.w=0; done"
        summary = "ACS sends direct PCIe transfers through the CPU, which slows or hangs them"
        fix = f"Turn ACS off in the BIOS or, until the next boot: {on_host(host, loop)}"
        yield Finding(Cause.ACS_ENABLED, "warn", names, summary, fix=fix)
    elif any(device.acs_bridges is None for device in devices):
        yield Finding(Cause.ACS_ENABLED, "skip", names, "ACS was not checked, as that takes root")
