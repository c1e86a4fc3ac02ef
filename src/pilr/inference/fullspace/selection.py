"""Which fit to make: classical or with a prior, at which weights, and with how many modes."""

import functools
import math
from collections.abc import Sequence

from pilr import report
from pilr.discrete.grid.modes import mode_counts
from pilr.inference.defects import is_suspect
from pilr.inference.fullspace import classical
from pilr.inference.fullspace.fitting import Fit, Fitter, lowered
from pilr.inference.fullspace.gauss_newton import Estimates
from pilr.inference.fullspace.relaxation import Relaxation
from pilr.inference.fullspace.runs import Runs
from pilr.inference.fullspace.truncation import Truncations
from pilr.inference.fullspace.tuning import Candidates, Scored, Tuner
from pilr.inference.objective import Hyperparameters, Linearization
from pilr.linalg.matrices import norm

#: A nonlinear fit is tuned up to this many times more, after searches to this loose tolerance, until xi moves by less
#: than this factor, which barely changes a fit.
RETUNINGS = 4
ROUGH_TOLERANCE = 1e-2
SAME_XI = 1.7
#: A move of this share of the fit will not change the best order of smoothness.
SMALL_MOVE = 0.05


def _is_same(hyper: Hyperparameters, other: Hyperparameters) -> bool:
    is_near = other.xi / SAME_XI <= hyper.xi <= SAME_XI * other.xi
    return is_near and (hyper.nu, hyper.order) == (other.nu, other.order)


class _Selector:
    """The stages of the choice. Each asks the `fitter` for fits at given weights, and shares its linearisations.
    Each run has weights of its own, and the largest chooses the modes for all."""

    def __init__(self, fitter: Fitter) -> None:
        self.fitter, self.starter, self.tick = fitter, fitter.starter, fitter.tick
        self.largest = fitter.runs.largest

    @report.stage("tuning")
    def _likeliest(
        self,
        runs: Runs,
        candidates: Candidates,
        estimates: Estimates | None,
        near: Sequence[Hyperparameters] = (),
        known: Hyperparameters | None = None,
    ) -> list[Hyperparameters]:
        """Those of the largest run may be `known`. On the curved variety of a nonlinear ODE, the norm's tangent says
        far more about the few free values than the norm itself does. So there it is kept from outweighing the data."""
        found = []
        for k, (objective, linearize) in enumerate(zip(runs.objectives, self.fitter.linearizers)):
            at, system = estimates[k] if estimates else None, objective.system
            hyper = known if k == self.largest else None
            hyper = (
                hyper or Tuner(linearize(objective, at), self.tick).tune(candidates, near[k] if near else None).hyper
            )
            is_curved = not system.is_linear and len(system.basis.axes) == 1 and hyper.nu == math.inf
            found.append(lowered(hyper, objective, at) if at and is_curved and candidates.xi is None else hyper)
        return found

    def _tuned(
        self, runs: Runs, candidates: Candidates, start: Estimates | None, known: Hyperparameters | None = None
    ) -> Fit:
        """An "auto" nu is infinite here. A nonlinear fit is tuned on its linearisation until the choice stands."""
        if candidates._replace(nu=candidates.nu or [math.inf]).is_fixed:
            return self.fitter.given(candidates.product() * len(runs.objectives), runs, start)
        if all(one.is_linear for one in runs.objectives):
            return self.fitter.given(self._likeliest(runs, candidates, None, (), known), runs)
        estimates = start or self.starter.start(max(candidates.nu or [math.inf]))
        hypers = self._likeliest(runs, candidates, estimates, (), known)
        units = runs.first.units
        for _ in range(RETUNINGS):
            before, estimates = estimates, self.fitter.mode(hypers, runs, estimates, ROUGH_TOLERANCE).estimates
            if all(
                norm(a.w - b.w) < SMALL_MOVE * norm(units.stretch(units.to_v(a.w))) for a, b in zip(estimates, before)
            ):
                candidates = candidates._replace(orders=sorted({one.order for one in hypers}))
            previous, hypers = hypers, self._likeliest(runs, candidates, estimates, hypers)
            if all(map(_is_same, hypers, previous)):
                break
        return self.fitter.mode(hypers, runs, estimates)

    def _classical(self, candidates: Candidates) -> Fit | None:
        """Least squares over exact solutions, if few values are free and the data determine them."""
        runs = self.fitter.runs
        if candidates.xi is not None or not candidates.is_exact:
            return None
        if (freedom := classical.few_free_values(runs.first, lambda: self.starter.start()[0], runs.n)) is None:
            return None
        start = self.starter.start()
        hypers = [classical.weights(one, freedom, at, candidates.orders) for one, at in zip(runs.objectives, start)]
        fit = self.fitter.given(hypers, runs, start)
        if freedom.values and min(one.factor.trace() for one in fit.posteriors) < freedom.values - 0.5:
            report.note("the data do not determine every initial value, so the norm serves as their prior")
            return None
        return fit._replace(is_classical=True, doubts=self.starter.doubts)

    def _truncations(self, runs: Runs, counts: Sequence[int], start: Estimates | None, is_exact: bool) -> Truncations:
        k = self.largest
        return Truncations(
            runs.objectives[k], counts, start[k] if start else None, self.fitter.linearizers[k], is_exact
        )

    def _resolved(self, candidates: Candidates) -> Fit:
        """The tuned fit with as few modes as will do."""
        runs, is_exact = self.fitter.runs, candidates.is_exact
        counts = mode_counts(runs.first.system, not is_exact) if candidates.allows_modes else []
        start = self.starter.start(max(candidates.nu or [math.inf])) if counts and not runs.first.is_linear else None

        def tune(problem: Linearization, last: Hyperparameters | None) -> Scored:
            return Tuner(problem, self.tick).tune(
                candidates._replace(orders=[last.order]) if last else candidates, last
            )

        for one in self._truncations(runs, counts, start, is_exact).promising(tune):
            fit = self._tuned(one.of(runs, self.largest), candidates, start, one.hyper)._replace(truncation=one)
            if fit.has_enough_modes:
                return fit
        return self._tuned(runs, candidates, start)

    def _relaxed(self, exact: Fit, candidates: Candidates) -> Fit | None:
        """The fit of one run at a finite nu, if the data call for one. It is sought among the exact fit's modes or
        more, and with all of them if that fails."""
        objective, estimate, (hyper,) = exact.posterior.objective, exact.posterior.estimate, exact.tuned or exact.hypers
        runs, (linearize,) = exact.runs.changed(modes=None), self.fitter.linearizers
        before = Tuner(linearize(objective, estimate), self.tick).likelihood(hyper.order, math.inf).at(hyper.xi)
        counts = mode_counts(objective.system, True) if candidates.allows_modes else []
        counts = [count for count in counts if count >= (objective.modes or 0)]
        search = Relaxation(candidates, before, exact.is_truncated, self.tick)

        def fitted(runs: Runs, weights: Hyperparameters) -> Fit:
            return self.fitter.mode([weights], runs, [estimate])._replace(is_relaxed=True)

        for one in self._truncations(runs, counts, [estimate], False).promising(search.with_modes):
            if one.hyper and (fit := fitted(one.of(runs, 0), one.hyper)._replace(truncation=one)).has_enough_modes:
                return fit
        if search.is_vain and objective.modes:
            return None
        found = search.with_all(linearize(runs.first, estimate))
        return None if found is None else fitted(runs, found.hyper)

    def _retuned(self, candidates: Candidates, runs: Runs, last: Fit, done: int) -> Fit:
        """The first reweightings choose xi again."""
        if candidates.xi is not None or done >= RETUNINGS:
            return self.fitter.again(runs, last)
        return self.fitter.mode(self._likeliest(runs, candidates, last.estimates, last.hypers), runs, last.estimates)

    def _with_prior(self, candidates: Candidates) -> Fit:
        fit = self.fitter.reweighted(self._resolved(candidates), functools.partial(self._retuned, candidates))
        may_relax = candidates.nu is None and fit.posterior.hyper.xi
        if may_relax and is_suspect(fit.runs.first, fit.estimates[0]) and (relaxed := self._relaxed(fit, candidates)):
            fit = self.fitter.reweighted(relaxed)
        if fit.truncation and fit.is_truncated:
            fit.truncation.report()
        return fit

    def best(self, candidates: Candidates) -> Fit:
        plain = self._classical(candidates)
        if plain and plain.converged:
            return self.fitter.reweighted(plain)
        fit = self._with_prior(candidates)
        if plain and not fit.converged:
            return self.fitter.reweighted(plain)
        return self.fitter.debiased(fit if fit.is_relaxed else fit._replace(doubts=self.starter.doubts))


@report.stage("tuning")
def tuned_fit(fitter: Fitter, candidates: Candidates) -> Fit:
    """The fit at the likeliest of the candidates."""
    return _Selector(fitter).best(candidates)
