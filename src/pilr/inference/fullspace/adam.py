"""The paper's solver for nonlinear equations: Adam on the penalised objective, from w = 0."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.sparse as sp

from pilr import _checks, report
from pilr._kernels import descent
from pilr._kernels.descent import Operator, Pointwise
from pilr._kernels.tape import Tape
from pilr._types import TINY, Array, Matrix
from pilr.discrete.system import System
from pilr.discrete.terms import FormTerm
from pilr.inference.data.measurements import Measurement
from pilr.inference.objective import Estimate, Hyperparameters, Objective
from pilr.linalg.newton import Outcome, Status

DEFAULTS = {"learning_rate": 1e-2, "decay": 0.999, "patience": 100.0}
#: The defaults of `max_iter` and `tol`: the paper's epochs, and the share by which an error must fall to count.
EPOCHS = 2000
TOLERANCE = 1e-4
#: Gaps in a diagonal up to this long are filled with zeros, which cost less than starting another run.
GAP = 3
#: Products in one call of the kernel, between which Ctrl-C is heard.
UNINTERRUPTED = 2 * 10**7


def _operator(matrix: Matrix) -> Operator:
    entries = sp.coo_array(matrix)
    order = np.lexsort((entries.row, entries.col - entries.row))
    row = entries.row[order]
    column = entries.col[order]
    value = entries.data[order].astype(float)
    gaps = np.diff(row, prepend=0)
    opens = (gaps > GAP) | (np.diff(column - row, prepend=-matrix.shape[0]) != 0)
    at = np.cumsum(np.where(opens, 1, gaps)) - 1
    values = np.bincount(at, value).astype(float)
    runs = np.column_stack([row[opens], column[opens], np.diff(at[opens], append=len(values))])
    return Operator(runs.astype(np.uint64), values, matrix.shape[0])


def _registers(term: FormTerm, tape: Tape) -> Array:
    """A tape's registers in pieces of rows, with the known values in place. One piece serves if they are all
    numbers."""
    jets = len(term.form.jets)
    shape = term.rows.shape if any(map(np.ndim, term.known)) else (descent.PIECE,)
    rows = math.prod(shape)
    count = jets + len(term.known) + len(tape.constants) + len(tape.operations)
    registers = np.ones((count, -(-rows // descent.PIECE) * descent.PIECE))
    for k, value in enumerate([*term.known, *tape.constants], jets):
        registers[k, :rows] = np.broadcast_to(value, shape).ravel()
    return np.ascontiguousarray(registers.reshape(len(registers), -1, descent.PIECE).swapaxes(0, 1))


def _pieces(system: System) -> tuple[Operator, Operator | None, tuple[Pointwise, ...]]:
    """B, which gives every jet; the map from values of F to sqrt(T) p, unless it is the identity; and each F."""
    jets = []
    weights = []
    forms = []
    for term in system.terms:
        count = len(term.form.jets)
        rows = math.prod(term.rows.shape)
        jets += [sp.csr_array(term.rows.assemble([float(j == k) for j in range(count)])) for k in range(count)]
        weights.append(sp.csr_array(term.weigh(sp.eye_array(rows, format="csr"))))
        tape = term.form.gradient
        forms.append(Pointwise(tape.operations, tape.outputs, _registers(term, tape), rows))
    B = sp.vstack(jets, format="csr")
    W = sp.block_diag(weights, format="csr")
    B.eliminate_zeros()
    if system.kept is None and system.weight_root is None:
        return _operator(B), None, tuple(forms)
    W = W if system.kept is None else W[system.kept]
    return _operator(B), _operator(W if system.weight_root is None else system.weight_root @ W), tuple(forms)


def fit(
    objective: Objective,
    hyper: Hyperparameters,
    epochs: int | None,
    tol: float | None,
    options: dict[str, Any] | None,
    held_out: Sequence[Measurement] | None,
    start: Estimate | None,
) -> tuple[Array, Outcome]:
    """The best w, and the outcome, which is convergence if early stopping ended the run.

    The error on what is `held_out` is watched if there is any, and else the objective.
    """
    system = objective.system
    if any(term.laws for term in system.terms):
        raise ValueError("solver='adam' takes no parameter that depends on the state; use solver='auto'")
    design, y, _ = objective.data_rows(None)
    for name in options or ():
        _checks.choice(name, "a key of solver_options", DEFAULTS)
    rate, decay, patience = (
        _checks.number((options or {}).get(name, value), name, least=TINY) for name, value in DEFAULTS.items()
    )
    if "adam" not in system.shared:
        system.shared["adam"] = _pieces(system)
    B, W, blank = system.shared["adam"]
    forms = tuple(form._replace(registers=form.registers.copy()) for form in blank)
    L = system.smoothness_root(hyper.order)
    nothing = sp.csr_array((0, system.width))
    quadratic = sp.vstack([sp.csr_array(design), nothing if L is None else math.sqrt(hyper.xi) * sp.csr_array(L)])
    held = None if held_out is None else Objective(system, held_out, objective.units).data_rows(None)
    problem = descent.Problem(
        _operator(quadratic),
        np.pad(y, (0, quadratic.shape[0] - len(y))),
        hyper.xi if L is None else 0.0,
        hyper.nu,
        B,
        W or _operator(nothing),
        W is not None,
        _operator(nothing if held is None else held.design),
        np.empty(0) if held is None else held.y,
    )
    state = np.zeros((4, system.width))
    state[0] = objective.units.to_v(start.w) if start else 0
    record = np.array([math.inf, 0.0])
    epochs = epochs or EPOCHS
    done = 0
    stopped = False
    while done < epochs and not stopped:
        until = min(done + max(UNINTERRUPTED // (len(B.value) + 1), 1), epochs)
        done, stopped = descent.adam(
            problem, forms, state, record, done, until, rate, decay, patience, tol or TOLERANCE
        )
    if record[0] == math.inf:
        raise ValueError("the equation is not finite at w = 0, where Adam starts; use solver='auto'")
    status = Status.CONVERGED if stopped else Status.OUT_OF_STEPS
    report.current().starts.append("the last fit" if start else "w = 0")
    report.current().steps += done
    best = state[-1].copy()
    return best, Outcome(status if math.isfinite(state[0].sum()) else Status.NOT_FINITE, done)
