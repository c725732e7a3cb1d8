"""Sharing a machine's memory among its workers."""

import psutil

from rayscreen.deploy.threads import available_cores, blas_threads  # noqa: F401
from rayscreen.qp.buffers import DEFAULT_BUDGET


def workspace_bytes(workers: int) -> int:
    """Each worker's memory for kernel matrices: together, at most half of the machine's."""
    return min(DEFAULT_BUDGET, psutil.virtual_memory().total // (2 * workers))
