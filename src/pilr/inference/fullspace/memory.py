"""Whether a fit on a grid can fit in memory at all. Each bound is a low one: what passes is checked again later."""

from pilr import _checks
from pilr.bases import Grid
from pilr.discrete.grid.modes import mode_counts
from pilr.discrete.penalty import SystemPenalty
from pilr.discrete.system import System
from pilr.inference.fullspace.tuning import Candidates
from pilr.linalg.factors.triangle import CHOLESKY_BYTES
from pilr.linalg.routes.sweep import MOST_COLUMNS

#: Any route that assembles the rows takes this many bytes for each value of w and each axis.
VALUE_BYTES = 200
#: A sparse factor has this many entries, or more, for each pair of values in a slab that cuts the grid in two and is as
#: thick as the order of smoothness. It was measured on grids with up to three axes, and with four.
SLAB_ENTRIES = (5, 2.5)


def require_grid_memory(system: System, candidates: Candidates) -> None:
    """Refuses before the search for a start, which may take long."""
    grid = system.basis
    is_constant = system.is_linear and not any(term.form.varies for term in system.terms)
    if not (isinstance(grid, Grid) and system.is_on_nodes) or is_constant:  # that has routes which assemble nothing
        return
    _checks.require_memory(VALUE_BYTES * len(grid.axes) * float(system.width), "The fit", "use a coarser grid")
    has_modes = candidates.allows_modes and mode_counts(system, not candidates.is_exact)
    has_few = candidates.is_exact and system.width - system.size <= MOST_COLUMNS
    if (has_modes or has_few) and SystemPenalty(system).level_count:
        return
    if any(xi > 0 for xi in candidates.xi or [1]):
        slab = min(candidates.orders) * system.width / max(grid.shape)
        remedy = "use a coarser grid, or leave xi and smoothness at 'auto', under which a stepped equation is swept"
        _checks.require_memory(CHOLESKY_BYTES * SLAB_ENTRIES[len(grid.axes) > 3] * slab**2, "The sparse factor", remedy)
