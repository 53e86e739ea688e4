"""How long gpucheck takes to start and to probe, beside the least that the same work could take."""

import os
import subprocess
import sys

from measuring import GPUCHECK, in_lab, median_seconds, run


def show(what: str, seconds: float, beside: str, reference_s: float) -> None:
    ratio = seconds / reference_s
    print(f"{what}: {seconds:.2f} s, {ratio:.1f} x {beside} ({reference_s:.2f} s)", flush=True)


def local() -> None:
    bare_s, help_s, probe_s = median_seconds(
        15,
        lambda: run(sys.executable, "-c", "import click"),
        lambda: run(*GPUCHECK, "--help"),
        lambda: run(*GPUCHECK, "probe"),
    )
    show("--help", help_s, "importing click", bare_s)
    show("probe, this host", probe_s, "importing click", bare_s)


def bare_ssh(*options: str) -> None:
    logins = [
        subprocess.Popen(
            ["ssh", "-n", *options, host, sys.executable, "-c", "pass"], stderr=subprocess.DEVNULL
        )
        for host in os.environ["LAB_HOSTS"].split()
    ]
    for login in logins:
        login.wait()


def probe(exit_code: int = 0) -> str:
    return run(*GPUCHECK, "probe", "--hostfile", os.environ["LAB_HOSTFILE"], exit_code=exit_code)


def many_hosts() -> None:
    bare_s, probe_s = median_seconds(3, bare_ssh, probe)
    show("probe, 64 hosts", probe_s, "parallel ssh HOST python -c pass", bare_s)


def dead_host() -> None:
    bare_s, probe_s = median_seconds(
        3, lambda: bare_ssh("-o", "ConnectTimeout=6"), lambda: probe(exit_code=1)
    )
    show("probe, one dead host of 4", probe_s, "ssh with the same connect timeout", bare_s)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        {"many": many_hosts, "dead": dead_host}[sys.argv[1]]()
    else:
        local()
        in_lab("plain", 64, "many")
        in_lab("deadhost", 4, "dead")
