"""The stage in which preflight puts each GPU under load, and compares it with its peers."""

from gpucheck.checks.job.exercise import check_loads, check_speeds
from gpucheck.model.levels import QUICK
from gpucheck.model.plan import Plan
from gpucheck.model.trial import Exercise
from gpucheck.stages.gpus import GpuId, copy_between_gpus, gpus_in, run_trials
from gpucheck.stages.pipeline import Pipeline


def exercise_gpus(pipeline: Pipeline, exercise: Exercise, judged: set[GpuId]) -> set[GpuId]:
    """Exercise the plan's GPUs that are not in `judged`, and give all that are judged by then."""
    policy = pipeline.options.policy
    # Under -g, a spare takes the place of a GPU that is left out, and is exercised in its turn.
    while pipeline.plan and pipeline.plan.backend == "nccl" and gpus_in(pipeline.plan) - judged:
        pipeline.try_gpus(exercise)
        if (plan := pipeline.plan) is None:
            break
        judged = judged | gpus_in(plan)
        _time_slow_gpus_alone(pipeline, plan)
        tried = [host for host in pipeline.hosts if host.trials]
        pipeline.add([*check_loads(tried, policy.thresholds), *check_speeds(tried, policy)])
        if pipeline.plan and gpus_in(pipeline.plan) <= judged:
            pipeline.add_failures(
                copy_between_gpus(pipeline.cluster, pipeline.plan, pipeline.options)
            )
    return judged


def _time_slow_gpus_alone(pipeline: Pipeline, plan: Plan) -> None:
    """Neighbours that share a PCIe switch or a power supply can make a good GPU look slow."""
    cluster, options = pipeline.cluster, pipeline.options
    hosts = [cluster.by_name[host.name] for host in plan.hosts]
    findings = check_speeds(hosts, options.policy)
    slow = {(finding.hosts[0], finding.gpu) for finding in findings if finding.left_out}
    queues = [
        [(host.name, str(gpu.uuid)) for gpu in host.known.gpus if (host.name, gpu.label) in slow]
        for host in hosts
    ]
    while turn := {queue.pop() for queue in queues if queue}:
        cluster.begin("timing slow GPUs alone")
        pipeline.add_failures(run_trials(cluster, plan, turn, QUICK.exercise, options))
