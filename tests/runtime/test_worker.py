"""Real worker processes, which run this file as their program."""

import os
import time

from gpucheck.runtime.agent.worker import run_worker, serve


def work(ending, progress):
    progress.begin("the first half")
    progress.publish(1)
    print('{"type":"Finished"}')  # output is never taken for a message
    progress.begin("the second half")
    if ending == "raise":
        raise ValueError("no good")
    if ending == "crash":
        os._exit(3)
    while ending == "hang":
        print("still here")
        time.sleep(0.1)
    progress.publish(2)


def run(ending, timeout_s=60):
    env = os.environ | {"PYTHONPATH": os.path.dirname(__file__)}  # noqa: PTH120
    return run_worker("test_worker", ending, int, env, timeout_s)


def test_finished_work_gives_its_results():
    outcome = run("finish")
    assert (outcome.is_done, outcome.results, outcome.error) == (True, [1, 2], None)


def test_an_error_is_placed_in_its_stage():
    outcome = run("raise")
    assert (outcome.is_done, outcome.stage) == (False, "the second half")
    assert (outcome.results, outcome.error) == ([1], "ValueError: no good")


def test_a_crash_gives_its_status_and_last_output():
    outcome = run("crash")
    assert (outcome.is_done, outcome.error) == (False, "its process ended with status 3")
    assert outcome.output == ['{"type":"Finished"}']


def test_printing_is_not_progress():
    outcome = run("hang", timeout_s=3)
    assert (outcome.is_done, outcome.stage, outcome.error) == (False, "the second half", None)


if __name__ == "__main__":
    serve(str, work)
