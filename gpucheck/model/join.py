"""This node's place in a run where every node starts gpucheck."""

from msgspec import Struct

TOKEN_VARIABLE = "GPUCHECK_TOKEN"
LOST_STATUS = 255  # in place of a program's own exit status, when its node has gone


class Join(Struct, frozen=True):
    node_rank: int
    node_count: int
    leader: str
    port: int
    wait_s: float  # for the other nodes to start


def node_label(node_rank: int) -> str:
    """Name a node that has not yet said what its hostname is."""
    return f"node-rank-{node_rank}"
