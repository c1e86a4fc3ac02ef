"""How often the exact terms are found: `python -m benchmarks.selection [seeds] [name ...]`."""

import sys
import time
import warnings

import numpy as np

from .cases.discovery import PROBLEMS, WIDTHS, by_pilr, by_pysindy
from .cases.registry import is_installed

#: The seeds of a pilot.
PILOT = 3


def _tally(name, seeds, contender):
    """The exact finds, and the seconds of each."""
    exact, seconds = 0, []
    for seed in range(seeds):
        problem = PROBLEMS[name](rng := np.random.default_rng(seed))
        run, start = contender(problem, rng), time.perf_counter()
        exact += run() == problem.truth.keys()
        seconds.append(time.perf_counter() - start)
    return exact, seconds


def _peer(width, is_whole):
    return lambda problem, rng: by_pysindy(problem, rng, None if is_whole else problem.readings, width)


def main(seeds=20, *names):
    """PySINDy gets a lattice of as many readings, and then the whole solution; each at its best width in a pilot."""
    warnings.simplefilter("ignore")
    for name in names or PROBLEMS:
        tallies = {"pilr": _tally(name, int(seeds), by_pilr)}
        for who, is_whole in (("PySINDy, as many readings", False), ("PySINDy, every node", True)):
            if is_installed("PySINDy"):
                width = max(WIDTHS, key=lambda width: _tally(name, PILOT, _peer(width, is_whole))[0])
                tallies[who] = _tally(name, int(seeds), _peer(width, is_whole))
        for who, (exact, seconds) in tallies.items():
            times = f"median {np.median(seconds):.2g} s, most {max(seconds):.2g} s"
            print(f"{name}, {who}: {exact} of {seeds} exact, {times}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
