"""`save` and `load`."""

import json
import os
import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from pilr import report
from pilr.errors import AccuracyWarning
from pilr.regression import PILR
from pilr.storage import schema
from pilr.storage.codec import MissingCallable, decode, encode
from pilr.storage.migrations import RULES, may_have_faulty_stencils, migrated

VERSION = 3
#: The fingerprint of the rebuilt equation may differ by this share, for rounding on another machine.
SAME_EQUATION = 1e-7


def save(model: PILR, path: str | os.PathLike[str]) -> None:
    """Write a fitted model, with its variety and what it keeps of the data, to exactly `path`.

    The file is replaced whole or not at all. `cv` and `random_state` are kept if they are integers.

    >>> import tempfile, pilr
    >>> problem = pilr.gallery.oscillator()
    >>> model = pilr.PILR(problem.variety).fit(*problem.draw(30, random_state=0)[:2])
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     pilr.save(model, f"{folder}/model.npz")
    ...     pilr.load(f"{folder}/model.npz").xi_ == model.xi_
    True
    """
    if not isinstance(model, PILR):
        raise ValueError(f"save takes a fitted PILR and then a path, got a {type(model).__name__} first")
    arrays: dict[str, Any] = {}
    header = {"format": "pilr", "version": VERSION, "model": encode(schema.describe(model), arrays)}
    target = Path(path).expanduser().resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot save to {str(path)!r}: its folder does not exist")
    partial = target.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        with open(partial, "xb") as file:
            np.savez(file, header=np.frombuffer(json.dumps(header, allow_nan=False).encode(), np.uint8), **arrays)
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, target)
    finally:
        partial.unlink(missing_ok=True)


def load(path: str | os.PathLike[str], params: Mapping[str, Any] | None = None) -> PILR:
    """Returns the fitted model in a file written by `save`. `params` gives again each parameter that was a callable."""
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
        fields = decode(
            migrated(header["model"], version) if version in RULES else header["model"], arrays, params or {}
        )
        model = schema.rebuild(fields)
        found = schema.fingerprint(model.variety, np.atleast_2d(model.coef_)[0])
        matches = np.isclose(found, fields["problem"]["fingerprint"], rtol=SAME_EQUATION, atol=0)
    except schema.NewerRules as error:
        raise ValueError(f"cannot open {str(path)!r}: {error}") from None
    except (MissingCallable, MemoryError):
        raise
    except Exception as error:
        raise ValueError(
            f"{str(path)!r} is damaged{', or does not fit these params' * bool(params)}: {error!r}"
        ) from error
    if not matches and version in RULES and may_have_faulty_stencils(model.variety.basis):
        report.warn(
            f"the equation rebuilt from {str(path)!r} differs from the one that was fitted. The version that saved it "
            "got some one-sided stencils wrong on such a grid, so its fit is kept but may be wrong; fit it again",
            AccuracyWarning,
        )
    elif not matches:
        cause = "pass the same callables as in the fit" if params else "the file is damaged"
        raise ValueError(f"the equation rebuilt from {str(path)!r} differs from the one that was fitted; {cause}")
    return model
