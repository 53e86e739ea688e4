"""What a rule holds against one GPU."""

from typing import NamedTuple

from gpucheck.checks.fixes import on_host
from gpucheck.model import nvml
from gpucheck.model.causes import Cause
from gpucheck.model.facts import Gpu, Host
from gpucheck.model.findings import Finding, Status


class GpuIssue(NamedTuple):
    cause: Cause
    status: Status
    predicate: str  # completes "GPU 0000:02:00.0 ..."
    command: str = ""  # to run on the host
    advice: str = ""

    def against(self, host: Host, gpu: Gpu, *evidence: str, leave_out: bool = False) -> Finding:
        """A GPU that fails is always left out."""
        identity = ", ".join(filter(None, [f"NVML index {gpu.index}", gpu.name, gpu.uuid]))
        errors = {
            f"NVML: {error.text}": None
            for field, error in gpu.errors.items()
            if field == "opened" or not nvml.does_not_apply(error)
        }
        command = on_host(host, self.command) if self.command else ""
        return Finding(
            self.cause,
            self.status,
            [host.name],
            f"GPU {gpu.label} {self.predicate}",
            [identity, *evidence, *errors],
            ": ".join(filter(None, [self.advice, command])),
            gpu=gpu.label,
            left_out=[host.name] if leave_out or self.status == "fail" else [],
        )


def reset_command(gpu: Gpu) -> str:
    return f"sudo nvidia-smi --gpu-reset -i {gpu.uuid or gpu.label}"
