"""Adam (Kingma and Ba 2015) on |Qw - y|^2 + xi |w|^2 + nu |W F(Bw)|^2."""

import math
from typing import NamedTuple

import numpy as np

from pilr._kernels.interpreter import run
from pilr._kernels.jit import kernel
from pilr._types import Array

PIECE = 256


class Operator(NamedTuple):
    """A sparse matrix as runs along diagonals, which for a stencil are long and vectorise."""

    runs: Array  # (n, 3), unsigned: first row, first column, length
    value: Array  # of the runs, one after another
    rows: int


class Pointwise(NamedTuple):
    """A tape from the jets to F and its partial derivatives, with registers (pieces, registers, PIECE)."""

    operations: Array
    outputs: Array
    registers: Array
    rows: int


class Problem(NamedTuple):
    Q: Operator
    y: Array
    xi: float
    nu: float
    B: Operator
    W: Operator
    has_weights: bool
    held_design: Operator
    held_values: Array


@kernel
def _add_product(A: Operator, transposed: np.bool_, x: Array, out: Array) -> None:
    runs, value, _ = A
    at = np.uint64(0)
    for k in range(len(runs)):
        row, column, length = runs[k, int(transposed)], runs[k, 1 - int(transposed)], runs[k, 2]
        if length == 1:
            out[row] += value[at] * x[column]
        else:
            for j in range(length):
                out[row + j] += value[at + j] * x[column + j]
        at += length


@kernel
def _squares(x: Array) -> float:
    a = b = c = d = 0.0
    for i in range(np.uint64(len(x) // 4)):
        j = np.uint64(4) * i
        a, b = a + x[j] ** 2, b + x[j + np.uint64(1)] ** 2
        c, d = c + x[j + np.uint64(2)] ** 2, d + x[j + np.uint64(3)] ** 2
    for i in range(len(x) // 4 * 4, len(x)):
        a += x[i] ** 2
    return a + b + c + d


@kernel
def _misfit(A: Operator, x: Array, y: Array, gradient: Array) -> float:
    """|Ax - y|^2, where y is zero past its end. Half its gradient is added to `gradient`, unless that is empty."""
    residual = np.zeros(A.rows)
    for i in range(len(y)):
        residual[i] = -y[i]
    _add_product(A, np.bool_(False), x, residual)
    if len(gradient):
        _add_product(A, np.bool_(True), residual, gradient)
    return _squares(residual)


@kernel
def _values(forms: tuple[Pointwise, ...], jets: Array, values: Array) -> None:
    """Fills `values` with F, and replaces each jet by F's derivative with respect to it."""
    first = row = 0
    for form in forms:
        for at in range(0, form.rows, PIECE):
            registers, size = form.registers[at // PIECE % len(form.registers)], min(PIECE, form.rows - at)
            for k in range(len(form.outputs) - 1):
                part = jets[first + k * form.rows + at :]
                for i in range(size):
                    registers[k, i] = part[i]
            run(form.operations, registers, size)
            for k in range(len(form.outputs)):
                source = registers[form.outputs[k]]
                part = jets[first + (k - 1) * form.rows + at :] if k else values[row + at :]
                for i in range(size):
                    part[i] = source[i]
        first, row = first + (len(form.outputs) - 1) * form.rows, row + form.rows


@kernel
def _penalty(
    problem: Problem, forms: tuple[Pointwise, ...], w: Array, work: Array, rows: int, gradient: Array
) -> float:
    """nu |W F(Bw)|^2; half its gradient replaces `gradient`."""
    jets, values, cotangent = work[2 * rows :], work[:rows], work[rows : 2 * rows]
    jets.fill(0.0)
    _add_product(problem.B, np.bool_(False), w, jets)
    _values(forms, jets, values)
    if problem.has_weights:
        cotangent.fill(0.0)
        squares = _misfit(problem.W, values, values[:0], cotangent)
    else:
        cotangent, squares = values, _squares(values)
    first = row = 0
    for form in forms:
        for _ in range(len(form.outputs) - 1):
            part, factors = jets[first:], cotangent[row:]
            for i in range(form.rows):
                part[i] *= problem.nu * factors[i]
            first += form.rows
        row += form.rows
    gradient.fill(0.0)
    _add_product(problem.B, np.bool_(True), jets, gradient)
    return problem.nu * squares


@kernel
def adam(
    problem: Problem,
    forms: tuple[Pointwise, ...],
    state: Array,
    record: Array,
    first: int,
    last: int,
    rate: float,
    decay: float,
    patience: float,
    tol: float,
) -> tuple[int, bool]:
    """Epochs first..last. `state` is w, its two moments and the best w; `record` is the best value watched and the
    epoch of its last clear fall. Returns the epochs done, and whether that fall is too long ago."""
    w, mean, square, best = state[0], state[1], state[2], state[3]
    rows = 0
    for form in forms:
        rows += form.rows
    work, gradient = np.empty(2 * rows + problem.B.rows), np.empty(len(w))
    for epoch in range(first, last):
        watched = _penalty(problem, forms, w, work, rows, gradient) + _misfit(problem.Q, w, problem.y, gradient)
        if len(problem.held_values) and math.isfinite(watched):
            watched = _misfit(problem.held_design, w, problem.held_values, gradient[:0])
        else:
            watched += problem.xi * _squares(w)
        if watched < (1 - tol) * record[0]:
            record[0], record[1] = watched, epoch
            for j in range(len(w)):
                best[j] = w[j]
        if not math.isfinite(watched):
            w[0] = math.nan
        if epoch - record[1] >= patience or not math.isfinite(watched):
            return epoch + 1, True
        step = rate * decay ** float(epoch) / (1 - 0.9 ** (epoch + 1.0))
        bias = 1 / (1 - 0.999 ** (epoch + 1.0))
        for j in range(len(w)):
            g = 2 * (gradient[j] + problem.xi * w[j])
            # The constants keep idle moments from decaying into subnormal numbers, which are slow.
            mean[j], square[j] = 0.9 * mean[j] + 0.1 * g + 1e-100, 0.999 * square[j] + 0.001 * g * g + 1e-200
            w[j] -= step * mean[j] / (math.sqrt(square[j] * bias) + 1e-8)
    return last, False
