"""Triangular routines that work in place and release the GIL, which SciPy's wrappers hold.

Matrices have contiguous rows, so Fortran sees their transposes: our upper triangle is its lower.
"""

import ctypes
from functools import cache
from typing import Any

import numpy as np
from numba.extending import get_cython_function_address

from rayscreen.compiled.jit import compiled
from rayscreen.qp.problem import Array

_FEW_ROWS = 4  # for so few, BLAS spends most of its time in copying the triangle
_SMALL_TRIANGLE = 96  # OpenBLAS inverts a larger one at a third of the speed of its products


def multiply(rows: Array, out: Array, transposed: bool = False) -> None:
    """Write the upper triangle of rows · rowsᵀ, or of rowsᵀ · rows, into `out`."""
    count, size = map(_integer, rows.shape)
    form, order, inner = (b"N", size, count) if transposed else (b"T", count, size)
    one, zero = np.ones(1, rows.dtype), np.zeros(1, rows.dtype)
    _call(
        "blas", "syrk", b"L", form, order, inner, one, rows, _stride(rows), zero, out, _stride(out)
    )


def cholesky(matrix: Array) -> bool:
    """Replace the upper triangle by U with UᵀU = matrix. False if there is no such U."""
    return _on_triangle("potrf", matrix)


def invert(upper: Array) -> bool:
    """Replace U by the upper triangle of (UᵀU)⁻¹. False if U is singular."""
    return _invert_triangle(upper) and _on_triangle("lauum", upper)


def _invert_triangle(upper: Array) -> bool:
    """By halves: the inverse of [A B; 0 C] has −A⁻¹BC⁻¹ in its corner."""
    if len(upper) <= _SMALL_TRIANGLE:
        return _on_triangle("trtri", upper, b"N")
    half = len(upper) // 32 * 16
    first, corner, second = upper[:half, :half], upper[:half, half:], upper[half:, half:]
    if not (_invert_triangle(first) and _invert_triangle(second)):
        return False
    _by_triangle("trmm", corner, second, False)
    _by_triangle("trmm", corner, first, False, side=b"R", factor=-1)
    return True


def divide(rows: Array, upper: Array, transposed: bool = False) -> None:
    """Replace `rows`, or a single row, by rows · U⁻¹, or by rows · U⁻ᵀ."""
    if rows.ndim == 1 or len(rows) <= _FEW_ROWS:
        _check(rows, upper)
        _substitute(np.atleast_2d(rows), upper, transposed)
    else:
        _by_triangle("trsm", rows, upper, transposed)


@compiled
def _substitute(rows: Array, upper: Array, transposed: bool) -> None:
    """Each row of U serves all of `rows` while it is in the cache."""
    size = np.uint64(len(upper))
    for step in range(len(upper)):
        i = np.uint64(len(upper) - 1 - step if transposed else step)
        for k in range(len(rows)):
            value = rows[k, i]
            if transposed:
                for j in range(i + np.uint64(1), size):
                    value -= upper[i, j] * rows[k, j]
            value = rows[k, i] = value / upper[i, i]
            if not transposed:
                for j in range(i + np.uint64(1), size):
                    rows[k, j] -= upper[i, j] * value


def multiply_by_transposed(rows: Array, upper: Array) -> None:
    """Replace `rows` by rows · Uᵀ."""
    _by_triangle("trmm", rows, upper, True)


def _by_triangle(
    name: str, rows: Array, upper: Array, transposed: bool, side: bytes = b"L", factor: float = 1
) -> None:
    count, size = map(_integer, rows.shape)
    form, matrices = b"T" if transposed else b"N", (upper, _stride(upper), rows, _stride(rows))
    _call(
        "blas", name, side, b"L", form, b"N", size, count, np.full(1, factor, rows.dtype), *matrices
    )


def _on_triangle(name: str, matrix: Array, *flags: bytes) -> bool:
    size, failed = _integer(len(matrix)), ctypes.c_int()
    _call("lapack", name, b"L", *flags, size, matrix, _stride(matrix), ctypes.byref(failed))
    return not failed.value


def _stride(matrix: Array) -> Any:
    """The leading dimension. NumPy may give a single row any stride."""
    stride = matrix.strides[0] // matrix.itemsize if len(matrix) > 1 else matrix.shape[1]
    assert stride >= matrix.shape[1]
    return _integer(stride)


def _integer(value: int) -> Any:
    return ctypes.byref(ctypes.c_int(value))


def _check(*arrays: Array) -> None:
    assert all(each[:1].flags.carray and each.dtype == arrays[0].dtype for each in arrays)


def _call(library: str, name: str, *arguments: Any) -> None:
    arrays = [each for each in arguments if isinstance(each, np.ndarray)]
    _check(*arrays)
    routine = _routine(library, {"f": "s", "d": "d"}[arrays[0].dtype.char] + name, len(arguments))
    routine(*(each.ctypes.data if isinstance(each, np.ndarray) else each for each in arguments))


@cache
def _routine(library: str, name: str, n_arguments: int) -> Any:
    address = get_cython_function_address(f"scipy.linalg.cython_{library}", name)
    return ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * n_arguments)(address)
