"""What the machine can do, measured in the same run."""

import numpy as np
import scipy.linalg

from pilr._threads import in_chunks

from .registry import Work, add, equal_to


def copy(fresh):
    """A fresh target must first be mapped and cleared by the system, as the output of a kernel must."""
    source, kept = np.ones(2**26), None if fresh else np.ones(2**26)

    def run():
        target = np.empty(2**26) if fresh else kept
        in_chunks(lambda a, b: np.copyto(target[a:b], source[a:b]), len(source), 1)
        return target[-1]

    return Work({"pilr": run}, equal_to(1))


def dgemm():
    A = np.ones((3000, 3000), order="F")
    return Work({"pilr": lambda: scipy.linalg.blas.dgemm(1.0, A, A)[0, 0]}, equal_to(3000))


add("limits", "copy", 2**26, copy, False, traffic=2**30)
add("limits", "fresh copy", 2**26, copy, True, traffic=2**30)
add("limits", "dgemm", 3000, dgemm, flops=2 * 3000**3)
