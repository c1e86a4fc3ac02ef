"""The choice among the routes. The cheapest that suits the structure goes first, and one that finds itself
inaccurate hands over to the next."""

import functools
import math
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, suppress

import numpy as np
import scipy.sparse as sp

from pilr._threads import blas_threads
from pilr._types import Array, Matrix
from pilr.errors import AccuracyWarning, InconsistentError
from pilr.linalg.cyclic import CyclicPrior
from pilr.linalg.dense import DenseCholesky, DensePrior, diagonalized
from pilr.linalg.dual import DualFactor, DualPrior
from pilr.linalg.frontal import FrontalPrior, Fronts, frontal_cholesky, frontal_qr
from pilr.linalg.matrices import apply, row_norms
from pilr.linalg.modal import ModalPrior, ModalSubspace, Modes
from pilr.linalg.penalty import Penalty
from pilr.linalg.route import Answer, Curve, Doubtful, Factor, Prior, Score, Unsuitable
from pilr.linalg.stepping import SteppedPrior
from pilr.linalg.subspace import Ridge, Subspace

ROUTES = ("auto", "dense", "frontal", "reduced")


class Solver:
    """A design A and a penalty. The work that candidates (xi, nu) share is kept here."""

    def __init__(self, design: Matrix | None, penalty: Penalty, route: str = "auto") -> None:
        self.design = sp.csr_array((0, penalty.size)) if design is None else design
        self.penalty = penalty
        # A dense row would make the whole problem one front.
        is_sparse = penalty.is_sparse and (
            sp.issparse(self.design) or np.count_nonzero(self.design) * 20 <= self.design.size
        )
        self.is_dense = route == "dense" or (route != "frontal" and not is_sparse)
        self.may_reduce = route in ("auto", "reduced") and is_sparse
        self._latest: tuple[float, Prior] | None = None

    def threads(self) -> AbstractContextManager[None]:
        """BLAS gets threads only where the matrices are large enough to pay for waking them."""
        return blas_threads(self.penalty.size > (400 if self.is_dense else 2_000_000))

    @functools.cached_property
    def _fronts(self) -> Fronts:
        return Fronts(self.design, self.penalty)

    @functools.cached_property
    def _modes(self) -> Modes | None:
        try:
            return Modes(self.design, self.penalty)
        except Unsuitable:
            return None

    def _reduced(self, ratio: float) -> Prior | None:
        def modes() -> Modes:
            if self._modes is None:
                raise Unsuitable
            return self._modes

        ways: list[Callable[[], Prior]] = []
        if self.may_reduce and ratio == math.inf and (recurrence := self.penalty.recurrence):
            ways = [lambda: SteppedPrior(self.design, self.penalty), lambda: ModalSubspace(modes())]
            if recurrence.state**3 > 100 * self.penalty.size + 1e6:  # stepping multiplies matrices of that size
                ways.reverse()
        ways += [lambda: ModalPrior(modes(), ratio), lambda: CyclicPrior(self.design, self.penalty, ratio)]
        for way in ways if self.may_reduce else ():
            with suppress(Unsuitable):
                return way()
        return None

    def prior(self, ratio: float, frontal: bool = True) -> Prior:
        """M at this ratio nu / xi. The latest is kept, so candidates should come sorted by ratio."""
        latest = self._latest
        if (
            latest
            and math.isclose(latest[0], ratio, rel_tol=1e-14)
            and (frontal or not isinstance(latest[1], FrontalPrior))
        ):
            return latest[1]
        with self.threads():
            prior = DensePrior(self.design, self.penalty, ratio) if self.is_dense else self._reduced(ratio)
            if prior is None and not frontal:
                raise Unsuitable
            self._latest = latest = None  # a frontal factor is large: free it before making the next
            prior = prior or FrontalPrior(self._fronts, ratio)
        self._latest = (ratio, prior)
        return prior

    def has_cheap_scores(self, ratio: float) -> bool:
        """Whether one SVD serves every xi, so that a score takes no factorisation."""
        try:
            return isinstance(self.prior(ratio, frontal=False), Subspace)
        except Unsuitable:
            return False

    def curve(self, ratio: float, y: Array, b: Array | None) -> Curve:
        """The scores of one vector y as a function of xi."""
        prior = self.prior(ratio)
        with self.threads():
            misfit = y if b is None else y - self.design @ prior.mean(b[None])[0]
            spare = functools.cache(lambda: FrontalPrior(self._fronts, ratio).curve(misfit))
            try:
                curve = prior.curve(misfit)
            except Unsuitable:
                return spare()

        def score(xi: float) -> Score:
            try:
                return curve.score(xi)
            except Unsuitable:
                return spare().score(xi)

        return Curve(score, curve.top)

    def candidates(self, xi: float, nu: float) -> Iterator[Callable[[], Factor]]:
        """Ways to factor, the cheapest first."""
        ratio = nu / xi if xi else math.inf if nu else 0.0

        def from_prior() -> Factor:
            prior = self.prior(ratio, frontal=False)
            if isinstance(prior, Subspace):
                return Ridge(prior, xi)
            assert isinstance(prior, DualPrior)
            return DualFactor(prior, xi)

        # The SVD is the cheaper for plain ridge on few rows, and once D has been diagonalized.
        svd_is_cheap = ("dense", False) in self.penalty.shared or (
            nu == 0 and self.design.shape[0] * 8 <= self.penalty.size
        )
        if self.is_dense and xi > 0 and nu < math.inf and self.penalty.size > 48 and not svd_is_cheap:
            yield lambda: DenseCholesky(self.design, self.penalty, xi, nu)
        if xi > 0 or nu == math.inf or (nu == 0 and self.is_dense):
            yield from_prior
        if self.is_dense:
            yield lambda: _OneFront(self.design, self.penalty, xi, nu)
        else:
            if xi > 0:
                yield lambda: frontal_cholesky(self._fronts, xi, nu)
            yield lambda: frontal_qr(self._fronts, xi, nu)

    def factor(self, xi: float, nu: float) -> Factor:
        return _Chain(self, xi, nu)


class _OneFront(Factor):
    """The dense route's last resort, for weights that no SVD can tell apart: the frontal QR.

    Rounding in an exact constraint would count as more constraints, so it is given those that the SVD of D has kept.
    """

    name = "dense"

    def __init__(self, design: Matrix, penalty: Penalty, xi: float, nu: float) -> None:
        self.design, self.parts = design, diagonalized(penalty, True) if nu == math.inf else None
        if self.parts:
            penalty, root = Penalty(self.parts.constraints()), penalty.root
            penalty.root = root
        self.factor = frontal_qr(Fronts(design, penalty), xi, nu)

    def solve(self, y: Array, b: Array | None) -> Array:
        return self.factor.solve(y, self.parts.side(b) if self.parts and b is not None else b)

    def variances(self, rows: Matrix) -> Array:
        return self.factor.variances(rows)

    def logdet(self) -> float:
        return self.factor.logdet()


class _Chain(Factor):
    """Asks each candidate in turn. `name` is that of the latest to solve."""

    def __init__(self, solver: Solver, xi: float, nu: float) -> None:
        self.solver, self.design, self.name = solver, solver.design, ""
        self._makers, self._made = list(solver.candidates(xi, nu)), dict[int, Factor | None]()
        self._lock = threading.Lock()

    def _ask(self, question: Callable[[Factor], Answer]) -> tuple[Answer, str]:
        """The answer, and who gave it."""
        doubtful = None
        with self.solver.threads():
            for k, make in enumerate(self._makers):
                with self._lock:
                    if k not in self._made:
                        try:
                            self._made[k] = make()
                        except Unsuitable:
                            self._made[k] = None
                if (factor := self._made[k]) is None:
                    continue
                try:
                    return question(factor), factor.name
                except Doubtful as doubt:
                    doubtful = doubtful or (doubt.answer, factor.name)
                except Unsuitable:
                    continue
        if doubtful is None:
            raise Unsuitable
        warnings.warn(
            "xi is lost in rounding where the data leave the fit undetermined, so the result may be inaccurate. "
            "Raise xi, or give xi=0 for the fit of least norm",
            AccuracyWarning,
            stacklevel=2,
        )
        return doubtful

    def solve(self, y: Array, b: Array | None) -> Array:
        w, self.name = self._ask(lambda factor: factor.solve(y, b))
        return w

    def variances(self, rows: Matrix) -> Array:
        return self._ask(lambda factor: factor.variances(rows))[0]

    def logdet(self) -> float:
        return self._ask(lambda factor: factor.logdet())[0]

    def shift(self, b: Array) -> Array:
        return self._ask(lambda factor: factor.shift(b))[0]

    def trace(self) -> float:
        return self._ask(lambda factor: factor.trace())[0]


def require_consistent(D: Matrix, w: Array, b: Array, magnitude: Matrix | None = None) -> None:
    """Raise unless Dw = b, beside the size of each row's terms."""
    sizes = np.outer(np.abs(w).max(axis=1), row_norms(D if magnitude is None else magnitude)) + np.abs(b)
    errors = np.abs(apply(D, w) - b) / np.maximum(sizes, 1e-300)
    if errors.max(initial=0) > 1e-8:
        row = int(errors.max(axis=0).argmax())
        raise InconsistentError(
            f"no coefficients satisfy all the constraints: at best row {row} misses by {errors.max():.1e} of its size. "
            "Check that the conditions agree with each other and with the source, enlarge the basis, or give "
            "a finite nu"
        )
