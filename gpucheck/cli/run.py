"""gpucheck run."""

from typing import Any

import click

from gpucheck.cli.cluster_options import cluster_options
from gpucheck.cli.settings import CommandWithSettings


@click.command(
    cls=CommandWithSettings,
    short_help="Start your own command once for each validated GPU.",
    context_settings={"allow_interspersed_args": False},
)
@click.argument("words", nargs=-1, required=True, metavar="-- COMMAND...", type=click.UNPROCESSED)
@click.option(
    "--max-restarts",
    type=click.IntRange(0, 1000),
    default=0,
    metavar="N",
    help="After a failure, probe again and restart, at most N times. The culprit is left out if "
    "--min-gpus allows it. [default: 0]",
)
@cluster_options
def run(words: tuple[str, ...], **flags: Any) -> int:
    """\b
    Examples:
      gpucheck run --hostfile hosts -- python train.py --epochs 3
      gpucheck run --hostfile hosts -- ./all_reduce_perf -b 8 -e 128M -f 2

    Validate the devices, then start COMMAND once for each GPU, as torchrun or mpirun would.

    The exit code is the job's. The first rank to fail is named, and the output is explained.
    """
    from gpucheck.cli.running import run_in_terminal
    from gpucheck.commands.run import run
    from gpucheck.render.terminal import JobTerminal

    return run_in_terminal(lambda shown: run(words, _progress=shown, **flags), flags, JobTerminal)
