"""Sharing the cores between our own threads and those of BLAS."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from itertools import pairwise
from typing import Any

import joblib
import scipy.linalg  # noqa: F401  (loads SciPy's own BLAS, so that the controller finds it)
from threadpoolctl import ThreadpoolController

_NANOSECONDS_FOR_A_THREAD = 400_000


_lock = threading.Lock()
_limiters: list[Any] = []


@cache
def available_cores() -> int:
    """The cores of this process, within its affinity and its container's limit."""
    return joblib.cpu_count()


@cache
def _blas() -> ThreadpoolController:
    # Finding the libraries takes longer than a small search, so it is done once.
    return ThreadpoolController().select(user_api="blas")


@contextmanager
def blas_threads(count: int) -> Iterator[None]:
    """Limit BLAS in the whole process. Calls on several threads may end in any order."""
    with _lock:
        _limiters.append(_blas().limit(limits=count))
    try:
        yield
    finally:
        with _lock:
            # Always the newest, so that the last to leave restores what the first one found.
            _limiters.pop().restore_original_limits()


@contextmanager
def own_threads() -> Iterator[int]:
    """Hold BLAS to one thread, and yield how many threads we may run in its place.

    Its workers spin while they wait, which on a busy machine slows small calls a hundredfold.
    Its own limit is how users and schedulers say how many cores are ours.
    """
    # A limit holds for every BLAS, whereas some, such as cvxopt's, only ever have one thread.
    allowed = max((pool["num_threads"] for pool in _blas().info()), default=available_cores())
    with blas_threads(1):
        yield min(allowed, available_cores())


def threads_for(count: int, cost: float, threads: int) -> int:
    """How many of `threads` pay for themselves on `count` items of `cost` nanoseconds each."""
    return max(1, int(min(threads, count, count * cost / _NANOSECONDS_FOR_A_THREAD)))


def in_parts(work: Callable[[int, int], None], count: int, cost: float, threads: int) -> None:
    """Run `work(start, stop)` over range(count), at about `cost` nanoseconds an item."""
    threads = threads_for(count, cost, threads)
    if threads == 1:
        return work(0, count)
    own, *others = pairwise(count * k // threads for k in range(threads + 1))
    with ThreadPoolExecutor(len(others)) as pool:
        running = [pool.submit(work, *bounds) for bounds in others]
        work(*own)
        for future in running:
            future.result()
