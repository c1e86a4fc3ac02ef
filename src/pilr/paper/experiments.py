"""What each experiment runs, and what the paper printed for it.

The paper gives neither n nor its splits. Here n counts the training points, and half as many again validate.
"""

from typing import Any, NamedTuple


class Cell(NamedTuple):
    """One setting. Cells of the same `group` share a panel of the picture."""

    group: str
    problem: str  # a function of the gallery
    arguments: tuple[tuple[str, Any], ...]
    n: int
    dropped: int = 0  # rows of the constraints, at random
    printed_dimension: int | None = None
    printed_ridge: float | None = None
    printed_pilr: float | None = None


def _figure(weak: bool) -> list[Cell]:
    return [
        Cell(f"{problem}, n = {n}", problem, ((argument, size), ("weak", weak)), n, printed_dimension=dimension)
        for problem, argument, sizes, counts, dimension in (
            ("oscillator", "modes", (2, 4, 8, 16), (10, 20, 40), 2),
            ("diffusion", "d_x", (10, 15, 20, 25), (20, 50, 100), 5),
        )
        for n in counts
        for size in sizes
    ]


def _bernoulli(linear: bool, nodes: int, *rest: Any) -> Cell:
    return Cell(
        f"{'linear' if linear else 'nonlinear'} Bernoulli",
        "bernoulli",
        (("nodes", nodes), ("linear", linear)),
        20,
        *rest,
    )


def _diffusion(linear: bool, n_x: int, *rest: Any) -> Cell:
    return Cell(
        f"{'linear' if linear else 'nonlinear'} diffusion",
        "heat" if linear else "nonlinear_diffusion",
        (("n_x", n_x),),
        50,
        *rest,
    )


EXPERIMENTS: dict[str, list[Cell]] = {
    "figure1": _figure(weak=False),
    "figure2": _figure(weak=True),
    "table1": [
        _bernoulli(True, 100, 0, 1, 0.48, 0.012),
        _bernoulli(True, 200, 0, 1, 0.63, 0.011),
        _bernoulli(False, 100, 0, 1, 0.60, 0.013),
        _bernoulli(False, 200, 0, 1, 0.72, 0.013),
    ],
    "table2": [
        _diffusion(True, 10, 0, 10, 2.21, 1.13),
        _diffusion(True, 20, 0, 20, 2.14, 0.79),
        _diffusion(False, 10, 0, 10, 1.12, 0.26),
        _diffusion(False, 20, 0, 20, 1.11, 0.22),
    ],
    "misspecified": [
        Cell(
            "oscillator without its frequency",
            "oscillator",
            (("modes", modes), ("holds_solution", False)),
            10,
            printed_pilr=error,
        )
        for modes, error in ((8, 1.435), (16, 1.434))
    ],
    "fewer-trials": [
        *(
            _bernoulli(linear, 100, d_V - 1, d_V, None, error)
            for linear, errors in ((True, (0.012, 0.13, 0.33)), (False, (0.17, 0.21, 0.33)))
            for d_V, error in zip((10, 20, 40), errors)
        ),
        *(
            _diffusion(linear, 10, d_V - 10, d_V, None, error)
            for linear, errors in ((True, (1.6, 1.9, 2.0)), (False, (0.37, 0.43, 0.56)))
            for d_V, error in zip((110, 210, 410), errors)
        ),
    ],
}
