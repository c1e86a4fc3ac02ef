"""Prints what a second thread gains. An argument is a regular expression that picks cases."""

import re
import sys
import time

import pilr

from .cases import CASES
from .table import seconds

#: For each threaded kernel, a case in which it takes most of the time; and then the headline fits.
KERNELS = {
    "residual": "nonlinear diffusion residual, 1e+07",
    "sparse assembly": "heat matrix, 1e+07",
    "dense assembly": "collocation matrix, 25000 rows, 101",
    "sketch": "rank, 25000 rows, 801",
    "pivoted QR": "rank, square, nullity 20, 4000",
    "batched ranks, small": "ranks of 256 matrices, 100 rows, 101",
    "batched ranks, tall": "ranks of 64 Burgers Jacobians, 5000 rows, 200",
    "streamed QR": "streamed fit, 101 functions, 1e+07",
    "frontal Cholesky": "Laplace fit, nu = xi, 262144",
    "frontal LU": "Poisson solve, not separable, 262144",
    "frontal QR": "exact Laplace fit, 65536",
    "banded modes": "heat fit, nu = xi, 1e+07",
    "forward, KdV": "KdV from a cosine, 25728",
    "forward, in the plane": "fronts in the plane, 33792",
    "forward, a million nodes": "fronts in the plane, 1.06496e+06",
    "forward, a flow": "Navier-Stokes, 532480",
    "forward, 10^8 nodes": "fronts in the plane, 1.00925e+08",
    "stepping": "heat fit, nu = inf, 1e+06",
}
#: Runs on one thread and on two alternate at least so many times, and for this many seconds.
ROUNDS = 3
SECONDS = 3


def timed(run, threads):
    """The seconds that pass, and those for which the cores are busy."""
    pilr.set_threads(threads)
    wall, busy = time.perf_counter(), time.process_time()
    run()
    return time.perf_counter() - wall, time.process_time() - busy


def row(kernel, name):
    run = CASES[name].prepare().runs["pilr"]
    CASES[name].prepare.cache_clear()
    ones, twos = [], []
    while len(ones) < ROUNDS or sum(wall for wall, _ in ones + twos) < SECONDS:
        ones.append(timed(run, 1))
        twos.append(timed(run, 2))
    (one, _), (two, busy) = min(ones), min(twos)
    serial = min(max(2 * two / busy - 1, 0), 1)
    return [kernel, name, seconds(one), seconds(two), f"{one / two:.2f}", f"{serial:.0%}"]


def main():
    print("| kernel | case | one thread | two | gain | serial |\n" + "| --- " * 6 + "|")
    for kernel, name in KERNELS.items():
        if re.search("|".join(sys.argv[1:]), kernel):
            try:
                print("| " + " | ".join(row(kernel, name)) + " |", flush=True)
            except NotImplementedError as missing:
                print(f"Skipped {kernel}: {missing}", file=sys.stderr)


if __name__ == "__main__":
    main()
