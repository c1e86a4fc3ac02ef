"""`save` and `load`."""

import json
import os
import secrets
from collections.abc import Mapping
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse as sp

from pilr import _checks
from pilr._types import Array
from pilr.bases import Grid
from pilr.equation import Condition
from pilr.regression import PILR
from pilr.regression.fitting import Fit
from pilr.regression.linear import Choice
from pilr.regression.newton import Point
from pilr.regression.observations import Frame, Observations, Observed
from pilr.regression.posterior import Posterior
from pilr.storage.codec import MissingCallable, decode, encode
from pilr.trials import Collocation
from pilr.variety import Variety

VERSION = 2


def _fingerprint(variety: Variety, w: Array) -> float:
    """A number that changes if a parameter does."""
    with np.errstate(all="ignore"):
        residual = variety.residual(w * (1.1 + 0.1 * np.cos(np.arange(len(w)) ** 2.0)))
    return float(np.nansum(np.abs(residual)))


def _describe(model: PILR) -> dict[str, Any]:
    posterior, variety = model._fitted, model._variety
    basis, trials, frame = variety.basis, variety.trials, posterior.frame
    options = {name: value for name, value in model.get_params(deep=False).items() if name != "variety"}
    options |= {name: None for name in ("cv", "random_state") if not isinstance(options[name], Integral)}
    conditions = [
        Condition(c.text, basis.selection(c.on, "on"), **c.where)
        if isinstance(basis, Grid) and not isinstance(c.on, str | None)
        else c
        for c in variety.conditions
    ]
    if isinstance(trials, Collocation):
        trials = Collocation(np.column_stack(list(basis.read(trials.points).values())))
    return {
        "variety": [variety.equation, basis, trials, conditions],
        "rows": variety.system.kept,
        "fingerprint": _fingerprint(variety, model.coef_),
        "options": options,
        "observations": frame.observations.fields,
        "frame": [frame.offset, frame.scales, frame.trust],
        "choice": posterior.choice,
        "point": posterior.point,
        "anchor": None if posterior.anchor is posterior.point else posterior.anchor,
        "route": posterior.route,
        "report": [model.solver_, model.converged_, model.n_iter_],
        "xi": model.xi_,
        "cv_results": getattr(model, "cv_results_", None),
    }


def save(model: PILR, path: str | os.PathLike[str]) -> None:
    """Write a fitted model, with its variety and what it keeps of the data, to exactly `path`.

    The file is replaced whole or not at all. `cv` and `random_state` are kept if they are integers.
    """
    if not isinstance(model, PILR):
        raise ValueError(f"save takes a fitted PILR and then a path, got a {type(model).__name__} first")
    arrays: dict[str, Any] = {}
    header = {"format": "pilr", "version": VERSION, "model": encode(_describe(model), arrays)}
    target = Path(path).expanduser().resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot save to {str(path)!r}: its folder does not exist")
    partial = target.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        with open(partial, "xb") as file:
            np.savez(file, header=np.frombuffer(json.dumps(header).encode(), np.uint8), **arrays)
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, target)
    finally:
        partial.unlink(missing_ok=True)


def _from_format_1(parts: dict[str, Any]) -> None:
    """There the boundary of a mask takes in every node that lacks a diagonal neighbour."""
    _, basis, _, conditions = parts["variety"]
    for k, c in enumerate(conditions):
        if isinstance(c.on, str) and basis.mask is not None:
            conditions[k] = Condition(c.text, basis.boundary([range(len(basis.axes))]), **c.where)


def _rebuild(parts: dict[str, Any]) -> PILR:
    variety = Variety(*parts["variety"])
    variety = variety if parts["rows"] is None else variety.select(parts["rows"])
    point, anchor = (
        Point(*(_checks.real_array(a, "the fit") for a in parts[key] or parts["point"])) for key in ("point", "anchor")
    )
    fields = [Observed(*field) for field in parts["observations"]]
    unknowns = variety.system.unknowns.size
    if any(
        (p.w.shape, p.theta.shape, p.prior.shape[1:]) != ((variety.n_coefficients,), (unknowns,), (unknowns,))
        for p in (point, anchor)
    ):
        raise ValueError("its coefficients do not match its variety")
    for field in fields:
        for value in (*field[1:], field.design.data if sp.issparse(field.design) else field.design):
            _checks.real_array(value, "the observations")
        _checks.count(field.n, "the number of observations", least=min(len(field.values), 1))
        _checks.number(field.spread, "the spread of the observations", 0)
        _checks.number(field.share, "the weight of the observations", 0)
    if not any(field.n and field.share for field in fields):
        raise ValueError("it holds no observations")
    xi, nu, order, weights = parts["choice"]
    if weights is not None and _checks.real_array(weights, "the weights").shape != (len(variety.system.blocks),):
        raise ValueError("its weights do not match its variety")
    choice = Choice(
        _checks.number(xi, "xi", 0), _checks.number(nu, "nu", 0, True), _checks.count(order, "the order", 0), weights
    )
    frame = Frame(Observations(variety.basis, fields, []), *parts["frame"])
    if frame.design.shape != (len(frame.y), len(point.w)):
        raise ValueError("its observations do not match its variety")
    model = PILR(variety, **parts["options"])
    posterior = Posterior(variety.system, frame, choice, point, parts["route"])
    posterior.anchor = anchor
    model._adopt(variety, Fit(posterior, *parts["report"]), parts["xi"])
    if parts["cv_results"] is not None:
        model.cv_results_ = parts["cv_results"]
    return model


def load(path: str | os.PathLike[str], params: Mapping[str, Any] | None = None) -> PILR:
    """The model in a file written by `save`. `params` gives again each parameter that was a callable."""
    with open(Path(path).expanduser(), "rb") as file:
        try:
            arrays = dict(np.load(file, allow_pickle=False))
            header = json.loads(arrays["header"].tobytes())
            version = {"pilr": int(header["version"])}[header["format"]]
        except Exception as error:  # NumPy, zipfile, zlib and json each have their own
            raise ValueError(
                f"{str(path)!r} is not a file written by pilr.save, or it is truncated or damaged"
            ) from error
    if version > VERSION:
        raise ValueError(
            f"{str(path)!r} has format version {version}, and this pilr reads up to {VERSION}; upgrade pilr"
        )
    try:
        parts = decode(header["model"], arrays, params or {})
        if version == 1:
            _from_format_1(parts)
        model = _rebuild(parts)
        matches = np.isclose(_fingerprint(model.variety, model.coef_), parts["fingerprint"], rtol=1e-7, atol=0)
    except (MissingCallable, MemoryError):
        raise
    except Exception as error:
        raise ValueError(
            f"{str(path)!r} is damaged{', or does not fit these params' * bool(params)}: {error!r}"
        ) from error
    if not matches:
        cause = "pass the same callables as in the fit" if params else "the file is damaged"
        raise ValueError(f"the equation rebuilt from {str(path)!r} differs from the one that was fitted; {cause}")
    return model
