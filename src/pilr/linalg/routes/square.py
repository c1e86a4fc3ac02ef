"""The route for as many exact constraints as coefficients: one sparse LU factor, on a tree of fronts."""

import math

import numpy as np

from pilr._types import Array, Matrix
from pilr.linalg.contract import Prior, remembered
from pilr.linalg.factors.basis import BasisPrior, BasisRoute
from pilr.linalg.factors.lu import LU
from pilr.linalg.factors.triangle import tree_seconds
from pilr.linalg.matrices import csr
from pilr.linalg.problem import LeastSquares
from pilr.linalg.route import Need

#: The arithmetic of the factors, beside a Cholesky factor of the normal equations.
ARITHMETIC = 0.5


class _Determined(BasisPrior):
    """The constraints leave one point."""

    dimension = 0
    is_graded = False

    def __init__(self, design: Matrix, lu: LU) -> None:
        self.design = design
        self.lu = lu

    def whiten(self, rows: Matrix) -> Array:
        return np.empty((rows.shape[0], 0))

    def expand(self, z: Array) -> Array:
        return np.zeros((len(z), self.design.shape[1]))

    def inverse(self, vectors: Array) -> Array:
        return np.zeros(vectors.shape)

    def mean(self, b: Array) -> Array:
        return np.array([self.lu.refined(side) for side in b]).reshape(b.shape)


class FrontalLU(BasisRoute):
    """A forward problem, or a fit that has only its unknowns left."""

    name = "frontal-lu"
    family = "frontal"

    def suits(self, problem: LeastSquares, need: Need) -> float | str:
        if problem.is_dense:
            return "the problem is dense"
        if need.ratio < math.inf or not need.has_prior:
            return "nu is finite"
        if problem.penalty.count != problem.size:
            return "the constraints are not as many as the coefficients"
        return tree_seconds(problem, ARITHMETIC)

    def prior(self, problem: LeastSquares, ratio: float) -> Prior:
        penalty = problem.penalty
        return _Determined(
            problem.design,
            remembered(problem.shared, self.name, lambda: LU(csr(penalty.constraints), penalty.places())),
        )
