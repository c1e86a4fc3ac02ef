"""`solve` and `factor`: the PI-kernel problem for plain matrices."""

import copy
import math
from typing import Any

import numpy as np
import scipy.sparse as sp

from pilr import _checks
from pilr._types import Array
from pilr.linalg.decompositions import root_of
from pilr.linalg.matrices import apply, checked, csr
from pilr.linalg.penalty import Penalty
from pilr.linalg.solver import Solver, require_consistent


def _columns(value: Any, name: str, rows: int, of: str) -> Array:
    array = _checks.real_array(value, name)
    if array.ndim not in (1, 2) or len(array) != rows:
        raise ValueError(f"{name} has shape {array.shape}; it needs one row for each of the {rows} rows of {of}")
    return np.ascontiguousarray(np.atleast_2d(array.T))


class Factorization:
    """Minimises (1/n) |y - Phi w|^2 + xi |w|^2 + nu (Dw - rhs)' T (Dw - rhs). Threads may share one.

    With `copy=False` a dense D is kept by reference, and must not change afterwards.
    """

    def __init__(self, Phi: Any, D: Any, xi: float, nu: float, T: Any = None, *, copy: bool = True) -> None:
        Phi = checked(Phi, "Phi")
        D = checked(D, "D")
        if Phi.shape[1] != D.shape[1] or 0 in Phi.shape:
            raise ValueError(f"Phi has shape {Phi.shape} and D {D.shape}; they need the same columns, and Phi a row")
        self._root = None
        if T is not None and D.shape[0]:
            if (T := checked(T, "T")).shape != (D.shape[0],) * 2:
                raise ValueError(f"T has shape {T.shape}; it must be square, of the {D.shape[0]} rows of D")
            self._root = root_of(T)
            D = self._root @ D
        self._scale = 1 / math.sqrt(Phi.shape[0])
        self._solver = Solver(Phi * self._scale, Penalty(csr(D) if sp.issparse(D) else D.copy() if copy else D))
        self._weigh(xi, nu)

    def _weigh(self, xi: float, nu: float) -> None:
        self.xi = _checks.number(xi, "xi", least=0)
        self.nu = _checks.number(nu, "nu", least=0, allow_inf=True)
        self._factor = self._solver.factor(self.xi, self.nu)

    def with_weights(self, xi: float, nu: float) -> "Factorization":
        """A new Factorization of these matrices at other weights. The ordering, or the SVD of D, is kept."""
        other = copy.copy(self)
        other._weigh(xi, nu)
        return other

    def solve(self, y: Any, rhs: Any = None) -> Array:
        """w, shape (d,) or (d, k), for y of shape (n,) or (n, k) and rhs of shape (K,) or (K, k)."""
        D = self._solver.problem.penalty.constraints
        data = self._scale * _columns(y, "y", self._solver.problem.rows, "Phi")
        b = None
        if rhs is not None:
            b = _columns(rhs, "rhs", D.shape[0], "D")
            if len(data) != len(b) and 1 not in (len(data), len(b)):
                raise ValueError(
                    f"y has {len(data)} columns and rhs {len(b)}; give both the same number, or one of them one"
                )
            count = max(len(data), len(b))
            data, b = (np.array(np.broadcast_to(x, (count, x.shape[1])), order="C") for x in (data, b))
            b = b if self._root is None else apply(self._root, b)
        if not len(data):
            return np.empty((D.shape[1], 0))
        w = self._factor.solve(data, b)
        if b is not None and self.nu == math.inf:
            require_consistent(D, w, b)
        return w[0] if np.ndim(y) == 1 and np.ndim(rhs) <= 1 else w.T

    @property
    def logdet(self) -> float:
        """log det(Phi'Phi / n + xi I + nu D'TD); if nu is infinite, of the first two terms on the kernel of D."""
        return self._factor.logdet()


def factor(Phi: Any, D: Any, xi: float, nu: float, T: Any = None) -> Factorization:
    """The reusable form of `solve`: returns a Factorization. The numerical work is done at the first use, and kept.

    >>> import numpy as np
    >>> equal = factor(np.eye(2), [[1, -1]], xi=0, nu=np.inf)
    >>> equal.solve([1, 3]), equal.solve([1, 3], rhs=[-6])
    (array([2., 2.]), array([-1.,  5.]))
    """
    return Factorization(Phi, D, xi, nu, T)


def solve(Phi: Any, y: Any, D: Any, xi: float, nu: float, T: Any = None, rhs: Any = None) -> Array:
    """The w that minimises (1/n) |y - Phi w|^2 + xi |w|^2 + nu (Dw - rhs)' T (Dw - rhs).

    Phi is (n, d) and D is (K, d), dense or sparse. y is (n,) or (n, k). `nu=np.inf` holds Dw = rhs exactly, and
    raises InconsistentError if nothing does. With xi = 0 the result is the minimiser of least norm.

    Returns w, shape (d,) or (d, k).

    >>> import numpy as np
    >>> solve(np.eye(3), [1, 2, 6], [[1, -1, 0], [0, 1, -1]], xi=0, nu=np.inf)  # the constant nearest to y
    array([3., 3., 3.])
    """
    return Factorization(Phi, D, xi, nu, T, copy=False).solve(y, rhs)
