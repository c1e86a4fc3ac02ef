"""How the lower layers reach the file format, through which they are pickled. It knows them, so it is found late."""

import importlib
from typing import Any


def pickles() -> Any:
    """The module `pilr.storage.pickles`."""
    return importlib.import_module("pilr.storage.pickles")
