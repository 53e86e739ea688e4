"""gpucheck run."""

from typing import Any

import click

from gpucheck.cli.cluster_options import cluster_options


@click.command(
    short_help="Any command, one process for each validated GPU.",
    context_settings={"allow_interspersed_args": False},
)
@click.argument("words", nargs=-1, required=True, metavar="-- COMMAND...", type=click.UNPROCESSED)
@click.option(
    "--max-restarts",
    type=click.IntRange(0, 1000),
    default=0,
    metavar="N",
    help="After a failure, probe again and restart, at most N times; without the culprit if "
    "--min-gpus allows it. [default: 0]",
)
@cluster_options
def run(words: tuple[str, ...], max_restarts: int, **flags: Any) -> int:
    """Validate the devices, then start COMMAND once for each GPU, as torchrun or mpirun would.

    The exit code is the job's. The first rank to fail is named, and the output is explained.

    \b
    Examples:
      gpucheck run --hostfile hosts -- python train.py --epochs 3
      gpucheck run --hostfile hosts -- ./all_reduce_perf -b 8 -e 128M -f 2
    """
    from gpucheck.cli import running
    from gpucheck.commands.run import run as run_job
    from gpucheck.inputs.linked_mpi import mpirun_for, refuse_a_second_launcher
    from gpucheck.inputs.options import make_options
    from gpucheck.render.job_terminal import JobTerminal

    refuse_a_second_launcher(words)
    flags["mpirun"] = flags["mpirun"] or mpirun_for(words)
    return running.run(
        lambda terminal: run_job(words, max_restarts, make_options(**flags), terminal),
        flags,
        JobTerminal,
    )
