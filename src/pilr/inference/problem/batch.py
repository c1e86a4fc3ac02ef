"""Runs of one ODE, solved and read together. Such a run takes microseconds, so it cannot afford calls of its own."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from pilr._kernels.tape import broadcast
from pilr._types import Array, Matrix
from pilr.bases.base import stack
from pilr.discrete.terms import FormTerm, Term
from pilr.forward.model import SteppedModel
from pilr.forward.modes import Modes
from pilr.forward.stepping import Solution
from pilr.inference.problem.sampler import Run, Sampler
from pilr.linalg.matrices import csr


class _Column(NamedTuple):
    """The term that reads one column of y in all the runs. For each reading, its run and its row among all the
    problem's. The values of its jets are those `rows` of the batch's table."""

    term: Term
    runs: Array
    places: Array
    rows: slice


def _tables(term: Term) -> list[Matrix]:
    """The rows on w that give each of its jets."""
    if not isinstance(term, FormTerm):
        return [csr(term.jacobian(None))]
    return [csr(term.rows.assemble(list(unit))) for unit in np.eye(len(term.form.jets))]


class Batch:
    """The runs with these `numbers` have one model, and the first has this sampler. Each run has a row of `cuts`
    among the rows of the problem, as in a Gram."""

    def __init__(self, sampler: Sampler, runs: Sequence[Run], numbers: Array, cuts: Array) -> None:
        assert isinstance(sampler.model, SteppedModel)
        self.sampler, self.model, self.numbers = sampler, sampler.model, numbers
        self.columns, tables, owners, first = [], [], [], 0
        for c, counts in enumerate(np.diff(cuts[numbers]).T):
            if counts.any():
                term = sampler.term_for([runs[k].measurements[c] for k in numbers[counts > 0]])
                own = np.repeat(np.arange(len(numbers)), counts)
                places = np.arange(len(own)) + (cuts[numbers, c] - counts.cumsum() + counts)[own]
                tables += (jets := _tables(term))
                owners += [own] * len(jets)
                self.columns.append(_Column(term, own, places, slice(first, first := first + len(jets) * len(own))))
        table, owner = stack([sp.csr_array((0, self.model.system.width)), *tables]), np.concatenate([[], *owners])
        shifts = np.repeat(table.shape[1] * owner.astype(np.int64), np.diff(table.indptr))
        self._table = sp.csr_array(
            (table.data, table.indices + shifts, table.indptr), (first, len(numbers) * table.shape[1])
        )
        self._levels = self.model.last_levels(table)
        order = owner.argsort(kind="stable")
        self._readers = self.model.readers(table[order], owner[order].searchsorted(np.arange(len(numbers) + 1)))
        self._order = order.argsort()

    @staticmethod
    def serves(sampler: Sampler) -> bool:
        """Whether the model is that of a plain ODE, and the readings are at points."""
        model = sampler.model
        is_plain = type(model) is SteppedModel and not (model.is_relaxed or model.levelling.gauges or sampler.spaces)
        forms = (term for term in sampler.terms if isinstance(term, FormTerm))
        return is_plain and len(model.grid.axes) == 1 and not any(one.laws or one.quadrature for one in forms)

    def last_levels(self, out: Array) -> None:
        for _, runs, places, rows in self.columns:
            out[places] = self._levels[rows].reshape(-1, len(runs)).max(axis=0, initial=0)

    def solved(
        self,
        modes: Sequence[Modes],
        theta: Array,
        z: Array,
        means: Array,
        sizes: Array,
        tolerance: float,
        horizon: int,
        near: Sequence[Solution],
    ) -> list[Solution] | None:
        """From a row of theta and of z for each run. None if one blows up."""
        synthesis, model = self.sampler.synthesis(modes), self.model
        sides = synthesis.changes(z.T).T + synthesis.mean
        return model.solve_runs(self.sampler.units * theta, sides, model.guess(means), sizes, tolerance, horizon, near)

    def _inputs(self, solutions: Sequence[Solution]) -> Iterator[tuple[_Column, list[Array]]]:
        """Those of each column's tapes."""
        jets, thetas = (
            self._table @ np.concatenate([one.w for one in solutions]),
            np.array([one.theta for one in solutions]),
        )
        for column in self.columns:
            term, known = column.term, []
            if isinstance(term, FormTerm):
                known = list(term.known)
                for j in term.form.unknown:
                    known[j] = thetas[column.runs, self.sampler.unknowns.slices[term.form.known[j].name].start]
            yield column, [*jets[column.rows].reshape(-1, len(column.runs)), *known]

    @np.errstate(all="ignore")
    def predicted(self, solutions: Sequence[Solution], out: Array) -> None:
        for (term, _, places, _), inputs in self._inputs(solutions):
            out[places] = (broadcast(term.form.value, inputs) if isinstance(term, FormTerm) else inputs)[0]

    @np.errstate(all="ignore")
    def jacobian(self, solutions: Sequence[Solution], modes: Sequence[Modes], tolerance: float, out: Array) -> None:
        """Each reading's row holds its slopes in the x of its run."""
        units, columns = self.sampler.units, np.eye(out.shape[1])
        by_theta, by_side = (
            units[:, None] * columns[: len(units)],
            self.sampler.synthesis(modes).changes(columns[len(units) :]),
        )
        changes = self.model.tangent_of_runs(solutions, self._readers, by_theta, by_side, tolerance)[self._order]
        for (term, runs, places, rows), inputs in self._inputs(solutions):
            if not isinstance(term, FormTerm):
                out[places] = changes[rows]
                continue
            found, form = np.zeros((len(runs), out.shape[1])), term.form
            slopes = (
                np.nan_to_num(x, posinf=0, neginf=0)
                for tape in (form.partials, form.sensitivities)
                for x in broadcast(tape, inputs)
            )
            for jet in changes[rows].reshape(len(form.jets), *found.shape):
                found += np.reshape(next(slopes), (-1, 1)) * jet
            for j in form.unknown:
                k = self.sampler.unknowns.slices[form.known[j].name].start
                found[:, k] += units[k] * next(slopes)
            out[places] = found
