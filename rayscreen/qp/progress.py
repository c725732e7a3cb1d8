"""The best point, and the stopping rule, that the solvers of the linear path share."""

import math
import time

import numpy as np

from rayscreen.qp.problem import Array, Options, Problem


class Progress:
    """Judges points by (2) on freshly computed residuals, and counts the work done."""

    def __init__(self, problem: Problem, a: Array, options: Options) -> None:
        self.problem = problem
        self.options = options
        self.total = float(a.sum())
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
            or time.monotonic() >= self.options.deadline
        )

    def offer(self, a: Array) -> float:
        """Keep a feasible copy of `a` if it is the best so far, and return its violation."""
        a = self._balanced(a) if self.problem.equality else a.copy()
        violation, b = self._measure(a)
        if violation < self.violation:
            self.best, self.violation, self.b = a, violation, b
        return violation

    def _measure(self, a: Array) -> tuple[float, float]:
        """By how much `a` misses (2), and the b that suits it best."""
        problem = self.problem
        r, epsilon = problem.p - problem.gram.times(a), problem.epsilon
        rising = np.where(a < problem.hi, r - np.where(a < 0, -epsilon, epsilon), -np.inf)
        falling = np.where(a > problem.lo, r + np.where(a > 0, -epsilon, epsilon), np.inf)
        least, most = float(rising.max(initial=-np.inf)), float(falling.min(initial=np.inf))
        if not problem.equality:
            return 2 * max(least, -most, 0.0), 0.0
        ends = [end for end in (least, most) if math.isfinite(end)]
        return max(least - most, 0.0), sum(ends) / max(len(ends), 1)

    def _balanced(self, a: Array) -> Array:
        """`a` with Σa restored: by the free variables if they have room, as (2) lets them move."""
        lo, hi = self.problem.lo, self.problem.hi
        missing = self.total - a.sum()
        room = (hi if missing > 0 else lo) - a
        free_room = np.where((lo < a) & (a < hi) & (a != 0), room, 0.0)
        rounding = 4 * np.finfo(np.float64).eps * np.abs(a).sum()
        if abs(free_room.sum()) > abs(missing):
            room = free_room
        elif abs(missing) <= rounding or not room.any():
            return a.copy()
        return np.clip(a + room * (missing / room.sum()), lo, hi)
