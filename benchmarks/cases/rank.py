"""Ranks, with the check of the decision included."""

import numpy as np
import scipy.linalg
import scipy.sparse as sp

from pilr import Axis, Chebyshev, Collocation, Equation, Fourier, Grid, Variety, linalg

from .registry import HEAT_SIZES, Work, add, equal_to, heat


def ours(A, **options):
    found = linalg.rank(A, **options)
    return np.where(found.ambiguous, -1, found.value)


def geqp3(A):
    diagonal = np.abs(scipy.linalg.qr(A, mode="raw", pivoting=True, check_finite=False)[1].diagonal())
    return np.count_nonzero(diagonal > max(A.shape) * np.finfo(float).eps * diagonal[0])


def spqr(D):
    from sparseqr import rz

    return rz(D, np.zeros((D.shape[0], 1)), tolerance=-2)[3]


def dense(*shape):
    *batch, m, n, rank = shape
    rng = np.random.default_rng(0)
    A = (
        rng.standard_normal((*batch, m, rank)) @ rng.standard_normal((*batch, rank, n))
        if rank < min(m, n)
        else rng.standard_normal((*batch, m, n))
    )
    return Work(
        {"pilr": lambda: ours(A), "matrix_rank": lambda: np.linalg.matrix_rank(A), "geqp3": lambda: geqp3(A)},
        equal_to(rank),
    )


def burgers_jacobians():
    rng = np.random.default_rng(0)
    basis = Chebyshev("t", (0, 1), 8) * Fourier("x", (-1, 1), 12)
    variety = Variety(Equation("u_t + u*u_x = 0.01*u_xx"), basis, Collocation(rng.uniform((0, -1), 1, (5000, 2))))
    stack = variety.jacobian(rng.standard_normal((64, 200)))
    return Work(
        {"pilr": lambda: ours(stack, method="randomized"), "matrix_rank": lambda: np.linalg.matrix_rank(stack)},
        equal_to(200),
    )


def heat_dimension(n_t, n_x, with_peer):
    D = sp.coo_matrix(heat(n_t, n_x).variety.matrix()) if with_peer else None
    return Work(
        {"pilr": lambda: heat(n_t, n_x).variety.dimension().value, "SuiteSparseQR": lambda: D.shape[1] - spqr(D)},
        equal_to(n_x),
    )


def implicit_dimension(n_t, n_x):
    def make():
        grid = Grid(t=Axis(0, 1, n_t, scheme="midpoint"), x=Axis(-1, 1, n_x, periodic=True))
        return Variety(Equation("u_t = 0.1*u_xx"), grid)

    D = sp.coo_matrix(make().matrix())
    return Work(
        {"pilr": lambda: make().dimension().value, "SuiteSparseQR": lambda: D.shape[1] - spqr(D)}, equal_to(n_x)
    )


def stepped_burgers(n):
    grid = Grid(t=Axis(0, 1, n, scheme="midpoint"), x=Axis(-1, 1, n, periodic=True))
    return Variety(Equation("u_t + u*u_x = 0.02*u_xx"), grid)


def burgers_dimension(n):
    return Work({"pilr": lambda: stepped_burgers(n).dimension().value}, equal_to(n))


def burgers_sample(n):
    """The figure is the largest residual."""
    runs = {"pilr": lambda: stepped_burgers(n).sample(1, random_state=0)}
    return Work(runs, lambda found: float(np.abs(stepped_burgers(n).residual(found["pilr"])).max()))


def redundant(D, kind):
    """One more row for every seventh. A sum takes its neighbour in the level and the row a level later."""
    rows, rng = np.arange(0, D.shape[0], 7), np.random.default_rng(0)
    if kind == "repeated rows":
        return D[rows]
    if kind == "multiples of rows":
        return sp.diags_array(rng.uniform(0.5, 2, len(rows)) * rng.choice([-1, 1], len(rows))) @ D[rows]
    level = D.shape[1] - D.shape[0]
    rows = rows[rows + level < D.shape[0]]
    return D[rows] + D[rows + 1] + D[rows + level]


def repeated_rows(n_t, n_x, kind):
    D = heat(n_t, n_x).variety.matrix()
    A = sp.vstack([D, redundant(D, kind)], format="csr")
    listed = sp.coo_matrix(A)
    # SuiteSparseQR overestimates this rank, so only ours is checked.
    return Work(
        {"pilr": lambda: ours(A), "SuiteSparseQR": lambda: spqr(listed)}, lambda found: abs(found["pilr"] - D.shape[0])
    )


for n in (101, 801):
    add(
        "rank",
        "rank, 25000 rows",
        n,
        dense,
        25000,
        n,
        n - 5,
        peers=["matrix_rank", "geqp3"],
        target=6,
        traffic=2 * 8 * 25000 * n,
    )
for n in (100, 1000, 4000, 10000):
    peers = ["geqp3"] * (n <= 4000) + ["matrix_rank"] * (n <= 1000)
    add(
        "rank",
        "rank, square, nullity 20",
        n,
        dense,
        n,
        n,
        n - 20,
        peers=peers,
        target={1000: 2.5, 4000: 3}.get(n),
        flops=4 / 3 * n**3,
    )
add("rank", "rank 100, square", 4000, dense, 4000, 4000, 100, peers=["geqp3"], target=20, flops=4 * 100 * 4000**2)
add(
    "rank",
    "ranks of 256 matrices, 100 rows",
    101,
    dense,
    256,
    100,
    101,
    100,
    peers=["matrix_rank"],
    target=5,
    flops=256 * 4e6 / 3,
)
add("rank", "ranks of 64 Burgers Jacobians, 5000 rows", 200, burgers_jacobians, peers=["matrix_rank"], target=4)
for size, shape in HEAT_SIZES.items():
    add(
        "rank",
        "heat dimension",
        size,
        heat_dimension,
        *shape,
        size <= 1e5,
        peers=["SuiteSparseQR"] * (size <= 1e5),
        target=10 if size == 8020 else None,
    )
add("rank", "implicit heat dimension", 101694, implicit_dimension, 101, 997, peers=["SuiteSparseQR"], target=10)
for kind in ("repeated rows", "multiples of rows", "sums of rows"):
    add(
        "rank",
        f"rank of heat with {kind}",
        1e5,
        repeated_rows,
        *HEAT_SIZES[1e5],
        kind,
        peers=["SuiteSparseQR"],
        target=3,
    )
add("rank", "implicit Burgers dimension", 40200, burgers_dimension, 200)
add("rank", "implicit Burgers sample", 40200, burgers_sample, 200)
