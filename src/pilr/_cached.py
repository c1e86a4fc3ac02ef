"""A property that is computed once for each instance."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    cached_property = functools.cached_property
else:

    class cached_property:
        """That of Python 3.11 has one lock for a whole class, so threads wait for each other's objects, and a child
        that is forked meanwhile waits for ever. This one, like later Pythons', may compute a value twice."""

        def __init__(self, compute: Callable[[Any], Any]) -> None:
            self.compute = compute
            self.__doc__ = compute.__doc__

        def __get__(self, instance: Any, owner: type | None = None) -> Any:
            if instance is None:
                return self
            return instance.__dict__.setdefault(self.compute.__name__, self.compute(instance))
