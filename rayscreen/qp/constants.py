"""The first step of SVR-SBF: samples that stay fixed over a whole range of C."""

from dataclasses import dataclass, replace

import numpy as np

from rayscreen.qp.problem import Problem, Solution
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
        given = np.stack([problem.p, problem.lo, problem.hi])
        if not np.allclose(given, [first.p, scale * first.lo, scale * first.hi], 1e-12, 0):
            return None
        lo, hi = (
            np.select([side > 0, side < 0], [problem.hi, problem.lo])
            for side in (self.screened.lo, self.screened.hi)
        )
        return replace(problem, lo=lo, hi=hi)
