"""A command for each row of the table of collectives."""

from typing import Any

import click

from gpucheck.cli.cluster_options import cluster_options
from gpucheck.collectives.table import COLLECTIVES, Collective


def benchmark_commands() -> list[click.Command]:
    return [_command(collective) for collective in COLLECTIVES.values()]


def _size(_: click.Context, __: click.Parameter, text: str | None) -> int | None:
    if text is None:
        return None
    from gpucheck.model.errors import InputError
    from gpucheck.model.units import parse_size_bytes

    try:
        size_bytes = parse_size_bytes(text)
    except InputError as error:
        raise click.BadParameter(str(error)) from None
    if not 0 < size_bytes < 2**62:
        raise click.BadParameter("a size must be at least one byte, and under 2^62")
    return size_bytes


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
    @click.option(
        "-b",
        "--minbytes",
        "min_bytes",
        metavar="SIZE",
        callback=_size,
        help="First size. [default: 32M]",
    )
    @click.option(
        "-e",
        "--maxbytes",
        "max_bytes",
        metavar="SIZE",
        callback=_size,
        help="Last size. [default: 32M]",
    )
    @click.option(
        "-f",
        "--stepfactor",
        "step_factor",
        type=click.IntRange(1, 2**30),
        metavar="N",
        help="Multiply the size by N at each step. [default: 2]",
    )
    @click.option(
        "-i",
        "--stepbytes",
        "step_bytes",
        metavar="SIZE",
        callback=_size,
        help="Add SIZE at each step instead.",
    )
    @click.option(
        "-n",
        "--iters",
        "iterations",
        type=click.IntRange(1, 2**31),
        metavar="N",
        default=20,
        help="Timed iterations. [default: 20]",
    )
    @click.option(
        "-w",
        "--warmup_iters",
        "warmup_iterations",
        type=click.IntRange(0, 2**31),
        metavar="N",
        default=1,
        help="Untimed iterations at each size. [default: 1]",
    )
    @click.option(
        "-c",
        "--check",
        "check_rounds",
        type=click.IntRange(0, 2**31),
        metavar="N",
        default=1,
        help="Checks of the result per measurement; 0 turns them off. [default: 1]",
    )
    @cluster_options
    def command(**flags: Any) -> int:
        from gpucheck.api.benchmark import benchmark
        from gpucheck.cli.running import run
        from gpucheck.model.sweep import Sweep, make_sweep

        settings = {name: flags.pop(name) for name in Sweep.__struct_fields__ if name in flags}
        return run(
            lambda options, terminal: benchmark(
                make_sweep(collective=collective.name, **settings), options, terminal
            ),
            flags,
        )

    return command
