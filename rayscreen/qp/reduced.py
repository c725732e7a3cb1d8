"""Inner solvers that take a screened problem whole: the linear path, and cvxopt."""

from abc import ABC, abstractmethod
from dataclasses import replace

import numpy as np

from rayscreen.errors import RayscreenError
from rayscreen.qp.gram import StoredGram
from rayscreen.qp.linear import FactorGram, solve_factored
from rayscreen.qp.optimality import Census, census, make_feasible, working_set
from rayscreen.qp.problem import Array, Gram, Iterate, Options, Problem
from rayscreen.qp.smo import descend

_MOST_CVXOPT_ROWS = 8192


class _WholeMethod(ABC):
    """Each round is a full solve, so there should be few: the working set grows fast."""

    patience = 4
    is_costly = True

    def __init__(self) -> None:
        self.rounds = 0
        self.exhausted: Problem | None = None

    def improve(self, problem: Problem, point: Iterate, options: Options) -> int:
        if problem is self.exhausted:
            return 0
        rows = self._rows(problem, point, options)
        self.rounds += 1
        inner = replace(options, tol=0.9 * options.tol, max_iter=point.steps_left)
        a, steps = self._solve(problem, rows, point, inner)
        if rows is problem.unfixed and np.array_equal(a, point.a[rows]):
            # Rounding has ended the progress, and another round would repeat this one exactly.
            self.exhausted = problem
        point.a[rows] = a
        point.used[rows] = True
        return steps

    def _rows(self, problem: Problem, point: Iterate, options: Options) -> Array:
        box, n = (problem.lo, problem.hi, problem.epsilon), len(point.a)
        found = Census(*census(point.a, point.guide, problem.p, *box))
        extra = (64 + found.free + 2 * found.violators + n // 8) << min(self.rounds, 4)
        if found.free + extra > n // 2 or not (options.set_aside and point.a.any()):
            return problem.unfixed
        return working_set(point.a, point.guide, *box, extra, True)

    @abstractmethod
    def _solve(
        self, problem: Problem, rows: Array, point: Iterate, options: Options
    ) -> tuple[Array, int]:
        """The best a[rows] with the other samples held still, and the steps taken."""


def _restricted(problem: Problem, gram: Gram, rows: Array, point: Iterate) -> Problem:
    """The problem in `rows` alone; the other samples' pull has moved into p."""
    p = point.residual[rows] + gram.times(point.a[rows])
    return replace(problem, gram=gram, p=p, lo=problem.lo[rows], hi=problem.hi[rows])


class FactorMethod(_WholeMethod):
    """For Q = ZZᵀ; never forms an n × n matrix."""

    def _solve(
        self, problem: Problem, rows: Array, point: Iterate, options: Options
    ) -> tuple[Array, int]:
        assert isinstance(problem.gram, FactorGram)
        if len(rows) < len(point.a):
            problem = _restricted(problem, problem.gram.restrict(rows), rows, point)
        return solve_factored(problem, point.a[rows], options)


class CvxoptMethod(_WholeMethod):
    """cvxopt's interior-point solver."""

    def _solve(
        self, problem: Problem, rows: Array, point: Iterate, options: Options
    ) -> tuple[Array, int]:
        from rayscreen.qp.interior import solve_with_cvxopt

        if len(rows) > _MOST_CVXOPT_ROWS:
            raise RayscreenError(
                f"solver='cvxopt' takes at most {_MOST_CVXOPT_ROWS:,} rows, not {len(rows):,}: "
                "use solver='auto'"
            )
        gram = StoredGram(problem.gram.block(rows))
        problem, total = _restricted(problem, gram, rows, point), point.a[rows].sum()
        a, steps = solve_with_cvxopt(problem, total, options)
        # Rounding an interior point onto its bounds disturbs (2) a little; mend that.
        make_feasible(a, problem.lo, problem.hi, problem.equality, total)
        r, used = problem.p - gram.times(a), np.empty(len(a), np.bool_)
        terms = problem.lo, problem.hi, problem.epsilon, problem.equality
        descend(gram.matrix, r, r, a, *terms, options.tol, 200 * len(a), 0, used, gram.matrix)
        return a, steps
