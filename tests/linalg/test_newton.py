import numpy as np
import pytest
from reference import error

from pilr import AccuracyWarning, Axis, Equation, Grid, Variety
from pilr.linalg.newton import Status, Step, damped_newton


class Root(Step):
    """Newton's step towards a zero of a function of one variable."""

    demand = 0.25

    def __init__(self, f, slope, x):
        self.f, self.start, self.direction = f, x, -f(x) / slope(x)
        self.merit = self.predicted_reduction = abs(f(x))

    def trial(self, length):
        x = self.start + length * self.direction
        return x, abs(self.f(x))

    def is_last(self, length):
        return self.merit < 1e-12


def test_damping_saves_a_search_that_would_diverge():
    x, outcome = damped_newton(lambda x: Root(np.arctan, lambda x: 1 / (1 + x * x), x), 30.0, 50)
    assert abs(x) < 1e-12 and outcome.converged and outcome.sentence == f"converged in {outcome.steps} steps"


@pytest.mark.parametrize(
    ("propose", "limit", "status", "words"),
    [
        (lambda x: Root(lambda x: x * x + 1, lambda x: 2 * x, x), 50, Status.STALLED, "stalled"),
        (lambda x: Root(np.exp, np.exp, x), 1, Status.OUT_OF_STEPS, "did not converge in 1 step"),
        (lambda x: Root(np.exp, np.exp, x) if x > 0 else None, 50, Status.NOT_FINITE, "not finite, after 3 steps"),
    ],
)
def test_each_failure_has_its_status_and_sentence(propose, limit, status, words):
    _, outcome = damped_newton(propose, 2.5, limit)
    assert outcome.status is status and not outcome.converged and words in outcome.sentence


@pytest.mark.parametrize("target", [[0.3, 0.9], [2.0, 0.1], [0.05, 0.2], [-3.0, 4.0]])
def test_projection_onto_an_ellipse(target):
    variety = Variety(Equation("u^2/4 + v^2 = 1", fields=["u", "v"]), Grid(x=Axis(0, 1, 1)))
    curve = np.array([[2], [1]]) * [f(np.linspace(0, 2 * np.pi, 10**6)) for f in (np.cos, np.sin)]
    nearest = curve[:, np.argmin(np.sum((curve.T - target) ** 2, axis=1))]
    assert error(variety.project(np.repeat(target, 2)), np.repeat(nearest, 2)) < 2e-5


def test_a_projection_that_fails_says_how(monkeypatch):
    grid = Grid(x=Axis(0, 1, 1))
    with pytest.raises(ValueError, match="no point of the variety near w .*stalled"):
        Variety(Equation("u^2 + 1"), grid).project([2.5, 2.5])
    monkeypatch.setattr("pilr.variety.projection.SLIDING_STEPS", 1)
    with pytest.warns(AccuracyWarning, match="did not converge in 1 step"):
        Variety(Equation("u^2/4 + v^2 = 1", fields=["u", "v"]), grid).project([3, 3, 4, 4])
