"""What a collective needs of the memory it runs on.

Test data is a short tile repeated over a buffer. Tiles are made on the host by code that both
devices share, so a device only has to repeat one and compare with one.
"""

from typing import Any, Protocol

from numpy.typing import NDArray

Tile = NDArray[Any]  # unsigned integers as wide as the element, holding its bits


class Device(Protocol):
    def free_bytes(self) -> int: ...

    def allocate(self, size_bytes: int) -> int:
        """Allocate memory that lasts as long as this object, and return its address."""

    def fill(self, address: int, count: int, tile: Tile) -> None: ...

    def count_wrong(self, address: int, count: int, tile: Tile, tolerance_ulp: int = 0) -> int:
        """Count the elements that differ. The tolerance is in units of a float's last place."""
