"""The prior on a function, as the user states it."""

from collections.abc import Mapping
from typing import Any

from pilr import _checks


def _positive(value: Any, name: str) -> float | None:
    if value is not None and (value := _checks.number(value, name)) <= 0:
        raise ValueError(f"{name} must be positive, got {value:g}; give None to have it tuned")
    return value


class Matern:
    """A Gaussian prior on a function. Whatever is None is tuned.

    In D axes its spectrum is (1 + length^2 k^2 / (2 order))^-(order + D/2), scaled to the variance std^2.

    Parameters
    ----------
    std : float, optional
        In the units of the function.
    length : float or dict, optional
        In the units of the axes, or one for each axis by name. It is `length_scale` of scikit-learn's kernel.
    order : float, optional
        That kernel's `nu`. The function has about so many derivatives.

    Examples
    --------
    >>> Matern(length={"x": 0.2}, order=2.5)
    Matern(length={'x': 0.2}, order=2.5)
    """

    def __init__(
        self, std: float | None = None, length: float | Mapping[str, float] | None = None, order: float | None = None
    ) -> None:
        self.std = _positive(std, "std")
        self.order = _positive(order, "order")
        self.length: float | dict[str, float | None] | None = (
            {axis: _positive(value, f"length[{axis!r}]") for axis, value in length.items()}
            if isinstance(length, Mapping)
            else _positive(length, "length")
        )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Matern) and vars(self) == vars(other)

    def __repr__(self) -> str:
        def shown(value: Any) -> str:
            if isinstance(value, dict):
                return "{" + ", ".join(f"{axis!r}: {shown(one)}" for axis, one in value.items()) + "}"
            return "None" if value is None else f"{value:.3g}"

        given = {name: getattr(self, name) for name in ("std", "length", "order")}
        return f"Matern({', '.join(f'{name}={shown(value)}' for name, value in given.items() if value is not None)})"
