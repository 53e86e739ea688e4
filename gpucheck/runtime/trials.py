"""An agent's part in the GPU trials: start one, and read how far it got."""

import os
import subprocess
import sys
import tempfile

from gpucheck.model.facts import Trial
from gpucheck.runtime import trial
from gpucheck.runtime.processes import last_lines, spawn

_OUTPUT_LINES = 3


def run_trial(uuid: str, env: dict[str, str], timeout_s: float) -> Trial:
    full_env = {**os.environ, **env, "NCCL_COMM_BLOCKING": "1"}
    full_env.pop("NCCL_COMM_ID", None)
    with tempfile.TemporaryFile() as log:
        process = spawn([sys.executable, "-P", "-m", trial.__name__, uuid], full_env, log)
        try:
            ending = f"its process ended with status {process.wait(timeout_s)}"
        except subprocess.TimeoutExpired:
            process.kill()
            ending = None
        log.seek(0)
        lines = log.read().decode(errors="replace").splitlines()
        output = [
            line for line in last_lines(log, _OUTPUT_LINES) if not line.startswith("gpucheck-")
        ]

    def last(prefix: str) -> str | None:
        return next((s.removeprefix(prefix) for s in reversed(lines) if s.startswith(prefix)), None)

    stage = last(trial.STAGE) or "start-up"
    if trial.PASSED in lines:
        return Trial(uuid=uuid, passed=True, stage=stage)
    return Trial(
        uuid=uuid, passed=False, stage=stage, error=last(trial.ERROR) or ending, output=output
    )
