"""Real frameworks under `run`, and DeepSpeed under its own launcher. CONTRIBUTING.md says how."""

import importlib.util
import os
import re
import shutil
import subprocess
import sys

import pytest

from tests.running import REPOSITORY

SCRIPT = REPOSITORY / "tests/jobs/frameworks.py"

pytestmark = [pytest.mark.repeat, pytest.mark.timeout(600)]


def needs(package):
    return pytest.mark.skipif(not importlib.util.find_spec(package), reason=f"needs {package}")


@pytest.mark.lab("names", hosts=2)
@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=needs(n)) for n in ("accelerate", "lightning", "deepspeed")]
)
def test_an_unchanged_script_trains(lab, name):
    lab.list_by_data_address()
    flags = ("--ranks-per-host", 2, "--hang-timeout", 20)  # DeepSpeed compiles for longer than that
    job = lab.start("run", *flags, "--", sys.executable, SCRIPT, name)
    _, printed = job.communicate(timeout=500)
    assert (job.returncode, printed.count("slope 2.00 on 4 ranks")) == (0, 4), printed


@needs("deepspeed")
@pytest.mark.skipif(not shutil.which("pdsh"), reason="needs pdsh")
@pytest.mark.lab("seed")
def test_the_manuals_deepspeed_line_trains(lab):
    lab.give_gpus("sniper", "ok")
    lab.give_gpus("slark", "ok lost ok")
    lab.list_hosts("198.18.3.9", "198.18.3.11")
    lab.run("probe", "--backend", "mpi", "--export", lab.folder / "plan")
    manual = (REPOSITORY / "docs/run.md").read_text()
    line = re.search(r"^deepspeed (.*\\\n)*.*", manual, re.MULTILINE)[0]
    # The doubles of the driver's libraries would make it look for CUDA.
    (lab.folder / ".deepspeed_env").write_text("DS_ACCELERATOR=cpu\nGLOO_SOCKET_IFNAME=custom-L\n")
    script = f". plan/env.sh; {line.replace('train.py', f'{SCRIPT} deepspeed')}"
    env = os.environ | {"DS_ACCELERATOR": "cpu"}
    printed = subprocess.check_output(["sh", "-c", script], cwd=lab.folder, env=env, text=True)
    assert printed.count("slope 2.00 on 3 ranks") == 3
