"""Sharing out the cores and the memory of a machine."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import psutil
from joblib import cpu_count
from threadpoolctl import ThreadpoolController

from rayscreen.qp.buffers import DEFAULT_BUDGET


@cache
def available_cores() -> int:
    """The cores of this process, within its affinity and its container's limit."""
    return cpu_count()


@cache
def _blas() -> ThreadpoolController:
    # Finding the libraries takes longer than a small search, so it is done once.
    import scipy.linalg  # noqa: F401  (it brings a BLAS of its own, which must be found too)

    return ThreadpoolController().select(user_api="blas")


_lock = threading.Lock()
_limiters: list[Any] = []


@contextmanager
def blas_threads(count: int) -> Iterator[None]:
    """Limit BLAS in the whole process. Searches on several threads may end in any order."""
    with _lock:
        _limiters.append(_blas().limit(limits=count))
    try:
        yield
    finally:
        with _lock:
            # Always the newest, so that the last to leave restores what the first one found.
            _limiters.pop().restore_original_limits()


def workspace_bytes(workers: int) -> int:
    """Each worker's memory for kernel matrices: together, at most half of the machine's."""
    return min(DEFAULT_BUDGET, psutil.virtual_memory().total // (2 * workers))
