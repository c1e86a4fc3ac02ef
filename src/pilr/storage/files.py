"""`save` and `load`."""

import contextlib
import json
import math
import os
import secrets
import shutil
import stat
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from pilr import _checks, report
from pilr._types import Array
from pilr.equation.perrun import label_of
from pilr.errors import AccuracyWarning
from pilr.regression import PILR
from pilr.storage import schema
from pilr.storage.codec import Encoder, MissingCallable, decode
from pilr.storage.migrations import RULES, may_have_faulty_stencils, migrated

#: The fingerprint of the rebuilt equation may differ by this share, for rounding on another machine.
SAME_EQUATION = 1e-7
#: `save` does not compress, and fitted numbers barely shrink if someone else does. So the members that are read may
#: inflate to this many times the file's size, where deflate could reach a thousand, or to this many bytes in any case.
INFLATION = 100
HARMLESS_BYTES = 2**24
#: Parsed JSON takes up to this many times the memory of its text, as in "[{},{},{}]".
JSON_GROWTH = 30
#: Permissions before the umask: of a new file, and of a replacement until it has those of the file it replaces.
NEW_MODE = 0o666
PRIVATE_MODE = 0o600


class _Oversized(ValueError):
    pass


class _Members(Mapping[str, Array]):
    """The arrays of a .npz. Each is read when it is first asked for, once its size has been checked."""

    def __init__(self, file: BinaryIO) -> None:
        self._size = os.fstat(file.fileno()).st_size
        self._allowed = max(INFLATION * self._size, HARMLESS_BYTES)
        self._archive = zipfile.ZipFile(file)
        self._read: dict[str, Array] = {}

    def __iter__(self) -> Iterator[str]:
        return (name.removesuffix(".npy") for name in self._archive.namelist())

    def __len__(self) -> int:
        return len(self._archive.namelist())

    def __getitem__(self, name: str) -> Array:
        if name not in self._read:
            self._read[name] = self._array(self._archive.getinfo(f"{name}.npy"))
        return self._read[name]

    def _array(self, member: zipfile.ZipInfo) -> Array:
        what = f"the member {member.filename!r}"
        # zipfile stops inflating at the declared size only with these methods.
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise _Oversized(f"{what} is compressed by another method than deflate, so its size cannot be checked")
        self._allowed -= member.file_size
        if self._allowed < 0:
            raise _Oversized(
                f"{what} would inflate to {member.file_size} bytes, which takes the contents past {INFLATION} times "
                f"the file's {self._size}"
            )
        _checks.require_memory(member.file_size, f"Reading {what}", "open the file where more memory is free")
        with self._archive.open(member) as stream:
            npy = np.lib.format
            read_header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
            shape, _, dtype = read_header(stream)
            if dtype.kind not in "biuf":
                raise ValueError(f"{what} holds {dtype}, not real numbers")
            if math.prod(shape) * dtype.itemsize != (held := member.file_size - stream.tell()):
                raise ValueError(f"{what} claims {dtype} of shape {shape}, and holds {held} bytes")
            stream.seek(0)
            return npy.read_array(stream, allow_pickle=False)


def _copy_access(old: Path, new: Path) -> None:
    """Give `new` the owner, group, mode and access lists of `old`, as far as the user and the file system allow."""
    wanted = old.stat()
    for owner, group in ((-1, wanted.st_gid), (wanted.st_uid, -1)):
        with contextlib.suppress(OSError):
            os.chown(new, owner, group)
    with contextlib.suppress(OSError):
        shutil.copystat(old, new)
        if new.stat().st_gid != wanted.st_gid:  # what the old group could do must not pass to another
            others = wanted.st_mode & stat.S_IRWXO
            new.chmod(stat.S_IMODE(wanted.st_mode) & (~stat.S_IRWXG | others << 3))


@contextlib.contextmanager
def _replacing(target: Path) -> Iterator[BinaryIO]:
    """A new file, which takes the place and the permissions of `target` once it is written whole."""
    partial = target.with_name(f".{secrets.token_hex(8)}.partial")
    exists = target.exists()
    mode = PRIVATE_MODE if exists else NEW_MODE
    try:
        with open(partial, "x+b", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            if exists:
                _copy_access(target, partial)
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, target)
    finally:
        partial.unlink(missing_ok=True)


def _require_readable(file: BinaryIO, path: str | os.PathLike[str], callables: Mapping[str, Any], model: PILR) -> None:
    """No file replaces another unless it opens, with the same runs."""
    try:
        with report.collecting():
            labels = getattr(_read(file, path, callables), "runs_", [])
    except ValueError as error:
        raise ValueError(f"nothing was saved, since the file would not open ({error}); use pickle") from error
    for given, found in zip(getattr(model, "runs_", []), labels):
        if label_of(given) != found:
            raise ValueError(f"nothing was saved, since the run {given!r} would come back as {found!r}; use pickle")


def save(model: PILR, path: str | os.PathLike[str]) -> None:
    """Write a fitted model, with its variety and what it keeps of the data, to exactly `path`.

    A file is replaced only by a whole one that opens, and keeps its permissions. `cv` and `random_state` are kept if
    they are integers.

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
    encode = Encoder()
    header = {"format": "pilr", "version": schema.VERSION, "model": encode(schema.describe(model))}
    target = Path(path).expanduser().resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot save to {str(path)!r}: its folder does not exist")
    if target.is_dir():
        raise IsADirectoryError(f"cannot save to {str(path)!r}: it is a folder; add a file name")
    if target.exists() and not target.is_file():
        raise ValueError(f"cannot save to {str(path)!r}: it is a device, a pipe or a socket, which would be replaced")
    with _replacing(target) as file:
        np.savez(file, header=np.frombuffer(json.dumps(header, allow_nan=False).encode(), np.uint8), **encode.arrays)
        file.flush()
        _require_readable(file, path, encode.callables, model)


def load(path: str | os.PathLike[str], params: Mapping[str, Any] | None = None) -> PILR:
    """Returns the fitted model in a file written by `save`. `params` gives again each parameter that was a callable."""
    with open(Path(path).expanduser(), "rb") as file:
        try:
            return _read(file, path, params)
        except _Oversized as error:
            raise ValueError(
                f"cannot open {str(path)!r}: {error}. pilr.save writes no such file; if you trust it, "
                "store its members uncompressed"
            ) from None


def _read(file: BinaryIO, path: str | os.PathLike[str], params: Mapping[str, Any] | None) -> PILR:
    try:
        arrays = _Members(file)
        text = arrays["header"].tobytes()
        _checks.require_memory(JSON_GROWTH * len(text), "Parsing the header", "open the file where more memory is free")
        header = json.loads(text)
        version = {"pilr": int(header["version"])}[header["format"]]
    except (_Oversized, MemoryError):
        raise
    except Exception as error:  # NumPy, zipfile, zlib and json each have their own
        raise ValueError(f"{str(path)!r} is not a file written by pilr.save, or it is truncated or damaged") from error
    if version > schema.VERSION:
        raise ValueError(
            f"{str(path)!r} has format version {version}, and this pilr reads up to {schema.VERSION}; upgrade pilr"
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
    except (MissingCallable, _Oversized, MemoryError):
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
