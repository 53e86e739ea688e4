"""The program of a training rank."""

import msgspec

from gpucheck.runtime.rank.context import RankContext
from gpucheck.train.protocol import TrainOrder


def run(rank: RankContext, payload: msgspec.Raw) -> None:
    order = msgspec.json.decode(payload, type=TrainOrder)
    world = rank.start_mpi(threads=order.settings.mode == "paramserv")
    from gpucheck.train.clients.rank import ClientsRank
    from gpucheck.train.sites.rank import SiteRank

    (SiteRank if order.sites else ClientsRank)(rank, order, world).run()
