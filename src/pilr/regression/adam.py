"""The paper's solver for nonlinear equations: Adam on the penalised objective, from w = 0."""

import math
from typing import Any

import numpy as np
import scipy.sparse as sp

from pilr import _checks
from pilr._kernels import descent
from pilr._kernels.descent import Operator, Pointwise
from pilr._kernels.tape import Tape
from pilr._types import Array, Matrix
from pilr.regression.linear import Choice
from pilr.regression.observations import Frame, Observations
from pilr.variety.block import Block
from pilr.variety.system import System

DEFAULTS = {"learning_rate": 1e-2, "decay": 0.999, "patience": 100.0}


def _operator(matrix: Matrix) -> Operator:
    entries = sp.coo_array(matrix)
    order = np.lexsort((entries.row, entries.col - entries.row))
    row, column, value = entries.row[order], entries.col[order], entries.data[order].astype(float)
    gaps = np.diff(row, prepend=0)
    opens = (gaps > 3) | (np.diff(column - row, prepend=-(2**40)) != 0)  # short gaps are filled with zeros
    at = np.cumsum(np.where(opens, 1, gaps)) - 1
    values = np.bincount(at, value).astype(float)
    runs = np.column_stack([row[opens], column[opens], np.diff(at[opens], append=len(values))])
    return Operator(runs.astype(np.uint64), values, matrix.shape[0])


def _registers(block: Block, tape: Tape) -> Array:
    """A tape's registers in pieces of rows, with the known values in place. One piece serves if they are all
    numbers."""
    jets = len(block.form.jets)
    shape = block.rows.shape if any(map(np.ndim, block.known)) else (descent.PIECE,)
    rows = math.prod(shape)
    count = jets + len(block.known) + len(tape.constants) + len(tape.operations)
    registers = np.ones((count, -(-rows // descent.PIECE) * descent.PIECE))
    for k, value in enumerate([*block.known, *tape.constants], jets):
        registers[k, :rows] = np.broadcast_to(value, shape).ravel()
    return np.ascontiguousarray(registers.reshape(len(registers), -1, descent.PIECE).swapaxes(0, 1))


def _pieces(system: System) -> tuple[Operator, Operator | None, tuple[Pointwise, ...]]:
    """B, which gives every jet; the map from values of F to sqrt(T) p, unless it is the identity; and each F."""
    jets, weights, forms = [], [], []
    for block in system.blocks:
        count, rows = len(block.form.jets), math.prod(block.rows.shape)
        jets += [sp.csr_array(block.rows.assemble([float(j == k) for j in range(count)])) for k in range(count)]
        weights.append(sp.csr_array(block.weigh(sp.eye_array(rows, format="csr"))))
        tape = block.form.gradient
        forms.append(Pointwise(tape.operations, tape.outputs, _registers(block, tape), rows))
    B, W = sp.vstack(jets, format="csr"), sp.block_diag(weights, format="csr")
    B.eliminate_zeros()
    if system.kept is None and system.weight_root is None:
        return _operator(B), None, tuple(forms)
    W = W if system.kept is None else W[system.kept]
    return _operator(B), _operator(W if system.weight_root is None else system.weight_root @ W), tuple(forms)


def fit(
    system: System,
    frame: Frame,
    choice: Choice,
    epochs: int | None,
    tol: float | None,
    options: dict[str, Any] | None,
    validation: Observations | None,
) -> tuple[Array, bool, int]:
    """The best w, whether early stopping ended the run, and the number of epochs.

    The error on `validation` is watched if there is one, and else the objective.
    """
    for name in options or ():
        _checks.choice(name, "a key of solver_options", DEFAULTS)
    rate, decay, patience = (
        _checks.number((options or {}).get(name, value), name, least=1e-300) for name, value in DEFAULTS.items()
    )
    if "adam" not in system.shared:
        system.shared["adam"] = _pieces(system)
    B, W, blank = system.shared["adam"]
    forms = tuple(form._replace(registers=form.registers.copy()) for form in blank)
    L, nothing = system.smoothness_root(choice.order), sp.csr_array((0, system.width))
    quadratic = sp.vstack(
        [sp.csr_array(frame.design), nothing if L is None else math.sqrt(choice.xi) * sp.csr_array(L)]
    )
    held = None if validation is None else Frame(validation)
    problem = descent.Problem(
        _operator(quadratic),
        np.pad(frame.y, (0, quadratic.shape[0] - len(frame.y))),
        choice.xi if L is None else 0.0,
        choice.nu,
        B,
        W or _operator(nothing),
        W is not None,
        _operator(nothing if held is None else held.design),
        np.empty(0) if held is None else held.y,
    )
    state, record = np.zeros((4, system.width)), np.array([math.inf, 0.0])
    epochs, done, stopped = epochs or 2000, 0, False
    while done < epochs and not stopped:  # in short runs, between which Ctrl-C is heard
        until = min(done + max(2 * 10**7 // (len(B.value) + 1), 1), epochs)
        done, stopped = descent.adam(problem, forms, state, record, done, until, rate, decay, patience, tol or 1e-4)
    if record[0] == math.inf:
        raise ValueError("the equation is not finite at w = 0, where Adam starts; use solver='auto'")
    return state[3].copy(), stopped and math.isfinite(state[0].sum()), done
