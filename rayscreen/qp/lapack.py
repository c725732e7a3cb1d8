"""Triangular routines that work in place and release the GIL, which SciPy's wrappers hold.

Matrices are C-contiguous, so Fortran sees their transposes: our upper triangle is its lower.
"""

import ctypes
from functools import cache
from typing import Any

import numpy as np
from numba.extending import get_cython_function_address

from rayscreen.qp.problem import Array


def multiply(rows: Array, out: Array) -> None:
    """Write the upper triangle of rows · rowsᵀ into `out`."""
    count, size = map(_integer, rows.shape)
    one, zero = np.ones(1, rows.dtype), np.zeros(1, rows.dtype)
    _call("blas", "syrk", b"L", b"T", count, size, one, rows, size, zero, out, count)


def cholesky(matrix: Array) -> bool:
    """Replace the upper triangle by U with UᵀU = matrix. False if there is no such U."""
    return _on_triangle("potrf", matrix)


def invert(upper: Array) -> bool:
    """Replace U by the upper triangle of (UᵀU)⁻¹. False if U is singular."""
    return _on_triangle("potri", upper)


def divide(rows: Array, upper: Array) -> None:
    """Replace `rows` by rows · U⁻¹."""
    count, size = map(_integer, rows.shape)
    one = np.ones(1, rows.dtype)
    _call("blas", "trsm", b"L", b"L", b"N", b"N", size, count, one, upper, size, rows, size)


def _on_triangle(name: str, matrix: Array) -> bool:
    size, failed = _integer(len(matrix)), ctypes.c_int()
    _call("lapack", name, b"L", size, matrix, size, ctypes.byref(failed))
    return not failed.value


def _integer(value: int) -> Any:
    return ctypes.byref(ctypes.c_int(value))


def _call(library: str, name: str, *arguments: Any) -> None:
    arrays = [each for each in arguments if isinstance(each, np.ndarray)]
    assert all(each.flags.carray and each.dtype == arrays[0].dtype for each in arrays)
    routine = _routine(library, {"f": "s", "d": "d"}[arrays[0].dtype.char] + name, len(arguments))
    routine(*(each.ctypes.data if isinstance(each, np.ndarray) else each for each in arguments))


@cache
def _routine(library: str, name: str, n_arguments: int) -> Any:
    address = get_cython_function_address(f"scipy.linalg.cython_{library}", name)
    return ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * n_arguments)(address)
