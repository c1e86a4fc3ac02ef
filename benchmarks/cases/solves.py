"""Linear fits. pilr starts from a new Variety. A general peer is given D and Phi, and forms the normal matrix; one that
uses the structure is given Phi and the matrices of the steps."""

import functools
import math

import numpy as np
import scipy.linalg
import scipy.sparse as sp
import scipy.sparse.linalg

from pilr import PILR, Axis, Chebyshev, Condition, Equation, Fourier, Grid, Variety, gallery, linalg

from . import elliptic_peers, fourier_peer, stepping_peers
from .registry import HEAT_SIZES, Work, add, disagreement, heat

CHOLMOD = ("CHOLMOD",)
#: LAPACK's band solver is a rival where levels are narrow.
BOTH = ("CHOLMOD", "pbsv")


def observe(variety, n):
    rng = np.random.default_rng(0)
    X = gallery.uniform(variety.basis, n, rng)
    y = (
        1
        + np.exp(-(math.pi**2) * X[:, :1]) * np.cos(math.pi * X[:, -1:])
        + 0.1 * rng.standard_normal((n, len(variety.fields)))
    )
    return X, y


def normal_parts(D, Phi):
    Phi = sp.csr_matrix((Phi.data, Phi.indices, Phi.indptr), shape=Phi.shape)  # narrows the indices to 32 bits
    return (sp.csc_matrix(Phi.T @ Phi / Phi.shape[0]), sp.csc_matrix(D.T @ D), sp.identity(D.shape[1], format="csc"))


def by_levels(variety, D, Phi, y, xi, nu, is_steady=True):
    """The peers that know of levels. `is_steady` says that every step has the same matrix."""
    levels, *shape = variety.basis.shape
    fields, width = len(variety.fields), variety.n_coefficients // levels
    is_explicit = variety.basis.axis["t"].scheme == "forward"
    if fields > 1:  # a level holds all its fields
        order = np.arange(levels * width).reshape(fields, levels, -1).swapaxes(0, 1).ravel()
        D, Phi = D[:, order], Phi[:, order]
    scheme = stepping_peers.scheme_of(D, width, levels)
    explicit = stepping_peers.explicit_of(D, width, levels, is_steady) if is_explicit else None

    def initial_values():
        if is_steady:
            return stepping_peers.in_initial_values(scheme, Phi, y, xi)
        return stepping_peers.in_stepped_basis(explicit, Phi, y, xi)

    def kalman():
        if is_explicit:
            return stepping_peers.kalman(explicit, Phi, y, xi, nu)
        return stepping_peers.information_smoother(scheme, Phi, y, xi, nu)

    def by_field(run):
        return lambda: run().reshape(levels, fields, -1).swapaxes(0, 1).ravel()

    return {
        "initial values": by_field(initial_values),
        "Kalman": by_field(kalman),
        "FFT": lambda: fourier_peer.fit(scheme, shape, Phi, y, xi, nu),
    }


def by_boundary(variety, D, Phi, y, xi, nu):
    """The peers that know that a harmonic function follows from its boundary."""
    run = functools.partial(elliptic_peers.laplace_fit, variety.basis.shape[0], D, Phi, y, xi, nu)
    return {"FFT": lambda: run(has_multigrid=False), "PyAMG": lambda: run(has_multigrid=True)}


def fit(make, nu_over_xi, n=200, structured=by_levels):
    """The general peers cannot take a large nu, so they solve at nu = xi, which costs them the same, and are checked
    against our fit at that nu. The `structured` peers solve the very problem that pilr does."""
    variety = make()
    (X, y), xi = observe(variety, n), 0.01 / variety.n_coefficients
    Phi = variety.design(X)
    D = variety.matrix()
    knowing = structured(variety, D, Phi, y.T.ravel(), xi, xi * nu_over_xi) if structured else {}

    def normal_equations():
        data, constraints, identity = normal_parts(D, Phi)
        return data + xi * (identity + constraints), Phi.T @ y.T.ravel() / Phi.shape[0]

    def cholmod():
        from sksparse.cholmod import cholesky

        H, gradient = normal_equations()
        return cholesky(H, ordering_method="amd")(gradient)  # the default also tries METIS, and loses by it

    def pbsv():
        H, gradient = normal_equations()
        lower = sp.tril(H, format="coo")
        band = np.zeros((np.max(lower.row - lower.col) + 1, H.shape[0]), order="F")
        band[lower.row - lower.col, lower.col] = lower.data
        return scipy.linalg.solveh_banded(band, gradient, overwrite_ab=True, lower=True, check_finite=False)

    def ours(ratio=nu_over_xi):
        return PILR(make(), xi=xi, nu=xi * ratio).fit(X, y)

    def check(results):
        w = results["pilr"].coef_
        errors = [disagreement({name: results[name] for name in knowing if name in results} | {"pilr": w})]
        if general := {name: results[name] for name in BOTH if name in results}:
            errors.append(disagreement(general | {"pilr": w if nu_over_xi == 1 else ours(1).coef_}))
        return float(np.max(errors))

    return Work({"pilr": ours, "CHOLMOD": cholmod, "pbsv": pbsv} | knowing, check)


def refit(size):
    """Here pilr too is given its problem, as the peers are: a Variety that it has fitted before."""
    variety = heat(*HEAT_SIZES[size]).variety
    return fit(lambda: variety, math.inf)


#: The coefficient of heat, by the name of its case.
COEFFICIENTS = {
    "heat": 1.0,
    "varying heat": lambda x: 0.75 + 0.25 * np.sin(math.pi * x),
    "time-varying heat": lambda t, x: 0.75 + 0.25 * np.sin(math.pi * (x - 2 * t)),
}


def heat_fit(size, nu_over_xi, kind="heat", n=200):
    structured = functools.partial(by_levels, is_steady=kind != "time-varying heat")
    return fit(lambda: heat(*HEAT_SIZES[size], c=COEFFICIENTS[kind]).variety, nu_over_xi, n, structured)


def laplace(size=512):
    return Variety(Equation("u_xx + u_yy = 0"), Grid(x=Axis(0, 1, size - 1), y=Axis(0, 1, size - 1)))


def exact_laplace(size):
    """CHOLMOD solves at nu = xi. The figure is how far our fit is from the one at a nu that is all but infinite."""
    work = fit(lambda: laplace(size), math.inf, 2000, None)
    stiff = fit(lambda: laplace(size), 1e6, 2000, None).runs["pilr"]
    return Work(work.runs, lambda found: disagreement({"pilr": found["pilr"].coef_, "stiff": stiff().coef_}))


def poisson(size, drift, decay="0", axes="xy"):
    """The peer is given the interior's own matrix, which is symmetric without a drift."""
    axis = Axis(0, 1, size - 1)

    def make():
        laplacian = " + ".join(f"u_{name}{name}" for name in axes)
        equation = Equation(f"{laplacian} - c*u_x - {decay}*u = -exp(x)*sin(5*y)", {"c": drift})
        return Variety(equation, Grid(**dict.fromkeys(axes, axis)), conditions=Condition("u = 0", on="boundary"))

    variety = make()
    inside = np.flatnonzero(~variety.basis.boundary())
    A = -variety.matrix()[: len(inside)][:, inside]
    A, b = sp.csc_matrix(sp.csr_matrix((A.data, A.indices, A.indptr), shape=A.shape)), -variety.rhs()[: len(inside)]

    def cholmod():
        from sksparse.cholmod import cholesky

        return cholesky(A, ordering_method="amd" if len(axes) == 2 else "metis")(b)

    def superlu():
        return scipy.sparse.linalg.splu(A, "MMD_AT_PLUS_A", options={"SymmetricMode": True}).solve(b)

    by_rows = A.tocsr()
    runs = {
        "pilr": lambda: make().solve()[inside],
        "CHOLMOD": cholmod,
        "SuperLU": superlu,
        "PyAMG": lambda: elliptic_peers.by_multigrid(by_rows, b, is_symmetric=not drift),
        "FFT": lambda: elliptic_peers.sine_solver(size - 2, drift)(b),
    }
    return Work(runs, disagreement)


def walls():
    grid = Grid(t=Axis(0, 1, 2999, scheme="midpoint"), x=Axis(-1, 1, 66))
    return Variety(Equation("u_t = 0.1*u_xx"), grid, conditions=[Condition("u_x = 0", x=-1), Condition("u_x = 0", x=1)])


def torus():
    ring = Axis(-1, 1, 23, periodic=True)
    return Variety(Equation("u_t = 0.1*(u_xx + u_yy)"), Grid(t=Axis(0, 1, 150, scheme="backward"), x=ring, y=ring))


def box():
    grid = Grid(t=Axis(0, 1, 150, scheme="backward"), x=Axis(-1, 1, 16), y=Axis(-1, 1, 18))
    return Variety(Equation("u_t = 0.1*(u_xx + u_yy)"), grid, conditions=Condition("u = 0", on="boundary"))


def wide():
    return Variety(
        Equation("u_t = 0.1*u_xx"), Grid(t=Axis(0, 1, 101, scheme="midpoint"), x=Axis(-1, 1, 997, periodic=True))
    )


def open_ends():
    return Variety(Equation("u_t = 0.1*u_xx"), Grid(t=Axis(0, 1, 997, scheme="midpoint"), x=Axis(-1, 1, 100)))


def acoustics():
    grid = Grid(t=Axis(0, 1, 999, scheme="midpoint"), x=Axis(-1, 1, 51, periodic=True))
    return Variety(Equation(["u_t + v_x = 0", "v_t + u_x = 0"], fields=["u", "v"]), grid)


def candidates():
    variety, values = heat(400, 20).variety, np.logspace(-9, -4.5, 10)
    X, y = observe(variety, 200)
    D, Phi = variety.matrix(), variety.design(X)

    def ours():
        model = PILR(heat(400, 20).variety, xi=values, nu=values).fit(X, y)
        return model.xi_, model.nu_, model.coef_

    def cholmod():
        from sksparse.cholmod import analyze

        data, constraints, identity = normal_parts(D, Phi)
        factor, fits = analyze(data + identity + constraints, ordering_method="amd"), {}
        for xi in values:
            for nu in values:
                factor.cholesky_inplace(data + xi * identity + nu * constraints)
                fits[xi, nu] = factor(Phi.T @ y[:, 0] / 200)
        return fits

    def check(results):
        xi, nu, w = results["pilr"]
        return disagreement({"pilr": w} | {name: results[name][xi, nu] for name in results if name != "pilr"})

    return Work({"pilr": ours, "CHOLMOD": cholmod}, check)


def tuned(size):
    """The figure of quality is the mean squared error against the clean field."""
    problem = heat(*HEAT_SIZES[size])
    X, y, truth = problem.draw(200, random_state=0)
    probes = observe(problem.variety, 2000)[0]
    runs = {
        "pilr": lambda: PILR(heat(*HEAT_SIZES[size]).variety).fit(X, y),
        "CHOLMOD": heat_fit(size, 1).runs["CHOLMOD"],
    }
    return Work(runs, lambda results: float(np.mean((results["pilr"].predict(probes) - truth(probes)) ** 2)))


def tuned_grid(make):
    """The data are a decaying wave along the last axis, and the figure of quality is the error against it."""
    variety, rng = make(), np.random.default_rng(0)
    X, probes = (gallery.uniform(variety.basis, n, rng) for n in (200, 2000))

    def truth(X):
        return np.exp(-0.1 * math.pi**2 * X[:, 0]) * np.cos(math.pi * X[:, -1])

    y = truth(X) + 0.1 * rng.standard_normal(200)
    runs = {"pilr": lambda: PILR(make()).fit(X, y), "CHOLMOD": fit(make, 1, structured=None).runs["CHOLMOD"]}
    return Work(runs, lambda results: float(np.mean((results["pilr"].predict(probes) - truth(probes)) ** 2)))


def dense(size):
    rng = np.random.default_rng(0)
    D, Phi, y = (
        rng.standard_normal((size, size)) / size**0.5,
        rng.standard_normal((size // 10, size)),
        rng.standard_normal(size // 10),
    )

    def numpy():
        H = D.T @ D + Phi.T @ Phi / len(y)
        H[np.diag_indices(size)] += 0.01
        return np.linalg.solve(H, Phi.T @ y / len(y))

    return Work({"pilr": lambda: linalg.solve(Phi, y, D, 0.01, 1.0), "NumPy": numpy}, disagreement)


def streaming(n):
    rng = np.random.default_rng(0)
    X = rng.uniform(0, 2 * math.pi, (n, 1))
    y = np.cos(X[:, 0]) + 0.1 * rng.standard_normal(n)
    variety = Variety(Equation("u_tt + u = 0"), Fourier("t", (0, 2 * math.pi), 50))
    return Work({"pilr": lambda: PILR(variety).fit(X, y)}, lambda results: abs(results["pilr"].coef_[1] - 1))


def against_pikernel():
    """That package's heat example. The figure of quality is our test error over theirs."""
    rng, n, span = np.random.default_rng(0), 10**4, (-math.pi, math.pi)
    X, probes = rng.uniform(*span, (2, n, 2))
    y = np.exp(-X[:, 0]) * np.cos(X[:, 1]) + 0.5 * rng.standard_normal(n)

    def ours():
        return (
            PILR(Variety(Equation("u_t = u_xx"), Chebyshev("t", span, 13) * Chebyshev("x", span, 13)))
            .fit(X, y)
            .predict(probes)
        )

    def theirs():
        import torch
        from pikernel.dimension_2 import dX_1, dX_2
        from pikernel.kernel import PikernelModel

        model = PikernelModel(2, math.pi, dX_1 - dX_2**2, "cpu", "square")
        model.fit(list(torch.tensor(X.T)), torch.tensor(y), 2, 20, 1 / n, 1, n)
        return model.predict(list(torch.tensor(probes.T))).real.numpy().ravel()

    def check(results):
        errors = {
            name: np.mean((found - np.exp(-probes[:, 0]) * np.cos(probes[:, 1])) ** 2)
            for name, found in results.items()
        }
        return float(errors["pilr"] / errors.get("pikernel", math.inf))

    return Work({"pilr": ours, "pikernel": theirs}, check)


RATIOS = {"inf": math.inf, "xi": 1, "1e14 xi": 1e14}
#: The peer that steps through the levels, at each nu.
STEPPING = {"inf": "initial values", "xi": "Kalman", "1e14 xi": "Kalman"}


def add_heat(kind, nu, size, peers, n=200, target=None):
    work = f"{kind} fit, {f'n = {n}, ' * (n != 200)}nu = {nu}"
    add("solves", work, size, heat_fit, size, RATIOS[nu], kind, n, peers=peers, target=target, bound=1e-6)


TARGETS = {("inf", 100): 1, ("xi", 100): 1, ("inf", 8020): 10, ("inf", 1e6): 100, ("xi", 8020): 3, ("xi", 1e6): 20}
for nu in ("inf", "xi"):
    for size in (100, 8020, 1e6):
        add_heat("heat", nu, size, [*BOTH, STEPPING[nu], "FFT"], target=TARGETS[nu, size])
    add_heat("heat", nu, 1e7, ["initial values"] * (nu == "inf") + ["FFT"])  # a smoother would hold 8 GB
    for n in (5000, 100_000):
        add_heat("heat", nu, 8020, [*BOTH, STEPPING[nu], "FFT"], n)
        add_heat("heat", nu, 1e6, [STEPPING[nu], "FFT"], n)
    add_heat("time-varying heat", nu, 8020, [*BOTH, STEPPING[nu]])
    add_heat("time-varying heat", nu, 1e5, [*BOTH, STEPPING[nu]])
    add_heat("time-varying heat", nu, 1e5, [*BOTH, STEPPING[nu]], 5000)
for size in (100, 8020):
    add("solves", "heat fit again, nu = inf", size, refit, size, peers=[*BOTH, "initial values", "FFT"], bound=1e-6)
for size in (8020, 1e6):
    add_heat("varying heat", "inf", size, [*BOTH * (size < 1e6), "initial values"])
    add_heat("varying heat", "xi", size, [*BOTH, "Kalman"], target=3)
    add_heat("varying heat", "1e14 xi", size, [*BOTH * (size < 1e6), "Kalman"], target=1)
for size in (32, 512):
    peers = ["CHOLMOD", "SuperLU", "PyAMG", "FFT"]
    add("solves", "Poisson solve", size**2, poisson, size, 0, peers=peers, target=15 if size == 512 else None)
add("solves", "Poisson solve with a drift", 512**2, poisson, 512, 30, peers=["SuperLU", "PyAMG", "FFT"])
peers = ["CHOLMOD", "PyAMG"]
add("solves", "Poisson solve, not separable", 512**2, poisson, 512, 0, "50*x*y", peers=peers)
add("solves", "Poisson solve in a cube", 48**3, poisson, 48, 0, "0", "xyz", peers=peers, bound=1e-8)
add("solves", "exact Laplace fit", 256**2, exact_laplace, 256, peers=CHOLMOD, bound=1e-6)
peers = ["CHOLMOD", "PyAMG", "FFT"]
add("solves", "Laplace fit, nu = xi", 512**2, fit, laplace, 1, 2000, by_boundary, peers=peers, target=10, bound=1e-3)
for name, make, size, peers in (
    ("heat between walls", walls, 201000, BOTH),
    ("heat on a torus", torus, 79879, [*CHOLMOD, "FFT"]),
    ("heat in a box", box, 48773, CHOLMOD),
    ("heat on a wide ring", wide, 101694, [*CHOLMOD, "FFT"]),
    ("acoustic system", acoustics, 102000, CHOLMOD),
):
    for nu in ("inf", "xi"):
        stepping = [STEPPING[nu]] * ("FFT" not in peers)  # dense steps of such wide levels are far behind the FFT
        add(
            "solves",
            f"{name}, nu = {nu}",
            size,
            fit,
            make,
            RATIOS[nu],
            peers=[*peers, *stepping],
            target=10,
            bound=1e-6,
        )
for size in (100, 1000, 10000):
    add(
        "solves",
        "dense fit",
        size,
        dense,
        size,
        peers=["NumPy"],
        target=1 if size == 10000 else None,
        flops=(1.1 + 1 / 3) * size**3,
    )
add("solves", "streamed fit, 101 functions", 1e7, streaming, 10**7, bound=1e-3, flops=2e7 * 102**2)
add("tuning", "heat fit, 100 candidates", 8020, candidates, peers=CHOLMOD, target=10, bound=1e-6)
for size in (100, 8020, 1e6):
    add(
        "tuning",
        "self-tuned heat fit, against one solve",
        size,
        tuned,
        size,
        peers=CHOLMOD,
        target=1 if size == 1e6 else None,
        bound=0.003,
    )
for name, make, size in (("on a torus", torus, 79879), ("with open ends", open_ends, 100798)):
    add("tuning", f"self-tuned heat {name}, against one solve", size, tuned_grid, make, peers=CHOLMOD, bound=0.003)
add("tuning", "self-tuned pikernel example", 1e4, against_pikernel, peers=["pikernel"], target=20, bound=1)
