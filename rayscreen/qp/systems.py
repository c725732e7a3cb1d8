"""The Newton system (9) of the linear path, on the rows of Z whose variables are free."""

from typing import Any

import numpy as np
from scipy import sparse
from scipy.linalg import lapack
from scipy.sparse.linalg import LinearOperator, cg

from rayscreen.qp.problem import Array

ROUNDING = float(np.finfo(np.float64).eps)
# Up to this many columns, a Newton step costs about as much as a pass of coordinate descent.
FEW_COLUMNS = 48
LARGEST_SYSTEM = 2000  # above it, conjugate gradients replace the Cholesky factor


def newton_step(
    free: Any, sigma: float, gradient: Array, missing: float | None
) -> tuple[Array, float]:
    """The Newton step (9) in w and b, given a copy of the free rows, which it may overwrite.

    `missing` is what Σa lacks, or None without the equality.
    """
    count = free.shape[0]
    if count == 0:
        # Nothing holds b, so it moves alone until a variable is freed.
        return (0 * gradient, -missing / sigma) if missing else (-gradient, 0.0)
    if missing is None:
        return -_solve(free, np.zeros_like(gradient), sigma, gradient), 0.0
    mean = np.ones(count) @ free / count
    dw = -_solve(free, mean, sigma, gradient - missing * mean)
    return dw, -missing / (sigma * count) - mean @ dw


def _solve(rows: Any, mean: Array, sigma: float, right: Array) -> Array:
    """Solve (I + σFᵀF)x = right for F = rows − mean, through the smaller of FᵀF and FFᵀ."""
    count, columns = rows.shape
    if min(count, columns) > LARGEST_SYSTEM:
        return _solve_iteratively(rows, mean, sigma, right)
    if count >= columns or columns <= FEW_COLUMNS:
        if sparse.issparse(rows):
            product = (rows.T @ rows).toarray() - count * np.outer(mean, mean)
        else:
            rows -= mean
            product = rows.T @ rows
        return _solve_shifted(product, 1 / sigma, right / sigma)
    if sparse.issparse(rows):
        along = rows @ mean - mean @ mean / 2
        product = (rows @ rows.T).toarray() - along - along[:, None]
    else:
        rows, mean = rows - mean, np.zeros(columns)
        product = rows @ rows.T
    dual = _solve_shifted(product, 1 / sigma, rows @ right - mean @ right)
    return right - dual @ rows + dual.sum() * mean


def _solve_shifted(matrix: Array, shift: float, right: Array) -> Array:
    """Solve (matrix + shift·I)x = right, with a larger shift if rounding hides this one."""
    diagonal = np.abs(matrix.diagonal())
    for jitter in (4 * ROUNDING, 1e-12, 1e-8, 1.0):
        np.fill_diagonal(matrix, diagonal * (1 + jitter) + shift)
        _, solution, failed = lapack.dposv(matrix.T, right)
        if not failed:
            return solution
    return right / matrix.diagonal()


def _solve_iteratively(rows: Any, mean: Array, sigma: float, right: Array) -> Array:
    transposed = rows.T

    def product(x: Array) -> Array:
        image = rows @ x - mean @ x
        return x + sigma * (transposed @ image - image.sum() * mean)

    system = LinearOperator((len(right), len(right)), product, dtype=np.float64)
    return cg(system, right, rtol=1e-6, maxiter=500)[0]
