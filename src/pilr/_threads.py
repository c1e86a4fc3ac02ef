"""The thread setting, the pool that runs Numba kernels, and the share that BLAS gets.

Kernels are serial and release the GIL. Numba's own threading layers are avoided: one kills forked
children and the other aborts on concurrent calls.
"""

import functools
import numbers
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

_chosen: int | None = None
_pool: ThreadPoolExecutor | None = None
_lock = threading.Lock()
_blas_requests: dict[int, int] = {}  # by thread
_blas_original: list[int] = []
_blas_limit: int | None = None
_UNCHANGED = nullcontext()


def set_threads(n: int | None) -> None:
    """Use at most `n` threads in every kernel. None restores the default."""
    global _chosen, _pool
    if n is not None and (not isinstance(n, numbers.Integral) or n < 1):
        raise ValueError(f"set_threads takes a positive integer or None, got {n!r}")
    with _lock:
        _chosen = None if n is None else int(n)
        _pool = None


def get_threads() -> int:
    """The thread count: by default the CPUs this process may use, capped by OMP_NUM_THREADS."""
    if _chosen is not None:
        return _chosen
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    limit = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    return min(cpus, int(limit)) if limit.isdigit() and int(limit) > 0 else cpus


def in_chunks(work: Callable[[int, int], Any], total: int, grain: int) -> None:
    """Call `work(start, stop)` over `range(total)`, on threads if each gets `grain` items or more."""
    global _pool
    threads = get_threads() if total >= 2 * grain else 1
    parts = min(threads, total // max(grain, 1))
    if parts <= 1:
        work(0, total)
        return
    with _lock:
        pool = _pool = _pool or ThreadPoolExecutor(threads - 1, thread_name_prefix="pilr")
    cuts = [total * k // parts for k in range(parts + 1)]
    futures = [pool.submit(work, cuts[k], cuts[k + 1]) for k in range(1, parts)]
    work(0, cuts[1])
    for k, future in enumerate(futures, 1):
        # Taking back what no worker has started keeps nested and concurrent calls from waiting on each other.
        if future.cancel():
            work(cuts[k], cuts[k + 1])
        else:
            future.result()


@functools.cache
def _blas_libraries() -> list[Any]:
    import scipy.linalg  # noqa: F401  (its BLAS must be loaded before the search)
    from threadpoolctl import ThreadpoolController

    return list(ThreadpoolController().select(user_api="blas").lib_controllers)


def _apply_blas_limit() -> None:
    global _blas_limit
    limit = min(_blas_requests.values(), default=None)
    if limit != _blas_limit:
        for library, original in zip(_blas_libraries(), _blas_original):
            library.set_num_threads(min(original, limit or original))
    _blas_limit = limit


def blas_threads(parallel: bool) -> AbstractContextManager[None]:
    """Give BLAS our thread count, or one thread where the work is small or the threads are ours.

    A thread's innermost request counts. The setting belongs to the whole process, so overlapping threads get the
    smallest of theirs.
    """
    request = get_threads() if parallel else 1
    return _UNCHANGED if request == _blas_requests.get(threading.get_ident()) else _requesting(request)


@contextmanager
def _requesting(request: int) -> Iterator[None]:
    thread = threading.get_ident()
    outer = _blas_requests.get(thread)
    with _lock:
        if not _blas_requests:
            _blas_original[:] = [library.get_num_threads() for library in _blas_libraries()]
        _blas_requests[thread] = request
        _apply_blas_limit()
    try:
        yield
    finally:
        with _lock:
            _blas_requests.pop(thread, None)
            _blas_requests.update({thread: outer} if outer else {})
            _apply_blas_limit()


def _after_fork() -> None:
    global _pool, _lock
    _pool = None
    _lock = threading.Lock()
    if _blas_requests:
        _blas_requests.clear()
        _apply_blas_limit()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
