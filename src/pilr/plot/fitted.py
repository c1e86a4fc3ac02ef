"""Pictures of a fit beside its data."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from pilr import _checks
from pilr._types import Array
from pilr.bases import Grid
from pilr.bases.points import Points
from pilr.equation import dates
from pilr.equation.perrun import label_of
from pilr.plot import canvas
from pilr.regression import PILR
from pilr.regression.labels import labels_by_row
from pilr.regression.reading import read

#: A curve has this many points, and an image that many a side.
CURVE = 400
IMAGE = 120
#: A slice shows the readings within this share of the axis's length.
NEAR = 0.02
#: An image marks at most so many readings, evenly picked, each of this size if they are few.
MARKED = 300
MARK = 18
#: `fits` draws at most this many panels, and `slices` that many by default.
MOST_PANELS = 24
SLICES = 4


class Picture(NamedTuple):
    """One quantity of one run, with the axes in `at` fixed."""

    model: PILR
    name: str
    at: dict[str, float]
    run: Any

    @property
    def spanned(self) -> tuple[str, ...]:
        return next(
            (getattr(one.quantity, "spanned", ()) for one in self.model._fitted.columns if one.name == self.name), ()
        )

    @property
    def free(self) -> list[str]:
        return [axis for axis in self.model.variety.basis.axes if axis not in (*self.at, *self.spanned)]

    def surface(self, count: int, with_std: bool = True) -> tuple[dict[str, Array], Array]:
        """The coordinates of the free axes; and there the mean and the standard deviation, with NaN outside a mask."""
        basis = self.model.variety.basis
        lines = {axis: canvas.line(basis, axis, count) for axis in self.free}
        for column in self.model._fitted.columns:
            if column.name == self.name and (window := getattr(column.quantity, "window", None)):
                axis = column.quantity.over[0]  # type: ignore[union-attr]
                if axis in lines and not basis.wraps(axis):
                    lines[axis] = lines[axis][lines[axis] >= basis.domain[axis][0] + window]
        mesh = dict(zip(lines, np.meshgrid(*lines.values(), indexing="ij")))
        inside = np.ones([len(x) for x in lines.values()], bool)
        mesh |= {axis: np.full(inside.shape, x) for axis, x in self.at.items()}
        if isinstance(basis, Grid) and basis.mask is not None and not self.spanned:
            inside = basis.keeps(mesh)
        out = np.full((2, *inside.shape), np.nan)
        points = {axis: x[inside] for axis, x in mesh.items()}
        out[: 1 + with_std, inside] = self.model.predict(points, with_std, quantity=self.name, runs=self.run)
        return lines, out

    def data(self, X: Any, y: Any, runs: Any) -> tuple[Points, Array]:
        """The readings that belong in it."""
        model = self.model
        names = [column.name for column in model._fitted.columns]
        if X is None or self.name not in names:
            return {axis: np.empty(0) for axis in self.free}, np.empty(0)
        readings = read(
            model.variety, X, y, None, [column._replace(noise="gaussian") for column in model._fitted.columns]
        )
        values = readings.columns[names.index(self.name)]
        kept = ~np.isnan(values)
        if runs is not None:
            kept &= np.array([label == label_of(self.run) for label in labels_by_row(runs, len(values))])
        for axis, x in self.at.items():
            kept &= np.abs(readings.points[axis] - x) <= NEAR * np.ptp(model.variety.basis.domain[axis])
        return {axis: readings.points[axis][kept] for axis in self.free}, values[kept]


def _picture(model: PILR, name: str | None, at: Mapping[str, Any] | None, run: Any) -> Picture:
    basis = model.variety.basis
    fixed = {}
    for axis, x in (at or {}).items():
        origin = basis.origin_of(_checks.choice(axis, "an axis of `at`", basis.axes))
        fixed[axis] = float(dates.coordinates([x], "at", axis, origin)[0])
    picture = Picture(model, name or model._fitted.columns[0].name, fixed, run)
    if len(free := picture.free) not in (1, 2):
        raise ValueError(
            f"a picture has one or two axes, and {len(free)} are free; fix some with at={{{basis.axes[0]!r}: ...}}"
        )
    return picture


def _image(
    ax: Any, picture: Picture, lines: dict[str, Array], mean: Array, data: tuple[Points, Array], **colours: Any
) -> Any:
    basis = picture.model.variety.basis
    image = ax.pcolormesh(
        *(canvas.shown(basis, axis, x) for axis, x in lines.items()), mean.T, shading="gouraud", **colours
    )
    some = slice(None, None, len(data[1]) // MARKED + 1)
    size = MARK * min(canvas.FEW / 2 / max(len(data[1][some]), 1), 1) ** 0.5
    places = (canvas.shown(basis, axis, x[some]) for axis, x in data[0].items())
    ax.scatter(
        *places, c=data[1][some], s=size, norm=image.norm, edgecolors="black", linewidths=size / MARK / 2, zorder=3
    )
    for axis, side in zip(lines, "xy"):
        canvas.label(ax, basis, axis, side)
    canvas.keep_aspect(ax, basis, lines, picture.model.variety.system.layout.time)
    return image


def fit(
    model: PILR,
    X: Any = None,
    y: Any = None,
    ax: Any = None,
    field: str | None = None,
    at: Mapping[str, Any] | None = None,
    label: str = "fit",
    *,
    quantity: str | None = None,
    run: Any = None,
    runs: Any = None,
) -> Any:
    """A fit with its data. Along one axis it has a 95% band; over two, contours of the band's half-width.

    It shows the first column of y, or else a `field` or any `quantity` that `predict` takes. `at` fixes the other axes,
    as in `at={"t": 0.5}`, and the data within 2% of that slice are shown. `run` picks a run, and `runs` labels the
    rows of X.
    """
    if field is not None:
        _checks.choice(field, "field", model.variety.fields)
    picture = _picture(model, quantity or field, at, run)
    if run is not None and X is not None and runs is None:
        raise ValueError(f"give runs=, the label of each row of X, to show the readings of the run {run!r}")
    basis = model.variety.basis
    lines, (mean, std) = picture.surface(CURVE if len(picture.free) == 1 else IMAGE)
    places, values = data = picture.data(X, y, runs)
    ax = canvas.one_axes(ax)
    if len(lines) == 1:
        (axis,) = lines
        canvas.band(ax, canvas.shown(basis, axis, lines[axis]), mean, std, label)
        if len(values):
            ax.plot(canvas.shown(basis, axis, places[axis]), values, label="data", **canvas.marks(len(values)))
        canvas.label(ax, basis, axis)
        ax.set(ylabel=picture.name)
        ax.legend()
        return ax
    if np.isfinite(std).any():
        where = (canvas.shown(basis, axis, x) for axis, x in lines.items())
        contours = ax.contour(*where, canvas.BAND * std.T, levels=4, colors="white", linewidths=0.5, zorder=2)
        ax.clabel(contours, fmt="±%.2g", fontsize=8)
    ax.figure.colorbar(_image(ax, picture, lines, mean, data), ax=ax, label=picture.name)
    return ax


def fits(
    model: PILR, X: Any = None, y: Any = None, runs: Any = None, at: Mapping[str, Any] | None = None, axes: Any = None
) -> Array:
    """A panel as in `fit` for each column of y, and with runs, for each of the first runs; 24 panels at most."""
    names = [column.name for column in model._fitted.columns]
    labels = getattr(model, "runs_", [None])[: max(MOST_PANELS // len(names), 1)]
    shown = [(run, name) for run in labels for name in names]
    axes = canvas.panels(axes, len(shown))
    for ax, (run, name) in zip(axes, shown):
        fit(model, X, y, ax, at=at, quantity=name, run=run, runs=runs)
        ax.set_title("" if run is None else f"run {run}")
        if ax is not axes[0] and ax.get_legend():
            ax.get_legend().remove()
    return axes


def slices(
    model: PILR,
    X: Any = None,
    y: Any = None,
    at: Sequence[Any] | None = None,
    quantity: str | None = None,
    axes: Any = None,
    *,
    run: Any = None,
    runs: Any = None,
) -> Array:
    """A field in the plane at several times, on one scale of colours. `at` lists the times; by default four."""
    basis = model.variety.basis
    if len(basis.axes) != 3:
        raise ValueError(f"slices needs time and two more axes, and the basis has {', '.join(basis.axes)}; use fit")
    time = basis.axes[model.variety.system.layout.time or 0]
    times = canvas.line(basis, time, SLICES) if at is None else at
    pictures = [_picture(model, quantity, {time: t}, run) for t in times]
    surfaces = [picture.surface(IMAGE, with_std=False) for picture in pictures]
    means = [values[0] for _, values in surfaces]
    axes = canvas.panels(axes, len(pictures))
    for ax, picture, (lines, _), mean in zip(axes, pictures, surfaces, means):
        image = _image(ax, picture, lines, mean, picture.data(X, y, runs), vmin=np.nanmin(means), vmax=np.nanmax(means))
        t = picture.at[time]
        ax.set_title(
            f"{time} = {f'{t:.3g}' if basis.origin_of(time) is None else dates.shown(t, basis.origin_of(time))}"
        )
    axes[0].figure.colorbar(image, ax=list(axes), label=pictures[0].name)
    return axes
