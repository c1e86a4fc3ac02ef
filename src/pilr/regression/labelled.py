"""Readings and points from xarray, and a fit as a Dataset. xarray is imported only for the latter."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from pilr import _checks, _tables
from pilr._types import Array
from pilr.bases import Axis, Basis, Grid
from pilr.discrete.inputs.labelled import coordinates_of
from pilr.regression.results import Result, SeveralRuns, params_of, runs_of

#: The dimension of the runs.
RUN = "run"


class Flattened(NamedTuple):
    """A row for each entry of the `template`, a DataArray, with its coordinates as a table and the label of its run."""

    template: Any
    X: dict[str, Any]
    runs: Any

    @classmethod
    def of(cls, source: Any, template: Any, basis: Basis, runs: Any) -> "Flattened":
        """The `source` has the coordinates. `runs` may name one of them."""
        known = {**dict.fromkeys(source.dims), **source.coords, **getattr(source, "data_vars", {})}
        runs = RUN if runs is None and RUN in known else runs
        runs = source[runs] if isinstance(runs, str) and runs in known else runs
        own, X = cls(template, {}, None), {}
        spanned = set(getattr(runs, "dims", ()))
        for name in (name for name in known if _tables.name_of(name) in basis.axes):
            index = coordinates_of(source, name, basis, "the array") if name in source.dims else source[name].to_numpy()
            places = source[name].copy(data=np.arange(source[name].size).reshape(source[name].shape))
            X[name] = (index if name in source.dims else index.ravel())[own.rows(places)]
            spanned.update(places.dims)
        if others := [dim for dim in template.dims if dim not in spanned and template.sizes[dim] > 1]:
            raise ValueError(
                f"the dimension {others[0]!r} is none of the axes ({', '.join(basis.axes)}); rename it, give it their "
                f"coordinates, or pass runs={others[0]!r}"
            )
        return cls(template, X, own.rows(runs))

    def rows(self, value: Any) -> Any:
        """A DataArray as a column. Anything else is left to its reader."""
        if not _tables.is_labelled(value):
            return value
        if others := [dim for dim in value.dims if dim not in self.template.dims]:
            raise ValueError(f"{value.name or 'a DataArray'} has the dimension {others[0]!r}, which the readings lack")
        if any(not index.equals(self.template.indexes.get(dim, index)) for dim, index in value.indexes.items()):
            raise ValueError(f"{value.name or 'a DataArray'} has other coordinates than the readings; use reindex_like")
        return value.variable.set_dims(dict(self.template.sizes)).to_numpy().ravel()

    def shaped(self, values: Any, names: Sequence[str]) -> Any:
        """Predictions, or a pair of them, as a DataArray; those of several columns as a Dataset."""
        if isinstance(values, tuple):
            return tuple(self.shaped(one, names) for one in values)
        like = type(self.template)(self.template.variable.data, self.template.coords, self.template.dims)
        columns = values.reshape(*like.shape, -1)
        arrays = {name: like.copy(data=columns[..., k]).rename(name) for k, name in enumerate(names)}
        return arrays[names[0]] if len(names) == 1 else like.coords.to_dataset().assign(arrays)


def _template(source: Any, arrays: Sequence[Any], dims: Sequence[Any] = ()) -> Any:
    """A DataArray over the dimensions of all these, and those."""
    sizes = {dim: source.sizes[dim] for dim in [*(dim for one in arrays for dim in one.dims), *dims]}
    coords = {name: one for name, one in source.coords.items() if sizes.keys() >= set(one.dims)}
    kind = type(source[next(iter(source.dims))])
    return kind(np.broadcast_to(0.0, tuple(sizes.values())), coords, tuple(sizes))


def _names_an_axis(value: Any, basis: Basis) -> bool:
    return _tables.is_labelled(value) and any(
        _tables.name_of(one) in basis.axes for one in [*value.dims, *value.coords]
    )


def readings(basis: Basis, names: Sequence[str], X: Any, y: Any, weights: Any, runs: Any) -> tuple[Any, Any, Any, Any]:
    """The last four as tables and columns, if an array of xarray holds readings of these names with their places."""
    source = X if y is None else y
    is_alone = X is None or y is None
    if not (_tables.is_labelled(source) if is_alone else _names_an_axis(X, basis) and _names_an_axis(y, basis)):
        return X, y, weights, runs
    variables = dict(source.data_vars) if hasattr(source, "data_vars") else {source.name: source}
    wanted = {name: one for name, one in variables.items() if _tables.name_of(name) in names}
    if not wanted and len(variables) == len(names) == 1:
        wanted = dict(zip(names, variables.values()))
    if not (wanted and source.dims):
        raise ValueError(
            f"the array holds {', '.join(map(repr, variables)) or 'nothing'} along {tuple(source.dims)}; name its "
            f"readings after {', '.join(names)}, and its dimensions after the axes"
        )
    flat = Flattened.of(source, _template(source, list(wanted.values())), basis, runs)
    columns = {name: flat.rows(one) for name, one in wanted.items()}
    return flat.X, flat.X | columns if len(names) > 1 else next(iter(columns.values())), flat.rows(weights), flat.runs


def points(basis: Basis, X: Any, runs: Any) -> Flattened | None:
    """Those of an array of xarray whose coordinates name the axes."""
    if not (_names_an_axis(X, basis) and X.dims):
        return None
    return Flattened.of(X, _template(X, [], list(X.dims)), basis, runs)


def _index(axis: Axis, pandas: Any) -> Any:
    if axis.origin is None:
        return axis.nodes
    return pandas.Timestamp(axis.origin) + pandas.to_timedelta(axis.nodes, unit="s").round("us")


def dataset(result: Result) -> Any:
    """Masked nodes are NaN."""
    grid, runs = result.variety.basis, runs_of(result)
    if not isinstance(grid, Grid):
        raise ValueError(f"to_xarray needs a Grid, and the basis is {grid!r}; give predict a DataArray of the places")
    try:
        import pandas  # type: ignore[import-untyped]
        import xarray
    except ImportError as error:
        raise ImportError("to_xarray needs xarray; install it, or use variety_.unpack(coef_)") from error
    needed = 4 * 8.0 * len(runs) * result.variety.n_coefficients
    _checks.require_memory(needed, "The Dataset", "use predict on a part of the grid")
    coords = {name: _index(axis, pandas) for name, axis in grid.axis.items()}
    outer = (RUN,) if isinstance(result, SeveralRuns) else ()
    if isinstance(result, SeveralRuns):
        coords[RUN] = pandas.Index(list(result.runs), tupleize_cols=False)
    variables: dict[str, tuple[tuple[str, ...], Array]] = {}
    values, stds = (
        grid.unflatten(np.reshape(one, (*[-1] * len(outer), len(result.variety.fields), grid.size)))
        for one in (result.coefficients, [run.posterior.coefficients_std() for run in runs])
    )
    for k, field in enumerate(result.variety.fields):
        for name, array in ((field, values), (f"{field}_std", stds)):
            variables[name] = ((*outer, *grid.axes), array.take(k, len(outer)))
    errors = result.gathered(lambda one: one.posterior.theta_std())
    for name, value in params_of(result).items():
        for key, own in ((name, value), (f"{name}_std", errors[name])):
            if isinstance(own, dict | float):
                variables[key] = (outer, np.array(list(own.values()))) if isinstance(own, dict) else ((), np.array(own))
            elif set(axes := own.basis.axes) <= set(grid.axes):
                variables[key] = (axes, _at_nodes(own, grid))
    return xarray.Dataset(variables, coords)


def _at_nodes(function: Any, grid: Grid) -> Array:
    """NaN outside its own mask."""
    basis = function.basis
    mesh = np.meshgrid(*(grid.axis[axis].nodes for axis in basis.axes), indexing="ij")
    is_masked = isinstance(basis, Grid) and basis.mask is not None
    is_kept = basis.keeps(dict(zip(basis.axes, mesh))) if is_masked else np.ones(mesh[0].shape, bool)
    found = np.full(mesh[0].shape, np.nan)
    found[is_kept] = function(*(x[is_kept] for x in mesh))
    return found
