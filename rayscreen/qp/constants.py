"""The first step of SVR-SBF: samples that stay fixed over a whole range of C."""

from dataclasses import dataclass, replace

import numpy as np

from rayscreen.compiled.jit import brief
from rayscreen.qp.problem import Array, Problem, Solution
from rayscreen.qp.screening import Point, constant_solutions, feature_norms, is_promising


@dataclass(frozen=True, eq=False)
class Constants:
    """What (6) proved from `problem` up to `growth` times its C."""

    problem: Problem
    screened: Problem
    growth: float

    @staticmethod
    def prove(problem: Problem, solution: Solution, growth: float) -> "Constants":
        point = Point(solution.a, problem.p - solution.residual - solution.b)
        ahead = Point(growth * point.a, growth * point.product)
        last = replace(problem, lo=growth * problem.lo, hi=growth * problem.hi)
        if not is_promising(last, ahead, solution.residual, growth):
            return Constants(problem, problem, growth)
        screened = constant_solutions(problem, point, growth, feature_norms(problem))
        return Constants(problem, screened, growth)

    def applied_to(self, problem: Problem) -> Problem | None:
        """`problem` with the constant samples fixed, or None if it lies off this path."""
        first = self.problem
        scale = problem.width / first.width
        if problem.gram is not first.gram or not 1 <= scale <= self.growth * (1 + 1e-12):
            return None
        if (problem.epsilon, problem.equality) != (first.epsilon, first.equality):
            return None
        if self.screened is first:
            return problem
        lo, hi, on_path = _carry_over(
            *(first.p, first.lo, first.hi, self.screened.lo, self.screened.hi),
            *(problem.p, problem.lo, problem.hi, scale),
        )
        return replace(problem, lo=lo, hi=hi) if on_path else None


@brief
def _carry_over(
    first_p: Array,
    first_lo: Array,
    first_hi: Array,
    least: Array,
    most: Array,
    p: Array,
    lo: Array,
    hi: Array,
    scale: float,
) -> tuple[Array, Array, bool]:
    """The proved box [least, most] at the new C, and whether only C has changed."""
    new_lo, new_hi, on_path = np.empty(len(p)), np.empty(len(p)), True
    for i in range(len(p)):
        drift = abs(lo[i] - scale * first_lo[i]) + abs(hi[i] - scale * first_hi[i])
        on_path &= (p[i] == first_p[i]) & (drift <= 1e-12 * (hi[i] - lo[i]))
        new_lo[i] = hi[i] if least[i] > 0 else (lo[i] if least[i] < 0 else 0.0)
        new_hi[i] = hi[i] if most[i] > 0 else (lo[i] if most[i] < 0 else 0.0)
    return new_lo, new_hi, on_path
