"""A measured quantity that is an integral."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from pilr import _checks
from pilr.equation import syntax
from pilr.equation.statement import identifier


class Integral:
    """The integral of an expression along the axes that it is `over`.

    Without a `window` it spans each of them, and those coordinates of a reading are ignored. With one, the first of
    them spans that length up to the reading.

    >>> Integral("beta*S*I", over="t", window=1)
    Integral('beta*S*I', over=['t'], window=1)
    """

    def __init__(self, text: str, over: str | Sequence[str], window: Any = None) -> None:
        if not isinstance(text, str):
            raise ValueError(f"an Integral takes an expression such as 'u^2', got {text!r}")
        syntax.parse(text)
        self.text = text
        self.over = tuple(identifier(axis, "an axis") for axis in (over if isinstance(over, list | tuple) else [over]))
        if not self.over or len(set(self.over)) < len(self.over):
            raise ValueError(f"over must name one axis, or list distinct ones, got {over!r}")
        window = window / np.timedelta64(1, "s") if isinstance(window, np.timedelta64) else window
        window = window.total_seconds() if hasattr(window, "total_seconds") else window
        self.window = None if window is None else _checks.number(window, "window")
        if self.window is not None and self.window <= 0:
            raise ValueError(f"window must be a positive length, got {window!r}")

    @property
    def spanned(self) -> tuple[str, ...]:
        """The axes along which it takes the whole domain."""
        return self.over[self.window is not None :]

    def __repr__(self) -> str:
        window = "" if self.window is None else f", window={self.window:g}"
        return f"Integral({self.text!r}, over={list(self.over)}{window})"
