"""The table that sums up a fit."""

import copy
import html
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pilr._types import Array
from pilr.inference.data.measurements import Column
from pilr.inference.fullspace.posterior import FullPosterior
from pilr.inference.residuals import LEAST_READINGS, correlations
from pilr.inference.restating import witnessed
from pilr.inference.uncertainty.free import FreePosterior
from pilr.inference.uncertainty.posterior import PRECISE, Posterior
from pilr.inference.uncertainty.profile import quantile
from pilr.regression.results import OneRun, Result, SeveralRuns, errors_of, freedom_left, freedom_of_noise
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
    at_bound : list of str
        The Unknowns that ended on a bound, which their standard errors ignore.
    """

    names: list[str]
    estimate: Array
    std: Array
    low: Array
    high: Array
    level: float
    correlation: Array
    sections: dict[str, list[str]]
    at_bound: Sequence[str] = ()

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
        if self.at_bound:
            rows = [[*row, "at its bound" * (k > 0 and row[0] in self.at_bound)] for k, row in enumerate(rows)]
        return rows if self.names else []

    def __repr__(self) -> str:
        table = self._table()
        widths = [max(map(len, column)) for column in zip(*table)]
        lines = ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip() for row in table]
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


def _pairs(names: Sequence[str], correlation: Array) -> list[str]:
    pairs = [pair for pair in itertools.combinations(range(len(names)), 2) if abs(correlation[pair]) >= NOTABLE]
    pairs.sort(key=lambda pair: -abs(correlation[pair]))
    lines = [f"{names[j]}, {names[k]}: {correlation[j, k]:+.3f}" for j, k in pairs[:LISTED]]
    lines += [f"and {len(pairs) - LISTED} weaker ones"] * (len(pairs) > LISTED)
    return lines or [f"none above {NOTABLE}"] * (len(names) > 1)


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
    if math.sqrt(posterior.misfit) <= PRECISE * posterior.objective.size:
        return ["not checked, since the readings show no noise"]
    if not (shifts := posterior.scheme_shifts(system.basis.axes)):
        return ["not checked, since no more accurate scheme could be solved; see check_grid()"]
    name = max(shifts, key=shifts.__getitem__)
    return [f"the scheme's own error moves {name} most, by about {shifts[name]:.2g} standard errors"]


def _method(run: OneRun) -> tuple[str, list[str]]:
    """In words, and a line for each prior."""
    posterior = run.posterior
    if isinstance(posterior, FreePosterior):
        prior = posterior.joint.prior
        lines = [f"{name}: {one!r}" for name, one in posterior.joint.priors.items()]
        return (f"{prior.size} modes" if prior.size else "least squares") + ", with the equation exact", lines
    assert isinstance(posterior, FullPosterior)
    hyper = posterior.hyper
    method = f"xi = {hyper.xi:.3g}, smoothness {hyper.order}" if run.xi else "least squares"
    return method + (", with the equation exact" if hyper.nu == math.inf else f", nu = {hyper.nu:.3g}"), []


def summary_of(result: Result, report: Report, converged: bool, level: float) -> Summary:
    """Of several runs, the residuals and the grid are those of the first."""
    specs, first = result.specs, result.first
    left = freedom_left(result)
    height = quantile(freedom_of_noise(result), level)
    entries = list(result.entries(specs.numbers.specs))
    names = [name for name, _, _ in entries]
    values = np.array([one.theta[k] for _, one, k in entries])
    std, correlation = errors_of(entries), result.correlation(entries)
    half = height * std if height < math.inf else np.full(len(std), math.inf)
    low, high = np.clip([values - half, values + half], *specs.bounds[:, [k for _, _, k in entries]])
    method, priors = _method(first)
    checked = copy.copy(first.posterior)
    checked.__dict__.update(first.posterior.__dict__, objective=witnessed(checked.objective))
    labels = list(result.runs) if isinstance(result, SeveralRuns) else []
    in_runs, of_first = (f" in {len(labels)} runs", f", in the run {labels[0]!r}") if labels else ("", "")
    sections = {
        "Functions": [
            f"{name}: {part.stop - part.start} coefficients; call params_[{name!r}] and params_std_[{name!r}]"
            for name, part in specs.slices.items()
            if not specs.is_number[part.start]
        ],
        "Correlations": _pairs(names, correlation),
        "Noise": [
            f"{column.name}: {noise:.3g} ({'as stated' if column.std else column.noise}, {count} readings)"
            for column, noise, count in zip(result.columns, result.noise, result.counts)
            if count
        ],
        "Freedom": [
            f"{sum(result.counts)} readings{in_runs}, {result.freedom:.1f} degrees of freedom fitted, {left:.1f} left"
        ],
        "Fit": [method + ("" if converged else "; NOT CONVERGED")],
        **({"Prior": priors} if priors else {}),
        "Residuals": [line + of_first for line in _residuals(checked, result.columns)],
        "Grid": [line + of_first for line in _grid(checked)],
        "Warnings": report.warnings or [UNRECORDED if report.outcome == UNRECORDED else "none"],
    }
    at_bound = [name for name, one, k in entries if specs.is_at_bound(one.theta)[k]]
    return Summary(names, values, std, low, high, level, correlation, sections, at_bound)
