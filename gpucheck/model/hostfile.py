"""A host as the user listed it."""

from msgspec import Struct


class HostEntry(Struct, frozen=True):
    """One listed host. `slots=0` means that it is left out."""

    name: str
    slots: int | None = None
    user: str | None = None
    port: int | None = None
    origin: str = ""  # FILE:LINE, for messages
    node: str | None = None  # the Kubernetes node, if the host is a pod
    node_rank: int | None = None  # under --join

    @property
    def label(self) -> str:
        """Give a unique name. One name with two ports is two hosts behind a gateway."""
        return self.name if self.port is None else f"{self.name}:{self.port}"
