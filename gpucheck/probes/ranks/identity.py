"""Reads a process's place in a job from the variables that its launcher gave it."""

import os
import re
from collections.abc import Mapping

from gpucheck.model.ranks import Identity

# The rank, the job's size, and both again for one host. The first set that is there counts.
_RANK_VARIABLES = (
    ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"),
    tuple(f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", ""),
)
_MPI_JOB_IDS = ("PMIX_NAMESPACE", "PMI_KVSNAME")
_JOB_IDS = (
    *("TORCHELASTIC_RUN_ID", "SLURM_JOB_ID", "SLURM_ARRAY_JOB_ID", "PBS_JOBID", "LSB_JOBID"),
    *_MPI_JOB_IDS,
)
_PYTHON = re.compile(r"python[\d.]*")
_LOOPBACK = re.compile(r"localhost|127\..*|::1|0\.0\.0\.0|")


def identify(words: list[str], env: Mapping[str, str], hostname: str) -> Identity:
    program = program_name(words)
    ids = [env[name] for name in _JOB_IDS if env.get(name, "none") not in ("", "none")]
    step = ".".join(filter(None, map(env.get, ("SLURM_JOB_ID", "SLURM_STEP_ID"))))
    job_ids = tuple(map(as_text, [*ids, *filter(None, [step])]))
    for names in _RANK_VARIABLES:
        rank, world_size, local_rank, local_size = (_number(env, name) for name in names)
        # Every process of a batch script or of `srun --pty` is task 0.
        if rank is None or (names[0] == "SLURM_PROCID" and (world_size or 1) == 1):
            continue
        job = next(filter(None, map(env.get, _MPI_JOB_IDS)), step or program)
        if names[0] == "RANK" and env.get("MASTER_PORT"):
            master = env.get("MASTER_ADDR", "")
            job = f"{hostname if _LOOPBACK.fullmatch(master) else master}:{env['MASTER_PORT']}"
        return Identity(program, as_text(job), rank, world_size, local_rank, local_size, job_ids)
    # As under Lightning's own launcher, or after a script has started its own workers.
    return Identity(program, program, local_rank=_number(env, "LOCAL_RANK"), job_ids=job_ids)


def program_name(words: list[str]) -> str:
    """Give the script or the module of a Python process, or else the program."""
    first, *rest = words
    if _PYTHON.fullmatch(first.rpartition("/")[2]) and "-c" not in rest[:3]:
        first = next((word for word in rest if not word.startswith("-")), first)
    return as_text(first.rpartition("/")[2])


def as_text(name: str) -> str:
    """Replace the bytes that are not UTF-8, which JSON cannot carry."""
    return os.fsencode(name).decode(errors="replace")[:200]


def _number(env: Mapping[str, str], name: str) -> int | None:
    return int(text) if re.fullmatch("[0-9]{1,7}", text := env.get(name, "")) else None
