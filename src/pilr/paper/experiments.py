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
    printed_ridge_std: float | None = None
    printed_pilr_std: float | None = None
    printed_approximation: float | None = None


#: A mean squared error and its standard deviation, where the paper prints them.
Printed = tuple[float | None, float | None]
UNPRINTED = (None, None)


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


def _printed(cell: Cell, d_V: int, pilr: Printed, ridge: Printed = UNPRINTED) -> Cell:
    return cell._replace(
        printed_dimension=d_V,
        printed_ridge=ridge[0],
        printed_ridge_std=ridge[1],
        printed_pilr=pilr[0],
        printed_pilr_std=pilr[1],
    )


def _bernoulli(linear: bool, nodes: int, dropped: int = 0) -> Cell:
    group = f"{'linear' if linear else 'nonlinear'} Bernoulli"
    return Cell(group, "bernoulli", (("nodes", nodes), ("linear", linear)), 20, dropped)


def _diffusion(linear: bool, n_x: int, dropped: int = 0) -> Cell:
    group = f"{'linear' if linear else 'nonlinear'} diffusion"
    return Cell(group, "heat" if linear else "nonlinear_diffusion", (("n_x", n_x),), 50, dropped)


def _misspecified(modes: int) -> Cell:
    arguments = (("modes", modes), ("holds_solution", False))
    return Cell("oscillator without its frequency", "oscillator", arguments, 10, printed_approximation=1.430)


EXPERIMENTS: dict[str, list[Cell]] = {
    "figure1": _figure(weak=False),
    "figure2": _figure(weak=True),
    "table1": [
        _printed(_bernoulli(True, 100), 1, pilr=(0.012, 0.0025), ridge=(0.48, 0.32)),
        _printed(_bernoulli(True, 200), 1, pilr=(0.011, 0.0013), ridge=(0.63, 0.43)),
        _printed(_bernoulli(False, 100), 1, pilr=(0.013, 0.0024), ridge=(0.60, 0.41)),
        _printed(_bernoulli(False, 200), 1, pilr=(0.013, 0.0018), ridge=(0.72, 0.49)),
    ],
    "table2": [
        _printed(_diffusion(True, 10), 10, pilr=(1.13, 0.30), ridge=(2.21, 0.56)),
        _printed(_diffusion(True, 20), 20, pilr=(0.79, 0.16), ridge=(2.14, 0.57)),
        _printed(_diffusion(False, 10), 10, pilr=(0.26, 0.11), ridge=(1.12, 0.40)),
        _printed(_diffusion(False, 20), 20, pilr=(0.22, 0.10), ridge=(1.11, 0.40)),
    ],
    "misspecified": [
        _misspecified(8)._replace(printed_pilr=1.435, printed_pilr_std=0.646),
        _misspecified(16)._replace(printed_pilr=1.434),
    ],
    "fewer-trials": [
        *(
            _printed(_bernoulli(linear, 100, dropped=d_V - 1), d_V, error)
            for linear, errors in (
                (True, ((0.012, 0.0023), (0.13, 0.082), (0.33, 0.22))),
                (False, ((0.17, 0.11), (0.21, 0.14), (0.33, 0.23))),
            )
            for d_V, error in zip((10, 20, 40), errors)
        ),
        *(
            _printed(_diffusion(linear, 10, dropped=d_V - 10), d_V, error)
            for linear, errors in (
                (True, ((1.6, 0.35), (1.9, 0.44), (2.0, 0.49))),
                (False, ((0.37, 0.11), (0.43, 0.14), (0.56, 0.19))),
            )
            for d_V, error in zip((110, 210, 410), errors)
        ),
    ],
}
