"""The kernels of the sweep, against dense algebra and against the rows that they must meet."""

import numpy as np
import pytest
import scipy.sparse as sp

import pilr
from pilr import Axis, Condition, Equation, Grid, Variety, _native
from pilr.discrete.penalty import SystemPenalty
from pilr.linalg.contract import Unsuitable
from pilr.linalg.levels import Steps
from pilr.linalg.matrices import native


@pytest.mark.parametrize("seed", range(20))
def test_sweeps_match_dense_solves(seed):
    rng = np.random.default_rng(seed)
    level = rng.permutation(np.repeat(np.arange(6), rng.integers(1, 9, 6)))
    size = len(level)
    owned = np.flatnonzero(rng.random(size) < 0.8)
    D = rng.standard_normal((len(owned), size)) * (rng.random((len(owned), size)) < 0.4)
    D[np.arange(len(owned)), owned] = rng.uniform(0.2, 1, len(owned))
    D = rng.permutation(D * (level <= level[owned, None]))
    matrix = native(sp.csr_array(D))
    levels = _native.Levels(matrix, level, rng.permutation(size), 0 * level, rng.integers(0, size, len(D)))
    assert not len(levels.spare) and len(levels.free) == size - len(D)
    factors = levels.factor(matrix, [], 1e6, 2)
    inverse = np.linalg.inv(np.vstack([np.eye(size)[levels.free], D]))
    N = inverse[:, : len(levels.free)]

    def close(found, expected):
        return np.abs(found - expected).max(initial=0) <= 1e-9 * np.abs(expected).max(initial=0)

    for count in (1, 3, 37):
        starts, sides, cotangents = (rng.standard_normal((count, n)) for n in (len(levels.free), len(D), size))
        assert close(factors.sweep(starts, sides, 1, 2), np.hstack([starts, sides]) @ inverse.T)
        assert close(factors.adjoint(cotangents, 1, 2), cotangents @ N)
        A, L = (sp.random_array((rows, size), density=0.2, format="csr", rng=rng) for rows in (7, 300))
        seen, gram = factors.stream(starts, native(A), native(L), 2)
        assert close(seen, A @ N @ starts.T) and close(gram, (L @ N @ starts.T).T @ (L @ N @ starts.T))


def box(*sizes, steps=5, mask=None, **options):
    axes = {name: Axis(0, 1, size, **options) for name, size in zip("xyz", sizes)}
    return Grid(t=Axis(0, 1, steps, scheme="midpoint"), mask=mask, **axes)


HEAT = "u_t = c*(1 + t)*(u_xx + u_yy) + u_x*c"
FLOW = ["w_t + sin(2*pi*y)*w_x + psi_y*cos(2*pi*x) = c*(w_xx + w_yy)", "psi_xx + psi_yy + w = 0"]
HELD = [Condition("u = 0", on="boundary")]
NO_FLUX = [Condition(f"u_{axis} = 0", **{axis: end}) for axis in "xy" for end in (0, 1)]
#: The text, the diffusivity, the grid, the conditions, and how many free values the spare rows take.
WIDE = {
    "mild": (HEAT, 1e-3, box(40, 37, steps=40, periodic=True, accuracy=4), [], 0),
    "stiff": (HEAT, 1, box(40, 37, periodic=True), [], 0),
    "held": (HEAT, 1, box(41, 36), HELD, 0),
    "open": (HEAT, 1, box(41, 36), [], 0),
    "no flux": (HEAT, 1, box(41, 36), NO_FLUX, 0),
    "masked": (HEAT, 1, box(50, 50, mask=lambda x, y: (x - 0.5) ** 2 + (y - 0.5) ** 2 < 0.2), HELD, 0),
    "three axes": ("u_t = c*(1 + t)*(u_xx + u_yy + u_zz)", 1, box(12, 13, 12), HELD, 0),
    "a gauge": (FLOW, 0.01, box(32, 32, steps=20, periodic=True), [], 1),
}


def steps_of(text, c, grid, conditions):
    fields = ["w", "psi"] if text is FLOW else None
    penalty = SystemPenalty(Variety(Equation(text, {"c": c}, fields), grid, conditions=conditions).system, 2)
    return penalty, Steps(penalty)


@pytest.mark.parametrize("name", WIDE)
def test_wide_levels_are_solved_by_cycles_with_an_exact_transpose(name):
    penalty, steps = steps_of(*WIDE[name][:-1])
    assert steps.factors.iterates and len(steps.restricted) == WIDE[name][-1]
    rng = np.random.default_rng(0)
    D = penalty.constraints
    starts = steps.allowed(np.linalg.qr(rng.standard_normal((len(steps.free), 20)))[0].T)
    N = steps.tangent(starts)
    assert np.abs(D @ N.T).max() < 1e-10 * abs(D).max() * np.abs(N).max()
    assert np.abs(steps.plan.levels.start_of(N[0]) - starts[0]).max() < 1e-12
    sides = (D @ rng.standard_normal((penalty.size, 2))).T.copy()
    assert np.abs(D @ steps.particular(sides)[1].T - sides.T).max() < 1e-8 * np.abs(sides).max()
    cotangents = rng.standard_normal((5, penalty.size))
    for share in (1, 0.2):
        expected = cotangents @ steps.tangent(starts, None, share).T
        assert np.abs(steps.adjoint(cotangents, share) @ starts.T - expected).max() < 1e-12 * np.abs(expected).max()
    seen, gram = steps.streamed(starts, sp.csr_array(cotangents), penalty.root)
    rough = penalty.root @ N.T
    assert (
        seen == pytest.approx(cotangents @ N.T, abs=1e-10) and np.abs(gram - rough.T @ rough).max() < 1e-11 * gram.max()
    )


@pytest.mark.parametrize("name", ["no flux", "a gauge"])
def test_the_model_error_is_orthonormal_sides_and_has_a_transpose(name):
    penalty, steps = steps_of(*WIDE[name][:-1])
    penalty.modes = 81
    error = penalty.model_error(steps.plan.spare)
    steps = steps.with_model_error(error)
    starts = np.eye(steps.width)[len(steps.free) + error.kept[:40]]
    N = steps.tangent(starts)
    defects = np.delete(penalty.constraints @ N.T, steps.plan.spare, axis=0)
    assert np.abs(defects.T @ defects - np.eye(40)).max() < 1e-7
    cotangents = np.random.default_rng(0).standard_normal((5, penalty.size))
    for found in (steps.adjoint(cotangents) @ starts.T, steps.streamed(starts, sp.csr_array(cotangents))[0]):
        assert np.abs(found - cotangents @ N.T).max() < 1e-11 * np.abs(found).max()


def test_a_stream_does_not_depend_on_the_threads():
    found = []
    before = pilr.get_threads()
    try:
        for threads in (1, 3):
            pilr.set_threads(threads)
            penalty, steps = steps_of(*WIDE["mild"][:-1])
            found.append(steps.streamed(penalty.free_modes(steps.free, 50), penalty.root[:9], penalty.root))
    finally:
        pilr.set_threads(before)
    assert all(np.array_equal(*pair) for pair in zip(*found))


def test_a_whole_level_of_final_conditions_is_refused():
    with pytest.raises(Unsuitable, match="do not fix each level"):
        steps_of("u_t = c*u_x", 1, box(41, steps=30, periodic=True), [Condition("u = 1", t=1)])


def test_a_restriction_among_the_modes_takes_the_place_of_one():
    penalty, steps = steps_of(*WIDE["a gauge"][:-1])
    modes = penalty.free_modes(steps.free, 30)
    allowed = steps.allowed(modes)
    assert len(allowed) == len(modes) - 1 and np.abs(allowed @ steps.restricted.T).max() < 1e-12
    assert np.abs(allowed - allowed @ modes.T @ modes).max() < 1e-7
