"""`select_terms`: choose on the linearisation, fit that choice, and linearise there, until the choice stands."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any, NamedTuple, cast

import numpy as np
from sklearn.base import clone

from pilr import report
from pilr._threads import blas_threads
from pilr.equation import Unknown
from pilr.errors import AccuracyWarning
from pilr.inference.defects import is_suspect
from pilr.inference.uncertainty.free import FreePosterior
from pilr.linalg.matrices import row_norms
from pilr.regression.estimator import PILR
from pilr.regression.fitting import free
from pilr.regression.fitting.prepared import Declined
from pilr.regression.fitting.progress import progress
from pilr.regression.fitting.request import Request
from pilr.regression.results import Result, runs_of
from pilr.regression.selection import subsets
from pilr.regression.selection.routes import FAILURES, Beginning, Forward, Norm, Route, starting_at
from pilr.regression.selection.subsets import Quadratic, Terms
from pilr.variety import Variety

#: From one beginning, up to this many sets of terms are fitted.
FITS = 8
#: A rival is fitted too if the linearisation puts it within this deviance of the best, or for a part of the best
#: within that much more.
CLOSE = 4.0
SIMPLER = 20.0
#: The whole error of a scheme is this many times its change under steps half as long, at the second order.
RICHARDSON = 4 / 3
#: A rough fit is close if it leaves under this many times the noise of the best.
CLOSER = 1.5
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
        #: The linearisations at some of those fits.
        self.quadratics: dict[Terms, Quadratic] = {}
        self.centres: dict[Terms, Fitted] = {}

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

    def _deviance(self, terms: Terms, result: Result) -> float:
        """The unknowns cost what they do in the evidence. The free values cost twice their degrees of freedom, since
        their log-determinant, which a linearisation takes as the same for all, varies too much from fit to fit."""
        entries = list(result.entries(result.specs.numbers.specs))
        costs = 0.0
        for name, spec in result.specs.numbers.specs.items():
            own = [(run, run.theta[k]) for _, run, k in result.entries([name])]
            for run, value in own:
                if std := cast(Unknown, spec).std:
                    costs += (
                        self.first.costs[self.first.names == name].mean() + (value - 2 * spec.start) * value / std**2
                    )
                else:
                    costs += math.log1p(sum((run if len(own) > 1 else result).counts))
        readings = sum(run.posterior.deviance_of_readings() for run in runs_of(result))
        return float(
            readings + 2 * (result.freedom - len(entries)) + costs + subsets.multiplicity(terms, self.candidates)
        )

    def _fit(self, terms: Terms, quadratic: Quadratic, near: Result | None, hoped: float) -> None:
        """From further starts, while its deviance is over that which was `hoped` for."""
        theta = quadratic.solved([terms])[1][0]
        values = {name: theta[quadratic.names == name].mean() if name in terms else None for name in self.specs}
        for result in self.route.fits(starting_at(self.variety, values), near):
            self.tick()
            if (deviance := self._deviance(terms, result)) < (
                self.fits[terms].deviance if terms in self.fits else math.inf
            ):
                self.fits[terms] = Fitted(deviance, result)
            if deviance < hoped:
                break
        if terms not in self.fits:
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
        found = with_more(dropped) or with_more([name for name in dropped if with_more([name])])
        return found and self._with_priors(found)

    def _hopes(self, quadratic: Quadratic, centre: Terms | None) -> dict[Terms, float]:
        """The deviances that a linearisation predicts, on the scale of that of the fit at its centre."""
        scores = subsets.explored(quadratic, self.candidates, self.failed)
        if centre is None:
            return scores
        own = quadratic.solved([centre])[0][0] + subsets.multiplicity(centre, self.candidates)
        return {terms: score - own + self.fits[centre].deviance for terms, score in scores.items()}

    def _may_gain(self, terms: Terms, hope: float, centre: Terms | None) -> bool:
        """A set whose fit fell far short of the hope may have met a false optimum."""
        return centre is None or terms not in self.fits or self.fits[terms].deviance > hope + SIMPLER

    def _descend(self, quadratic: Quadratic, near: Result | None) -> None:
        """From the best set of this linearisation. It moves on to that of each set that does better than the last."""
        centre, tried = None, set[Terms]()
        for _ in range(FITS):
            hopes = self._hopes(quadratic, centre)
            bar = min([*hopes.values(), math.inf]) + CLOSE
            likely = [one for one, hope in hopes.items() if hope < bar + SIMPLER * bool(centre and one < centre)]
            if not (likely := [one for one in likely if one not in tried and self._may_gain(one, hopes[one], centre)]):
                return
            tried.add(terms := min(likely, key=hopes.__getitem__))
            if centre is not None:
                self._fit(
                    terms,
                    quadratic,
                    near,
                    min(hopes[terms] + 1, self.fits[centre].deviance if terms < centre else math.inf),
                )
            elif terms not in self.fits:
                self._fit(terms, quadratic, near, -math.inf)
            if terms in self.fits and (centre is None or self.fits[terms].deviance < self.fits[centre].deviance):
                if self.centres.get(terms) is self.fits[terms]:  # it has been here before
                    return
                self.centres[terms], tried = self.fits[terms], {terms}
                centre, near = terms, self.fits[terms].result
                quadratic = self.quadratics[terms] = self._linearised(terms) or quadratic

    def search(self, first: Beginning) -> None:
        self.first = self._with_priors(first.quadratic)
        self._descend(self.first, first.result)

    def ranked(self) -> tuple[dict[Terms, float], dict[str, float]]:
        """The deviances of the likelier sets, and each candidate's odds, by the last linearisation that held it."""
        scores = self._hopes(quadratic := self.quadratics.get(self.best, self.first), self.best)
        scores |= {terms: one.deviance for terms, one in self.fits.items()}
        before = subsets.odds(self._hopes(self.first, None), self.candidates)
        return scores, before | subsets.odds(scores, set(self.candidates).intersection(quadratic.names))

    @property
    def noise(self) -> float:
        """That of the best fit, as in a Beginning."""
        return cast(FreePosterior, self.fits[self.best].result.first.posterior).joint.problem.noise

    @property
    def is_content(self) -> bool:
        """Whether the best terms so far leave mere noise."""
        posteriors = [run.posterior for run in runs_of(self.fits[self.best].result)[:1]] if self.fits else []
        return any(not is_suspect(one.objective, one.estimate) for one in posteriors)


def _search(selector: Selector, beginnings: Iterator[Beginning]) -> None:
    """Of the beginnings that leave more than noise, only the closest is of use, and only if it is about as close as
    any fit."""
    suspect: list[Beginning] = []
    for count, one in enumerate(beginnings, 1):
        if one.is_suspect:
            suspect.append(one)
        else:
            selector.search(one)
        if count - len(suspect) >= selector.route.least_beginnings and selector.is_content:
            break
    closest = min(suspect, key=lambda one: one.noise, default=None)
    if closest and (not selector.is_content or closest.noise < CLOSER * selector.noise):
        selector.search(closest)


def _without_the_grid(result: Result, odds: dict[str, float]) -> dict[str, float]:
    """Lower odds for the terms that would fall below even ones, if they did not make up for the scheme's error."""
    posterior, found = result.first.posterior, {}
    if isinstance(posterior, FreePosterior) and (shifts := posterior.joint.shifts.get(result.variety.basis.axes)):
        for name, k, slot in zip(result.specs.numbers.specs, posterior.spanned, posterior.slots):
            score = result.first.theta[k] / (row_norms(posterior.theta_root)[k] or math.inf)
            lost = score**2 - (score + RICHARDSON * shifts[0][slot]) ** 2
            if name in odds and len(list(result.entries([name]))) == 1 and 0 < 2 * math.log(odds[name] or 1) < lost:
                found[name] = odds[name] * math.exp(-lost / 2)
    return found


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
        data, labels, _ = model._read(request := Request.of(model), X, y, sample_weight, runs)
        candidates = _candidates(model.variety)
        try:
            variety = free.variety_of(request)
            route: Route = Forward(request, variety, data, labels)
        except Declined:
            variety, route = model.variety, Norm(model, readings)
        with progress(model.verbose) as tick:
            selector = Selector(route, variety, candidates, tick)
            plain = starting_at(variety, {name: spec.start for name, spec in selector.specs.items()}, False)
            _search(selector, route.beginnings(plain))
    if not selector.fits:
        raise ValueError(
            "no set of the terms could be fitted; start the unknowns nearer, refine the grid, or check the candidates"
        )
    best, (scores, odds) = selector.best, selector.ranked()
    chosen, result, values = clone(model), selector.fits[best].result, selector.values(best)
    with report.collecting() as caught:
        chosen.set_params(variety=starting_at(model.variety, values))._fit(result, **readings)
    if spurious := _without_the_grid(chosen._fitted, odds):
        chosen.set_params(variety=starting_at(model.variety, values | dict.fromkeys(spurious)))._fit(result, **readings)
        chosen.report_.notes.append(f"{_listed(frozenset(spurious), candidates)} only made up for the grid's error")
        scores = {terms.difference(spurious): score for terms, score in scores.items() if terms >= spurious.keys()}
        best, odds, caught = best.difference(spurious), odds | spurious, []
    chosen.terms_ = {name: odds[name] for name in candidates}
    against = {terms: math.exp(min(scores[best] - score, 0) / 2) for terms, score in scores.items() if terms != best}
    chosen.rivals_ = [
        ([name for name in candidates if name in terms], against[terms])
        for terms in sorted(against, key=scores.__getitem__)
        if against[terms] >= RIVAL
    ]
    if chosen.rivals_:
        (names, chance), more = chosen.rivals_[0], len(chosen.rivals_) - 1
        message = (
            f"the data cannot tell the terms {_listed(best, candidates)} from {_listed(frozenset(names), candidates)}, "
            f"whose odds against them are {chance:.2g}{f', or from {more} more sets in rivals_' * bool(more)}. "
            "Add readings, or runs from other initial values"
        )
        caught.append((message, AccuracyWarning))
    for message, category in caught:
        chosen.report_.warnings.append(f"{category.__name__}: {message}")
        report.warn(message, category)
    return chosen
