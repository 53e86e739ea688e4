"""Every check that needs only the facts read on the hosts."""

from gpucheck.checks.host import driver, gpus, software
from gpucheck.checks.host.drift import check_drift
from gpucheck.checks.host.expectations import check_expectations
from gpucheck.checks.host.gpu_peers import check_gpu_peers
from gpucheck.checks.host.kernel_log import check_kernel_log
from gpucheck.checks.host.rdma import check_rdma
from gpucheck.checks.host.system import check_systems
from gpucheck.model.facts import Host
from gpucheck.model.findings import Finding
from gpucheck.model.install import Install
from gpucheck.model.options import Options
from gpucheck.planner.devices import choose_backend, has_gpus


def check_hosts(hosts: list[Host], options: Options) -> list[Finding]:
    answered = [host for host in hosts if host.facts]
    backend = choose_backend(answered, options)
    has_any = any(has_gpus(host.known) for host in answered)
    needs_gpus = backend == "nccl" or (options.computes_on_gpus and has_any)
    findings = list(driver.check_gpu_presence(answered, options, needs_gpus=needs_gpus))
    for host in answered:
        findings += driver.check_driver(host)
        findings += gpus.check_gpus(host, options)
        findings += check_kernel_log(host, options.policy.thresholds)
        findings += check_expectations(host, options.policy.expect)
        findings += software.check_mpi(host, options)
        if backend == "nccl":
            findings += software.check_nccl_beside_lost_gpu(host)
    findings += check_systems(answered, options)
    for compare in (check_gpu_peers, check_drift, check_rdma):
        findings += compare(answered)
    return findings


def check_libraries(usable: list[Host], install: Install) -> list[Finding]:
    """These leave no host out: a user's own job may bring its own CUDA libraries."""
    findings = [found for host in usable for found in software.check_cuda_packages(host, install)]
    return findings + list(software.check_nccl_versions(usable))
