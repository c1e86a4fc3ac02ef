"""A known function in a basis."""

from typing import Any

import numpy as np

from pilr import _checks
from pilr._pickling import pickles
from pilr._types import Array, Matrix
from pilr.bases import Basis


class Expansion:
    """A function in a basis: what an UnknownField becomes once it is fitted. Call it by axis name or in order."""

    def __init__(self, basis: Basis, coefficients: Array) -> None:
        self.basis = basis
        self.coefficients = coefficients

    def design(self, *args: Any, **kwargs: Any) -> tuple[Matrix, tuple[int, ...]]:
        """The basis at the given coordinates, and the shape to which they broadcast."""
        given = dict(zip(self.basis.axes, args)) | kwargs
        if len(args) > len(self.basis.axes) or any(axis not in given for axis in self.basis.axes):
            raise ValueError(f"this function takes the coordinates {', '.join(self.basis.axes)}, one array each")
        columns = np.broadcast_arrays(*(_checks.real_array(given[axis], axis) for axis in self.basis.axes))
        return self.basis(np.column_stack([x.ravel() for x in columns])), columns[0].shape

    def __call__(self, *args: Any, **kwargs: Any) -> Array:
        design, shape = self.design(*args, **kwargs)
        return (design @ self.coefficients).reshape(shape)

    def __reduce__(self) -> tuple[Any, ...]:
        return pickles().value, (pickles().packed(self),)

    def __repr__(self) -> str:
        return f"Expansion({self.basis!r})"
