"""The thread policy: how the cores are shared between our own threads and those of BLAS.

BLAS's workers spin while they wait, which on a busy machine slows small calls a hundredfold. So
it is held to one thread while ours run: `own_threads` for one job, `worker_pool` for many at once.
It keeps its threads only for a lone fit that has work for them (`fit_threads`), and in a Ray
worker, whose cores are reserved (`blas_threads`).
"""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from itertools import pairwise, repeat
from typing import Any, TypeVar

import joblib
import scipy.linalg  # noqa: F401  (loads SciPy's own BLAS, so that the controller finds it)
from threadpoolctl import ThreadpoolController

T = TypeVar("T")
R = TypeVar("R")

_NANOSECONDS_FOR_A_THREAD = 400_000
# Beyond these sizes, a fit keeps BLAS's own threads busy.
_MANY_FACTORISED_ROWS = 1500
_MANY_LINEAR_FEATURES = 500

_lock = threading.RLock()
_limiters: list[Any] = []  # of the process-wide limits, oldest first
_holders: list[int] = []  # the threads that set them


@cache
def available_cores() -> int:
    """The cores of this process, within its affinity and its container's limit."""
    return joblib.cpu_count()


@cache
def _blas() -> tuple[ThreadpoolController, ThreadpoolController]:
    """The BLAS libraries whose limit holds for the whole process, and those where it is a thread's.

    Finding them takes longer than a small search, so it is done once.
    """
    found = ThreadpoolController().select(user_api="blas")
    shared: list[str] = []
    own: list[str] = []
    for each in found.info():
        by_openmp = each["internal_api"] == "openblas" and each["threading_layer"] == "openmp"
        is_own = each["internal_api"] == "mkl" or (by_openmp and os.name != "nt")
        (own if is_own else shared).append(each["filepath"])
    return found.select(filepath=shared), found.select(filepath=own)


@contextmanager
def blas_threads(count: int) -> Iterator[None]:
    """Limit BLAS for this thread, and for all if it has one limit. Calls may end in any order."""
    with _lock:
        shared, own = _blas()
        own_limiter = own.limit(limits=count)
        _limiters.append(shared.limit(limits=count))
        _holders.append(threading.get_ident())
    try:
        yield
    finally:
        with _lock:
            _release(threading.get_ident())
            own_limiter.restore_original_limits()


def _release(holder: int) -> None:
    _holders.remove(holder)
    # Always the newest, so that the last to leave restores what the first one found.
    with _limiters.pop():
        pass  # Only leaving it this way makes threadpoolctl heed other threads' limits again.


def _forget_other_threads() -> None:
    """They do not exist in a forked child, so they would never lift their limits."""
    for holder in [each for each in _holders if each != threading.get_ident()]:
        _release(holder)
    available_cores.cache_clear()  # the child may set an affinity of its own
    _lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_forget_other_threads
    )


def thread_pool(workers: int) -> ThreadPoolExecutor:
    """For use inside `blas_threads(1)`, which with MKL or OpenMP does not reach new threads."""
    return ThreadPoolExecutor(workers, "rayscreen", _limit_new_thread)


def _limit_new_thread() -> None:
    with _lock:
        for library in _blas()[1].lib_controllers:
            library.set_num_threads(1)


@contextmanager
def own_threads() -> Iterator[int]:
    """Hold BLAS to one thread, and yield how many threads we may run in its place.

    Its own limit is how users and schedulers say how many cores are ours.
    """
    # A limit holds for every BLAS, whereas some, such as cvxopt's, only ever have one thread.
    with _lock:
        limits = [each.num_threads for group in _blas() for each in group.lib_controllers]
    allowed = max(limits, default=available_cores())
    with blas_threads(1):
        yield min(allowed, available_cores())


def fit_threads(factorised_rows: int, linear_features: int) -> AbstractContextManager[int]:
    """`own_threads`, unless a large factorisation or a wide linear problem does better by BLAS."""
    large = factorised_rows > _MANY_FACTORISED_ROWS or linear_features > _MANY_LINEAR_FEATURES
    return nullcontext(1) if large else own_threads()


@contextmanager
def worker_pool(workers: int) -> Iterator[ThreadPoolExecutor]:
    """Threads for as many fits at once, each with one thread of BLAS."""
    with blas_threads(1), thread_pool(workers) as pool:
        yield pool


def side_by_side(
    work: Callable[[T, threading.Event], R], items: Sequence[T], workers: int
) -> list[R]:
    """`work(item, cancel)` for each. After a fault or Ctrl-C, `cancel` tells the others to end."""
    cancel = threading.Event()
    with worker_pool(workers) as pool:
        try:
            return list(pool.map(work, items, repeat(cancel)))
        finally:
            cancel.set()


def threads_for(count: int, cost: float, threads: int) -> int:
    """How many of `threads` pay for themselves on `count` items of `cost` nanoseconds each."""
    return max(1, int(min(threads, count, count * cost / _NANOSECONDS_FOR_A_THREAD)))


def in_parts(work: Callable[[int, int], None], count: int, cost: float, threads: int) -> None:
    """Run `work(start, stop)` over range(count), at about `cost` nanoseconds an item."""
    threads = threads_for(count, cost, threads)
    if threads == 1:
        return work(0, count)
    own, *others = pairwise(count * k // threads for k in range(threads + 1))
    with thread_pool(len(others)) as pool:
        running = [pool.submit(work, *bounds) for bounds in others]
        work(*own)
        for future in running:
            future.result()
