"""The Slurm allocation that gpucheck runs in, if any."""

import os
import shutil
import subprocess

from gpucheck.model.errors import InputError
from gpucheck.model.slurm import Allocation, parse_allocation

_TIMEOUT_S = 30


def read_allocation() -> Allocation | None:
    job_id = os.environ.get("SLURM_JOB_ID", "")
    if not job_id.isdecimal():
        return None
    if not shutil.which("srun"):  # as in a container, where one node is still all of the job
        return None
    if "SLURM_HET_SIZE" in os.environ:
        raise InputError("a heterogeneous Slurm job is not supported; ask for one set of nodes")
    details = _ask(job_id, "scontrol", "show", "job", "--details", job_id)
    # For an array's own number, it lists every task.
    own = next((one for one in details.split("\n\n") if one.startswith(f"JobId={job_id} ")), "")
    resources = _ask(job_id, "sinfo", "--all", "--noheader", "--Node", "--format=%N %G")
    if not (allocation := parse_allocation(job_id, own, resources)).nodes:
        raise InputError(f"Slurm's job {job_id} has no nodes now; unset SLURM_JOB_ID to ignore it")
    return allocation


def _ask(job_id: str, *command: str) -> str:
    try:
        done = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=_TIMEOUT_S,
            check=False,
        )
        if not done.returncode:
            return done.stdout
        why = done.stderr.strip()
    except (OSError, subprocess.TimeoutExpired) as error:
        why = str(error)
    raise InputError(
        f"Slurm's job {job_id} cannot be read ({why}); unset SLURM_JOB_ID to ignore it"
    )
