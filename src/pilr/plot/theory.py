"""Pictures of ranks, and of errors against size."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from pilr import _checks, linalg
from pilr.linalg.matrices import checked, dense
from pilr.plot.canvas import one_axes
from pilr.variety import Variety


def singular_values(subject: Any, ax: Any = None, around: int = 20) -> Any:
    """The singular values of a matrix, or of a variety's scaled Jacobian, within `around` places of the rank's cut."""
    if isinstance(subject, Variety):
        values = subject.singular_values()
        tolerance = subject.dimension().tolerance or values[0] * subject.n_coefficients * np.finfo(float).eps
    else:
        values = np.linalg.svdvals(dense(checked(subject, "the matrix")))
        tolerance = linalg.rank(subject).tolerance
    rank = int(np.count_nonzero(values > tolerance))
    ax = one_axes(ax)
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


def errors(x: Any, series: Mapping[str, Any], xlabel: str = "d", ax: Any = None, band: str = "range") -> Any:
    """Error against d, n or d_V. Each series has shape (len(x),), or (len(x), repeats) for a mean and a band.

    The band is the "range" of the repeats, or with "std" one standard deviation either way, cut at that range so that
    a logarithmic axis can show it.
    """
    _checks.choice(band, "band", ("range", "std"))
    x = _checks.real_array(x, "x")
    ax = one_axes(ax)
    for label, values in series.items():
        values = _checks.real_array(values, label)
        if values.ndim not in (1, 2) or len(values) != len(x):
            raise ValueError(
                f"{label!r} has shape {values.shape}; give it one row for each of the {len(x)} values of x"
            )
        values = values.reshape(len(x), -1)
        mean, low, high = values.mean(axis=1), values.min(axis=1), values.max(axis=1)
        if band == "std" and values.shape[1] > 1:
            deviation = values.std(axis=1, ddof=1)
            low, high = np.maximum(low, mean - deviation), np.minimum(high, mean + deviation)
        (line,) = ax.plot(x, mean, "o-", label=label, markersize=4)
        ax.fill_between(x, low, high, color=line.get_color(), alpha=0.15, linewidth=0)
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
