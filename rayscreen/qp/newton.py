"""Proximal semismooth Newton steps for (1) with Q = ZZᵀ.

A round adds ‖a − a₀‖²/2σ to (1), which makes its primal (8) smooth and piecewise quadratic in w
and b. Newton steps minimise that, then a₀ moves to the result and σ grows.
"""

import numpy as np

from rayscreen.compiled.jit import compiled, part
from rayscreen.qp.problem import Array
from rayscreen.qp.progress import Progress
from rayscreen.qp.systems import FEW_COLUMNS, newton_step

GROWTH = 6.0
MAX_ROUNDS = 200
MAX_STEPS = 200  # in one round
PATIENCE = 8  # rounds without a better point


def newton(progress: Progress) -> None:
    """Run rounds from the best point until `progress` is finished or stops improving."""
    problem = progress.problem
    state = _Round(progress)
    width = float((problem.hi - problem.lo)[problem.hi > problem.lo].mean())
    # At first, a residual of a few per cent of the violation moves a variable across its box.
    sigma = 24 * width / progress.violation
    if progress.Z.shape[1] > FEW_COLUMNS:
        # Most variables may end far inside a wide box, and a large σ would free them one by one.
        sigma = min(sigma, 30 / (problem.gram.diagonal.mean() or 1.0))
    least, idle = np.inf, 0
    for _ in range(MAX_ROUNDS):
        solved = state.minimise(sigma)
        violation = progress.offer(state.a)
        if violation < 0.9 * least:
            least, idle = violation, 0
        elif not solved or sigma * violation > width:
            idle += 1
        if progress.finished or idle > PATIENCE:
            return
        sigma *= GROWTH if solved else 1 / GROWTH


class _Round:
    """The primal point (w, b), and the dual point a that (7) gives it."""

    def __init__(self, progress: Progress) -> None:
        self.progress = progress
        self.a = progress.best.copy()
        self.w = self.a @ progress.Z
        self.b = progress.b
        self.longest_row = np.sqrt(progress.problem.gram.diagonal.max())

    def minimise(self, sigma: float) -> bool:
        """Minimise (8) around the present a; False if rounding error or a limit prevented it."""
        progress = self.progress
        Z, problem = progress.Z, progress.problem
        # σ magnifies rounding, so u = a₀ + σr is updated and never recomputed, and is measured
        # from the nearer end of the zone where a is zero.
        residual = problem.p - Z @ self.w - self.b
        edge = np.copysign(problem.epsilon, residual)
        u = self.a + sigma * (residual - edge)
        box = (-2 * sigma * edge, problem.lo, problem.hi)
        pieces = np.zeros(len(u), np.int8)
        _move(u, u, 0.0, *box, self.a, pieces)
        crossed, last = True, np.inf
        for _ in range(MAX_STEPS):
            gradient = self.w - self.a @ Z
            # Within one piece a step is exact but for rounding, which further steps reduce.
            error = np.linalg.norm(gradient) * self.longest_row
            if not crossed and not progress.options.tol / 10 < error < last / 4:
                return True
            if progress.finished:
                return False
            progress.iterations += 1
            last = np.inf if crossed else error
            missing = progress.missing(self.a) if problem.equality else None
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
    for _ in range(80):
        value, derivative = slope + step * curve, curve
        for i in range(len(u)):
            soft = _soft(u[i] + step * du[i], far[i])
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
