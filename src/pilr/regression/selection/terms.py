"""`select_terms`: choose on the linearisation, fit that choice, and linearise there, until the choice stands."""

import contextlib
import math
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import clone

from pilr import report
from pilr._threads import blas_threads
from pilr.errors import AccuracyWarning
from pilr.inference.defects import is_suspect
from pilr.regression import stepped
from pilr.regression.estimator import PILR
from pilr.regression.fitter import Declined
from pilr.regression.progress import progress
from pilr.regression.results import Result, log_evidence, runs_of
from pilr.regression.selection import subsets
from pilr.regression.selection.routes import FAILURES, Forward, Norm, Route, starting_at
from pilr.regression.selection.subsets import Quadratic, Terms
from pilr.variety import Variety

#: From one beginning, up to this many sets of terms are fitted.
FITS = 8
#: A rival is fitted too if the linearisation puts it within this deviance of the best.
CLOSE = 4.0
#: The data cannot tell it from the best if its odds against that are at least these.
RIVAL = 1 / 3
#: A choice takes up to this many candidates.
MOST_CANDIDATES = 200


class Fitted(NamedTuple):
    deviance: float  # with the multiplicity
    result: Result


class Selector:
    def __init__(self, route: Route, variety: Variety, candidates: list[str], tick: Any) -> None:
        self.route, self.variety, self.candidates, self.tick = route, variety, candidates, tick
        self.specs = variety.system.unknowns.numbers.specs
        self.fits: dict[Terms, Fitted] = {}
        self.failed: set[Terms] = set()
        #: By the latest linearisation that held each candidate.
        self.odds: dict[str, float] = {}
        self.scores: dict[Terms, float] = {}

    @property
    def best(self) -> Terms:
        return min(self.fits, key=lambda terms: self.fits[terms].deviance)

    def values(self, terms: Terms) -> dict[str, float | None]:
        """Those that were fitted; the mean of each run's own."""
        runs = runs_of(self.fits[terms].result)
        return {
            name: float(np.mean([run.theta[run.specs.slices[name]] for run in runs])) if name in terms else None
            for name in self.specs
        }

    def _with_priors(self, quadratic: Quadratic) -> Quadratic:
        stds = np.array([getattr(self.specs[name], "std", None) or math.inf for name in quadratic.names])
        starts, effects = (
            np.array([self.specs[name].start for name in quadratic.names]),
            quadratic.precision.diagonal().clip(0),
        )
        costs = np.where(np.isinf(stds), quadratic.costs, np.log1p(stds**2 * effects) + (starts / stds) ** 2)
        return Quadratic(
            quadratic.names, quadratic.precision + np.diag(stds**-2), quadratic.side + starts / stds**2, costs
        )

    def _fit(self, terms: Terms, quadratic: Quadratic) -> None:
        theta = quadratic.solved([terms])[1][0]
        values = {name: theta[quadratic.names == name].mean() if name in terms else None for name in self.specs}
        self.tick()
        with contextlib.suppress(*FAILURES):
            result = self.route.fitted(starting_at(self.variety, values))
            if (deviance := subsets.multiplicity(terms, self.candidates) - 2 * log_evidence(result)) < math.inf:
                self.fits[terms] = Fitted(deviance, result)
                return
        self.failed.add(terms)

    def _linearised(self, terms: Terms) -> Quadratic | None:
        """At their fit, in all the candidates, or else in those that leave the same values free."""
        values, result = self.values(terms), self.fits[terms].result

        def with_more(names: list[str]) -> Quadratic | None:
            with contextlib.suppress(*FAILURES):
                return self.route.linearised(
                    starting_at(self.variety, values | dict.fromkeys(names, 0.0), False), result
                )
            return None

        dropped = [name for name in self.specs if name not in terms]
        return with_more(dropped) or with_more([name for name in dropped if with_more([name])])

    def _rank(self, quadratic: Quadratic) -> None:
        """Sets that were fitted take their own evidence."""
        scores = subsets.explored(quadratic, self.candidates, self.failed)
        if self.fits and set(best := self.best) <= set(quadratic.names):
            linear = quadratic.solved([best])[0][0] + subsets.multiplicity(best, self.candidates)
            scores |= {terms: one.deviance - self.fits[best].deviance + linear for terms, one in self.fits.items()}
        self.scores = scores
        self.odds |= subsets.odds(scores, set(self.candidates).intersection(quadratic.names))

    def search(self, first: Quadratic) -> None:
        quadratic, centre = self._with_priors(first), None
        self.scores = subsets.explored(quadratic, self.candidates, self.failed)
        self.odds = subsets.odds(self.scores, self.candidates) | self.odds
        for _ in range(FITS):
            bar = min(self.scores.values(), default=0) + CLOSE
            if not (waiting := [one for one, score in self.scores.items() if score < bar and one not in self.fits]):
                break
            self._fit(terms := min(waiting, key=self.scores.__getitem__), quadratic)
            if terms in self.failed and centre is None:
                self.scores = subsets.explored(quadratic, self.candidates, self.failed)
                continue
            if self.best != centre and (found := self._linearised(centre := self.best)):
                quadratic = self._with_priors(found)
            self._rank(quadratic)

    @property
    def is_content(self) -> bool:
        """Whether the best terms so far leave mere noise."""
        posteriors = [run.posterior for run in runs_of(self.fits[self.best].result)[:1]] if self.fits else []
        return any(not is_suspect(one.objective, one.estimate) for one in posteriors)


def _candidates(variety: Variety) -> list[str]:
    specs = variety.system.unknowns.numbers.specs
    found = [name for name, spec in specs.items() if spec.bounds[0] <= 0 <= spec.bounds[1]]
    if not found:
        raise ValueError("select_terms needs candidates: give each term an Unknown as its factor, whose bounds allow 0")
    if len(found) > MOST_CANDIDATES:
        raise ValueError(f"there are {len(found)} candidates, over the limit of {MOST_CANDIDATES}; list fewer terms")
    return found


def _listed(terms: Terms, candidates: list[str]) -> str:
    return "{" + ", ".join(name for name in candidates if name in terms) + "}"


def select_terms(
    model: PILR, X: Any, y: Any = None, sample_weight: Any = None, groups: Any = None, runs: Any = None
) -> PILR:
    """A fitted clone of the model, whose equation keeps only the Unknowns that the evidence supports. The others are 0.

    Each Unknown whose bounds allow 0 is a candidate, and may start at 0. The other arguments are those of `fit`. The
    clone has `terms_`, the posterior odds that each candidate belongs, and `rivals_`, the other sets of candidates that
    the data cannot tell from its own, each with its odds against that. If there are any, it warns.

    Examples
    --------
    >>> import numpy as np
    >>> from pilr import PILR, Axis, Equation, Grid, Unknown, Variety, select_terms
    >>> growth = Equation("u_t = a + b*u + c*u^2 + d*t", dict.fromkeys("abcd", Unknown(0)))
    >>> t = np.linspace(0, 10, 200)
    >>> y = 1 / (1 + 50 * np.exp(-t)) + np.random.default_rng(0).normal(0, 0.01, 200)
    >>> model = select_terms(PILR(Variety(growth, Grid(t=Axis(0, 10, 200, scheme="midpoint")))), t, y)
    >>> {name: round(value, 1) for name, value in model.params_.items()}
    {'b': 1.0, 'c': -1.0}
    """
    if not isinstance(model, PILR):
        raise ValueError(
            f"select_terms takes a model, as in select_terms(PILR(variety), X, y), got a {type(model).__name__}"
        )
    readings = {"X": X, "y": y, "sample_weight": sample_weight, "groups": groups, "runs": runs}
    with report.recording(), report.collecting(), blas_threads(False), np.errstate(all="ignore"):
        columns, data, labels, _ = model._read(X, y, sample_weight, runs)
        candidates = _candidates(model.variety)
        try:
            variety = stepped.variety_of(model)
            route: Route = Forward(model, columns, data, labels)
        except Declined:
            variety, route = model.variety, Norm(model, readings)
        with progress(model.verbose) as tick:
            selector = Selector(route, variety, candidates, tick)
            plain = starting_at(variety, {name: spec.start for name, spec in selector.specs.items()}, False)
            for quadratic in route.beginnings(plain):
                selector.search(quadratic)
                if selector.is_content:
                    break
    if not selector.fits:
        raise ValueError(
            "no set of the terms could be fitted; start the unknowns nearer, refine the grid, or check the candidates"
        )
    best, scores = selector.best, selector.scores
    chosen = clone(model).set_params(variety=starting_at(model.variety, selector.values(best)))
    chosen._fit(selector.fits[best].result, **readings)
    chosen.terms_ = {name: selector.odds[name] for name in candidates}
    against = {terms: math.exp(min(scores[best] - score, 0) / 2) for terms, score in scores.items() if terms != best}
    chosen.rivals_ = [
        ([name for name in candidates if name in terms], against[terms])
        for terms in sorted(against, key=scores.__getitem__)
        if against[terms] >= RIVAL
    ]
    if chosen.rivals_:
        (names, odds), more = chosen.rivals_[0], len(chosen.rivals_) - 1
        message = (
            f"the data cannot tell the terms {_listed(best, candidates)} from {_listed(frozenset(names), candidates)}, "
            f"whose odds against them are {odds:.2g}{f', or from {more} more sets in rivals_' * bool(more)}. "
            "Add readings, or runs from other initial values"
        )
        chosen.report_.warnings.append(f"AccuracyWarning: {message}")
        report.warn(message, AccuracyWarning)
    return chosen
