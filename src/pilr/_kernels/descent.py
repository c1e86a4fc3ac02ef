"""Adam (Kingma and Ba 2015) on |Qw - y|^2 + xi |w|^2 + nu |W F(Bw)|^2."""

import math
from typing import NamedTuple

import numpy as np

from pilr._kernels.jit import kernel
from pilr._kernels.tape import run
from pilr._types import Array

PIECE = 256


class Operator(NamedTuple):
    """CSR with unsigned indices."""

    start: Array
    column: Array
    value: Array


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
    B_transposed: Operator
    W: Operator
    has_weights: bool
    held_design: Operator
    held_values: Array


@kernel
def _product(A: Operator, x: Array, out: Array) -> None:
    start, column, value = A
    for i in range(len(start) - 1):
        total = 0.0
        for e in range(start[i], start[i + 1]):
            total += value[e] * x[column[e]]
        out[i] = total


@kernel
def _misfit(A: Operator, x: Array, y: Array, gradient: Array) -> float:
    """|Ax - y|^2, where y is zero past its end. Half its gradient is added to `gradient`, unless that is empty."""
    start, column, value = A
    squares = 0.0
    for i in range(len(start) - 1):
        total = -y[i] if i < len(y) else 0.0
        for e in range(start[i], start[i + 1]):
            total += value[e] * x[column[e]]
        squares += total * total
        if len(gradient):
            for e in range(start[i], start[i + 1]):
                gradient[column[e]] += value[e] * total
    return squares


@kernel
def _values(forms: tuple[Pointwise, ...], jets: Array, values: Array) -> None:
    """Fills `values` with F, and replaces each jet by F's derivative with respect to it."""
    first = row = 0
    for form in forms:
        for at in range(0, form.rows, PIECE):
            registers, size = form.registers[at // PIECE], min(PIECE, form.rows - at)
            for k in range(len(form.outputs) - 1):
                part = jets[first + k * form.rows + at :]
                for i in range(size):
                    registers[k, i] = part[i]
            run(form.operations, registers, size)
            for k in range(len(form.outputs)):
                source, part = (
                    registers[form.outputs[k]],
                    jets[first + (k - 1) * form.rows + at :] if k else values[row + at :],
                )
                for i in range(size):
                    part[i] = source[i]
        first, row = first + (len(form.outputs) - 1) * form.rows, row + form.rows


@kernel
def _penalty(
    problem: Problem, forms: tuple[Pointwise, ...], w: Array, work: Array, rows: int, gradient: Array
) -> float:
    """nu |W F(Bw)|^2; half its gradient replaces `gradient`."""
    jets, values, pull = work[2 * rows :], work[:rows], work[rows : 2 * rows]
    _product(problem.B, w, jets)
    _values(forms, jets, values)
    squares = 0.0
    for i in range(rows):
        pull[i] = 0.0 if problem.has_weights else values[i]
        squares += pull[i] * pull[i]
    squares += _misfit(problem.W, values, values[:0], pull)
    first = row = 0
    for form in forms:
        for _ in range(len(form.outputs) - 1):
            part, factors = jets[first:], pull[row:]
            for i in range(form.rows):
                part[i] *= problem.nu * factors[i]
            first += form.rows
        row += form.rows
    _product(problem.B_transposed, jets, gradient)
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
    work, gradient = np.empty(2 * rows + len(problem.B.start) - 1), np.empty(len(w))
    for epoch in range(first, last):
        watched = _penalty(problem, forms, w, work, rows, gradient) + _misfit(
            problem.Q, w, problem.y, gradient
        )
        if len(problem.held_values) and math.isfinite(watched):
            watched = _misfit(problem.held_design, w, problem.held_values, gradient[:0])
        else:
            for j in range(len(w)):
                watched += problem.xi * w[j] * w[j]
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
