"""The named fields of a saved model, from a model and back. docs/reference.md describes each.

The names belong to the format. When an internal class changes, this file changes and they do not.
"""

from collections.abc import Callable
from numbers import Integral
from typing import Any

import numpy as np
import scipy.sparse as sp

from pilr import _checks
from pilr._types import Array
from pilr.bases import Grid
from pilr.discrete.grid.modes import mode_counts
from pilr.discrete.rules import Rules
from pilr.discrete.system import Statement
from pilr.discrete.terms.observed import field_of, term_of
from pilr.discrete.terms.quantities import FieldRows, PointValues
from pilr.equation import Condition
from pilr.equation.perrun import label_of
from pilr.inference.data.measurements import Column, Measurement, Summary, places_of, unevenness_of
from pilr.inference.data.noise import ADAPTIVE, Adaptive, Gaussian
from pilr.inference.data.units import Units
from pilr.inference.fullspace.posterior import FullPosterior
from pilr.inference.objective import Estimate, Hyperparameters, Objective
from pilr.inference.problem.pooled import slots_of
from pilr.inference.problem.sampler import Run
from pilr.inference.uncertainty.free import FreePosterior
from pilr.inference.uncertainty.posterior import Posterior
from pilr.linalg.solver import FAMILIES
from pilr.regression import PILR
from pilr.regression.fitting.prepared import result_of
from pilr.regression.labels import shared_entries
from pilr.regression.observing import columns_of
from pilr.regression.results import OneRun, SeveralRuns
from pilr.report import Report, Stage
from pilr.storage import codec, gaussian
from pilr.storage.codec import shaped
from pilr.trials import Collocation
from pilr.variety import Variety

Fields = dict[str, Any]
#: Gives what is stored of a variety, from that and its fitted w.
Describer = Callable[[Variety, Array], Any]

VERSION = 4
#: The fingerprint is taken at the fit times a rough factor of this size and spread, which keeps its signs.
FACTOR = 1.1
SPREAD = 0.1


class NewerRules(ValueError):
    pass


def fingerprint(variety: Variety, w: Array) -> float:
    """A number that changes if a parameter does."""
    with np.errstate(all="ignore"):
        residual = variety.residual(w * (FACTOR + SPREAD * np.cos(np.arange(len(w)) ** 2.0)))
    return float(np.nansum(np.abs(residual)))


def statement_of(variety: Variety) -> Fields:
    """All that makes it again."""
    stated = {name: getattr(variety, name) for name in ("equation", "basis", "trials", "conditions")}
    return stated | {"rows": variety.system.kept, "rules": variety.system.layout.rules.names}


def _problem(variety: Variety, w: Array) -> Fields:
    """For a file, which holds no callable that picks nodes, and must notice another callable parameter."""
    basis = variety.basis
    trials = variety.trials
    conditions = [
        Condition(c.text, basis.selection(c.on, "on"), **c.where)
        if isinstance(basis, Grid) and not isinstance(c.on, str | None)
        else c
        for c in variety.conditions
    ]
    if isinstance(trials, Collocation):
        trials = Collocation(np.column_stack(list(basis.read(trials.points).values())))
    return statement_of(variety) | {"trials": trials, "conditions": conditions, "fingerprint": fingerprint(variety, w)}


def _measurement(measurement: Measurement, by_points: bool = False) -> Fields:
    term, values, noise, summary = measurement[:4]
    assert isinstance(noise, Gaussian | Adaptive)
    if isinstance(term, FieldRows) and isinstance(noise, Gaussian) and not (by_points and len(values)):
        own = {"field": term.field, "matrix": term.matrix, "weights": noise.factors}
        if measurement.witness is not None:
            points, sample = measurement.witness
            assert isinstance(sample.noise, Gaussian)
            own["sample"] = {"points": points, "values": sample.values, "weights": sample.noise.factors}
    else:
        assert measurement.witness is not None
        own = {
            "points": measurement.witness[0],
            "weights": noise.given if isinstance(noise, Adaptive) else noise.factors,
        }
        own["working"] = {name: getattr(noise, name) for name in getattr(noise, "STATE", ())}
    return own | {
        "values": values,
        "count": summary.n,
        "mean": summary.mean,
        "spread": summary.spread,
        "share": summary.share,
        "unevenness": summary.unevenness,
        "known_std": measurement.known,
        "within_bins": measurement.rest,
    }


def _estimate(estimate: Estimate) -> Fields:
    return {"coefficients": estimate.w, "unknowns": estimate.theta, "unknowns_penalty": estimate.theta_penalty}


def _report(report: Report) -> Fields:
    return {
        "route": report.route,
        "passed_over": [{"route": route, "reason": reason} for route, reason in report.passed_over.items()],
        "outcome": report.outcome,
        "steps": report.steps,
        "starts": report.starts,
        "stages": [{"name": name, "seconds": s.seconds, "routes": s.routes} for name, s in report.stages.items()],
        "notes": report.notes,
        "warnings": report.warnings,
    }


def _options(model: PILR, run: OneRun) -> Fields:
    options = {name: getattr(model, name) for name in PILR._get_param_names() if name != "variety"}
    is_plain = [column.quantity for column in run.columns] == list(run.variety.fields) and model.observe is None
    options["observe"] = None if is_plain else {column.name: column.quantity for column in run.columns}
    noises = {column.name: column.std or column.noise for column in run.columns}
    options["noise"] = noises if len({*noises.values()}) > 1 else next(iter(noises.values()))
    options |= {name: None for name in ("cv", "random_state") if not isinstance(options[name], Integral)}
    return options


def _account(model: PILR) -> Fields:
    return {
        "cv_results": getattr(model, "cv_results_", None),
        "feature_names": list(getattr(model, "feature_names_in_", ())),
        "report": _report(model.report_),
        "selection": {
            "odds": model.terms_,
            "rivals": [{"terms": terms, "odds": odds} for terms, odds in model.rivals_],
        }
        if hasattr(model, "terms_")
        else None,
    }


def _in_free_values(model: PILR, posterior: FreePosterior, problem: Describer) -> Fields:
    result = model._fitted
    runs = result.runs if isinstance(result, SeveralRuns) else {None: result}
    stated = problem(result.variety, result.first.coefficients)
    fits = [
        {
            "problem": None if one.variety is result.variety else problem(one.variety, one.coefficients),
            "measurements": [
                _measurement(measurement, by_points=True) for measurement in one.posterior.objective.measurements
            ],
            "coefficients": one.coefficients,
        }
        for one in runs.values()
    ]
    return {
        "problem": stated,
        "options": _options(model, result.first),
        "labels": list(map(label_of, runs)) if isinstance(result, SeveralRuns) else None,
        "fits": fits,
        "posterior": gaussian.describe(posterior.joint),
        "converged": model.converged_,
    } | _account(model)


def _one_run(model: PILR, run: OneRun, problem: Describer) -> Fields:
    posterior = run.posterior
    assert isinstance(posterior, FullPosterior)
    objective = posterior.objective
    units = objective.units
    hyper = posterior.hyper
    return {
        "problem": problem(run.variety, run.coefficients),
        "options": _options(model, run),
        "measurements": [_measurement(measurement) for measurement in objective.measurements],
        "units": {
            "offset": units.offset,
            "field_scales": units.field_scales,
            "reading_scales": units.reading_scales,
            "trust": units.trust,
            "term_scales": units.term_scales,
            "row_noise": units.row_noise,
        },
        "fit": {
            "xi": run.xi,
            "xi_with_radius": hyper.xi,
            "nu": hyper.nu,
            "smoothness": hyper.order,
            "term_weights": hyper.term_weights,
            "modes": objective.modes,
            "marginal": hyper.is_centred,
            "xi_of_errors": hyper.error_xi,
            "estimate": _estimate(posterior.estimate),
            "linearised_at": None if posterior.anchor is posterior.estimate else _estimate(posterior.anchor),
            "solver_asked": objective.family,
            "solver": model.solver_,
            "converged": model.converged_,
        },
    } | _account(model)


def _pooled(posterior: Posterior) -> Fields:
    root, is_lost = posterior._spread
    return {"variance": posterior.variance, "root": root, "undetermined": is_lost.diagonal(), "null": posterior.null}


def describe(model: PILR, problem: Describer = _problem) -> Fields:
    """All that a file holds. Each run is described like a model of its own."""
    if isinstance(posterior := model._fitted.first.posterior, FreePosterior):
        return _in_free_values(model, posterior, problem)
    if isinstance(result := model._fitted, OneRun):
        return _one_run(model, result, problem)
    fits = [_one_run(model, one, problem) | {"pooled": _pooled(one.posterior)} for one in result.runs.values()]
    return {
        "problem": problem(result.variety, result.first.coefficients),
        "options": fits[0]["options"],
        "runs": {
            "labels": list(map(label_of, result.runs)),
            "fits": fits,
            "noise": result.noise,
            "freedom": result.freedom,
        },
    }


def _optional(value: Any, what: str, length: int) -> Array | None:
    return None if value is None else shaped(value, what, length)


def read_problem(fields: Fields | Variety) -> Variety:
    """A pickle holds each variety as itself, so that runs and the estimator go on sharing one."""
    if isinstance(fields, Variety):
        return fields
    if unknown := [name for name in fields["rules"] if name not in Rules._fields]:
        raise NewerRules(f"it was fitted under the rule {unknown[0]!r}, which this pilr lacks; upgrade pilr")
    statement = Statement(fields["equation"], fields["basis"], fields["trials"], tuple(fields["conditions"]))
    return Variety._under(statement, Rules.only(*fields["rules"]), fields["rows"])


def _read_points(stored: Fields, variety: Variety, count: int) -> dict[str, Array]:
    return variety.basis.read({axis: shaped(x, "its observations", count) for axis, x in stored.items()})


def _read_quantity(fields: Fields, variety: Variety, column: Column, values: Array, summary: Summary) -> Measurement:
    what = "its observations"
    system = variety.system
    points = _read_points(fields["points"], variety, len(values))
    weights = shaped(fields["weights"], what, len(values))
    noise: Gaussian | Adaptive = Gaussian(weights)
    if kind := ADAPTIVE.get(column.noise):
        noise = kind(weights, values, places_of(system, points))
        for name in kind.STATE:
            setattr(noise, name, shaped(fields["working"][name], what, *np.shape(getattr(noise, name)))[()])
    field = field_of(system, column.quantity)
    quantity = column.quantity if field is None else None
    one = Measurement(term_of(system, column.quantity, points), values, noise, summary, field, None, quantity)
    return one._replace(witness=(points, one))


def _unevenness(fields: Fields) -> float:
    """That of the weights which a file holds. Of compressed readings those are a sample."""
    factors = (fields if fields["weights"] is not None else fields.get("sample") or fields)["weights"]
    return 0.0 if factors is None else unevenness_of(shaped(factors, "its observations", None) ** 2)


def _read_measurement(fields: Fields, variety: Variety, column: Column) -> Measurement:
    what = "its observations"
    values = shaped(fields["values"], what, None)
    summary = Summary(
        _checks.count(fields["count"], f"the number of {what}", least=min(len(values), 1)),
        _checks.number(fields["mean"], f"the mean of {what}"),
        _checks.number(fields["spread"], f"the spread of {what}", 0),
        _checks.number(fields["share"], f"the weight of {what}", 0),
        _checks.number(fields["unevenness"], f"the weight of {what}")
        if "unevenness" in fields
        else _unevenness(fields),
    )
    if "points" in fields:
        return _read_quantity(fields, variety, column, values, summary)
    matrix = fields["matrix"] if sp.issparse(fields["matrix"]) else _checks.real_array(fields["matrix"], what)
    field = _checks.count(fields["field"], f"the field of {what}", least=0)
    if matrix.shape != (len(values), variety.basis.size) or field >= len(variety.fields):
        raise ValueError(f"{what} do not match its variety")
    noise = Gaussian(_optional(fields["weights"], what, len(values)))
    whole = Measurement(FieldRows(matrix, field, len(variety.fields)), values, noise, summary, field)
    if (sample := fields.get("sample")) is None:
        return whole
    values = shaped(sample["values"], what, None)
    points = _read_points(sample["points"], variety, len(values))
    noise = Gaussian(_optional(sample["weights"], what, len(values)))
    term = PointValues(variety.basis, points, field, len(variety.fields))
    return whole._replace(witness=(points, Measurement(term, values, noise, summary, field)))


def _read_estimate(fields: Fields, variety: Variety) -> Estimate:
    what = "its coefficients"
    unknowns = variety.system.unknowns.size
    return Estimate(
        shaped(fields["coefficients"], what, variety.n_coefficients),
        shaped(fields["unknowns"], what, unknowns),
        shaped(fields["unknowns_penalty"], what, None, unknowns),
    )


def _read_report(fields: Fields) -> Report:
    return Report(
        route=str(fields["route"]),
        passed_over={str(item["route"]): str(item["reason"]) for item in fields["passed_over"]},
        outcome=str(fields["outcome"]),
        steps=_checks.count(fields["steps"], "its number of steps", least=0),
        stages={str(s["name"]): Stage(float(s["seconds"]), list(map(str, s["routes"]))) for s in fields["stages"]},
        **{name: list(map(str, fields[name])) for name in ("starts", "notes", "warnings")},
    )


def rebuild(fields: Fields) -> PILR:
    """The model that `describe` gave these fields for. They come from a file, so each is checked."""
    model = PILR(read_problem(fields["problem"]), **fields["options"])
    account = fields["runs"]["fits"][0] if "runs" in fields else fields
    if "posterior" in fields:
        result, family, converged = _read_in_free_values(fields, model), "reduced", fields["converged"]
    else:
        result = _read_runs(fields["runs"], model) if "runs" in fields else _read_run(fields, model.variety, model)
        family, converged = str(account["fit"]["solver"]), account["fit"]["converged"]
    names = list(map(str, account.get("feature_names", ())))
    model._adopt(result, family, bool(converged), _read_report(account["report"]), account["cv_results"], names)
    if selection := account.get("selection"):
        model.terms_ = {str(name): float(odds) for name, odds in selection["odds"].items()}
        model.rivals_ = [(list(map(str, one["terms"])), float(one["odds"])) for one in selection["rivals"]]
    return model


def _read_measurements(stored: list[Fields], variety: Variety, columns: list[Column]) -> list[Measurement]:
    measurements = [
        _read_measurement(one, variety, column)._replace(
            known=_checks.number(one.get("known_std", 0), "its noise", 0),
            rest=_checks.number(one.get("within_bins", 0), "its noise", 0),
        )
        for one, column in zip(stored, columns, strict=True)
    ]
    if not any(m.summary.n and m.summary.share for m in measurements):
        raise ValueError("it holds no observations")
    return measurements


def _read_in_free_values(fields: Fields, model: PILR) -> OneRun | SeveralRuns:
    stated, fits = model.variety, fields["fits"]
    columns = columns_of(stated.system, model.observe, model.noise)
    labels = fields["labels"] and list(map(codec.label, fields["labels"]))
    if len(fits) != (len(labels) if labels else 1):
        raise ValueError("its runs do not match their labels")
    varieties = [stated if fit["problem"] is None else read_problem(fit["problem"]) for fit in fits]
    runs = [
        Run(variety.system, _read_measurements(fit["measurements"], variety, columns), slots)
        for variety, fit, slots in zip(
            varieties, fits, slots_of(shared_entries(stated)[stated.system.unknowns.is_number], len(fits))
        )
    ]
    solutions = [shaped(fit["coefficients"], "its coefficients", stated.n_coefficients) for fit in fits]
    joint = gaussian.rebuild(fields["posterior"], runs, solutions, stated.system.unknowns)
    return result_of(stated, columns, joint, labels, varieties, solutions)


def _read_runs(fields: Fields, model: PILR) -> SeveralRuns:
    what = "its errors"
    size = model.variety.system.unknowns.size
    runs = {}
    for label, fit in zip(map(codec.label, fields["labels"]), fields["fits"], strict=True):
        runs[label] = _read_run(fit, read_problem(fit["problem"]), model)
        pooled = fit["pooled"]
        is_lost = shaped(pooled["undetermined"], what, size).astype(bool)
        null = shaped(pooled["null"], what, size, None) if "null" in pooled else None
        posterior = runs[label].posterior
        assert isinstance(posterior, FullPosterior)
        posterior.pool(float(pooled["variance"]), shaped(pooled["root"], what, size, None), is_lost, null)
    if not runs:
        raise ValueError("it holds no runs")
    noise = _checks.real_array(fields["noise"], "its noise", allow_nan=True)
    return SeveralRuns(model.variety, runs, noise, _checks.number(fields["freedom"], "its freedom", 0))


def _read_run(fields: Fields, variety: Variety, model: PILR) -> OneRun:
    columns = columns_of(variety.system, model.observe, model.noise)
    measurements = _read_measurements(fields["measurements"], variety, columns)
    lengths = {
        "offset": variety.n_coefficients,
        "field_scales": len(variety.fields),
        "reading_scales": len(measurements),
        "trust": len(measurements),
    }
    arrays: Fields = {name: _optional(fields["units"][name], "its units", size) for name, size in lengths.items()}
    term_scales = _optional(fields["units"].get("term_scales"), "its units", len(variety.system.terms))
    units = Units(**arrays, term_scales=term_scales)
    if any(
        factors is not None and factors.min() <= 0
        for factors in (units.field_scales, units.reading_scales, units.trust, term_scales)
    ):
        raise ValueError("its units are not positive")
    units = units._replace(row_noise=_checks.number(fields["units"].get("row_noise", 0), "its noise", 0))
    fit = fields["fit"]
    hyper = Hyperparameters(
        _checks.number(fit["xi_with_radius"], "xi", 0),
        _checks.number(fit["nu"], "nu", 0, allow_inf=True),
        _checks.count(fit["smoothness"], "the order", 0),
        _optional(fit["term_weights"], "its weights", len(variety.system.terms)),
        bool(fit["marginal"]),
        _checks.number(fit.get("xi_of_errors", 0), "xi", 0),
    )
    objective = Objective(variety.system, measurements, units, _checks.choice(fit["solver_asked"], "solver", FAMILIES))
    if fit["modes"] is not None and not mode_counts(variety.system, hyper.nu < np.inf):
        raise ValueError("its modes do not match its variety")
    posterior = FullPosterior(
        objective.changed(modes=fit["modes"] and _checks.count(fit["modes"], "its modes")),
        hyper,
        _read_estimate(fit["estimate"], variety),
        fit["linearised_at"] and _read_estimate(fit["linearised_at"], variety),
    )
    return OneRun(variety, columns, posterior, _checks.number(fit["xi"], "xi", 0))
