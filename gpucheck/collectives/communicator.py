"""What the timing loop needs of a back end."""

from typing import Protocol

from gpucheck.collectives.table import Call, Collective, Launch
from gpucheck.device.base import Device


class Communicator(Protocol):
    rank: int
    size: int

    @property
    def device(self) -> Device: ...

    def bind(self, collective: Collective, call: Call) -> Launch:
        """Do all the argument handling now, so that none is left for the timed loop."""

    def wait(self) -> None:
        """Return once everything launched has finished."""
