"""What can go wrong in training, as findings; and whether it can use NCCL."""

from collections.abc import Iterator

from msgspec.structs import replace

from gpucheck.checks.host.software import check_nccl_beside_lost_gpu
from gpucheck.checks.job.launch import recognise
from gpucheck.checks.registry import check_libraries
from gpucheck.model.causes import Cause
from gpucheck.model.facts import Host
from gpucheck.model.findings import Finding
from gpucheck.model.install import Install
from gpucheck.model.options import Options
from gpucheck.model.training import Round
from gpucheck.model.units import counted
from gpucheck.planner.devices import visibility
from gpucheck.train.protocol import Mishap

_THROUGH_HOST = "the GPUs train, but exchange updates over MPI through host memory"
_ON_CPUS = (
    "XGBoost has no way to join GPUs but NCCL, so several sites train on CPUs, in host memory"
)
_TRAINING_MODULES = ("torch", "torchvision", "safetensors", "sklearn", "scipy", "PIL")


def why_not_nccl(
    hosts: list[Host], processes: dict[str, list[int]], options: Options, install: Install
) -> Finding | None:
    with_gpus = [host for host in hosts if host.facts and visibility(host.facts).gpus]
    for host in with_gpus:
        is_crowded = (options.ranks_per_host or 0) > len(visibility(host.known).gpus)
        if is_crowded or max(processes.get(host.label, [1])) > 1:
            return shared_gpus()
    faults = [fault for host in with_gpus for fault in check_nccl_beside_lost_gpu(host)]
    faults += check_libraries(with_gpus, install)
    return without_nccl(faults[0]) if faults else None


def without_nccl(fault: Finding) -> Finding:
    summary = f"{_THROUGH_HOST}: {fault.summary}"
    return Finding(Cause.NCCL_UNUSED, "warn", fault.hosts, summary, fault.evidence, fault.fix)


def shared_gpus() -> Finding:
    summary = f"{_THROUGH_HOST}, as NCCL cannot put two processes on one GPU"
    return Finding(Cause.NCCL_UNUSED, "skip", [], summary)


def as_it_affects_xgboost(finding: Finding) -> Finding:
    return replace(finding, status="warn", summary=finding.summary.replace(_THROUGH_HOST, _ON_CPUS))


def check_workers(hosts: list[Host], processes: dict[str, list[int]]) -> Iterator[Finding]:
    for host in hosts:
        present = len(visibility(host.facts).gpus) if host.facts else 0
        if present and any(processes.get(host.label, [])[present:]):
            asked = len(processes[host.label])
            summary = f"worker_ips lists {asked} GPUs; it has {present}, so the rest get no process"
            fix = "Shorten its list, or see `gpucheck probe` for a GPU that is missing"
            yield Finding(Cause.TOO_MANY_GPUS_REQUESTED, "warn", [host.name], summary, fix=fix)


def device_failed(host: Host, uuid: str | None, rank: int, mishap: Mishap) -> Finding:
    label, (cause, fix) = host.gpu_label(uuid), _diagnose(mishap, Cause.VALIDATION_FAILED)
    summary = f"{f'GPU {label}' if label else 'a rank on CPUs'} failed validation: {mishap.error}"
    evidence = [f"rank {rank}, on {uuid or 'CPUs'}", *mishap.traceback]
    left_out = [host.name] if uuid else []
    if mishap.is_bad_input:
        summary, evidence = mishap.error, mishap.traceback
    return Finding(cause, "fail", [host.name], summary, evidence, fix, label, left_out)


def client_failed(
    host: Host, uuid: str | None, rank: int, what: str, mishap: Mishap, count: int
) -> Finding:
    more = f" (and {counted(count - 1, 'more time')} here)" if count > 1 else ""
    summary = f"{what} failed on rank {rank} ({uuid or 'CPUs'}): {mishap.error}{more}"
    cause, fix = _diagnose(mishap, Cause.CLIENT_FAILED)
    return Finding(cause, "fail", [host.name], summary, mishap.traceback, fix, host.gpu_label(uuid))


def check_history(history: list[Round]) -> Iterator[Finding]:
    if dropped := [one for one in history if one.non_finite]:
        updates = counted(sum(one.non_finite for one in dropped), "update")
        summary = (
            f"dropped {updates} with NaN or infinite values, first in round {dropped[0].round}"
        )
        fix = "Lower learning_rate, and look for bad samples"
        yield Finding(Cause.UPDATE_NOT_FINITE, "warn", [], summary, fix=fix)
    if idle := sum(not one.clients for one in history):
        summary = f"in {counted(idle, 'round')}, every client went offline before it finished"
        fix = "Raise overcommitment, or check that the device profiles suit the dialect"
        yield Finding(Cause.NO_UPDATE, "warn", [], summary, fix=fix)


def _diagnose(mishap: Mishap, otherwise: Cause) -> tuple[Cause, str]:
    if mishap.is_bad_input:
        return Cause.BAD_INPUT, ""
    if any(f"No module named '{module}'" in mishap.error for module in _TRAINING_MODULES):
        return Cause.LIBRARY_NOT_FOUND, "Install gpucheck there again, with the train extra"
    if "No module named 'xgboost'" in mishap.error:
        return Cause.LIBRARY_NOT_FOUND, "Install gpucheck there again, with the xgboost extra"
    cause, fix = recognise(mishap.error) or (otherwise, "")
    if cause in (Cause.GPU_OUT_OF_MEMORY, Cause.HOST_OUT_OF_MEMORY):
        fix = "Lower batch_size or test_bsz, or run fewer processes there"
    elif "No module named" in mishap.error:
        fix = "Install it there; a task's module may also lie in exp_path or beside the config"
    return cause, fix
