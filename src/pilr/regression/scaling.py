"""The sizes of fields and equations, by which "auto" frees itself from units."""

import numpy as np

from pilr._types import Array
from pilr.regression.observations import Frame, Observations, typical_size
from pilr.variety.sampling import smooth_fields
from pilr.variety.system import System


def responses(system: System, w: Array | None) -> Array:
    """The norm of each block's response to smooth changes of size 1 in each field, shape (blocks, fields)."""
    probes = smooth_fields(system, 3, np.random.default_rng(0)).reshape(3, system.fields, -1)
    J, root = system.matrix(w), system.weight_root
    owner = system.per_row(np.arange(len(system.blocks)))
    squares = np.zeros((len(system.blocks), system.fields))
    for field in range(system.fields):
        change = J @ (probes * (np.arange(system.fields) == field)[:, None]).reshape(3, -1).T
        squares[:, field] = np.bincount(
            owner, np.mean((change if root is None else root @ change) ** 2, axis=1), len(squares)
        )
    return np.sqrt(squares)


def block_weights(system: System, frame: Frame, w: Array | None) -> tuple[Array, float]:
    """Weights that make the blocks alike, the first being 1; and the nu at which their misfit counts like the
    data's."""
    sizes = np.linalg.norm(responses(system, w) * frame.field_scales, axis=1)
    sizes[sizes == 0] = sizes.max() or 1.0
    return sizes[0] / sizes, float(sizes[0] ** -2)


def natural_frame(system: System, observations: Observations) -> Frame:
    """Each field is measured from its mean, in units of its spread. One never observed gets the size that balances
    an equation that it shares with the others."""
    fields, constant = observations.fields, observations.basis.constant()
    offset = None if constant is None else np.concatenate([field.mean * constant for field in fields])
    if len(fields) == 1:
        return Frame(observations, offset)
    known = np.array([field.n > 0 for field in fields])
    sizes = np.array([typical_size(field) for field in fields])
    sizes[~known] = np.exp(np.log(sizes[known]).mean())
    for _ in range(np.count_nonzero(~known)):
        probe = smooth_fields(system, 1, np.random.default_rng(1))[0] * np.repeat(sizes, system.basis.size)
        with np.errstate(all="ignore"):
            found = responses(system, 0.1 * probe + (0 if offset is None else offset))
        terms = np.nan_to_num(found[: system.equations])
        others = (terms * sizes)[:, known].max(axis=1)
        for field in np.flatnonzero(~known):
            if (linked := (terms[:, field] > 0) & (others > 0)).any():
                sizes[field], known[field] = np.exp(np.log(others[linked] / terms[linked, field]).mean()), True
    return Frame(observations, offset, sizes / sizes[0])
