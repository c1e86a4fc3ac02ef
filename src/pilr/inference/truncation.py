"""How many smooth modes of the first levels a fit should try."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from pilr.inference.objective import Estimate, Hyperparameters, Linearizer, Objective
from pilr.inference.tuning import Candidates, Tuner
from pilr.linalg.contract import Resolution

#: Past this many entries in a basis of all the solutions, it takes seconds to factor. Fewer modes are then kept if they
#: are likelier by this much in twice the log-likelihood, even though more would change the fit.
LARGE_BASIS = 2e7
LIKELIER = 6.0


class Rung(NamedTuple):
    """An objective with some number of modes, and its weights if they are known."""

    objective: Objective
    hyper: Hyperparameters | None = None
    is_likeliest: bool = False

    def stands(self, resolution: Resolution) -> bool:
        return resolution.misses_nothing and (resolution.is_settled or self.is_likeliest)

    @property
    def sentence(self) -> str:
        verdict = "likelier than more" if self.is_likeliest else "enough for these data"
        return f"the smoothest {self.objective.modes} modes of each free level are {verdict}"


def promising(
    objective: Objective,
    counts: Sequence[int],
    candidates: Candidates,
    start: Estimate | None,
    tick: Callable[[], object],
    linearize: Linearizer,
) -> Iterator[Rung]:
    """The counts that are worth a whole fit. In a nonlinear one, the linearisation at its `start` is the guide."""
    system = objective.system
    is_large = system.width * (system.width - system.size) > LARGE_BASIS
    before: tuple[float, Rung] | None = None
    for modes in counts:
        cut = objective.changed(modes=modes)
        if start is None:
            yield Rung(cut)
            continue
        problem = linearize(cut, start)
        deviance, _, hyper = Tuner(problem, tick).tune(candidates)
        candidates = candidates._replace(orders=[hyper.order]) if is_large else candidates
        v, factor, _ = problem.solve(hyper)
        resolution = factor.resolution(v, problem.data.y - problem.data.design @ v)
        del problem, factor  # they are large
        if all(resolution):
            yield Rung(cut, hyper)
        elif before and before[0] + LIKELIER < deviance:
            yield before[1]
        before = (deviance, Rung(cut, hyper, True)) if is_large and resolution.misses_nothing else None
