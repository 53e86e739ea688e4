"""The stage that takes over the agents of a job whose launcher has gone."""

import msgspec

from gpucheck.model.errors import InputError
from gpucheck.model.hostnames import fold
from gpucheck.stages.pipeline import Pipeline
from gpucheck.stages.users_job import Attempt


def attach(pipeline: Pipeline, run_id: str, *, to_stop: bool) -> Attempt:
    """Fill the pipeline from what the agents have kept. A refusal leaves the job running."""
    cluster = pipeline.cluster
    hosts = [host for host in cluster.connect() if host.slots != 0]
    answers = list(filter(None, (cluster.connection(host.name).rejoined for host in hosts)))
    if any(answer.refusal == "other-build" for answer in answers):
        raise InputError(f"job {run_id} was started by another version of gpucheck; use that one")
    if not (record := next((answer.record for answer in answers if answer.record), None)):
        unreached = [host.name for host in hosts if not cluster.connection(host.name).rejoined]
        why = f"{fold(unreached)} could not be reached" if unreached else "it may have ended"
        raise InputError(f"no job {run_id} was found on these hosts; {why}")
    attempt = msgspec.json.decode(record, type=Attempt)
    pipeline.hosts = [host for host in hosts if host.facts]
    reached = {host.name for host in pipeline.hosts}
    if missing := [host.name for host in attempt.plan.hosts if host.name not in reached]:
        if to_stop:  # the others end by themselves, once they find their peers gone
            cluster.release()
        outcome = "it was killed on the others" if to_stop else "it goes on"
        raise InputError(
            f"job {run_id} is also on {fold(missing)}, not listed or not reached; {outcome}"
        )
    pipeline.plan = attempt.plan
    return attempt
