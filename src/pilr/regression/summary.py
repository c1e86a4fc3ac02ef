"""The table that sums up a fit."""

import copy
import html
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.special

from pilr._types import Array
from pilr.inference import diagnosis
from pilr.inference.measurements import Column
from pilr.inference.posterior import Posterior
from pilr.inference.profile import quantile, residual_freedom
from pilr.inference.residuals import LEAST_READINGS, correlations
from pilr.inference.restating import witnessed
from pilr.linalg.matrices import reciprocal, row_norms
from pilr.regression.runs import RunModels
from pilr.report import UNRECORDED, Report

#: Correlations of at least this size are listed, and at most that many, the strongest first.
NOTABLE = 0.1
LISTED = 10
#: The titles of the sections take this many characters.
TITLE = 14
#: A value is shown to this many digits, or more if that takes it to the second digit of its error, up to that many.
DIGITS = 4
MOST_DIGITS = 15


@dataclass(repr=False)
class Summary:
    """What `PILR.summary` gives. Print it, or let a notebook display it.

    Attributes
    ----------
    names : list of str
        The Unknowns. An UnknownField is described in `sections`.
    estimate, std, low, high : array (unknowns,)
        The interval at the `level` is the estimate give or take Student's t times the error, cut at the bounds.
    correlation : array (unknowns, unknowns)
    sections : dict
        The lines below the table, by title.
    """

    names: list[str]
    estimate: Array
    std: Array
    low: Array
    high: Array
    level: float
    correlation: Array
    sections: dict[str, list[str]]

    def to_frame(self) -> Any:
        """A pandas DataFrame with a row for each Unknown, and the columns estimate, std, low and high."""
        try:
            import pandas as pd  # type: ignore[import-untyped]
        except ImportError as error:
            raise ImportError("to_frame needs pandas; install it, or read the summary's attributes") from error
        columns = {name: getattr(self, name) for name in ("estimate", "std", "low", "high")}
        return pd.DataFrame(columns, index=pd.Index(self.names, name="unknown"))

    def _table(self) -> list[list[str]]:
        rows = [["Unknown", "Estimate", "Std. error", f"{self.level:%}".rstrip("0%").rstrip(".") + "% from", "to"]]
        for name, value, std, low, high in zip(self.names, self.estimate, self.std, self.low, self.high):
            needed = math.ceil(math.log10(abs(value) / std)) + 2 if value and 0 < std < math.inf else 0
            shown = [f"{x:.{min(max(needed, DIGITS), MOST_DIGITS)}g}" for x in (value, low, high)]
            rows.append([name, shown[0], f"{std:#.2g}".rstrip("."), *shown[1:]])
        return rows if self.names else []

    def __repr__(self) -> str:
        table = self._table()
        widths = [max(map(len, column)) for column in zip(*table)]
        lines = ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in table]
        lines += [""] * bool(table)
        for title, section in self.sections.items():
            lines += [f"{'' if k else title:<{TITLE}}{line}" for k, line in enumerate(section)]
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        estimates = "".join(
            "<tr>" + "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in row) + "</tr>"
            for row, tag in zip(self._table(), itertools.chain(["th"], itertools.repeat("td")))
        )
        sections = "".join(
            f'<tr><th>{title}</th><td style="text-align: left">{"<br>".join(map(html.escape, lines))}</td></tr>'
            for title, lines in self.sections.items()
            if lines
        )
        return f"<table>{estimates}</table><table>{sections}</table>"


def names_of(posterior: Posterior) -> list[str]:
    """One for each entry of theta."""
    unknowns = posterior.objective.system.unknowns
    return [
        name if unknowns.is_number[k] else f"{name}[{k - part.start}]"
        for name, part in unknowns.slices.items()
        for k in range(part.start, part.stop)
    ]


def _pairs(names: Sequence[str], correlation: Array) -> list[str]:
    pairs = [pair for pair in itertools.combinations(range(len(names)), 2) if abs(correlation[pair]) >= NOTABLE]
    pairs.sort(key=lambda pair: -abs(correlation[pair]))
    lines = [f"{names[j]}, {names[k]}: {correlation[j, k]:+.3f}" for j, k in pairs[:LISTED]]
    lines += [f"and {len(pairs) - LISTED} weaker ones"] * (len(pairs) > LISTED)
    return lines or [f"none above {NOTABLE}"] * (len(names) > 1)


def _noises(posterior: Posterior, columns: Sequence[Column]) -> list[str]:
    return [
        f"{column.name}: {noise * one.noise.unit:.3g} ({column.noise}, {one.summary.n} readings)"
        for column, one, noise in zip(columns, posterior.objective.measurements, posterior.noise)
        if one.summary.n
    ]


def _residuals(posterior: Posterior, columns: Sequence[Column]) -> list[str]:
    objective = posterior.objective
    lines = []
    for column, one in zip(columns, objective.measurements):
        if found := correlations(objective.changed(measurements=[one]), posterior.estimate):
            size, score = found[0]
            lines.append(f"{column.name}: neighbours correlate by {size:+.2f}, which is {score:+.1f} standard errors")
        elif one.summary.n >= LEAST_READINGS and one.witness is None:
            lines.append(f"{column.name}: not checked, since the places of the readings were not saved")
        elif one.summary.n:
            lines.append(f"{column.name}: too few to check")
    return lines


def _grid(posterior: Posterior) -> list[str]:
    system = posterior.objective.system
    if not system.is_on_nodes:
        return []
    if math.sqrt(posterior.misfit) <= diagnosis.PRECISE * posterior.objective.size:
        return ["not checked, since the readings show no noise"]
    if not (shifts := diagnosis.scheme_shifts(posterior, system.basis.axes)):
        return ["not checked, since it has no scheme of higher order; see check_grid()"]
    name = max(shifts, key=shifts.__getitem__)
    return [f"the scheme's own error moves {name} most, by about {shifts[name]:.2g} standard errors"]


def summary_of(
    posterior: Posterior, columns: Sequence[Column], report: Report, converged: bool, is_plain: bool, level: float
) -> Summary:
    """`is_plain` tells that no norm took part."""
    height = quantile(posterior, level)
    unknowns = posterior.objective.system.unknowns
    chosen = unknowns.is_number
    names = list(itertools.compress(names_of(posterior), chosen))
    values = posterior.estimate.theta[chosen]
    root = posterior.theta_root[chosen]
    std = row_norms(root)
    unit = np.where(np.isinf(root), np.nan, root) * reciprocal(std)[:, None]
    correlation = unit @ unit.T
    half = height * std if height < math.inf else np.full(len(std), math.inf)
    low, high = np.clip([values - half, values + half], *unknowns.bounds[:, chosen])
    hyper = posterior.hyper
    method = "least squares" if is_plain else f"xi = {hyper.xi:.3g}, smoothness {hyper.order}"
    method += ", with the equation exact" if hyper.nu == math.inf else f", nu = {hyper.nu:.3g}"
    n, left = posterior.objective.n, residual_freedom(posterior)
    checked = copy.copy(posterior)
    checked.__dict__.update(posterior.__dict__, objective=witnessed(posterior.objective))
    sections = {
        "Functions": [
            f"{name}: {part.stop - part.start} coefficients; call params_[{name!r}] and params_std_[{name!r}]"
            for name, part in unknowns.slices.items()
            if not chosen[part.start]
        ],
        "Correlations": _pairs(names, correlation),
        "Noise": _noises(posterior, columns),
        "Freedom": [f"{n} readings, {n - left:.1f} degrees of freedom fitted, {left:.1f} left"],
        "Fit": [method + ("" if converged else "; NOT CONVERGED")],
        "Residuals": _residuals(checked, columns),
        "Grid": _grid(checked),
        "Warnings": report.warnings or [UNRECORDED if report.outcome == UNRECORDED else "none"],
    }
    return Summary(names, values, std, low, high, level, correlation, sections)


def summary_of_runs(runs: RunModels, columns: Sequence[Column], report: Report, level: float) -> Summary:
    """The checks are those of the first run."""
    first = runs.first
    own = summary_of(first._fitted, columns, report, first.converged_, not first.xi_, level)
    entries = [(place, *entry) for place, entry in enumerate(runs.entries()) if runs.specs.is_number[entry[2]]]
    places, names, labels, indices = map(list, zip(*entries)) if entries else ([], [], [], [])
    values = np.array([runs.models[label]._fitted.estimate.theta[k] for label, k in zip(labels, indices)])
    covariance = runs.covariance[np.ix_(places, places)]
    std = np.sqrt(covariance.diagonal())
    with np.errstate(invalid="ignore"):
        correlation = covariance / std / std[:, None]
    counts = np.sum(
        [[one.summary.n for one in model._fitted.objective.measurements] for model in runs.models.values()], 0
    )
    left = counts.sum() - runs.freedom
    half = std * scipy.special.stdtrit(left, (1 + level) / 2)
    low, high = np.clip([values - half, values + half], *runs.specs.bounds[:, indices])
    of_first = f", in the run {next(iter(runs.models))!r}"
    sections = own.sections | {
        "Correlations": _pairs(names, correlation),
        "Noise": [
            f"{column.name}: {noise:.3g} ({column.noise}, {count} readings)"
            for column, noise, count in zip(columns, runs.noise, counts)
            if count
        ],
        "Freedom": [
            f"{counts.sum()} readings in {len(runs.models)} runs, {runs.freedom:.1f} degrees of freedom fitted, "
            f"{left:.1f} left"
        ],
        **{title: [line + of_first for line in own.sections[title]] for title in ("Residuals", "Grid")},
    }
    return Summary(names, values, std, low, high, level, correlation, sections)
