"""Whether each host has the GPUs that the policy says it should."""

from collections.abc import Iterator

from gpucheck.checks.fixes import on_host
from gpucheck.checks.host.gpu_issue import GpuIssue
from gpucheck.model.causes import Cause
from gpucheck.model.facts import Host
from gpucheck.model.findings import Finding
from gpucheck.model.policy import Expectations
from gpucheck.model.units import counted
from gpucheck.planner.devices import visibility


def check_expectations(host: Host, expect: Expectations) -> Iterator[Finding]:
    gpus = visibility(host.known).gpus
    if expect.gpus_per_host and len(gpus) != expect.gpus_per_host:
        is_short = len(gpus) < expect.gpus_per_host
        look = on_host(host, "nvidia-smi -L; sudo dmesg | grep NVRM")
        yield Finding(
            Cause.GPU_MISSING if is_short else Cause.UNEXPECTED_GPUS,
            "fail" if is_short else "warn",
            [host.name],
            f"it shows {counted(len(gpus), 'GPU')}; the policy expects {expect.gpus_per_host}",
            fix=f"Check the job's allocation, and the cards: {look}",
        )
    for gpu in gpus if expect.gpu_model else []:
        if gpu.name and str(expect.gpu_model).strip().casefold() not in gpu.name.casefold():
            predicate = f"is a {gpu.name}; the policy expects {expect.gpu_model}"
            advice = "Use another host, or change gpu_model"
            yield GpuIssue(Cause.UNEXPECTED_GPUS, "fail", predicate, "", advice).against(host, gpu)
