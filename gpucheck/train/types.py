"""Names for the types that training passes around."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Values = NDArray[np.float32]
Indices = NDArray[np.int64]
Mask = NDArray[np.bool_]
State = dict[str, NDArray[Any]]
Heartbeat = Callable[[], object]  # called during long work, so that it does not look like a hang
