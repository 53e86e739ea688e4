"""preflight on a healthy lab: how long the quick level takes, and whether load fools it."""

import json
import os
import subprocess
import sys

from measuring import GPUCHECK, in_lab, median_seconds, run

RUNS_UNDER_LOAD = 20


def command(name: str, *flags: str) -> tuple[str, ...]:
    return (*GPUCHECK, name, "--hostfile", os.environ["LAB_HOSTFILE"], "--json", *flags)


def preflight(level: str) -> tuple[str, ...]:
    return command("preflight", "--allow-cpu", "--level", level)


def times() -> None:
    probe_s, *levels_s = median_seconds(
        3,
        lambda: run(*command("probe")),
        lambda: run(*preflight("quick")),
        lambda: run(*preflight("standard")),
    )
    for level, seconds in zip(("quick", "standard"), levels_s, strict=True):
        print(f"--level {level}: {seconds:.1f} s, {seconds / probe_s:.1f} x probe", flush=True)


def false_alarms(level: str) -> None:
    load = subprocess.Popen([sys.executable, "-c", "while True: pass"])
    alarms = 0
    try:
        for _ in range(RUNS_UNDER_LOAD):
            report = json.loads(subprocess.run(preflight(level), capture_output=True).stdout)
            if problems := [f for f in report["findings"] if f["status"] not in ("skip", "pass")]:
                alarms += 1
                print(problems, flush=True)
    finally:
        load.kill()
    print(f"--level {level}, a core loaded: {alarms} alarms in {RUNS_UNDER_LOAD} runs", flush=True)


if __name__ == "__main__":
    if "LAB_HOSTFILE" not in os.environ:
        in_lab("names", 4, *sys.argv[1:] or ["quick", "standard"])
    else:
        times()
        for level in sys.argv[1:]:
            false_alarms(level)
