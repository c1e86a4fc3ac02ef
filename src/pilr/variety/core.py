"""The constraint variety V = {w : p(w) = 0}."""

from collections.abc import Sequence
from typing import Any, SupportsIndex

import numpy as np
import scipy.linalg
import scipy.sparse as sp

from pilr import _checks, report
from pilr._pickling import pickles
from pilr._types import Array, Matrix, Seed
from pilr.bases import Basis, Grid
from pilr.discrete.equations import Discretiser
from pilr.discrete.inputs.fixed_values import fixed_values
from pilr.discrete.inputs.labelled import with_arrays_placed
from pilr.discrete.pitfalls import pitfalls
from pilr.discrete.rules import TODAY, Rules
from pilr.discrete.system import Statement, System
from pilr.discrete.terms.observed import quantities_of, read_points
from pilr.equation import Condition, Equation, UnknownField
from pilr.errors import AccuracyWarning
from pilr.linalg.matrices import dense
from pilr.trials import Collocation, Weak
from pilr.variety import projection, sampling, simulation, solution
from pilr.variety.dimension import Dimension, balanced, dimension, kernel_basis
from pilr.variety.forward_model import ForwardModel
from pilr.variety.ringing import ringing

#: An error shows a value whose text is shorter than this, and otherwise its type.
SHOWN = 80
#: A larger w is not searched for NaN, which would cost as much as the residual; a non-finite value shows in the result.
CHECKED = 10**5


def _require(value: Any, kind: Any, name: str, example: str) -> None:
    if not isinstance(value, kind):
        shown = repr(value) if len(repr(value)) < SHOWN else f"a {type(value).__name__}"
        raise ValueError(f"{name} must be like {example}, got {shown}")


class Variety:
    """The coefficients w at which an equation's residual vanishes against every trial. It never changes.

    With several fields, w is their coefficients one after another. The rows are the equations', then the
    conditions'. Unknowns take their `start`, and only `dimension` counts them.

    Parameters
    ----------
    equation : Equation
    basis : Basis
    trials : Collocation or Weak, optional
        By default a grid's own rows, or points that leave the equation its true freedom.
    conditions : list of Condition

    Examples
    --------
    >>> from pilr import Axis, Equation, Grid, Variety
    >>> grid = Grid(t=Axis(0, 1, steps=400, scheme="forward"), x=Axis(-1, 1, steps=20, periodic=True))
    >>> heat = Variety(Equation("u_t = u_xx"), grid)
    >>> heat.n_coefficients, heat.n_constraints, heat.dimension().value
    (8020, 8000, 20)
    """

    equation: Equation
    basis: Basis
    trials: Collocation | Weak | None
    conditions: tuple[Condition, ...]
    fields: tuple[str, ...]
    system: System

    def __init__(
        self,
        equation: Equation,
        basis: Basis,
        trials: Collocation | Weak | None = None,
        conditions: Sequence[Condition] | Condition = (),
    ) -> None:
        _require(equation, Equation, "equation", "Equation('u_t = u_xx')")
        _require(basis, Basis, "basis", "Grid(t=Axis(0, 1, steps=100)) or Chebyshev('t', (0, 1), 20)")
        _require(
            trials, Collocation | Weak | None, "trials", "Collocation(points) or Weak(basis); pass conditions by name"
        )
        listed: tuple[Any, ...] = tuple(conditions) if isinstance(conditions, list | tuple) else (conditions,)
        for condition in listed:
            _require(condition, Condition, "each condition", "Condition('u = 0', x=0)")
        self._discretise(Statement(equation, basis, trials, listed), TODAY)
        for message in pitfalls(self.system):
            report.warn(message, AccuracyWarning)

    @classmethod
    def _under(cls, statement: Statement, rules: Rules, kept: Array | None) -> "Variety":
        """The variety of a statement under these rules, with only the rows `kept`."""
        variety = cls.__new__(cls)
        variety._discretise(statement, rules)
        return variety if kept is None else variety.select(kept)

    def _on(self, basis: Basis) -> "Variety":
        """The same statement on a basis with the same nodes."""
        return Variety._under(
            Statement(self.equation, basis, self.trials, self.conditions), self.system.layout.rules, None
        )

    def _discretise(self, statement: Statement, rules: Rules) -> None:
        statement = statement._replace(equation=with_arrays_placed(statement.equation, statement.basis))
        discretiser = Discretiser(statement._replace(equation=statement.equation.of_one_run()), rules)
        stated = zip(("equation", "basis", "trials", "conditions"), statement)
        self.__dict__.update(stated, fields=discretiser.scope.fields, system=discretiser.system())
        fixed_values(self.system)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        if type(self) is not Variety:
            return super().__reduce_ex__(protocol)
        return pickles().variety, (pickles().packed_variety(self),)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Only a subclass, or a pickle of pilr 0.1.0, has a state."""
        self.__dict__.update(state)
        if not hasattr(self.system, "statement"):
            self.system.statement = Statement(self.equation, self.basis, self.trials, self.conditions)

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"a Variety never changes; make a new one rather than set {name!r}")

    def __deepcopy__(self, memo: Any) -> "Variety":
        return self

    def _with(self, **changes: Any) -> "Variety":
        other = Variety.__new__(type(self))
        other.__dict__.update(self.__dict__, **changes)
        return other

    __copy__ = _with

    def with_params(self, **params: Any) -> "Variety":
        """A new variety, with some of the equation's parameters replaced. A function that becomes known loses the
        conditions on it."""
        equation = self.equation.with_params(**params)
        idle = {
            condition.text
            for name, fixed in fixed_values(self.system).items()
            for condition in fixed.conditions
            if not isinstance(equation.params[name], UnknownField)
        }
        conditions = tuple(condition for condition in self.conditions if condition.text not in idle)
        statement = Statement(equation, self.basis, self.trials, conditions)
        return Variety._under(statement, self.system.layout.rules, self.system.kept)

    @property
    def n_coefficients(self) -> int:
        """d, the length of w."""
        return self.system.width

    @property
    def n_constraints(self) -> int:
        """K, the number of rows of p."""
        return self.system.size

    @property
    def is_linear(self) -> bool:
        """Whether p is affine in w."""
        return self.system.is_linear

    @property
    def degree(self) -> float:
        """The degree of p as a polynomial in w, once denominators are cleared; infinite if it is none."""
        return max(term.form.cleared_degree for term in self.system.terms)

    def _points(self, w: Any, name: str = "w", batch: bool = True) -> Array:
        w = np.asarray(w)
        size = self.n_coefficients
        if (
            isinstance(self.basis, Grid)
            and w.shape == self.basis.shape
            and len(self.fields) == 1
            and w.shape[-1] != size
        ):
            w = self.basis.flatten(w)
        w = w if w.dtype == np.float64 and w.size > CHECKED else _checks.real_array(w, name)
        if w.ndim not in (1, 1 + batch) or w.shape[-1] != size:
            raise ValueError(f"{name} has shape {w.shape}; it must be ({size},){f' or (N, {size})' * batch}")
        return _checks.kernel_array(w)

    def _require_linear(self, what: str) -> None:
        if not self.is_linear:
            raise ValueError(
                f"{what} needs a linear equation, and {self.equation!r} is not; use residual(w) and jacobian(w)"
            )

    def unpack(self, w: Any) -> dict[str, Array]:
        """w, or a batch, as {field: coefficients}. On a grid they have its shape, with NaN at masked nodes."""
        parts = np.split(self._points(w).copy(), len(self.fields), axis=-1)
        return {f: self.basis.unflatten(x) if isinstance(self.basis, Grid) else x for f, x in zip(self.fields, parts)}

    def matrix(self) -> Matrix:
        """D, shape (K, d), with p(w) = Dw - b. It is CSR if the basis is local."""
        self._require_linear("matrix()")
        return self.system.jacobian(None)

    def rhs(self) -> Array:
        """b, shape (K,)."""
        self._require_linear("rhs()")
        b = self.system.rhs()
        return np.zeros(self.n_constraints) if b is None else b

    def gram(self) -> Matrix:
        """T, shape (K, K): the Gram matrix of weak trials, and the identity for all other rows."""
        root = self.system.weight_root
        return sp.eye_array(self.n_constraints, format="csr") if root is None else root.T @ root

    def residual(self, w: Any) -> Array:
        """p(w), shape (K,), or (N, K) for a batch (N, d)."""
        w = self._points(w)
        if w.ndim == 1:
            return self.system.residual(w)
        return np.array([self.system.residual(one) for one in w]).reshape(len(w), self.n_constraints)

    def jacobian(self, w: Any) -> Matrix:
        """dp/dw, shape (K, d). A batch gives an array (N, K, d), or a list if they are sparse."""
        w = self._points(w)
        if w.ndim == 1:
            return self.system.jacobian(w)
        each = [self.system.jacobian(one) for one in w]
        return each if self.basis.is_local else np.array(each)

    def design(self, X: Any, derivative: Any = None) -> Matrix:
        """Phi, shape (n, d). With several fields it is block diagonal: n rows for each field in turn."""
        return self.system.for_each_field(self.basis(X, derivative))

    def select(self, rows: Any) -> "Variety":
        """The variety of some of the constraints: `rows` is a slice, indices or a boolean mask."""
        try:
            chosen = np.arange(self.n_constraints)[rows if isinstance(rows, slice) or np.size(rows) else slice(0)]
        except (IndexError, TypeError) as error:
            raise ValueError(f"rows must index the {self.n_constraints} constraints: {error}") from None
        return self._with(system=self.system.select(np.ravel(chosen)))

    def null_space(self) -> Array:
        """An orthonormal basis of the kernel of D, shape (d, d_V)."""
        self._require_linear("null_space()")
        return kernel_basis(self.system, None)

    def tangent_space(self, w: Any) -> Array:
        """An orthonormal basis of the kernel of the Jacobian at w, shape (d, its nullity)."""
        return kernel_basis(self.system, self._points(w, batch=False))

    def singular_values(self, at: Any = None) -> Array:
        """The singular values, largest first, of the scaled Jacobian by which `dimension` decides.

        It is taken at a point or a sample, by a dense SVD.
        """
        if at is None and (self.system.unknowns.size or not self.is_linear):
            at = self.sample(1, 0)[0]
        w = None if at is None else self._points(at, "at", batch=False)
        return scipy.linalg.svdvals(dense(balanced(self.system, self.system.jacobian(w), w, None)[0]))

    def dimension(
        self, at: Any = None, tol: float | None = None, random_state: Seed = None, n_jobs: int | None = None
    ) -> Dimension:
        """d_V. A nonlinear variety is examined at random points of it, or at the points `at`, shape (N, d).

        Points off the variety and singular points are reported and do not decide. `tol` is the cut on the singular
        values of the scaled Jacobian. Each Unknown adds a coordinate, and an UnknownField one for each function
        that no condition fixes. `n_jobs` are joblib's workers for the samples.

        Returns a Dimension, with the `value` and whether it is `ambiguous`.
        """
        points = None if at is None else np.atleast_2d(self._points(at, "at"))
        return dimension(
            self.system, points, None if tol is None else _checks.number(tol, "tol", least=0), random_state, n_jobs
        )

    def simulate(self, initial: Any) -> Array:
        """w, by stepping from `initial`: a number, an array or a callable, or a dict such as {"u": ..., "u_t": ...}.

        Boundary nodes follow the conditions, at the first level too. An unstable scheme gives a StabilityWarning.

        Returns w, shape (d,).

        >>> from pilr import Axis, Equation, Grid, Variety
        >>> Variety(Equation("u_t = -u"), Grid(t=Axis(0, 1, steps=2, scheme="forward"))).simulate(8)
        array([8., 4., 2.])
        """
        return simulation.simulate(self.system, initial)

    def solve(self, start: Any = None) -> Array:
        """The w of a well-posed problem, linear or not, stepped or not. Freedom that is left is an error.

        Newton's method begins at `start`: a w, or a number, an array or a callable, or a dict of those by field. It
        picks among the solutions of a nonlinear problem. A stepped problem follows its initial values instead.

        Returns w, shape (d,).

        >>> from pilr import Axis, Condition, Equation, Grid, Variety
        >>> ends = [Condition("u = 0", x=0), Condition("u = 1", x=1)]
        >>> Variety(Equation("u'' = 2"), Grid(x=Axis(0, 1, steps=4)), conditions=ends).solve().round(4) + 0
        array([0.    , 0.0625, 0.25  , 0.5625, 1.    ])
        """
        return solution.solve(self.system, start)

    def forward_model(self, X: Any, observe: Any = None) -> ForwardModel:
        """The readings at X as a function f of the unknowns and the free values, for use in another optimiser or
        sampler. `observe` is as for PILR.

        >>> from pilr import Axis, Equation, Grid, Unknown, Variety
        >>> decay = Variety(Equation("u_t = -k*u", {"k": Unknown(1)}), Grid(t=Axis(0, 1, steps=2, scheme="forward")))
        >>> f = decay.forward_model([0.5, 1])
        >>> x = f.pack({"k": 1}, initial=8)
        >>> f(x), f.jacobian(x).T @ [0, 1]
        (array([4., 2.]), array([-4.  ,  0.25]))
        """
        quantities = quantities_of(self.system, observe)
        points = read_points(self.basis, X, list(quantities.values()))
        return ForwardModel(self, {axis: x.copy() for axis, x in points.items()}, quantities)

    def sample(self, n: int, random_state: Seed = None, n_jobs: int | None = None) -> Array:
        """n random points of the variety, shape (n, d). A linear variety's are standard normal within it.

        A nonlinear one's are stepped from smooth random initial values, or where that fails, found by Newton's method
        from smooth random fields.
        """
        return sampling.sample(self.system, _checks.count(n, "n"), _checks.generator(random_state), n_jobs)

    def project(self, w: Any) -> Array:
        """The point of the variety nearest to w, or to each of a batch, in w's shape.

        For a nonlinear variety it is the nearest locally.

        >>> from pilr import Axis, Equation, Grid, Variety
        >>> Variety(Equation("u_x = 0"), Grid(x=Axis(0, 1, steps=2, scheme="forward"))).project([1, 2, 6])
        array([3., 3., 3.])
        """
        w = _checks.real_array(self._points(w), "w")
        points, unsettled = projection.project(self.system, np.atleast_2d(w))
        for message in ringing(self.system, points[0], is_forward=False) if len(points) else ():
            report.warn(message, AccuracyWarning)
        if unsettled:
            message = f"the result is on the variety, but may not be its nearest point: the search {unsettled.sentence}"
            report.warn(message, AccuracyWarning)
        return points.reshape(w.shape)

    def __repr__(self) -> str:
        return f"Variety({self.equation!r}, {self.basis!r}, d={self.n_coefficients}, K={self.n_constraints})"
