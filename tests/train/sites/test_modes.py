import sys
from pathlib import Path

import pytest

from tests import running

pytestmark = pytest.mark.slow


@pytest.mark.timeout(400)
def test_both_modes_on_three_ranks(tmp_path):
    tests = Path(__file__).with_name("on_three_ranks.py")
    inner = f"-m pytest -qx --disable-plugin-autoload -p timeout -p no:cacheprovider {tests}"
    each = f"exec {sys.executable} {inner} --basetemp {tmp_path}/$OMPI_COMM_WORLD_RANK"
    mpirun = [Path(sys.executable).with_name("mpirun"), "--allow-run-as-root", "--oversubscribe"]
    flags = ["--bind-to", "none", "--mca", "pml", "ob1", "--mca", "btl", "self,vader", "-n", 3]
    job = running.start(*flags, "sh", "-c", each, program=mpirun, env={"OMP_NUM_THREADS": "1"})
    output = "".join(job.communicate(timeout=360))
    assert (job.returncode, output.count(" passed")) == (0, 3), output
