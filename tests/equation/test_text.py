import os
import random
import time

import numpy as np
import pytest
from reference import error

from pilr import Axis, Chebyshev, Condition, Equation, Grid, Unknown, Variety
from pilr._kernels.tape import OPERATIONS

GRID = Grid(t=Axis(0, 1, 4, scheme="forward"), x=Axis(0, 1, 5))
W = np.random.default_rng(0).uniform(0.2, 0.9, 30)


def residual(text, **params):
    return Variety(Equation(text, params), GRID).residual(W)


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("u_t = k*u_xx - u^2", "k"),
        ("u_t − k·u_xx + u²", "k"),
        ("  u_t ==\n k * u_xx\t- u ** 2 \r\n", "k"),
        ("\ufeffu_t\u00a0= κ*u_xx - u*u", "κ"),
        ("diff(u, t) = lambda*diff(u, x, 2) - u^2", "lambda"),
        ("uₜ = µ*uₓₓ - u^2", "μ"),
        ("u_t = E*u_xx - u^2", "E"),
        ("u_t = gamma*diff(diff(u, x), x) - u^2", "gamma"),
        ("u_t = u_x*u_xx - u^2", "u_x"),
        ("u_t = I*u_xx - u^2.0 + 0e0", "I"),
    ],
)
def test_as_people_type_it(text, name):
    u = W.reshape(5, 6)
    expected = (u[1:] - u[:-1])[:, 1:-1] * 4 - 0.3 * 25 * np.diff(u[:-1], 2) + u[:-1, 1:-1] ** 2
    assert error(residual(text, **{name: 0.3}), expected.ravel()) < 1e-14


@pytest.mark.parametrize("name", list(OPERATIONS)[5:])
def test_each_function_and_its_derivative(name):
    shift = 1 if name == "acosh" else 0
    variety = Variety(Equation(f"{name}(u + {shift}) + u"), GRID)
    assert error(variety.residual(W), OPERATIONS[name](W + shift) + W) < 1e-14
    assert (
        error(variety.jacobian(W).diagonal(), (variety.residual(W + 1e-6) - variety.residual(W - 1e-6)) / 2e-6) < 1e-8
    )


def test_linearity_is_decided_by_the_numbers():
    def is_linear(Q, rho):
        return Variety(Equation("u_t + u = Q*u^rho", {"Q": Q, "rho": rho}), GRID).is_linear

    assert [is_linear(0, 2), is_linear(1, 1), is_linear(1, 0), is_linear(1, 2), is_linear(Unknown(0), 2)] == [
        True,
        True,
        True,
        False,
        False,
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("u_t = kapa*u_xx", "unknown name 'kapa'.*did you mean the parameter 'kappa'"),
        ("u_t = u_yy", "no axis 'y'"),
        ("u_t = diff(u, z)", "no axis 'z'"),
        ("u_t = 2u", "operator is missing"),
        ("u_t = kappa u", "operator is missing"),
        ("u_t = (u", "parentheses"),
        ("u' = u", "write derivatives"),
        ("u_t = u = 0", "more than one"),
        ("u_t =", "empty side"),
        ("u_t = sinn(u)", "did you mean 'sin'"),
        ("u_t = 0,5*u", "decimals with a point"),
        ("u_t = u/0", "not finite"),
        ("u_t = v_x", "several unknown names"),
        ("u_t = u^5000", "limit is 1000"),
        ("diff(u, x, 13)", "limit is 12"),
        ("u" + "+u" * 6000, "over the limit"),
        ("(" * 300 + "u" + ")" * 300, "nests more"),
        ("-" * 3000 + "u", "nests more"),
        ("u_t = 9^9^9^9", "not finite"),
        ("u_t = np.sin(u)", "bare names"),
        ("u - u", "does not depend"),
    ],
    ids=lambda value: value[:20],
)
def test_errors_name_the_cause(text, message):
    with pytest.raises(ValueError, match=message):
        residual(text, kappa=1.0)


def test_text_is_never_run(tmp_path):
    marker = tmp_path / "ran"
    for text in (
        f"u + open({str(marker)!r}, 'w')",
        f"__import__('os').mkdir({str(marker)!r})",
        "u + (lambda: 1)()",
        "u + [1][0]",
    ):
        with pytest.raises(ValueError):
            residual(text)
    assert not marker.exists()


def test_statements_are_checked():
    for make, message in [
        (lambda: Equation(3), "is a string"),
        (lambda: Equation("u_t = c", {"c": "1"}), "parameter 'c'"),
        (lambda: Unknown(2, (0, 1)), "within"),
        (lambda: Condition("u = 0"), "say where"),
        (lambda: Chebyshev("on", (0, 1), 3), "reserved"),
        (lambda: Variety(Equation("u_t"), GRID, conditions=[Condition("u", x=3)]), "outside x"),
        (lambda: Variety("u_t", GRID), "equation must be"),
    ]:
        with pytest.raises(ValueError, match=message):
            make()


def test_fuzzed_text_works_or_raises_value_error():
    """PILR_FUZZ_SECONDS prolongs the run."""
    words = [
        *"uuuuxtc+-*/^()(),= 0129.e_²−π",
        "u_t",
        "u_xx",
        "diff(",
        ",x)",
        ",t,2)",
        "sin(",
        "log(",
        "sqrt(",
        "abs(",
        "max(",
        "1e308",
        "**",
        "if",
    ]

    def grown(rng, depth):
        if depth == 0:
            return rng.choice(
                ["u", "u_x", "u_t", "x", "c", "0", "1", "-1", "2", "0.5", "1e308", "1e-320", "1000", "pi"]
            )
        shape = rng.choice(
            [
                "({}+{})",
                "({}-{})",
                "{}*{}",
                "{}/({})",
                "({})^({})",
                "diff({},x)",
                "max({},{})",
                rng.choice(list(OPERATIONS)[5:]) + "({})",
            ]
        )
        return shape.format(grown(rng, rng.randrange(depth)), grown(rng, rng.randrange(depth)))

    seed, accepted, end = 0, 0, time.monotonic() + float(os.environ.get("PILR_FUZZ_SECONDS", 0))
    while seed < 600 or time.monotonic() < end:
        rng = random.Random(seed := seed + 1)
        text = grown(rng, 5) if seed % 2 else "".join(rng.choices(words, k=rng.randint(1, 9)))
        try:
            variety = Variety(Equation(text, {"c": 0.5}), GRID)
            accepted += variety.jacobian(W).shape == (len(variety.residual(W)), 30)
        except ValueError:
            pass
        except Exception as failure:
            pytest.fail(f"{text!r}: {failure!r}")
    assert accepted > 100
