"""Proximal semismooth Newton steps for (1) with Q = ZZᵀ.

A round adds ‖a − a₀‖²/2σ to (1), which makes its primal (8) smooth and piecewise quadratic in w
and b. Newton steps minimise that, then a₀ moves to the result and σ grows.
"""

import math
from typing import Any

import numpy as np
from scipy import sparse
from scipy.linalg import lapack
from scipy.sparse.linalg import LinearOperator, cg

from rayscreen.compiled.jit import compiled, part
from rayscreen.deploy.kernel import is_sparse
from rayscreen.qp import thresholds as tuned
from rayscreen.qp.optimality import check, has_stalled, is_free, make_feasible
from rayscreen.qp.problem import Array, Options, Problem, new_progress

ROUNDING = float(np.finfo(np.float64).eps)


class Incumbent:
    """The best point so far, judged by (2) on fresh residuals, and the work done for it."""

    def __init__(self, Z: Any, problem: Problem, a: Array, options: Options) -> None:
        self.Z = Z
        self.problem = problem
        self.options = options
        self._total = float(a.sum())
        self.iterations = 0
        self.best = a
        self.violation, self.b = self._measure(a)

    @property
    def iterations_left(self) -> float:
        limit = self.options.max_iter
        return limit - self.iterations if limit >= 0 else math.inf

    @property
    def finished(self) -> bool:
        return (
            not self.options.tol < self.violation < math.inf
            or self.iterations_left <= 0
            or self.options.expired()
        )

    def missing(self, a: Array) -> float:
        """What Σa lacks of its value at the start, unless that is only rounding."""
        missing = float(self._total - a.sum())
        return missing if abs(missing) > 4 * ROUNDING * np.abs(a).sum() else 0.0

    def offer(self, a: Array) -> float:
        """Keep a feasible copy of `a` if it is the best so far, and return its violation."""
        a, problem = a.copy(), self.problem
        make_feasible(a, problem.lo, problem.hi, problem.equality, self._total)
        violation, b = self._measure(a)
        if violation < self.violation:
            self.best, self.violation, self.b = a, violation, b
        return violation

    def _measure(self, a: Array) -> tuple[float, float]:
        """By how much `a` misses (2), and the b that suits it best."""
        w = primal_weights(self.Z, self.problem, a, self.options.tol)
        state = check(self.problem, a, self.problem.p - self.Z @ w)
        return state.violation, state.b


def newton(incumbent: Incumbent) -> None:
    """Run rounds from the best point until `incumbent` is finished or stops improving."""
    problem = incumbent.problem
    state = _Round(incumbent)
    width = float((problem.hi - problem.lo)[problem.hi > problem.lo].mean())
    # At first, a residual of a few per cent of the violation moves a variable across its box.
    sigma = tuned.FIRST_SIGMA * width / incumbent.violation
    if incumbent.Z.shape[1] > tuned.FEW_COLUMNS:
        # Most variables may end far inside a wide box, and a large σ would free them one by one.
        sigma = min(sigma, tuned.WIDE_SIGMA / (problem.gram.diagonal.mean() or 1.0))
    progress = new_progress()
    for _ in range(tuned.MOST_NEWTON_ROUNDS):
        solved = state.minimise(sigma)
        violation = incumbent.offer(state.a)
        # While σ is small, slow progress is to be expected.
        counts = bool(not solved or sigma * violation > width)
        if incumbent.finished or has_stalled(progress, violation, np.inf, tuned.PATIENCE, counts):
            return
        sigma *= tuned.SIGMA_GROWTH if solved else 1 / tuned.SIGMA_GROWTH


class _Round:
    """The primal point (w, b), and the dual point a that (7) gives it."""

    def __init__(self, incumbent: Incumbent) -> None:
        self.incumbent = incumbent
        self.a = incumbent.best.copy()
        self.w = self.a @ incumbent.Z
        self.b = incumbent.b
        self.longest_row = np.sqrt(incumbent.problem.gram.diagonal.max())

    def minimise(self, sigma: float) -> bool:
        """Minimise (8) around the present a; False if rounding error or a limit prevented it."""
        incumbent = self.incumbent
        Z, problem = incumbent.Z, incumbent.problem
        # σ magnifies rounding, so u = a₀ + σr is updated and never recomputed, and is measured
        # from the nearer end of the zone where a is zero.
        residual = problem.p - Z @ self.w - self.b
        edge = np.copysign(problem.epsilon, residual)
        u = self.a + sigma * (residual - edge)
        box = (-2 * sigma * edge, problem.lo, problem.hi)
        pieces = np.zeros(len(u), np.int8)
        _move(u, u, 0.0, *box, self.a, pieces)
        crossed, last = True, np.inf
        for _ in range(tuned.MOST_NEWTON_STEPS):
            gradient = self.w - self.a @ Z
            # Within one piece a step is exact but for rounding, which further steps reduce.
            error = np.linalg.norm(gradient) * self.longest_row
            goal = tuned.NEWTON_TOL * incumbent.options.tol
            if not crossed and not goal < error < tuned.NEWTON_PROGRESS * last:
                return True
            if incumbent.finished:
                return False
            incumbent.iterations += 1
            last = np.inf if crossed else error
            missing = incumbent.missing(self.a) if problem.equality else None
            free = np.flatnonzero((pieces & 1).view(np.bool_))
            dw, db = newton_step(Z[free], sigma, gradient, missing)
            slope = gradient @ dw + (missing or 0.0) * db
            if not slope < 0:
                return slope == 0
            du = -sigma * (Z @ dw + db)
            step = _line_search(u, du, *box, self.a, sigma * slope, sigma * (dw @ dw))
            self.w += step * dw
            self.b += step * db
            crossed = _move(u, du, step, *box, self.a, pieces)
        return False


@part
def _soft(u: float, far: float) -> float:
    """How far u lies outside the zone between 0 and `far`."""
    return u - min(max(u, min(far, 0.0)), max(far, 0.0))


@compiled
def _move(
    u: Array, du: Array, step: float, far: Array, lo: Array, hi: Array, a: Array, pieces: Array
) -> int:
    """Add step·du to u and set a by (7). Counts changes of piece; the odd pieces are free."""
    crossed = 0
    for i in range(len(u)):
        u[i] += step * du[i]
        soft = _soft(u[i], far[i])
        a[i] = min(max(soft, lo[i]), hi[i])
        piece = 1 if soft > 0 or far[i] == 0 else (-1 if soft < 0 else 0)
        piece = -2 if soft <= lo[i] else (2 if soft >= hi[i] else piece)
        piece = 0 if a[i] == 0 and piece & 1 == 0 else piece
        crossed += piece != pieces[i]
        pieces[i] = piece
    return crossed


@compiled
def _line_search(
    u: Array, du: Array, far: Array, lo: Array, hi: Array, a: Array, slope: float, curve: float
) -> float:
    """The root of σ times the derivative of (8) along a direction, by bracketed Newton steps.

    `slope` is its value at 0, and `curve` the part of its own derivative that comes from ½‖w‖².
    """
    below, above, step = 0.0, np.inf, 1.0
    for _ in range(tuned.MOST_LINE_STEPS):
        value, derivative = slope + step * curve, curve
        for i in range(len(u)):
            soft = _soft(u[i] + step * du[i], far[i])
            value += (min(max(soft, lo[i]), hi[i]) - a[i]) * du[i]
            derivative += du[i] * du[i] * ((lo[i] < soft) & (soft < hi[i]) & (soft != 0))
        if abs(value) <= -tuned.LINE_SEARCH_TOL * slope:
            return step
        if value < 0:
            below = step
        else:
            above = step
        step -= value / max(derivative, 1e-300)
        farthest = tuned.LINE_SEARCH_REACH * max(below, 1.0)
        if not below < step < min(above, farthest):
            step = min((below + above) / 2, farthest)
    return below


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
    if min(count, columns) > tuned.LARGEST_SYSTEM:
        return _solve_iteratively(rows, mean, sigma, right)
    if count >= columns or columns <= tuned.FEW_COLUMNS:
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
    return cg(system, right, rtol=tuned.CG_TOL, maxiter=tuned.MOST_CG_STEPS)[0]


def primal_weights(Z: Any, problem: Problem, a: Array, tol: float) -> Array:
    """w = Zᵀa, with the digits that the sum loses recovered from (2).

    With a large C or large features the terms of the sum cancel, and its rounding error can be
    far above `tol`. Among the w that lie within that error, this takes the one that brings the
    free samples nearest to the tube's edge.
    """
    w, diagonal = a @ Z, problem.gram.diagonal
    if ROUNDING * (np.abs(a) @ np.sqrt(diagonal)) * math.sqrt(diagonal.max()) < tol / 8:
        return w
    free = np.flatnonzero(is_free.py_func(a, problem.lo, problem.hi, problem.epsilon))
    if len(free) == 0:
        return w
    error = 4 * ROUNDING * (np.abs(a) @ abs(Z))
    rows = Z[free]
    scaled = rows.multiply(error).tocsr() if is_sparse(Z) else rows * error
    shares, sigma = np.zeros(len(w)), (100 / tol) ** 2
    for _ in range(2):
        misfit = problem.p[free] - problem.epsilon * np.sign(a[free]) - rows @ (w + shares * error)
        if problem.equality:
            misfit -= misfit.mean()
        gradient = shares - sigma * (misfit @ scaled)
        shares += newton_step(scaled.copy(), sigma, gradient, 0.0 if problem.equality else None)[0]
    return w + shares.clip(-1, 1) * error
