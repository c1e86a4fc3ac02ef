"""Pickles hold the fields of the file format, so they name none of pilr's inner classes, and those are free to change.

What a file cannot hold, such as a callable or a basis of the user's own, is pickled as itself. Pickles name the two
functions `variety` and `value` by their path here.
"""

from typing import Any

from pilr.regression import PILR
from pilr.storage import schema
from pilr.storage.codec import Encoder, decode
from pilr.variety import Variety

Packed = dict[str, Any]


def packed(content: Any) -> Packed:
    encode = Encoder(is_for_pickle=True)
    return {"version": schema.VERSION, "content": encode(content), "objects": encode.arrays}


def value(stored: Packed) -> Any:
    """What was packed."""
    if stored["version"] > schema.VERSION:
        raise ValueError(
            f"the pickle has format {stored['version']}, and this pilr reads up to {schema.VERSION}; upgrade pilr"
        )
    return decode(stored["content"], stored["objects"], {})


def variety(stored: Packed) -> Variety:
    return schema.read_problem(value(stored))


def packed_variety(stated: Variety) -> Packed:
    return packed(schema.statement_of(stated))


def packed_fit(model: PILR) -> Packed:
    return packed(schema.describe(model, lambda stated, w: stated))


def fitted(stored: Packed) -> PILR:
    """A model with that fit."""
    return schema.rebuild(value(stored))
