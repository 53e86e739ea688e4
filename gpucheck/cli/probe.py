"""gpucheck probe."""

from functools import partial
from typing import Any

import click

from gpucheck.cli.cluster_options import cluster_options


@click.command()
@click.option("--compute", is_flag=True, help="Also give each GPU a checked computation and NCCL.")
@cluster_options
def probe(compute: bool, **flags: Any) -> int:
    """Read every host, test the network, and print findings and the plan.

    \b
    Example:
      gpucheck probe --hostfile hosts
    """
    from gpucheck.api.probe import probe
    from gpucheck.cli.running import run
    from gpucheck.render.terminal import Terminal

    return run(partial(probe, compute=compute), flags, Terminal)
