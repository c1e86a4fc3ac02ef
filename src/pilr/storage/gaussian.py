"""The named fields of a posterior in the free values, from one and back. docs/reference.md describes each."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.sparse as sp

from pilr import _checks
from pilr._types import Array, Matrix
from pilr.bases import Basis
from pilr.discrete.inputs.unknowns import Unknowns
from pilr.forward.functions import spaces_of
from pilr.forward.modes import Link, Modes, Waves
from pilr.forward.windows import Pins, Windows
from pilr.inference.optimise.parameters import Parameters
from pilr.inference.prior import Prior
from pilr.inference.problem.runs import Problem
from pilr.inference.problem.sampler import Run, model_of
from pilr.inference.spectrum import Spectrum
from pilr.inference.uncertainty.laplace import Gaussian, Laplace
from pilr.storage.codec import shaped

Fields = dict[str, Any]
_WHAT = "the values of its posterior"


def _spectrum(one: Spectrum) -> Fields:
    modes = one.modes
    return {
        "name": one.name,
        "mean": modes.mean,
        "size": modes.size,
        "margins": [waves.margin for waves in modes.waves],
        "waves": modes.indices,
        "entries": modes.entries,
        "hyperparameters": one.hyper,
        "tuned": one.is_tuned,
        "link": modes.link._asdict(),
    }


def _windows(run: Run) -> Fields | None:
    if (one := run.windows) is None:
        return None
    return {
        "joints": one.joints,
        "entries": one.entries,
        "offsets": one.offsets,
        "scales": one.scales,
        "pins": one.pins and one.pins._asdict(),
        "follows": one.follows,
        "starts": None if one.pins else one.w,
    }


def describe(joint: Laplace) -> Fields:
    problem, gaussian = joint.problem, joint.gaussian
    shifts = joint.shifts.get(tuple(problem.runs[0].system.basis.axes))
    return {
        "field_means": problem.means,
        "field_sizes": problem.sizes,
        "reading_scales": problem.scales,
        "noise_variances": problem.variances,
        "spectra": list(map(_spectrum, joint.prior.spectra)),
        "unknowns": gaussian.theta,
        "unknowns_scales": joint.parameters.scale,
        "unknowns_root": gaussian.theta_root,
        "null": gaussian.null,
        "amplitudes": gaussian.z,
        "drift": gaussian.drift,
        "common_root": gaussian.common_root,
        "couplings": gaussian.couplings,
        "amplitudes_roots": gaussian.roots,
        "hyperparameters_root": gaussian.hyper_root,
        "freedoms": gaussian.freedoms,
        "rung": gaussian.position,
        "relaxed": problem.runs[0].is_relaxed,
        "windows": list(map(_windows, problem.runs)),
        "grid_shifts": shifts and {"unknowns": shifts[0], "fit": shifts[1]},
    }


def _read_modes(fields: Fields, name: str, basis: Basis, axes: Sequence[str]) -> tuple[Modes, Array, Array]:
    """With the hyperparameters, and which are tuned."""
    waves = tuple(
        Waves(
            basis.domain[axis][0],
            np.ptp(basis.domain[axis]),
            None if basis.wraps(axis) else _checks.number(margin, _WHAT, 0),
        )
        for axis, margin in zip(axes, fields["margins"], strict=True)
    )
    indices = shaped(fields["waves"], _WHAT, None, len(axes)).astype(int)
    entries = shaped(fields["entries"], _WHAT, len(indices)).astype(int)
    mean, size = (_checks.number(fields[key], _WHAT) for key in ("mean", "size"))
    link = Link(**{key: _checks.number(x, _WHAT, allow_inf=True) for key, x in fields.get("link", {}).items()})
    hyper, is_tuned = (shaped(fields[key], _WHAT, 2 + len(axes)) for key in ("hyperparameters", "tuned"))
    if fields["name"] != name or (indices < 0).any():
        raise ValueError("its free values do not match its variety")
    return Modes(waves, mean, size, indices, entries, link), hyper, is_tuned.astype(bool)


def _read_prior(stored: list[Fields], run: Run, runs: int) -> Prior:
    system, spectra = run.system, []
    model = run.modelled_by(model_of(system))
    grid, count = model.grid, len(model.free.functions)
    for fields, one in zip(stored[:count], model.free.functions, strict=True):
        spectra.append(Spectrum.of(one, model, *_read_modes(fields, one.name, grid, [grid.axes[k] for k in one.axes])))
    for fields, name, space in zip(stored[count:], system.unknowns.functions, spaces_of(system), strict=True):
        spectra.append(
            Spectrum.of_unknown(name, space, model, runs, *_read_modes(fields, name, space.basis, space.basis.axes))
        )
    return Prior(spectra)


def _in_windows(fields: Fields | None, run: Run, w: Array, prior: Prior) -> Run:
    if fields is None:
        return run
    grid, system = model_of(run.system).grid, run.system
    joints, entries = (shaped(fields[name], _WHAT, None) for name in ("joints", "entries"))
    offsets, scales = (shaped(fields[name], _WHAT, len(entries)) for name in ("offsets", "scales"))
    windows = Windows(joints, grid, w, prior.modes, entries.astype(int), offsets, scales)
    if (pins := fields["pins"]) is None:
        follows = shaped(fields["follows"], _WHAT, len(joints) + 1, len(entries), system.unknowns.size + len(entries))
        windows = windows._replace(follows=follows, w=shaped(fields["starts"], _WHAT, len(w)))
    else:
        places, own = (
            shaped(pins["places"], _WHAT, len(entries), len(grid.axes)),
            shaped(pins["fields"], _WHAT, len(entries)),
        )
        windows = windows._replace(pins=Pins(places, own.astype(int).clip(0, system.fields - 1)))
    if not (len(joints) and (np.diff(joints) > 0).all() and np.isin(entries, np.arange(prior.size)).all()):
        raise ValueError(f"{_WHAT} do not match its variety")
    return run._replace(windows=windows)


def _sparse(value: Any, rows: int) -> Matrix:
    matrix = value if sp.issparse(value) else sp.csr_array(shaped(value, "its errors", rows, None))
    if matrix.shape[0] != rows or matrix.shape[1] > rows:
        raise ValueError("its errors do not match its variety")
    return matrix


def rebuild(fields: Fields, runs: Sequence[Run], solutions: Sequence[Array], unknowns: Unknowns) -> Laplace:
    """Each run has a solution, and these unknowns. The fields come from a file, so each is checked."""
    model = model_of(runs[0].system)
    columns, count = len(runs[0].measurements), len(runs)

    def read(name: str, *shape: int | None) -> Any:
        return shaped(fields[name], _WHAT, *shape)

    positive = (
        read("field_sizes", model.system.fields),
        read("reading_scales", columns),
        read("noise_variances", columns),
    )
    runs = [run._replace(is_relaxed=bool(fields.get("relaxed"))) for run in runs]
    prior = _read_prior(fields["spectra"], runs[0], count)
    stored = fields.get("windows", [None] * count)
    runs = [_in_windows(*own, prior) for own in zip(stored, runs, solutions, strict=True)]
    problem = Problem(runs, read("field_means", model.system.fields), *positive)
    entries = np.sort(np.concatenate([np.empty(0), *(one.entries for one in prior.modes)]))
    if (
        min(one.min() for one in positive) <= 0
        or (entries != np.arange(prior.size)).any()
        or not prior.is_carried_by(model.grid)
    ):
        raise ValueError(f"{_WHAT} do not match its variety")
    common = int(np.count_nonzero(prior.sharers))
    gaussian = Gaussian(
        read("unknowns", problem.unknowns),
        read("amplitudes", count, prior.size),
        _sparse(fields["unknowns_root"], problem.unknowns),
        read("null", problem.unknowns, None),
        read("drift", common, problem.unknowns) if common else np.empty((0, problem.unknowns)),
        read("common_root", common, None) if common else np.empty((0, 0)),
        read("couplings", count, prior.size - common, unknowns.numbers.size + common),
        read("amplitudes_roots", count, prior.size - common, None),
        read("hyperparameters_root", len(prior.hyper), None) if common else np.empty((len(prior.hyper), 0)),
        read("freedoms", columns),
        _checks.count(fields["rung"], "its rung", 0),
    )
    parameters = Parameters.of(unknowns, problem.slots).well_posed(runs[0].system, problem.slots)
    parameters = parameters._replace(scale=read("unknowns_scales", problem.unknowns))
    joint = Laplace(problem, unknowns, parameters, prior, gaussian)
    if (shifts := fields["grid_shifts"]) is not None:
        moves = shaped(shifts["unknowns"], _WHAT, problem.unknowns), _checks.number(shifts["fit"], _WHAT, 0)
        joint.shifts[tuple(model.grid.axes)] = moves
    return joint
