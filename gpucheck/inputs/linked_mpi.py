"""The mpirun that suits the user's program. Under another MPI's, every process may be rank 0."""

import re
import shutil
import subprocess
import sys
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path

from gpucheck.model.errors import InputError

_LIBMPI = re.compile(r"^\s*(libmpi(?:ch|_cray)?\.so[.\d]*) => (/.*) \(0x", re.MULTILINE)
_WORDS_LOOKED_AT = 8  # the program may follow env, numactl or the like
_LDD_TIMEOUT_S = 10
_LAUNCHERS = (
    *("torchrun", "torch.distributed.run", "torch.distributed.launch"),
    *("mpirun", "mpiexec", "srun", "deepspeed", "accelerate"),
)


def refuse_a_second_launcher(words: Sequence[str]) -> None:
    # Not past a script, whose own arguments may name one.
    for word in takewhile(lambda own: not own.endswith(".py"), words[:_WORDS_LOOKED_AT]):
        if word.startswith("--"):  # the program's own options have begun
            return
        if Path(word).name in _LAUNCHERS:
            raise InputError(
                f"gpucheck starts one process for each GPU, and each would start {word} in turn. "
                "Give the program alone, as in: gpucheck run -- python train.py"
            )


def mpirun_for(words: Sequence[str]) -> str | None:
    """None: it links no MPI, or the embedded one."""
    for program in filter(None, map(shutil.which, words[:_WORDS_LOOKED_AT])):
        if not (linked := _LIBMPI.search(_libraries_of(program))):
            continue
        library = Path(linked[2]).resolve()
        if library.is_relative_to(Path(sys.prefix).resolve()) and sys.prefix != sys.base_prefix:
            return None
        beside = (prefix / "bin" / "mpirun" for prefix in library.parents[1:4])
        if linked[1] == "libmpi.so.40" and (mpirun := next(filter(Path.exists, beside), None)):
            return str(mpirun)
        raise InputError(
            f"{program} is linked with {library}, and no mpirun of Open MPI 4 or 5 lies beside it. "
            "Give --mpirun; for another MPI, use its own launcher and `gpucheck probe --export`"
        )
    return None


def _libraries_of(program: str) -> str:
    try:
        return subprocess.run(
            ["ldd", program], capture_output=True, text=True, timeout=_LDD_TIMEOUT_S, check=False
        ).stdout
    except (OSError, subprocess.TimeoutExpired):
        return ""
