"""A command for each row of the table of collectives."""

from typing import Any

import click

from gpucheck.cli.benchmark_options import benchmark_options
from gpucheck.cli.cluster_options import cluster_options
from gpucheck.collectives.table import COLLECTIVES, Collective


def benchmark_commands() -> list[click.Command]:
    return [_command(collective) for collective in COLLECTIVES.values()]


def _command(collective: Collective) -> click.Command:
    @click.command(
        collective.name,
        short_help=collective.description,
        help=f"""{collective.description}

        Validates the devices, then times the collective at each size and checks its result.

        \b
        Example:
          gpucheck {collective.name} --hostfile hosts -b 8 -e 128M
        """,
    )
    @benchmark_options
    @cluster_options
    def command(**flags: Any) -> int:
        from gpucheck.cli.benchmark_run import run_benchmark

        return run_benchmark(collective.name, flags)

    return command
