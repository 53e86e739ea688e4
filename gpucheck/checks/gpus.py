"""Each GPU's health, from what NVML shows. The first rule that objects leaves the GPU out."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from gpucheck.checks.commands import on_host
from gpucheck.model import nvml
from gpucheck.model.causes import Cause
from gpucheck.model.facts import Gpu, Host
from gpucheck.model.findings import Finding, Status
from gpucheck.model.options import Options
from gpucheck.model.units import MIB, counted, format_size
from gpucheck.planner.devices import visibility

_LEAST_FREE_BYTES = 512 * MIB  # a CUDA context and NCCL's buffers
_HEALTH_FIELDS = {
    "free_bytes": "free memory",
    "uncorrected_ecc_errors": "ECC errors",
    "mig_enabled": "MIG mode",
    "compute_mode": "compute mode",
    "process_ids": "running processes",
}


class Objection(NamedTuple):
    cause: Cause
    status: Status
    predicate: str  # completes "GPU 0000:02:00.0 ..."
    command: str = ""  # to run on the host
    advice: str = ""


def check_gpus(host: Host, options: Options) -> Iterator[Finding]:
    unread: dict[str, None] = {}
    for gpu in visibility(host.known).gpus:
        objection = next(filter(None, (rule(gpu, options) for rule in _RULES)), None)
        if objection and objection.status in ("warn", "skip") and options.backend == "mpi":
            continue  # taken, but not broken, and this run puts no work on it
        if objection is None:
            unread |= {
                words: None for field, words in _HEALTH_FIELDS.items() if field in gpu.errors
            }
            continue
        evidence = [", ".join(filter(None, [f"NVML index {gpu.index}", gpu.name, gpu.uuid]))]
        evidence += {
            f"NVML: {error.text}": None
            for field, error in gpu.errors.items()
            if field == "opened" or not nvml.does_not_apply(error)
        }
        command = on_host(host, objection.command) if objection.command else ""
        yield Finding(
            objection.cause,
            objection.status,
            [host.name],
            f"GPU {gpu.label} {objection.predicate}",
            evidence,
            ": ".join(filter(None, [objection.advice, command])),
            gpu=gpu.label,
            left_out=[host.name],
        )
    if unread:
        summary = f"not checked, as the GPUs do not report it: {', '.join(unread)}"
        yield Finding(Cause.GPU_UNREADABLE, "skip", [host.name], summary)


def _unresponsive(gpu: Gpu, options: Options) -> Objection | None:
    if gpu.stuck_in is None:
        return None
    how = "crashed NVML" if gpu.crashed else f"gave NVML no answer in {options.call_timeout_s:g} s"
    stage = "opening it" if gpu.stuck_in == "opened" else f"reading {gpu.stuck_in}"
    return Objection(Cause.GPU_UNRESPONSIVE, "fail", f"{how} while {stage}", "sudo reboot")


def _lost(gpu: Gpu, options: Options) -> Objection | None:
    if not nvml.is_lost(gpu):
        return None
    advice = "Reboot, and if it recurs check the card's power and seating"
    return Objection(Cause.GPU_LOST, "fail", "is lost or needs a reset", "sudo reboot", advice)


def _forbidden(gpu: Gpu, options: Options) -> Objection | None:
    return None if gpu.opened else Objection(Cause.GPU_HIDDEN, "skip", "is closed to this user")


def _uncorrected_ecc(gpu: Gpu, options: Options) -> Objection | None:
    if not gpu.uncorrected_ecc_errors:
        return None
    errors = counted(gpu.uncorrected_ecc_errors, "uncorrected ECC error")
    return Objection(
        Cause.GPU_ECC,
        "fail",
        f"has {errors} since the driver loaded; expected none",
        f"sudo nvidia-smi --gpu-reset -i {gpu.uuid}",
        "Reset it, and replace it if this recurs",
    )


def _prohibited(gpu: Gpu, options: Options) -> Objection | None:
    if gpu.compute_mode != nvml.COMPUTE_PROHIBITED:
        return None
    command = f"sudo nvidia-smi -i {gpu.uuid} -c DEFAULT"
    return Objection(Cause.GPU_COMPUTE_PROHIBITED, "fail", "is in compute mode Prohibited", command)


def _mig(gpu: Gpu, options: Options) -> Objection | None:
    if not gpu.mig_enabled:
        return None
    command = f"sudo nvidia-smi -i {gpu.uuid} -mig 0"
    return Objection(Cause.GPU_MIG, "warn", "is split by MIG, which NCCL cannot use", command)


def _unreadable(gpu: Gpu, options: Options) -> Objection | None:
    fields = [] if gpu.uuid else ["UUID"]
    fields += [
        words
        for field, words in _HEALTH_FIELDS.items()
        if field in gpu.errors and not nvml.does_not_apply(gpu.errors[field])
    ]
    if not fields:
        return None
    predicate = f"cannot be judged: reading its {', '.join(fields)} failed"
    return Objection(Cause.GPU_UNREADABLE, "unknown", predicate, f"nvidia-smi -q -i {gpu.index}")


def _busy(gpu: Gpu, options: Options) -> Objection | None:
    users = f"is in use by process {', '.join(map(str, gpu.process_ids or []))}"
    advice = "Wait for it to be free; see who has it"
    if gpu.free_bytes is not None and gpu.free_bytes < _LEAST_FREE_BYTES:
        needed = format_size(_LEAST_FREE_BYTES)
        predicate = f"has only {format_size(gpu.free_bytes)} free; a rank needs {needed}"
    elif gpu.process_ids and gpu.compute_mode == nvml.COMPUTE_EXCLUSIVE:
        predicate = f"{users}, in exclusive mode"
    elif gpu.process_ids and not options.share_gpus:
        predicate, advice = users, "Wait, or give --share-gpus; see who has it"
    else:
        return None
    return Objection(Cause.GPU_BUSY, "warn", predicate, f"nvidia-smi -i {gpu.uuid}", advice)


_RULES: tuple[Callable[[Gpu, Options], Objection | None], ...] = (
    _unresponsive,
    _lost,
    _forbidden,
    _uncorrected_ecc,
    _prohibited,
    _mig,
    _unreadable,
    _busy,
)
