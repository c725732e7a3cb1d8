"""The best point, and the stopping rule, that the solvers of the linear path share."""

import math
from typing import Any

import numpy as np

from rayscreen.deploy.kernel import is_sparse
from rayscreen.qp.optimality import check, is_free, make_feasible
from rayscreen.qp.problem import Array, Options, Problem
from rayscreen.qp.systems import ROUNDING, newton_step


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


class Progress:
    """Judges points by (2) on freshly computed residuals, and counts the work done."""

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
