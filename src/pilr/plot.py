"""Pictures of fits, ranks and errors. Each function draws on the matplotlib axes `ax`, or new ones, and returns
them."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from pilr import _checks, linalg
from pilr._types import Array
from pilr.bases import Grid
from pilr.linalg.matrices import checked, dense
from pilr.regression import PILR
from pilr.regression.reading import read_targets
from pilr.variety import Variety


def _axes(ax: Any) -> Any:
    if ax is not None:
        return ax
    try:
        from matplotlib import pyplot
    except ImportError:
        raise ImportError("pilr.plot needs matplotlib; install pilr[plot]") from None
    return pyplot.subplots(layout="constrained")[1]


def _surface(model: PILR, lines: Mapping[str, Array], field: int) -> tuple[Array, Array]:
    """The mean and the standard deviation on a tensor grid, with NaN outside a mask."""
    basis = model.variety.basis
    mesh = np.meshgrid(*(lines[axis] for axis in basis.axes), indexing="ij")
    inside = np.ones(mesh[0].shape, bool)
    if isinstance(basis, Grid) and basis.mask is not None:
        inside = basis.mask[
            tuple(np.rint(a.position(x)).astype(int) % a.size for a, x in zip(basis.axis.values(), mesh))
        ]
    out = np.full((2, *inside.shape), np.nan)
    found = model.predict(np.column_stack([x[inside] for x in mesh]), return_std=True)
    out[:, inside] = np.reshape(found, (2, inside.sum(), -1))[:, :, field]
    return out[0].squeeze(), out[1].squeeze()


def fit(
    model: PILR,
    X: Any = None,
    y: Any = None,
    ax: Any = None,
    field: str | None = None,
    at: Mapping[str, float] | None = None,
    label: str = "fit",
) -> Any:
    """A fitted field with its data. Along one axis it has a 95% band; over two, contours of the band's half-width.

    `at` fixes the other axes, as in `at={"t": 0.5}`, and the data within 2% of that slice are shown.
    """
    basis = model.variety.basis
    fields = model.variety.fields
    at = dict(at or {})
    k = fields.index(_checks.choice(field or fields[0], "field", fields))
    fixed = [_checks.choice(axis, "an axis of `at`", basis.axes) for axis in at]
    free = [axis for axis in basis.axes if axis not in fixed]
    if len(free) not in (1, 2):
        raise ValueError(
            f"a picture has one or two axes, and {len(free)} are free; fix some with at={{{basis.axes[0]!r}: ...}}"
        )
    lines = {axis: np.linspace(*basis.domain[axis], 400 if len(free) == 1 else 120) for axis in free}
    mean, std = _surface(model, lines | {axis: np.array([x]) for axis, x in at.items()}, k)
    places = [np.empty(0)] * len(free)
    values = np.empty(0)
    if X is not None:
        points = basis.read(X)
        values = read_targets(y, fields, len(points[free[0]]))[k]
        shown = ~np.isnan(values)
        for axis, x in at.items():
            shown &= np.abs(points[axis] - x) <= 0.02 * np.ptp(basis.domain[axis])
        places = [points[axis][shown] for axis in free]
        values = values[shown]
    ax = _axes(ax)
    if len(free) == 1:
        (line,) = ax.plot(lines[free[0]], mean, label=label)
        ax.fill_between(
            lines[free[0]], mean - 1.96 * std, mean + 1.96 * std, color=line.get_color(), alpha=0.25, linewidth=0
        )
        if len(values):
            ax.plot(*places, values, "k.", label="data")
        ax.set(xlabel=free[0], ylabel=fields[k])
        ax.legend()
        return ax
    image = ax.pcolormesh(*lines.values(), mean.T, shading="gouraud")
    if np.isfinite(std).any():
        contours = ax.contour(*lines.values(), 1.96 * std.T, levels=4, colors="white", linewidths=0.7)
        ax.clabel(contours, fmt="±%.2g", fontsize=8)
    ax.scatter(*places, c=values, s=18, norm=image.norm, edgecolors="black", linewidths=0.5)
    ax.figure.colorbar(image, ax=ax, label=fields[k])
    ax.set(xlabel=free[0], ylabel=free[1])
    return ax


def singular_values(subject: Any, ax: Any = None, around: int = 20) -> Any:
    """The singular values of a matrix, or of a variety's scaled Jacobian, within `around` places of the rank's cut."""
    if isinstance(subject, Variety):
        values = subject.singular_values()
        tolerance = subject.dimension().tolerance or values[0] * subject.n_coefficients * np.finfo(float).eps
    else:
        values = np.linalg.svdvals(dense(checked(subject, "the matrix")))
        tolerance = linalg.rank(subject).tolerance
    rank = int(np.count_nonzero(values > tolerance))
    ax = _axes(ax)
    tolerance = tolerance or 1e-300
    # A logarithmic scale cannot show exact zeros, so they sit at a floor.
    floored = np.maximum(values, 1e-6 * tolerance)
    for part, marker, label in (
        (range(max(rank - around, 0), rank), "o", "counted"),
        (range(rank, min(rank + around, len(values))), "x", "not counted"),
    ):
        if part:
            ax.semilogy(np.add(part, 1), floored[part], marker, label=label)
    ax.axhline(tolerance, color="gray", linestyle="--", label="tolerance")
    ax.xaxis.get_major_locator().set_params(integer=True)
    ax.set(xlabel="index", ylabel="singular value", title=f"rank {rank}")
    ax.legend()
    return ax


def errors(x: Any, series: Mapping[str, Any], xlabel: str = "d", ax: Any = None) -> Any:
    """Error against d, n or d_V. Each series has shape (len(x),), or (len(x), repeats) for a mean and its range."""
    x = _checks.real_array(x, "x")
    ax = _axes(ax)
    for label, values in series.items():
        values = _checks.real_array(values, label)
        if values.ndim not in (1, 2) or len(values) != len(x):
            raise ValueError(
                f"{label!r} has shape {values.shape}; give it one row for each of the {len(x)} values of x"
            )
        values = values.reshape(len(x), -1)
        (line,) = ax.plot(x, values.mean(axis=1), "o-", label=label, markersize=4)
        ax.fill_between(x, values.min(axis=1), values.max(axis=1), color=line.get_color(), alpha=0.15, linewidth=0)
    ax.set(
        xlabel=xlabel,
        ylabel="mean squared error",
        yscale="log",
        xscale="log" if x.max() > 20 * x.min() > 0 else "linear",
    )
    if len(x) <= 6:
        ax.set_xticks(x, [f"{value:g}" for value in x])
    ax.legend()
    return ax
