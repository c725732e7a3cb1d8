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


@cache
def _machine() -> tuple[int, Any]:
    return joblib.cpu_count(), ThreadpoolController().select(user_api="blas")


class _SerialBlas:
    """The limit is one for the whole process, so the last user to leave lifts it."""

    lock = threading.Lock()
    users = 0
    limit: Any = None


@contextmanager
def own_threads() -> Iterator[int]:
    """Hold BLAS to one thread, and yield how many threads we may run in its place.

    Its workers spin while they wait, which on a busy machine slows small calls a hundredfold.
    Its own limit is how users and schedulers say how many cores are ours.
    """
    cores, blas = _machine()
    with _SerialBlas.lock:
        threads = min([cores, *(pool.num_threads for pool in blas.lib_controllers)])
        if not _SerialBlas.users:
            _SerialBlas.limit = blas.limit(limits=1)
        _SerialBlas.users += 1
    try:
        yield threads
    finally:
        with _SerialBlas.lock:
            _SerialBlas.users -= 1
            if not _SerialBlas.users:
                _SerialBlas.limit.restore_original_limits()


def in_parts(work: Callable[[int, int], None], count: int, cost: int, threads: int) -> None:
    """Run `work(start, stop)` over range(count), at about `cost` nanoseconds an item."""
    threads = min(threads, count, count * cost // _NANOSECONDS_FOR_A_THREAD)
    if threads <= 1:
        return work(0, count)
    own, *others = pairwise(count * k // threads for k in range(threads + 1))
    with ThreadPoolExecutor(len(others)) as pool:
        running = [pool.submit(work, *bounds) for bounds in others]
        work(*own)
        for future in running:
            future.result()
