"""Proximal semismooth Newton steps for (1) with Q = ZZᵀ.

A round adds ‖a − a₀‖²/2σ to (1), which makes its primal (8) smooth and piecewise quadratic in w
and b. Newton steps minimise that, then a₀ moves to the result and σ grows.
"""

from typing import Any

import numpy as np
from numba import njit
from scipy import sparse
from scipy.linalg import lapack
from scipy.sparse.linalg import LinearOperator, cg

from rayscreen.qp.problem import Array
from rayscreen.qp.progress import Progress

ROUNDING = float(np.finfo(np.float64).eps)
GROWTH = 6.0
MAX_ROUNDS = 200
MAX_STEPS = 200  # in one round
PATIENCE = 8  # rounds without a better point
LARGEST_SYSTEM = 2000  # above it, conjugate gradients replace the Cholesky factor


def newton(Z: Any, progress: Progress) -> None:
    """Run rounds from the best point until `progress` is finished or stops improving."""
    problem = progress.problem
    state = _Round(Z, progress)
    widths = (problem.hi - problem.lo)[problem.hi > problem.lo]
    # At first, a residual as large as the violation moves a variable across its box.
    sigma = 4 * float(widths.mean()) / progress.violation
    least, idle = np.inf, 0
    for _ in range(MAX_ROUNDS):
        solved = state.minimise(sigma)
        violation = progress.offer(state.a)
        idle = 0 if violation < 0.9 * least else idle + 1
        least = min(least, violation)
        if progress.finished or idle > PATIENCE:
            return
        sigma *= GROWTH if solved else 1 / GROWTH


class _Round:
    """The primal point (w, b), and the dual point a that (7) gives it."""

    def __init__(self, Z: Any, progress: Progress) -> None:
        self.Z = Z
        self.progress = progress
        self.a = progress.best.copy()
        self.w = self.a @ Z
        self.b = progress.b

    def minimise(self, sigma: float) -> bool:
        """Minimise (8) around the present a; False if rounding error or a limit prevented it."""
        Z, progress, problem = self.Z, self.progress, self.progress.problem
        # u is updated and never recomputed: σ would magnify the residuals' rounding at each step.
        u = self.a + sigma * (problem.p - Z @ self.w - self.b)
        box = (sigma * problem.epsilon, problem.lo, problem.hi)
        pieces = np.zeros(len(u), np.int8)
        _move(u, u, 0.0, *box, self.a, pieces)
        for _ in range(MAX_STEPS):
            if progress.finished:
                return False
            progress.iterations += 1
            gradient = self.w - self.a @ Z
            missing = progress.total - self.a.sum() if problem.equality else None
            dw, db = _direction(Z[np.flatnonzero(pieces & 1)], sigma, gradient, missing)
            slope = gradient @ dw + (missing or 0.0) * db
            if not slope < 0:
                return slope == 0
            du = -sigma * (Z @ dw + db)
            step = _line_search(u, du, *box, self.a, sigma * slope, sigma * (dw @ dw))
            self.w += step * dw
            self.b += step * db
            crossed = _move(u, du, step, *box, self.a, pieces)
            if not crossed:
                return True
        return False


def _direction(
    free: Any, sigma: float, gradient: Array, missing: float | None
) -> tuple[Array, float]:
    """The Newton step (9) in w and b, given the rows of the free variables."""
    count = free.shape[0]
    if count == 0:
        return -gradient, -(missing or 0.0) / sigma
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
    if count >= columns or columns <= 48:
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


@njit(nogil=True, cache=True)
def _move(
    u: Array, du: Array, step: float, shrink: float, lo: Array, hi: Array, a: Array, pieces: Array
) -> int:
    """Add step·du to u and set a by (7). Counts changes of piece; the odd pieces are free."""
    crossed = 0
    for i in range(len(u)):
        u[i] += step * du[i]
        soft = u[i] - min(max(u[i], -shrink), shrink)
        a[i] = min(max(soft, lo[i]), hi[i])
        piece = 1 if soft > 0 or shrink == 0 else (-1 if soft < 0 else 0)
        piece = -2 if soft <= lo[i] else (2 if soft >= hi[i] else piece)
        piece = 0 if a[i] == 0 and piece & 1 == 0 else piece
        crossed += piece != pieces[i]
        pieces[i] = piece
    return crossed


@njit(nogil=True, cache=True, fastmath={"reassoc", "nsz", "nnan"}, error_model="numpy")
def _line_search(
    u: Array, du: Array, shrink: float, lo: Array, hi: Array, a: Array, slope: float, curve: float
) -> float:
    """The root of σ times the derivative of (8) along a direction, by bracketed Newton steps.

    `slope` is its value at 0, and `curve` the part of its own derivative that comes from ½‖w‖².
    """
    below, above, step = 0.0, np.inf, 1.0
    for _ in range(80):
        value, derivative = slope + step * curve, curve
        for i in range(len(u)):
            moved = u[i] + step * du[i]
            soft = moved - min(max(moved, -shrink), shrink)
            value += (min(max(soft, lo[i]), hi[i]) - a[i]) * du[i]
            derivative += du[i] * du[i] * ((lo[i] < soft) & (soft < hi[i]) & (soft != 0))
        if abs(value) <= -1e-3 * slope:
            return step
        if value < 0:
            below = step
        else:
            above = step
        step -= value / max(derivative, 1e-300)
        if not below < step < min(above, 1e3 * max(below, 1.0)):
            step = min((below + above) / 2, 1e3 * max(below, 1.0))
    return below
