"""How often the exact terms are found: `python -m benchmarks.selection [seeds] [name ...]`."""

import sys
import time

import numpy as np

from .cases.discovery import PROBLEMS, WIDTHS, by_pilr, by_pysindy
from .cases.registry import is_installed


def _tally(name, seeds, contender):
    """The exact finds, and the seconds of each."""
    exact, seconds = 0, []
    for seed in range(seeds):
        problem = PROBLEMS[name](rng := np.random.default_rng(seed))
        run, start = contender(problem, rng), time.perf_counter()
        exact += run() == problem.truth.keys()
        seconds.append(time.perf_counter() - start)
    return exact, seconds


def main(seeds=20, *names):
    """PySINDy gets the best of the WIDTHS, on a lattice of as many readings and on the whole solution."""
    for name in names or PROBLEMS:
        tallies = {"pilr": _tally(name, int(seeds), by_pilr)}
        for who, is_whole in (("PySINDy, as many readings", False), ("PySINDy, every node", True)):
            if is_installed("PySINDy"):
                tallies[who] = max(
                    _tally(
                        name,
                        int(seeds),
                        lambda p, rng, w=width, n=is_whole: by_pysindy(p, rng, None if n else p.readings, w),
                    )
                    for width in WIDTHS
                )
        for who, (exact, seconds) in tallies.items():
            times = f"median {np.median(seconds):.2g} s, most {max(seconds):.2g} s"
            print(f"{name}, {who}: {exact} of {seeds} exact, {times}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
