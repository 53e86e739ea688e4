"""Installed away from the checkout, and run without activating the venv."""

import shutil
import subprocess
import sys

import pytest

from tests.running import REPOSITORY, finish

COMMITTER = ["-c", "user.name=test", "-c", "user.email=test@example.org"]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["wheel", pytest.param("git", marks=pytest.mark.repeat)])
def test_the_main_job_runs(tmp_path, kind):
    def run(*command):
        subprocess.run(command, cwd=source, check=True, capture_output=True)

    source, venv = tmp_path / "source", tmp_path / "a venv"
    shutil.copytree(REPOSITORY / "gpucheck", source / "gpucheck")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(REPOSITORY / name, source)
    if kind == "wheel":
        run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, ".")
        (origin,) = map(str, tmp_path.glob("*.whl"))
    else:
        run("git", "init")
        run("git", "add", ".")
        run("git", *COMMITTER, "commit", "-m", "Test")
        origin = f"git+file://{source}"
    run(sys.executable, "-m", "venv", "--without-pip", venv)
    run(
        sys.executable,
        "-m",
        "pip",
        "--python",
        venv / "bin/python",
        "install",
        "--no-compile",
        origin,
    )
    shutil.rmtree(source)

    def installed(*arguments):
        return finish(
            subprocess.Popen(
                [venv / "bin/gpucheck", *arguments, "--json"],
                cwd="/",
                env={"PATH": "/usr/bin:/bin", "CUDA_VISIBLE_DEVICES": ""},
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
            )
        )

    assert list(venv.glob("lib/*/site-packages/gpucheck/py.typed"))
    log = REPOSITORY / "tests/explain/logs/written/copied-eth0.log"
    assert installed("explain", log).exit_code == 1  # its signatures are package data
    result = installed("allreduce", "-b", "8", "-e", "64K")
    result.assert_passed(rows=14)
    assert result.report["launch"][0] == str(venv / "bin/mpirun")
    assert (
        origin
        in installed("probe", "--python", "/no/venv/bin/python").finding("gpucheck-missing")["fix"]
    )
