"""Names for the kinds of NumPy array that training passes around."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Values = NDArray[np.float32]
Indices = NDArray[np.int64]
Mask = NDArray[np.bool_]
State = dict[str, NDArray[Any]]
