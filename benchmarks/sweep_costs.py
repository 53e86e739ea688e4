"""What a sweep costs: the wait for its first row, and a rank's memory."""

import contextlib
import statistics
import subprocess
import sys
import time
from pathlib import Path

import psutil
from measuring import GPUCHECK, run

from gpucheck.collectives.table import COLLECTIVES

MIB = 2**20
ALLOWANCE_BYTES = 150e6


def start(*arguments: str) -> subprocess.Popen[str]:
    command = [*GPUCHECK, *arguments]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True)


def first_row_s() -> float:
    begin = time.perf_counter()
    with start("allreduce", "-b", "8", "-e", "128M") as process:
        next(line for line in process.stdout if line.split()[:1] == ["8"])
        seconds = time.perf_counter() - begin
        process.terminate()
    return seconds


def bare_mpi_s() -> float:
    mpirun = sys.executable.rpartition("/")[0] + "/mpirun"
    flags = ["--allow-run-as-root", "--mca", "pml", "ob1", "--mca", "btl", "self,sm", "-n", "2"]
    begin = time.perf_counter()
    run(mpirun, *flags, sys.executable, "-c", "import numpy; from mpi4py import MPI")
    return time.perf_counter() - begin


def peak_rank_bytes(collective: str, largest_bytes: int) -> int:
    """The kernel's high-water mark, read until the ranks are gone."""
    peak_kib = 0
    with start(collective, "-b", "8", "-e", str(largest_bytes), "-n", "2") as process:
        while process.poll() is None:
            for pid in psutil.pids():
                with contextlib.suppress(psutil.Error, OSError, IndexError):
                    if psutil.Process(pid).cmdline()[1:] == ["-P", "-m", "gpucheck.runtime.rank"]:
                        status = Path(f"/proc/{pid}/status").read_text()
                        peak_kib = max(peak_kib, int(status.split("VmHWM:")[1].split()[0]))
            time.sleep(0.02)
    if process.returncode or not peak_kib:
        sys.exit(f"{collective} failed")
    return peak_kib * 1024


if __name__ == "__main__":
    pairs = [(first_row_s(), bare_mpi_s()) for _ in range(9)]
    ours_s, bare_s = map(statistics.median, zip(*pairs, strict=True))
    print(
        f"first row: {ours_s:.2f} s, {ours_s / bare_s:.1f} x a bare mpi4py start ({bare_s:.2f} s)"
    )
    for name, size_bytes in [
        *((name, 128 * MIB) for name in COLLECTIVES),
        ("allreduce", 1024 * MIB),
    ]:
        peak_bytes = peak_rank_bytes(name, size_bytes)
        share = peak_bytes / (3.5 * size_bytes + ALLOWANCE_BYTES)
        peak = f"{peak_bytes / MIB:.0f} MiB a rank, {share:.2f} x the limit"
        print(f"{name} to {size_bytes // MIB} MiB: {peak}", flush=True)
