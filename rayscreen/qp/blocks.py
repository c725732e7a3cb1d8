"""The inner solver for a kernel matrix: it works on the dense block of one working set."""

import numpy as np

from rayscreen.qp.gram import MatrixGram
from rayscreen.qp.pairs import MAX_BLOCK, pair_steps, single_steps
from rayscreen.qp.problem import Array, Options, Problem


class BlockMethod:
    max_rows = MAX_BLOCK // 2

    def __init__(self, gram: MatrixGram) -> None:
        self.gram = gram

    def extra_rows(self, size: int, free: int, rounds: int, warm: bool) -> int:
        return 256 + free // 4

    def tolerance(self, violation: float, tol: float) -> float:
        return max(0.2 * violation, 0.9 * tol)

    def improve(
        self, problem: Problem, rows: Array, a: Array, residual: Array, options: Options
    ) -> tuple[Array, int]:
        steps = pair_steps if problem.equality else single_steps
        block = self.gram.working_block(rows)
        a = a[rows]
        lo, hi = problem.lo[rows], problem.hi[rows]
        limit = min(options.max_iter, 200_000_000 // len(rows))
        count, _ = steps(block, residual[rows], a, lo, hi, problem.epsilon, options.tol, limit)
        return a, count
