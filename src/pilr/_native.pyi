from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from pilr._types import Array

_Sparse: TypeAlias = tuple[Array, Array, Array, int]
_Sides: TypeAlias = tuple[Sequence[Array | None], Array]
_Numbers: TypeAlias = Sequence[tuple[Array, float, bool]]

lanes: int

def estimate_ranks(
    matrices: Sequence[Array], rules: Sequence[Sequence[float]], seed: int, with_kernel: bool, threads: int, /
) -> tuple[Array, Array]: ...
def triangle(matrix: Array, threads: int, /) -> Array: ...
def times(x: Array, matrix: _Sparse, /) -> Array: ...
def norm_bound(matrix: _Sparse, /) -> float: ...
def peel(matrix: _Sparse, least: float, /) -> Array: ...
def staircase(matrix: _Sparse, least: float, from_start: bool, /) -> Array: ...
def solve_echelon(matrix: _Sparse, pivots: Array, x: Array, /) -> None: ...
def complete_null_vector(matrix: _Sparse, pivots: Array, x: Array, /) -> None: ...
def difference_weights(offsets: Array, order: int, /) -> Array: ...
def stencils(
    lattice: tuple[Array, ...], rules: Sequence[Any], positions: Array, admit: Callable[[float], None], threads: int, /
) -> tuple[Array, Array, Array]: ...
def compress(columns: Array, values: Array, width: int, /) -> tuple[Array, Array, Array]: ...
def merge(offsets: Array, weights: Array, jets: Array, /) -> tuple[Array, Array, Array, Array, Array, Array, Array]: ...
def evaluate(
    stencil: tuple[Array, ...],
    tape: Any,
    known: tuple[Array, ...],
    jets: int,
    w: Array,
    first: int,
    rows: int,
    threads: int,
    /,
) -> Array: ...
def assemble(
    stencil: tuple[Array, ...],
    factors: tuple[Array, ...],
    rows: int,
    width: int,
    admit: Callable[[float], None],
    threads: int,
    /,
) -> tuple[Array, Array, Array]: ...
def factor_modes(
    bands: Array,
    diagonal: Array,
    rows: Sequence[tuple[Array, int, int, Array | None]],
    with_mean: bool,
    threads: int,
    /,
) -> Array: ...
def solve_tridiagonals(below: Array, diagonal: Array, above: Array, shifts: Array, x: Array, /) -> None: ...
def solve_modes(bands: Array, x: Array, threads: int, /) -> None: ...
def gram_of_links(steps: Sequence[Any], rows: Array, nodes: Array, threads: int, /) -> Array: ...
def gram_of_modes(bands: Array, weights: Array, first: Array, threads: int, /) -> Array: ...

class Frontal:
    singular: bool
    has_q: bool
    logdet: float
    rank: int
    dropped: float
    def forward(self, x: Array, threads: int, /) -> None: ...
    def backward(self, x: Array, threads: int, /) -> None: ...
    def project(self, sides: _Sides, threads: int, /) -> None: ...
    def variances(self, rows: _Sparse, threads: int, /) -> Array: ...
    def gram(self, rows: _Sparse, threads: int, /) -> Array: ...

class SquareTree:
    entries: float
    def __init__(self, matrix: _Sparse, places: Array | None, threads: int, /) -> None: ...
    def factor(self, values: Array, threads: int, /) -> FrontalLU: ...

class FrontalLU:
    singular: bool
    def solve(self, x: Array, transposed: bool, threads: int, /) -> None: ...

class Levels:
    free: Array
    spare: Array
    def __init__(self, matrix: _Sparse, level: Array, rank: Array, gauge: Array, home: Array, /) -> None: ...
    def start_of(self, w: Array, /) -> Array: ...
    def factor(self, matrix: _Sparse, coarser: list[_Sparse], most: float, threads: int, /) -> LevelFactors: ...

class ModelError:
    size: int
    def __init__(self, tables: list[tuple[Array, Array]], of_row: Array, /) -> None: ...

class LevelFactors:
    is_factored: bool
    iterates: bool
    def with_model_error(self, model_error: ModelError, /) -> LevelFactors: ...
    def sweep(self, starts: Array, sides: Array | None, share: float, threads: int, /) -> Array: ...
    def adjoint(self, cotangents: Array, share: float, threads: int, /) -> Array: ...
    def stream(self, starts: Array, design: _Sparse, root: _Sparse | None, threads: int, /) -> tuple[Array, Array]: ...

def magnitudes(matrix: _Sparse, x: Array, /) -> Array: ...

class Tree:
    entries: float
    flops: float
    def __init__(self, blocks: Sequence[_Sparse], places: Array | None, threads: int, /) -> None: ...
    def cholesky(self, numbers: _Numbers, threads: int, /) -> Frontal: ...
    def qr(self, numbers: _Numbers, pivoting: Sequence[float], once: _Sides | None, threads: int, /) -> Frontal: ...

PANEL: int
LEAST_PANEL: int

class SortedRows:
    rows: int
    def tangent(
        self,
        theta: Array,
        sizes: Array,
        tolerance: float,
        levels: tuple[int, int],
        w: Array,
        by_theta: Array,
        by_side: Array,
        by_reading: Array,
        history: Array,
        threads: int,
        /,
    ) -> bool: ...
    tangent_squares = tangent
    def adjoint(
        self,
        theta: Array,
        sizes: Array,
        tolerance: float,
        levels: tuple[int, int],
        w: Array,
        by_theta: Array,
        by_side: Array,
        by_reading: Array,
        history: Array,
        threads: int,
        /,
    ) -> bool: ...

class Step:
    def advance(self, history: Array, /) -> bool: ...
    def sensitivity(self) -> float: ...

class Plan:
    depth: int
    steps: bool
    sides: int
    def __init__(
        self,
        terms: tuple[Any, ...],
        fields: int,
        first_node: list[int],
        rank: Array,
        torus: list[int],
        coarsen: Callable[[], list[_Sparse]],
        gauges: list[tuple[int, list[int], bool]],
        saddle: tuple[int, list[int], float],
        is_elliptic: bool,
        unknowns: int,
        is_linear: bool,
        /,
    ) -> None: ...
    def sorted(self, rows: _Sparse, /) -> SortedRows: ...
    def solve(
        self,
        theta: Array,
        sizes: Array,
        tolerance: float,
        levels: tuple[int, int],
        sides: Array,
        guess: Array,
        near: Array | None,
        may_jump: bool,
        w: Array,
        threads: int,
        /,
    ) -> tuple[int, int]: ...
    def solve_runs(
        self,
        theta: Array,
        sizes: Array,
        tolerance: float,
        levels: int,
        sides: Array,
        guess: Array,
        near: Array | None,
        w: Array,
        threads: int,
        /,
    ) -> bool: ...
    def tangent_of_runs(
        self,
        rows: Sequence[SortedRows],
        theta: Array,
        sizes: Array,
        tolerance: float,
        levels: int,
        w: Array,
        by_theta: Array,
        by_side: Array,
        by_reading: Array,
        threads: int,
        /,
    ) -> bool: ...
    def step(self, theta: Array, sizes: Array, tolerance: float, level: int, w: Array, /) -> Step: ...
