"""The comparison with C needs a GPU to mean anything; over the doubles, it at least must run."""

import os
import subprocess
import sys

import pytest

from tests.doubles.build import SITE
from tests.running import REPOSITORY


@pytest.mark.lab("plain", hosts=1)
@pytest.mark.parametrize("graph_launches", [0, pytest.param(2, marks=pytest.mark.repeat)])
def test_the_c_loop_builds_and_runs_over_nccl(lab, graph_launches):
    lab.give_gpus("node1", "ok ok")
    script = [sys.executable, REPOSITORY / "benchmarks/beside_c.py", "--rounds=1", "--largest=64"]
    script.append(f"--graph-launches={graph_launches}")
    printed = subprocess.check_output(script, env=os.environ | {"PYTHONPATH": str(SITE)}, text=True)
    assert printed.startswith("2 ranks over nccl")
    assert printed.splitlines()[-1].split()[:3] == ["8", "in", "place"]
