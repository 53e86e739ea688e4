"""The stage that finds the agents of a running job, and takes them over."""

import signal
import time
from collections import Counter

import msgspec

from gpucheck.model.errors import InputError
from gpucheck.model.hostnames import fold
from gpucheck.model.options import Options
from gpucheck.runtime.launcher.cluster import Cluster
from gpucheck.runtime.launcher.connection import RunningJob
from gpucheck.runtime.protocol import messages
from gpucheck.stages.pipeline import Pipeline
from gpucheck.stages.progress import Progress
from gpucheck.stages.users_job import Attempt

_TO_SAVE_S = 10.0


def find_job(options: Options, progress: Progress, run_id: str, *, to_stop: bool) -> Attempt:
    """Only look, so that a refusal leaves the job with the launcher that it has."""
    with Cluster(
        options, progress.stage, progress.copied, job=RunningJob(run_id, "look")
    ) as cluster:
        listed = [host.name for host in cluster.connect() if host.slots != 0]
        answers = {name: answer for name in listed if (answer := cluster.connection(name).rejoined)}
    if any(answer.refusal == "other-build" for answer in answers.values()):
        raise InputError(f"job {run_id} was started by another version of gpucheck; use that one")
    unreached = fold(name for name in listed if name not in answers)
    if not (holders := [answer for answer in answers.values() if answer.record]):
        why = f"{unreached} could not be reached" if unreached else "it may have ended"
        raise InputError(f"no job {run_id} was found on these hosts; {why}")
    attempt = msgspec.json.decode(holders[0].record, type=Attempt)
    planned = Counter(host.hostname for host in attempt.plan.hosts)
    missing = planned - Counter(answer.hostname for answer in holders)
    if missing and not (to_stop and unreached):
        why = (
            "gpucheck could not reach; only --stop can do without" if unreached else "is not listed"
        )
        raise InputError(
            f"job {run_id} is also on {fold(missing)}, which {why}. It goes on as it was"
        )
    return attempt


def take_over(pipeline: Pipeline, attempt: Attempt, *, to_stop: bool) -> None:
    """Fill the pipeline from what the agents have kept."""
    cluster = pipeline.cluster
    pipeline.hosts = [host for host in cluster.connect() if host.facts]
    reached = {host.name for host in pipeline.hosts}
    if missing := [host.name for host in attempt.plan.hosts if host.name not in reached]:
        outcome = "It goes on without a launcher, so try again"
        if to_stop:
            for name in reached:
                cluster.connection(name).tell_ranks(messages.Signal(signal.SIGTERM))
            time.sleep(_TO_SAVE_S)
            cluster.release()
            outcome = "The job has ended elsewhere, and ends there once it finds its peers gone"
        raise InputError(f"{fold(missing)} could not be reached. {outcome}")
    pipeline.plan = attempt.plan
