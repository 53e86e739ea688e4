"""The program of a training rank."""

import gc
import pkgutil

import msgspec

from gpucheck.runtime.rank.context import RankContext
from gpucheck.train.modes import MODES
from gpucheck.train.protocol import TrainOrder


def run(context: RankContext, payload: msgspec.Raw) -> None:
    gc.disable()  # until training begins; collecting would add a third to importing torch
    order = msgspec.json.decode(payload, type=TrainOrder)
    mode = MODES[order.settings["mode"]]
    settings = msgspec.convert(order.settings, mode.config.settings_type)
    # MPI starts first, since importing a rank's class would start it with the wrong settings.
    world = context.start_mpi(threads=settings.needs_mpi_threads)
    pkgutil.resolve_name(mode.rank)(context, order, settings, world).run()
