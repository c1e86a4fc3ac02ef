"""Which fit to make: classical or with a prior, at which weights, with how many modes, and what to weaken."""

import contextlib
import functools
import math
from collections.abc import Callable

from pilr import report
from pilr.discrete.modes import mode_counts
from pilr.inference.defects import is_suspect
from pilr.inference.fullspace import classical, leaning
from pilr.inference.fullspace.fitting import Fit, Fitter
from pilr.inference.fullspace.posterior import FullPosterior
from pilr.inference.fullspace.relaxation import Relaxation
from pilr.inference.fullspace.truncation import Ladder
from pilr.inference.fullspace.tuning import Candidates, Scored, Tuner
from pilr.inference.fullspace.turns import Turn
from pilr.inference.objective import Estimate, Hyperparameters, Linearization, Objective
from pilr.linalg.matrices import norm

#: A nonlinear fit is tuned up to this many times more, after searches to this loose tolerance, until xi moves by less
#: than this factor, which barely changes a fit.
RETUNINGS = 4
ROUGH_TOLERANCE = 1e-2
SAME_XI = 1.7
#: A move of this share of the fit will not change the best order of smoothness.
SMALL_MOVE = 0.05
#: A marginal likelihood is tuned again if the unknowns changed the misfit by more than this share.
SAME_MISFIT = 0.1
#: Measurements are reweighted up to this many times, until their noises agree to this share.
REWEIGHTINGS = 3
SAME_NOISE = 0.1
#: Of two fits, the later is kept if its misfit is lower by this share.
BETTER = 1e-4


def _is_same(hyper: Hyperparameters, other: Hyperparameters) -> bool:
    is_near = other.xi / SAME_XI <= hyper.xi <= SAME_XI * other.xi
    return is_near and (hyper.nu, hyper.order) == (other.nu, other.order)


def _lowered(hyper: Hyperparameters, objective: Objective, at: Estimate) -> Hyperparameters:
    """With an xi at which the norm is no larger than the misfit."""
    v = objective.units.to_v(at.w)
    largest = objective.misfit(v, at.theta) / (objective.roughness(v, hyper.order) or math.inf)
    return hyper._replace(xi=min(hyper.xi, largest or hyper.xi))


def _better(first: Fit, later: Fit) -> Fit:
    """A search that has not converged may be off the variety, so its misfit cannot win."""
    margin = -BETTER if first.converged else BETTER
    return later if later.converged and later.posterior.misfit < (1 + margin) * first.posterior.misfit else first


class _Selector:
    """The stages of the choice. Each asks the `fitter` for fits at given weights, and shares its linearisations."""

    def __init__(self, fitter: Fitter) -> None:
        self.fitter = fitter
        self.starter = fitter.starter
        self.linearize = fitter.linearize
        self.tick = fitter.tick

    @report.stage("tuning")
    def _likeliest(
        self,
        problem: Linearization,
        candidates: Candidates,
        estimate: Estimate | None,
        near: Hyperparameters | None = None,
    ) -> Hyperparameters:
        """On the curved variety of a nonlinear ODE, the norm's tangent says far more about the few free values than
        the norm itself does. So there it is kept from outweighing the data."""
        hyper = Tuner(problem, self.tick).tune(candidates, near).hyper
        objective = problem.objective
        system = objective.system
        is_curved = not system.is_linear and len(system.basis.axes) == 1 and hyper.nu == math.inf
        return _lowered(hyper, objective, estimate) if is_curved and estimate and candidates.xi is None else hyper

    def _marginal(self, hyper: Hyperparameters, objective: Objective, candidates: Candidates, start: Estimate) -> Fit:
        """The unknowns and xi in turn, both by marginal likelihood."""
        for _ in range(RETUNINGS):
            fit = self.fitter.given(hyper._replace(is_marginal=True), objective, start)
            before = objective.misfit(objective.units.to_v(start.w), start.theta)
            start = fit.posterior.estimate
            if math.isclose(fit.posterior.misfit, before, rel_tol=SAME_MISFIT) or not fit.converged:
                break
            previous = hyper
            hyper = self._likeliest(self.linearize(objective, start), candidates, start, hyper)
            if _is_same(hyper, previous):
                break
        return fit

    def _tuned(
        self, objective: Objective, candidates: Candidates, start: Estimate | None, first: Hyperparameters | None = None
    ) -> Fit:
        """An "auto" nu is infinite here. A nonlinear fit is tuned on its linearisation until the choice stands.
        The `first` choice may be known."""
        if candidates._replace(nu=candidates.nu or [math.inf]).is_fixed:
            return self.fitter.given(candidates.product()[0], objective, start)
        if objective.is_linear:
            return self.fitter.given(
                first or self._likeliest(self.linearize(objective, None), candidates, None), objective
            )
        units = objective.units
        estimate = start or self.starter.start(max(candidates.nu or [math.inf]))
        hyper = first or self._likeliest(self.linearize(objective, estimate), candidates, estimate)
        is_marginal = candidates.xi is None and objective.system.unknowns.size > 0
        for _ in range(RETUNINGS):
            before = estimate
            rough = _lowered(hyper, objective, before) if is_marginal else hyper  # or the norm would drag the unknowns
            estimate = self.fitter.given(rough, objective, before, tol=ROUGH_TOLERANCE).posterior.estimate
            if norm(estimate.w - before.w) < SMALL_MOVE * norm(units.stretch(units.to_v(estimate.w))):
                candidates = candidates._replace(orders=[hyper.order])
            previous = hyper
            hyper = self._likeliest(self.linearize(objective, estimate), candidates, estimate, hyper)
            if _is_same(hyper, previous):
                break
        if is_marginal:
            return self._marginal(hyper, objective, candidates, estimate)
        return self.fitter.given(hyper, objective, estimate)

    def _classical(self, candidates: Candidates) -> Fit | None:
        """Least squares over exact solutions, if few values are free and the data determine them."""
        objective = self.fitter.objective
        if candidates.xi is not None or not candidates.is_exact:
            return None
        if (freedom := classical.few_free_values(objective, self.starter.start)) is None:
            return None

        def polished(objective: Objective, start: Estimate) -> Fit:
            return self.fitter.given(classical.weights(objective, freedom, start, candidates.orders), objective, start)

        if (shot := self.starter.shot()) is None:
            fit = polished(objective, self.starter.start())
        else:
            objective = objective.changed(units=objective.units._replace(trust=shot.trust))
            hyper = classical.weights(objective, freedom, shot.estimate, candidates.orders)
            is_optimum = shot.is_exact and hyper[:2] == (0, math.inf)
            fit = self.fitter.at_optimum(hyper, objective, shot) if is_optimum else polished(objective, shot.estimate)
            fit = fit._replace(doubts=shot.doubts)
            if not (shot.is_trusted and fit.converged) and (start := self.starter.curve_if_finite()):
                with contextlib.suppress(ValueError):
                    fit = _better(fit, polished(objective, start))
        if freedom.values and fit.posterior.factor.trace() < freedom.values - 0.5:
            report.note("the data do not determine every initial value, so the norm serves as their prior")
            return None
        return self._reweighted(fit, polished)._replace(is_classical=True, doubts=fit.doubts)

    def _reweighted(self, fit: Fit, refit: Callable[[Objective, Estimate], Fit]) -> Fit:
        """Measurements are first trusted alike, and then each according to its own noise."""
        for _ in range(REWEIGHTINGS * (fit.posterior.objective.units.reading_scales is not None)):
            objective = fit.posterior.objective
            if (units := objective.trusting(fit.posterior.noise, SAME_NOISE)) is None:
                break
            fit = refit(objective.changed(units=units), fit.posterior.estimate)
        if fit.posterior.objective.units.trust is not None:
            report.note("each measurement was weighted by its own noise")
        return fit

    def _resolved(self, candidates: Candidates) -> Fit:
        """The tuned fit with as few modes as will do."""
        is_exact = candidates.is_exact
        counts = mode_counts(self.fitter.objective.system, not is_exact) if candidates.allows_modes else []
        start = None
        if counts and not self.fitter.objective.is_linear:
            start = self.starter.start(max(candidates.nu or [math.inf]))

        def tune(problem: Linearization, last: Hyperparameters | None) -> Scored:
            return Tuner(problem, self.tick).tune(
                candidates._replace(orders=[last.order]) if last else candidates, last
            )

        for rung in Ladder(self.fitter.objective, counts, start, self.linearize, is_exact).promising(tune):
            if (fit := self._tuned(rung.objective, candidates, start, rung.hyper)._replace(rung=rung)).stands:
                return fit
        return self._tuned(self.fitter.objective, candidates, start)

    def _relaxed(self, exact: Fit, candidates: Candidates) -> Fit | None:
        """The fit at a finite nu, if the data call for one. It is sought among the exact fit's modes or more, and with
        all of them if that fails."""
        objective, estimate, hyper = exact.posterior.objective, exact.posterior.estimate, exact.posterior.hyper
        before = Tuner(self.linearize(objective, estimate), self.tick).likelihood(hyper.order, math.inf).at(hyper.xi)
        counts = mode_counts(objective.system, True) if candidates.allows_modes else []
        counts = [count for count in counts if count >= (objective.modes or 0)]
        search = Relaxation(candidates, before, exact.is_swept, self.tick)

        def fitted(objective: Objective, weights: Hyperparameters) -> Fit:
            fit = self.fitter.given(weights._replace(is_marginal=hyper.is_marginal), objective, estimate)
            return fit._replace(is_relaxed=True)

        for rung in Ladder(self.fitter.objective, counts, estimate, self.linearize, False).promising(search.with_modes):
            if rung.hyper and (fit := fitted(rung.objective, rung.hyper)._replace(rung=rung)).stands:
                return fit
        if search.is_vain and objective.modes:
            return None
        found = search.with_all(self.linearize(self.fitter.objective, estimate))
        return None if found is None else fitted(self.fitter.objective, found.hyper)

    def _retuned(self, candidates: Candidates, turn: Turn, last: FullPosterior) -> Hyperparameters:
        """The first turns choose xi again."""
        if candidates.xi is not None or turn.number >= RETUNINGS:
            return last.hyper
        hyper = self._likeliest(self.linearize(turn.objective, last.estimate), candidates, last.estimate, last.hyper)
        return hyper._replace(is_marginal=last.hyper.is_marginal)

    def _with_prior(self, candidates: Candidates) -> Fit:
        fit = self.fitter.followed(self._resolved(candidates), functools.partial(self._retuned, candidates))
        if (
            candidates.nu is None
            and fit.posterior.hyper.xi
            and is_suspect(fit.posterior.objective, fit.posterior.estimate)
            and (relaxed := self._relaxed(fit, candidates))
        ):
            fit = self.fitter.followed(relaxed)
        if fit.rung and fit.is_swept:
            fit.rung.report()
        if fit.posterior.hyper.nu < math.inf:
            return fit
        return self._reweighted(fit, lambda objective, start: self._tuned(objective, candidates, start))

    def best(self, candidates: Candidates) -> Fit:
        plain = self._classical(candidates)
        if plain and (plain.converged or ((shot := self.starter.shot()) and shot.is_exact)):
            return self.fitter.followed(plain)
        fit = self._with_prior(candidates)
        if plain and not fit.converged:
            return plain
        shot = self.starter.trusted
        return fit._replace(doubts=shot.doubts) if shot and not fit.is_relaxed else fit


@report.stage("tuning")
def likeliest_fit(fitter: Fitter, candidates: Candidates) -> Fit:
    """The fit at the likeliest of the candidates."""
    return _Selector(fitter).best(candidates)


@report.stage("tuning")
def relaxed_fit(fitter: Fitter, candidates: Candidates, exact: Estimate) -> Fit | None:
    """The fit at a finite nu, if the data call for one beside this exact estimate."""
    fitter.starter.given = exact
    fit = _Selector(fitter).best(candidates)
    return fit if fit.is_relaxed else None


@report.stage("tuning")
def tuned_fit(fitter: Fitter, candidates: Candidates) -> Fit:
    """That, or the fit under a weaker prior if its unknowns lean on the likeliest."""
    fit = likeliest_fit(fitter, candidates)
    tuned = fit.posterior
    if not (found := fit.converged and leaning.leaning(tuned)):
        return fit
    if found.is_worth_a_fit:
        weaker = fitter.followed(fitter.given(leaning.weakened(tuned.hyper), tuned.objective, tuned.estimate))
        if weaker.converged and found.is_confirmed_by(weaker.posterior.estimate.theta):
            leaning.note_weakened(tuned.hyper)
            return weaker._replace(rung=fit.rung, doubts=fit.doubts)
    found.warn(tuned.objective.system.unknowns)
    return fit
