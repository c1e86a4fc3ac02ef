"""The coefficients of an unknown function, from the amplitudes of its modes."""

import math
from collections.abc import Sequence

import numpy as np
import scipy.linalg
import scipy.sparse as sp
from scipy.sparse.linalg import splu

from pilr import _checks
from pilr._cached import cached_property
from pilr._types import Array, Matrix
from pilr.bases import Axis, Basis, Grid
from pilr.bases.base import factors_of
from pilr.bases.points import Points, as_matrix
from pilr.discrete.inputs.fixed_values import FixedValues, fixed_values
from pilr.discrete.system import System
from pilr.forward.modes import Modes, Waves, along_each
from pilr.linalg.matrices import identity

#: A combination of a global basis's functions is redundant if it is under this share of them.
REDUNDANT = 1e-8
#: Kriging adds white noise of this share of the variance, so that it can meet values that are rougher than its modes.
NUGGET = 1e-9
#: It is made for so many rows at a time.
BATCH = 64
#: Under a logarithm it takes up to so many Newton steps, each of at most that length, until one is under the third.
STEPS = 100
LONGEST = 2.0
SOLVED = 1e-11
#: A function is examined at this many points, of which about that share lie on each of its edges.
SAMPLE = 256
OVERHANG = 0.02


class _Nodes:
    """One axis of a grid, whose coefficients are values."""

    def __init__(self, name: str, axis: Axis) -> None:
        self.axis = axis
        self.size = axis.size
        self.points: Points = {name: axis.nodes}

    def carried(self, name: str, waves: Waves) -> int:
        return waves.count_on(self.axis)

    def coefficients(self, values: Array) -> Array:
        return values


class _Projected:
    """Any other factor of a tensor product. It takes the function that is nearest in the mean square."""

    def __init__(self, basis: Basis) -> None:
        self.basis = basis
        self.size = basis.size
        self.points, weights = basis.quadrature()
        self._roots = np.sqrt(weights)
        self._table = as_matrix(basis.table(self.points, {}), self._roots)

    def carried(self, name: str, waves: Waves) -> int:
        return math.ceil(waves.period * (self.size if self.basis.is_local else self.basis.resolution(name))) + 1

    def coefficients(self, values: Array) -> Array:
        table, values = self._table, self._roots[:, None] * values
        if sp.issparse(table):
            return splu(sp.csc_array(table.T @ table)).solve(table.T @ values)
        sizes = np.maximum(np.linalg.norm(table, axis=0), REDUNDANT**2)
        return scipy.linalg.lstsq(table / sizes, values, REDUNDANT)[0] / sizes[:, None]


class FunctionSpace:
    """The basis of an unknown function, with the values that its conditions fix."""

    def __init__(self, basis: Basis, fixed: FixedValues | None) -> None:
        self.basis = basis
        self.fixed = fixed
        self._factors: list[_Nodes | _Projected] = []
        for part in factors_of(basis):
            self._factors += (
                [_Nodes(*pair) for pair in part.axis.items()] if isinstance(part, Grid) else [_Projected(part)]
            )
        self._kept = basis.mask.ravel() if isinstance(basis, Grid) and basis.mask is not None else None
        self._tables: dict[object, list[Array]] = {}
        self._kriging: tuple[Array, Array] | None = None
        self._latest: tuple[Modes, Array, FunctionValue] | None = None

    @cached_property
    def constant(self) -> Array:
        """The coefficients of the function 1, or zeros if the basis does not hold it."""
        return np.zeros(self.basis.size) if (constant := self.basis.constant()) is None else constant

    @cached_property
    def sample(self) -> Matrix:
        """The table of the basis at points all over its domain."""
        basis, rng = self.basis, np.random.default_rng(0)
        if isinstance(basis, Grid):
            return identity(basis.size)[rng.permutation(basis.size)[:SAMPLE]]
        shares = rng.uniform(-OVERHANG, 1 + OVERHANG, (len(basis.axes), SAMPLE)).clip(0, 1)
        return basis(np.column_stack([low + (high - low) * x for (low, high), x in zip(basis.domain.values(), shares)]))

    @cached_property
    def bounded(self) -> Matrix:
        """The rows that bounds apply to: the coefficients of a local basis, and else the values of the sample."""
        return identity(self.basis.size) if self.basis.is_local else self.sample

    def carried(self, waves: Sequence[Waves]) -> tuple[int, ...]:
        """How many waves it can tell apart along each axis."""
        along = dict(zip(self.basis.axes, waves))
        return tuple(factor.carried(name, along[name]) for factor in self._factors for name in factor.points)

    def _tables_of(self, waves: tuple[Waves, ...], counts: tuple[int, ...]) -> list[Array]:
        """For each factor, the coefficients of the products of its waves."""
        if (waves, counts) not in self._tables:
            along, tables = dict(zip(self.basis.axes, zip(waves, counts))), []
            for factor in self._factors:
                values = np.ones((1, 1))
                for name, x in factor.points.items():
                    values = (values[:, :, None] * along[name][0].table(x, along[name][1])[:, None]).reshape(len(x), -1)
                tables.append(factor.coefficients(values))
            self._tables[waves, counts] = tables
        return self._tables[waves, counts]

    def _expanded(self, waves: tuple[Waves, ...], amplitudes: Array) -> Array:
        """From columns of amplitudes in a box of waves."""
        tables = self._tables_of(waves, amplitudes.shape[:-1])
        values = along_each(tables, amplitudes.reshape(*(table.shape[1] for table in tables), -1))
        values = values.reshape(-1, amplitudes.shape[-1])
        return values if self._kept is None else values[self._kept]

    def _contracted(self, waves: tuple[Waves, ...], counts: tuple[int, ...], slopes: Array) -> Array:
        """The transpose of that."""
        tables = self._tables_of(waves, counts)
        if self._kept is not None:
            slopes, kept = np.zeros((len(self._kept), slopes.shape[1])), slopes
            slopes[self._kept] = kept
        return along_each([table.T for table in tables], slopes.reshape(*map(len, tables), -1)).reshape(*counts, -1)

    def expanded(self, modes: Modes, z: Array) -> Array:
        """The coefficients of the sums of modes, for columns of their own amplitudes."""
        if not z.size:
            return np.zeros((self.basis.size, z.shape[1]))
        amplitudes = np.zeros((*modes.indices.max(axis=0) + 1, z.shape[1]))
        amplitudes[tuple(modes.indices.T)] = modes.size * z
        return self._expanded(modes.waves, amplitudes)

    def contracted(self, modes: Modes, slopes: Array) -> Array:
        """The transpose of `expanded`."""
        counts = tuple(modes.indices.max(axis=0, initial=0) + 1)
        return modes.size * self._contracted(modes.waves, counts, slopes)[tuple(modes.indices.T)]

    def kriging(self, modes: Modes) -> Array:
        """Columns: the smoothest changes to the coefficients that move each of the fixed rows by 1."""
        fixed, reference = self.fixed, modes.reference
        assert fixed is not None and reference is not None
        if self._kriging is None or not np.array_equal(self._kriging[0], reference):
            shape = self.basis.size, len(fixed.rows)
            _checks.require_memory(
                3 * 8.0 * math.prod(shape), "The conditions on a function", "give it a smaller basis"
            )
            covariances = np.zeros(shape)
            covariances[fixed.touched] = fixed.rows.T
            for some in np.array_split(covariances, -(-shape[1] // BATCH), axis=1):
                amplitudes = reference[..., None] * self._contracted(modes.waves, reference.shape, some)
                some[:] = self._expanded(modes.waves, amplitudes) + NUGGET * reference.sum() * some
            self._kriging = reference, np.linalg.solve(fixed.rows @ covariances[fixed.touched], covariances.T).T
        return self._kriging[1]

    def at(self, modes: Modes, z: Array) -> "FunctionValue":
        """At its own amplitudes. The runs share the latest."""
        latest = self._latest
        if latest is None or latest[0] is not modes or not np.array_equal(latest[1], z):
            latest = self._latest = (modes, z, FunctionValue(self, modes, z))
        return latest[2]


class FunctionValue:
    """Its `coefficients`, which are NaN if the conditions cannot be met; and their slopes in the amplitudes, for any
    modes of the same function. `latent` is the sum of the modes, which a search keeps within the bounds to rounding."""

    def __init__(self, space: FunctionSpace, modes: Modes, z: Array) -> None:
        self.space = space
        self.link = modes.link
        self.latent = modes.mean * space.constant + space.expanded(modes, z[:, None])[:, 0]
        if space.fixed:
            self._kriging = space.kriging(modes)
            self._condition(space.fixed)
        inside = self.latent.clip(self.link.low, self.link.high) if space.basis.is_local else self.latent
        self.coefficients, self.slopes = self.link(inside)

    def _condition(self, fixed: FixedValues) -> None:
        """Moves the latent values along the kriging's columns, until the coefficients meet the conditions."""
        near, wanted = self._kriging[fixed.touched], fixed.rows @ fixed.values
        for _ in range(STEPS):
            values, slopes = self.link(self.latent[fixed.touched])
            self._rows = fixed.rows * slopes
            inner = self._inner = scipy.linalg.lu_factor(self._rows @ near, check_finite=False)
            step = self._kriging @ scipy.linalg.lu_solve(inner, wanted - fixed.rows @ values, check_finite=False)
            length = np.abs(step[fixed.touched]).max() if self.link.sign else 0.0
            self.latent = self.latent + step / max(length / LONGEST, 1)
            if length < SOLVED or not math.isfinite(length):
                return
        self.latent = np.full(len(self.latent), np.nan)

    def latent_changes(self, modes: Modes, z: Array) -> Array:
        changes = self.space.expanded(modes, z)
        if fixed := self.space.fixed:
            undone = scipy.linalg.lu_solve(self._inner, self._rows @ changes[fixed.touched], check_finite=False)
            changes -= self._kriging @ undone
        return changes

    def changes(self, modes: Modes, z: Array) -> Array:
        """Those of the coefficients, for columns of changes to its own amplitudes."""
        changes = self.latent_changes(modes, z)
        return self.slopes[:, None] * changes if self.link.sign else changes

    def latent_transposed(self, modes: Modes, slopes: Array) -> Array:
        if fixed := self.space.fixed:
            undone = scipy.linalg.lu_solve(self._inner, self._kriging.T @ slopes, 1, check_finite=False)
            slopes = slopes.copy()
            slopes[fixed.touched] -= self._rows.T @ undone
        return self.space.contracted(modes, slopes)

    def transposed(self, modes: Modes, slopes: Array) -> Array:
        """Of `changes`."""
        return self.latent_transposed(modes, self.slopes[:, None] * slopes if self.link.sign else slopes)


def spaces_of(system: System) -> list[FunctionSpace]:
    """Those of its unknown functions, which fits share."""
    if "function spaces" not in system.shared:
        fixed, functions = fixed_values(system), system.unknowns.functions
        system.shared["function spaces"] = [
            FunctionSpace(one.basis, fixed.get(name)) for name, one in functions.items()
        ]
    return system.shared["function spaces"]
