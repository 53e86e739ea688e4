"""Output that cannot be written is named, and is never taken for a pass or a sick cluster."""

import os
import signal
import subprocess
from pathlib import Path

import pytest

from tests.running import GPUCHECK, REPOSITORY, YIELDING

STORED = REPOSITORY / "tests/fixtures/schema1-lab-seed-mpi.json"
FULL = "No space left on device"
CLOSED = "its reader closed the pipe"


def run_with_stdout(why, *arguments):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "wb") as closed_pipe, Path("/dev/full").open("wb") as full_disk:
        return subprocess.run(
            [*GPUCHECK, *map(str, arguments)],
            stdout=full_disk if why == FULL else closed_pipe,
            stderr=subprocess.PIPE,
            env=os.environ | {"CUDA_VISIBLE_DEVICES": "", "GITHUB_ACTIONS": "", YIELDING: "1"},
            text=True,
            timeout=60,
            check=False,
        )


@pytest.mark.parametrize(
    ("why", "arguments"),
    [
        (FULL, ["report", STORED]),
        (CLOSED, ["report", STORED]),
        (FULL, ["probe", "--json"]),
        pytest.param(FULL, ["run", "--", "echo", "result"], marks=pytest.mark.slow),
        pytest.param(CLOSED, ["allreduce", "-b", 8, "-e", 8, "-N", 0], marks=pytest.mark.slow),
    ],
    ids=["report", "report-pipe", "json", "job", "endless-benchmark"],
)
def test_lost_output_is_named_with_exit_2(why, arguments):
    done = run_with_stdout(why, *arguments)
    assert "Traceback" not in done.stderr
    assert (done.returncode, why in done.stderr) == (2, True), done.stderr


@pytest.mark.slow
def test_a_full_disk_does_not_end_the_job(tmp_path):
    script = f"echo result; sleep 0.3; echo more; touch {tmp_path}/$RANK"
    run_with_stdout(FULL, "run", "--ranks-per-host", 1, "--", "sh", "-c", script)
    assert (tmp_path / "0").exists()


@pytest.mark.slow
def test_a_job_whose_reader_has_left_is_ended_as_in_a_shell():
    done = run_with_stdout(CLOSED, "run", "--", "yes")
    assert (done.returncode, CLOSED in done.stderr) == (128 + signal.SIGTERM, True)
