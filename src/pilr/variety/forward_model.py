"""`Variety.forward_model`: the readings as a function of one vector, with its tangent and its adjoint."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import scipy.sparse as sp
from scipy.sparse.linalg import LinearOperator

from pilr import _checks
from pilr._types import Array
from pilr.bases.base import stack
from pilr.bases.points import Points, count_of
from pilr.bases.sampling import call
from pilr.discrete.inputs.expansion import Expansion
from pilr.discrete.inputs.logged import as_values
from pilr.discrete.terms.observed import Quantity, points_for, term_of
from pilr.forward.free_values import Block
from pilr.forward.model import forward_model
from pilr.forward.stepping import Solution
from pilr.linalg.matrices import csr
from pilr.variety.simulation import GUESS, face_values

if TYPE_CHECKING:
    from pilr.variety.core import Variety

#: The tolerance of a level in a tangent or an adjoint.
TOLERANCE = 1e-11


class ForwardModel:
    """f(x) is the vector of the readings, in the order of `y.ravel()`. x holds the unknowns and then the free values.

    It keeps its last solution, so `f(x)` and `f.jacobian(x)` solve the equation once between them.

    Attributes
    ----------
    shape : (readings, length of x)
    slices : dict
        Where each unknown and each kind of free value is in x.
    """

    def __init__(self, variety: "Variety", points: Points, quantities: Mapping[str, Quantity]) -> None:
        self._arguments = variety, points, quantities
        system = self._system = variety.system
        try:
            self._model = forward_model(system, by_increments=False)
        except ValueError as error:
            raise ValueError(
                f"this variety has no forward model: {error}. It needs a Grid, and along time the scheme 'midpoint', "
                "'backward' or 'forward'"
            ) from None
        self._terms = [term_of(system, one, points_for(system.basis, points, one)) for one in quantities.values()]
        self._blocks = {one.name: one for one in self._model.free.blocks}
        size = system.unknowns.size
        self.shape = (count_of(points) * len(quantities), size + self._model.free.count)
        self.slices = system.unknowns.slices | {
            name: slice(size + one.sides.start, size + one.sides.stop) for name, one in self._blocks.items()
        }
        #: The row of the terms that each reading is.
        self._order = np.arange(self.shape[0]).reshape(len(quantities), -1).T.ravel()
        self._latest: tuple[Array, Solution] | None = None
        self._reader: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        return ForwardModel, self._arguments

    def _coefficients(self, name: str, value: Any) -> Any:
        """Of an unknown. A function is sampled at a grid's nodes, and else projected."""
        spec = self._system.unknowns.functions.get(name)
        if spec is None:
            return _checks.number(value, f"params[{name!r}]")
        basis = spec.basis
        if isinstance(value, Expansion) and value.basis is basis:
            return value.coefficients
        if callable(value):
            points = dict(zip(basis.axes, basis.nodes.T)) if hasattr(basis, "nodes") else basis.quadrature()[0]
            table = csr(basis(np.column_stack([points[axis] for axis in basis.axes])))
            values = np.broadcast_to(call(value, points, name), table.shape[:1])
            return values if hasattr(basis, "nodes") else np.linalg.lstsq(table.toarray(), values)[0]
        values = _checks.real_array(value, f"params[{name!r}]")
        if not values.ndim and (constant := basis.constant()) is not None:
            return values * constant
        if values.shape not in ((basis.size,), getattr(basis, "shape", None)):
            raise ValueError(
                f"params[{name!r}] has shape {values.shape}; give a callable, or {basis.size} coefficients"
            )
        return values if values.ndim == 1 else basis.flatten(values)

    def _values(self, block: Block, value: Any) -> Array:
        grid, what = self._model.grid, f"initial[{block.name!r}]"
        if block.is_initial:
            return _checks.real_array(face_values(value, grid, self._model.time or 0, what, True)[block.nodes], what)
        value = as_values(value, what, grid)
        mesh = {
            name: x[(slice(None),) * k + (slice(size),)]
            for k, ((name, x), size) in enumerate(zip(grid.mesh().items(), block.shape))
        }
        values = (
            call(value, mesh, what, finite=False)
            if callable(value)
            else _checks.real_array(value, what, allow_nan=True)
        )
        values = values.reshape(block.shape) if values.size == np.prod(block.shape) and values.ndim == 1 else values
        if values.ndim not in (0, len(block.shape)) or any(
            n not in (1, size) for n, size in zip(values.shape, block.shape)
        ):
            raise ValueError(f"{what} has shape {values.shape}; give a number, a callable, or the shape {block.shape}")
        return _checks.real_array(np.broadcast_to(values, block.shape)[block.nodes], what)

    def pack(self, params: Mapping[str, Any] | None = None, initial: Any = None) -> Array:
        """x. An unknown that `params` leaves out takes its start.

        `initial` has the free values, as `simulate` takes them. Its keys are those of `slices`: "u", "u_t", "u on the
        boundary" for the open boundaries, and "the mean of p" for a level that nothing sets, which is 0 by default.
        """
        unknowns, x = self._system.unknowns, np.zeros(self.shape[1])
        x[: unknowns.size] = unknowns.start
        if not isinstance(params, Mapping | None):
            raise ValueError(f"params must be a dict such as {{'c': 1.0}}, got {params!r}")
        for name, value in (params or {}).items():
            x[unknowns.slices[_checks.choice(name, "a key of params", unknowns.specs)]] = self._coefficients(
                name, value
            )
        needed = [name for name, one in self._blocks.items() if not one.is_mean]
        if not isinstance(initial, Mapping):
            if initial is not None and not needed:
                raise ValueError("the conditions leave no values free, so there is no `initial` to give")
            initial = {} if initial is None else {needed[0]: initial}
        for name, value in initial.items():
            block = self._blocks[_checks.choice(name, "a key of `initial`", self._blocks)]
            x[self.slices[name]] = self._values(block, value)
        if missing := [name for name in needed if name not in initial]:
            raise ValueError(f"{missing[0]!r} is free, and missing; pass initial as a dict with the keys {needed}")
        return x

    def _checked(self, x: Any) -> Array:
        if (x := _checks.real_array(x, "x")).shape != self.shape[1:]:
            raise ValueError(f"x has shape {x.shape}; it must be {self.shape[1:]}, as pack gives it")
        return x

    def unpack(self, x: Any) -> tuple[dict[str, Any], dict[str, Array]]:
        """(params, initial). An array of free values is NaN at the nodes that are not free."""
        x, initial = self._checked(x), {}
        for name, block in self._blocks.items():
            values = np.full(block.shape, np.nan)
            values[block.nodes] = x[self.slices[name]]
            initial[name] = (
                values.squeeze(self._model.time) if block.is_initial else values.ravel() if block.is_mean else values
            )
        return self._system.unknowns.values(x), initial

    def _solved(self, x: Any) -> Solution:
        x, model, latest = self._checked(x), self._model, self._latest
        if latest is None or not np.array_equal(latest[0], x):
            theta, sides = np.split(x := x.copy(), [self._system.unknowns.size])
            levels = np.full(self._system.fields, GUESS)
            for block in (one for one in self._blocks.values() if one.is_level):
                levels[block.field] = sides[block.sides].mean()
            with np.errstate(all="ignore"):
                found = model.solve(theta, sides, model.guess(levels), np.zeros(len(levels)))
            if found.levels < model.levels:
                where = (
                    "Newton's method does not converge"
                    if model.time is None
                    else f"it blows up at {model.free.forward.where(found.levels)}"
                )
                raise ValueError(
                    f"the equation has no solution at this x: {where}; bound the unknowns, or take more steps"
                )
            latest = self._latest = (x, found._replace(sizes=model.free.forward.sizes(found.w)))
        return latest[1]

    def solution(self, x: Any) -> Array:
        """w, shape (d,)."""
        return self._solved(x).w.copy()

    def __call__(self, x: Any) -> Array:
        at = self._solved(x)
        return np.concatenate([term.at(self._system.unknowns, at.theta).value(at.w) for term in self._terms])[
            self._order
        ]

    def jacobian(self, x: Any) -> LinearOperator:
        """The derivative at x. A product is one sweep of the tangent, and one with its transpose is one of the adjoint.
        Both take matrices too."""
        at, model, unknowns = self._solved(x), self._model, self._system.unknowns
        terms = [term.at(unknowns, at.theta) for term in self._terms]
        if self._reader is None or not all(term.is_linear and not term.has_unknowns for term in terms):
            self._reader = model.reader(stack([csr(term.jacobian(at.w)) for term in terms])[self._order])
        reader, direct = self._reader, sp.csr_array((self.shape[0], unknowns.size))
        if any(term.has_unknowns for term in terms):
            direct = stack([csr(term.sparse_sensitivity(unknowns, at.w)) for term in terms])[self._order]

        def tangent(moves: Any) -> Array:
            by_theta, by_side = np.split(
                _checks.real_array(moves, "the vector").reshape(self.shape[1], -1), [unknowns.size]
            )
            return model.tangent(at, reader, by_theta, by_side, TOLERANCE) + direct @ by_theta

        def adjoint(cotangents: Any) -> Array:
            cotangents = _checks.real_array(cotangents, "the vector").reshape(self.shape[0], -1).copy()
            by_theta, by_side = model.adjoint(at, reader, cotangents, TOLERANCE)
            return np.vstack([by_theta + direct.T @ cotangents, by_side])

        return LinearOperator(self.shape, tangent, adjoint, tangent, float, adjoint)

    def __repr__(self) -> str:
        return f"ForwardModel({self.shape[0]} readings of {self.shape[1]} values: {', '.join(self.slices)})"
