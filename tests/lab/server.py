"""Runs on the first host of a lab. Reads test ids, and answers each with a line of JSON.

Each test runs in a fork of this process, and its files are undone afterwards. The lab is given up
after a test that failed, left a process running, or changed a host with `Lab.admin`.
"""

import json
import os
import shutil
import sys
import tempfile
import time

import psutil
import pytest

from tests.lab.cluster import Lab

# The time limit is below the outer pytest's, so that a hang is shown where it happened.
_PYTEST_FLAGS = "-q --disable-plugin-autoload -p no:cacheprovider -p pytest_timeout --timeout 200"
_EXIT_WAIT_S = 1.0


def serve():
    lab = Lab()
    lab.hide_real_hardware()
    files, pids = read_files(lab.folder), set(psutil.pids())
    for line in sys.stdin:
        passed, output = run_test(line.removesuffix("\n"), lab.folder / "tmp")
        is_reusable = passed and not lab.was_changed_by_admin and only_these_run(pids)
        if is_reusable:
            restore_files(lab.folder, files)
            lab.empty_temporary_folders()
        outcome = {"passed": passed, "output": output, "is_lab_reusable": is_reusable}
        print(json.dumps(outcome), flush=True)


def run_test(node_id, temporary_folder):
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        if (pid := os.fork()) == 0:
            status = 1
            try:
                os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
                os.dup2(log.fileno(), 1)
                os.dup2(log.fileno(), 2)
                flags = [*_PYTEST_FLAGS.split(), f"--basetemp={temporary_folder}"]
                status = pytest.main([*flags, node_id])
                sys.stdout.flush()
            finally:
                os._exit(status)
        _, status = os.waitpid(pid, 0)
        log.seek(0)
        output = log.read()
    return status == 0 and "1 passed" in output, output


def only_these_run(pids):
    """An sshd takes a moment to notice that its client has gone."""
    deadline = time.monotonic() + _EXIT_WAIT_S
    while set(psutil.pids()) != pids:
        if time.monotonic() > deadline:
            return False
        time.sleep(0.02)
    return True


def read_files(folder):
    """The content of each plain file, and None for each folder or link. sshd's logs may grow."""
    return {
        path: path.read_bytes() if _is_plain_file(path) and path.parent.name != "log" else None
        for path in folder.rglob("*")
    }


def restore_files(folder, files):
    """In place, because some of the files and folders are mounted on the hosts."""
    for path in sorted(set(folder.rglob("*")) - set(files)):
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)
    for path, content in files.items():
        if content is not None and (not path.exists() or path.read_bytes() != content):
            path.write_bytes(content)


def _is_plain_file(path):
    return path.is_file() and not path.is_symlink()


if __name__ == "__main__":
    serve()
