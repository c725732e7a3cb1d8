"""Inner solvers that take the screened problem whole: the linear path, and cvxopt."""

from dataclasses import replace

import numpy as np

from rayscreen.errors import RayscreenError
from rayscreen.qp.factor import FactorGram, solve_factored
from rayscreen.qp.gram import StoredGram
from rayscreen.qp.problem import Array, Gram, Options, Problem

MAX_CVXOPT_ROWS = 10_000


def _restricted(problem: Problem, gram: Gram, rows: Array, a: Array, residual: Array) -> Problem:
    """The problem in `rows` alone; the other samples' pull has moved into p."""
    p = residual[rows] + gram.times(a[rows])
    return replace(problem, gram=gram, p=p, lo=problem.lo[rows], hi=problem.hi[rows])


class _WholeMethod:
    """Each call is a full solve, so there should be few: the working set doubles every round."""

    max_rows = np.iinfo(np.int64).max

    def extra_rows(self, size: int, free: int, rounds: int, warm: bool) -> int:
        return max(256, size // 8) << min(rounds, 8) if warm else 2 * size

    def tolerance(self, violation: float, tol: float) -> float:
        return 0.9 * tol


class FactorMethod(_WholeMethod):
    """For Q = ZZᵀ; never forms an n × n matrix."""

    def __init__(self, gram: FactorGram) -> None:
        self.gram = gram

    def improve(
        self, problem: Problem, rows: Array, a: Array, residual: Array, options: Options
    ) -> tuple[Array, int]:
        gram = self.gram if len(rows) == len(a) else self.gram.restrict(rows)
        return solve_factored(_restricted(problem, gram, rows, a, residual), a[rows], options)


class CvxoptMethod(_WholeMethod):
    """cvxopt's interior-point solver, whose answer is then rounded onto the bounds."""

    def improve(
        self, problem: Problem, rows: Array, a: Array, residual: Array, options: Options
    ) -> tuple[Array, int]:
        from rayscreen.qp.interior import solve_with_cvxopt

        if len(rows) > MAX_CVXOPT_ROWS:
            raise RayscreenError(
                f"solver='cvxopt' takes at most {MAX_CVXOPT_ROWS:,} rows, not {len(rows):,}: "
                "use solver='auto'"
            )
        gram = StoredGram(problem.gram.block(rows))
        return solve_with_cvxopt(_restricted(problem, gram, rows, a, residual), a[rows], options)
