"""The same problem under another scheme, by which the error of its own is judged."""

from collections.abc import Callable, Collection

from pilr.bases import Basis, Grid
from pilr.bases.axis import MAX_ACCURACY
from pilr.discrete.equations import Discretiser
from pilr.discrete.system import System


def on_basis(system: System, basis: Basis) -> System:
    """The statement on another basis, with the same corners and the same values of its unknowns."""
    discretiser = Discretiser(system.statement._replace(basis=basis), system.layout.rules)
    return discretiser.system(system.has_trimmed_corners).at(system.theta)


def at_accuracy(system: System, accuracy: Callable[[int], int]) -> System:
    """The same rows of a grid, with each axis's accuracy changed so. A grid that is too small raises ValueError."""
    grid = system.basis
    assert isinstance(grid, Grid)
    axes = {name: axis.with_scheme(axis.scheme, accuracy(axis.accuracy)) for name, axis in grid.axis.items()}
    return on_basis(system, Grid(interpolation=grid.interpolation, mask=grid.mask, **axes))


def more_accurate(system: System, axes: Collection[str]) -> System | None:
    """The same rows of a grid at the next accuracy along these axes; None if it has too few nodes for that."""
    grid = system.basis
    assert isinstance(grid, Grid)
    if (key := ("more accurate", *axes)) not in system.shared:
        raised = {
            name: axis.with_scheme(axis.scheme, min(axis.accuracy + (name in axes), MAX_ACCURACY))
            for name, axis in grid.axis.items()
        }
        try:
            other = on_basis(system, Grid(interpolation=grid.interpolation, mask=grid.mask, **raised))
            system.shared[key] = other if other.size == system.size else None
        except ValueError:
            system.shared[key] = None
    return system.shared[key]
