"""`solve`: the one point of a well-posed problem."""

import contextlib
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import scipy.linalg

from pilr import _checks, report
from pilr._cached import cached_property
from pilr._types import Array
from pilr.bases import Basis, Grid
from pilr.bases.points import as_matrix
from pilr.bases.sampling import call
from pilr.discrete.forward import Forward
from pilr.discrete.grid.accuracy import at_accuracy
from pilr.discrete.grid.layout import end_of
from pilr.discrete.grid.rows import highest_orders
from pilr.discrete.penalty import SystemPenalty
from pilr.discrete.pitfalls import strays
from pilr.discrete.system import System
from pilr.errors import AccuracyWarning, InconsistentError
from pilr.forward.gauges import floating, with_spare_pins
from pilr.forward.steady import STAGNANT, Correction, Steady
from pilr.linalg.contract import Prior, Unsuitable
from pilr.linalg.factors.lu import LU
from pilr.linalg.factors.separable import Separable
from pilr.linalg.matrices import dense
from pilr.linalg.newton import TRIES, damped_newton
from pilr.linalg.plain import solve as least_squares
from pilr.linalg.route import Stranded
from pilr.linalg.solver import Solver
from pilr.variety import freedom, simulation
from pilr.variety.consistency import is_scheme_error, require_solvable
from pilr.variety.dimension import kernel_basis
from pilr.variety.marching import Undetermined
from pilr.variety.projection import ON_VARIETY
from pilr.variety.ringing import ringing

#: Newton's method may need many short steps from a rough start. If no step helps, one of this share of each field is
#: the rounding of the solve.
STEPS = 100
ROUNDING = 1e-6
#: A continuation has up to so many strides, each of that many undamped steps until one is under that share. A stride
#: grows by the first factor, and if it fails shrinks by the second, down to that share of the way so far.
STRIDES, CORRECTORS, ROUGH = 60, 8, 0.1
GROWTH, SHRINKING, SHORTEST = 2.0, 0.3, 0.02
#: A field counts as at least this share of the largest, since one that vanishes is all rounding.
FAINTEST = 1e-6
#: Without a start, the fields begin at the levels that best meet the conditions, and then this far above those,
#: with a bump of this height, for an equation that is singular where its field is flat.
STARTS = ((0, 0), (1, 0), (0.1, 0), (10, 0), (0, 1), (0, -1))
#: A free combination of redundant functions is no freedom if the function that it gives is under this share of them.
VANISHING = 1e-7
#: The ridge, beside values of size 1, with which a start is expanded in a basis that may be redundant.
RIDGE = 1e-14
#: A denominator's zero is a pole if the residual has grown so many times at this share of the way there.
POLE = 10
BEFORE_ZERO = 1 - 1e-8
#: A grid is far too coarse if its error, as better stencils estimate it, is this share of a field. That must hold in
#: the mean square, and in the mean, which a singular corner does not rule.
UNRESOLVED = 0.25


class _Linearised:
    """The rows at w. A square system on a grid takes the forward model's factor, which allows for its gauges."""

    def __init__(self, forward: Forward, square: Steady | None, w: Array) -> None:
        self.forward = forward
        self.w = w
        self.rows = forward.system
        self.lu: LU | Separable | None = None
        with contextlib.suppress(Unsuitable):
            if square:
                lu = square.factor(square.rows, w).lu
                if not square.rows.is_linear:  # a Jacobian may turn singular on the way
                    lu.require_regular()
                self.rows, self.lu = square.rows, lu

    @cached_property
    def penalty(self) -> SystemPenalty:
        return SystemPenalty(self.rows, 0, None if self.rows.is_linear else self.w)

    @cached_property
    def prior(self) -> Prior:
        return Solver(None, self.penalty).prior(math.inf)

    def solved(self, side: Array) -> Array:
        """The least change of w that changes the rows so."""
        return self.lu.solve(side) if self.lu else self.prior.mean(self.penalty.side(side)[None])[0]

    def require_determined(self) -> None:
        system, w = self.rows, None if self.rows.is_linear else self.w
        count = 0 if self.lu else self.prior.freedom()
        if count and not system.basis.is_local:
            root = dense(system.mean_square_root())
            sizes = scipy.linalg.svdvals(root @ kernel_basis(system, w))
            count = int(np.count_nonzero(sizes > VANISHING * np.abs(root).max()))
        if count:
            probe = np.random.default_rng(0).standard_normal(system.width)
            places = freedom.without_rows(self.forward) if system.size < system.width else []
            places = places or freedom.changed_by(self.forward, probe - self.solved(system.matrix(w) @ probe))
            freedom.refuse(
                count, places, ", as far as double precision can tell" * (system.width - system.size < count)
            )


def _by_transforms(forward: Forward, square: Steady) -> tuple[Array, _Linearised]:
    at = _Linearised(forward, None, w := np.zeros(forward.system.width))
    at.rows, at.lu = square.rows, square.separable()
    return w if (b := at.rows.rhs()) is None else at.lu.refined(b), at


def _linear(forward: Forward, square: Steady | None) -> tuple[Array, _Linearised]:
    with contextlib.suppress(Unsuitable):
        if square:
            return _by_transforms(forward, square)
    at = _Linearised(forward, square, w := np.zeros(forward.system.width))
    if (b := at.rows.rhs()) is not None:
        w = at.solved(b)  # before the count, since a large QR keeps no Q for a later solve
        if at.lu:
            w += at.solved(-at.rows.residual(w))
        else:
            require_solvable(at.rows, at.penalty.constraints, w, at.penalty.side(b), at.penalty.magnitude())
    at.require_determined()
    return w, at


class _Correction(Correction):
    """Towards the `target` of the residual, and past no pole."""

    def __init__(
        self, at: _Linearised, target: Array | float = 0.0, tolerance: float = STAGNANT, tries: int = TRIES
    ) -> None:
        self.at, self.system, self.tolerance, self.tries = at, at.rows, tolerance, tries

        def step(w: Array) -> Array:
            residual = at.rows.residual(w) - target
            return at.solved(-residual) if np.isfinite(residual).all() else np.full(len(w), np.inf)

        super().__init__(step, at.w, np.abs(at.w).reshape(at.rows.fields, -1).max(axis=1), FAINTEST)

    def _leaps(self, length: float) -> bool:
        """Whether the step passes a pole, beyond which a rate law has roots of no meaning."""
        system = self.system
        before, after = (system.denominators(self.start + share * self.direction) for share in (0, length))
        if not (crossed := before * after < 0).any():
            return False

        def size(share: float) -> float:
            return float(np.abs(system.residual(self.start + share * self.direction)).max())

        zeros = length * before[crossed] / (before - after)[crossed]
        return not size(BEFORE_ZERO * zeros.min()) <= POLE * max(size(0), size(length))

    def trial(self, length: float) -> tuple[Array, float]:
        return (self.start, math.inf) if self.share > STAGNANT and self._leaps(length) else super().trial(length)

    def is_last(self, length: float) -> bool:
        return bool(self.share <= (self.tolerance if length else ROUNDING))


def _expanded(value: Any, basis: Basis, what: str) -> Array:
    """The coefficients of one field, from a number, a callable, or those coefficients."""
    if isinstance(basis, Grid) and (callable(value) or np.shape(value) in ((), basis.shape)):
        values = call(value, basis.mesh(), what, finite=False) if callable(value) else value
        return _checks.real_array(basis.flatten(values), what)
    if not callable(value) and np.ndim(value):
        if np.shape(value) != (basis.size,):
            raise ValueError(f"{what} has shape {np.shape(value)}; give a number, a callable, or {basis.size} values")
        return _checks.real_array(value, what)
    points, weights = basis.quadrature()
    values = call(value, points, what) if callable(value) else _checks.number(value, what)
    roots = np.sqrt(weights * len(weights))
    table = as_matrix(basis.table(points, {}), roots)
    return least_squares(table, roots * values, table[:0], RIDGE, 0.0)


def _levels(system: System, constant: Array) -> Array:
    """For each field, the constant that best meets the linear conditions."""
    terms = [term for term in system.terms[system.equations :] if term.is_linear]
    terms = [term for term in terms if any(not any(jet.orders) for jet in term.form.jets)]
    if not terms:
        return np.zeros(system.fields)
    values = [np.concatenate([term.value(np.kron(one, constant)) for term in terms]) for one in np.eye(system.fields)]
    b = np.concatenate([term.rhs() for term in terms])
    return scipy.linalg.lstsq(np.transpose(values + b), b, cond=VANISHING)[0]


def _bump(basis: Basis) -> Array:
    """A lopsided bump, which has a slope almost everywhere."""

    def bump(**points: Array) -> Array:
        shares = ((points[axis] - low) / (high - low) for axis, (low, high) in basis.domain.items())
        return np.asarray(math.prod(np.sin(math.pi * share) * (1 + share) for share in shares))

    return _expanded(bump, basis, "the start")


def _starts(system: System, fields: tuple[str, ...], given: Mapping[str, Array]) -> Iterator[Array]:
    constant = system.basis.constant()
    constant = np.zeros(system.basis.size) if constant is None else constant
    is_at_rest = np.isin(fields, system.layout.saddle.velocities if system.layout.saddle else [])
    levels = _levels(system, constant) * ~is_at_rest
    for lift, swing in STARTS if len(given) < len(fields) else STARTS[:1]:
        bump = swing * _bump(system.basis) if swing else 0
        guesses = ((level + lift) * constant + bump for level in levels)
        yield np.concatenate([given.get(field, guess) for field, guess in zip(fields, guesses)])


def _given(start: Any, system: System, fields: tuple[str, ...]) -> dict[str, Array]:
    if start is None:
        return {}
    if isinstance(start, Mapping):
        names = [_checks.choice(field, "a key of `start`", fields) for field in start]
        return {field: _expanded(start[field], system.basis, f"start[{field!r}]") for field in names}
    if not callable(start) and np.shape(start) == (system.width,):
        return dict(zip(fields, np.split(_checks.real_array(start, "start"), len(fields))))
    return dict.fromkeys(fields, _expanded(start, system.basis, "start"))


def _continued(forward: Forward, square: Steady, start: Array) -> Array:
    """Near a solution, by taking the start's residual out in strides, as a flow is brought up to speed from rest. It
    gives the start back if the path turns."""
    at = _Linearised(forward, square, start)
    whole, done, stride = at.rows.residual(start), 0.0, 1.0
    for _ in range(STRIDES if at.lu else 0):
        share, latest = min(done + stride, 1), [at]

        def propose(w: Array, share: float = share, latest: list[_Linearised] = latest) -> _Correction | None:
            if w is not latest[0].w:
                latest[0] = _Linearised(forward, square, w)
            return _Correction(latest[0], (1 - share) * whole, ROUGH, 1) if latest[0].lu else None

        w, outcome = damped_newton(propose, at.w, CORRECTORS)
        if outcome.converged and share == 1:
            return w
        if outcome.converged:
            at, stride, done = latest[0], GROWTH * (share - done), share
            at.w = w
        elif (stride := SHRINKING * (share - done)) < SHORTEST * max(done, SHORTEST):
            break
    return start


def _require_rows(forward: Forward) -> None:
    if (lacking := forward.system.width - forward.system.size) > 0:
        freedom.refuse(lacking, freedom.without_rows(forward))


def _nonlinear(forward: Forward, square: Steady | None, given: Mapping[str, Array]) -> tuple[Array, _Linearised]:
    system = forward.system
    _require_rows(forward)
    latest: list[_Correction] = []

    def propose(w: Array) -> _Correction | None:
        latest.clear()  # its factor is large
        try:
            latest.extend([_Correction(_Linearised(forward, square, w))] if system.is_finite(w) else [])
        except Stranded:
            return None
        return next(iter(latest), None)

    sentences = []
    is_stuck = False
    for start in _starts(system, forward.fields, given):
        start = _continued(forward, square, start) if square and system.is_finite(start) else start
        w, outcome = damped_newton(propose, start, STEPS)
        if outcome.converged and (latest[0].at.lu or system.violation(w) <= ON_VARIETY or is_scheme_error(system, w)):
            latest[0].at.require_determined()
            return w, latest[0].at
        is_stuck |= outcome.converged
        sentences.append("came to rest where the rows are not met" if outcome.converged else outcome.sentence)
    raise (InconsistentError if is_stuck else ValueError)(
        f"Newton's method {sentences[0]}. The problem may have no solution; if it has, pass a `start` that is nearer, "
        "such as the solution for milder parameters"
    )


def _stepped_axis(system: System) -> int | None:
    """The time axis, if the problem can be solved level by level along it."""
    grid = system.basis
    if (k := system.layout.time) is None or not (isinstance(grid, Grid) and system.is_on_nodes):
        return None
    name = grid.axes[k]
    order = max(highest_orders(term.form)[k] for term in system.terms[: system.equations])
    times = [condition.where[name] for condition in system.statement.conditions if name in condition.where]
    is_stepped = grid.axis[name].is_stepped or order % 2 == 0
    return k if order and is_stepped and all(end_of(grid, name, t) == 0 for t in times) else None


def require_outflow(forward: Forward, w: Array) -> None:
    if where := forward.inflow(w):
        stated = forward.stated
        freedom.refuse(max(stated.width - stated.size, 1), [], f", with nothing to set the inflow at {where}")


def _unresolved(forward: Forward, w: Array, at: _Linearised) -> list[str]:
    """The warning that better stencils would change w altogether, as when the problem is singular but for its grid."""
    if not (forward.stated.is_on_nodes and w.any()):
        return []
    try:
        better = Forward(at_accuracy(forward.stated, lambda accuracy: accuracy + 2), forward.time).system
    except ValueError:  # the grid is too small for them
        return []
    with np.errstate(all="ignore"):
        defect = better.residual(w)
    if len(defect) != forward.system.size or not np.isfinite(defect).all():
        return []
    terms = forward.system.terms
    parts = np.split(defect, np.cumsum([term.size for term in terms[:-1]]))
    change = at.solved(np.concatenate([part for term, part in zip(terms, parts) if term in at.rows.terms]))
    share, both = math.inf, np.abs([change, w]).reshape(2, better.fields, -1)
    both /= both[1].max()
    for changes, sizes in both.sum(axis=2), np.sqrt(np.einsum("kfi,kfi->kf", both, both)):
        sizes = forward.sizes(sizes) if forward.stated.layout.saddle else sizes
        share = min(share, (changes / np.maximum(sizes, FAINTEST * sizes.max())).max())
    if share <= UNRESOLVED:
        return []
    return [
        f"stencils of a higher order would change the solution by {share:.0%}. Refine the grid; if that does not "
        "help, the problem itself has no solution, or many"
    ]


def _square(forward: Forward) -> Steady | None:
    if len(forward.basis.axes) > 1 and forward.stated.is_on_nodes:
        gauges = with_spare_pins(forward.system, [one for one in floating(forward) if one.is_auxiliary], 0)
        with contextlib.suppress(ValueError):
            return Steady(forward, [], gauges)
    return None


def solve(system: System, start: Any) -> Array:
    time = _stepped_axis(system)
    forward = Forward(system, time)
    given = _given(start, system, forward.fields)
    if system.is_linear:
        require_outflow(forward, np.zeros(system.width))
    with np.errstate(all="ignore"):
        if time is not None:
            simulation.require_low_index(forward)
            _require_rows(forward)
            try:
                return simulation.march(forward, {}, is_strict=True)
            except Undetermined:  # the whole system counts what is free
                pass
        square = None if time is not None else _square(forward)
        w, at = _linear(forward, square) if system.is_linear else _nonlinear(forward, square, given)
        if square and at.lu:
            w = square.levelling.levelled(w, np.zeros(square.levelling.sides))
            simulation.check_gauges(square.levelling, w)
    if not system.is_linear:
        require_outflow(forward, w)
    for message in [*(ringing(system, w, is_forward=True) or _unresolved(forward, w, at)), *strays(system, w)]:
        report.warn(message, AccuracyWarning)
    return w
