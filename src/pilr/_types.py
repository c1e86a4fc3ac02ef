"""Type aliases shared by every layer."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
#: A dense array or a SciPy sparse array.
Matrix: TypeAlias = Any
Seed: TypeAlias = int | np.random.Generator | np.random.RandomState | None

EPS = float(np.finfo(np.float64).eps)
#: The least divisor. It stands in for a size of zero, and leaves room for a quotient not to overflow.
TINY = 1e-300
