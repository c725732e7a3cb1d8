"""The one way to solve (1): screen, improve working sets, and check (2) on every sample."""

import math
from dataclasses import replace
from typing import Protocol

import numpy as np

from rayscreen.qp.blocks import BlockMethod
from rayscreen.qp.factor import FactorGram
from rayscreen.qp.gram import MatrixGram
from rayscreen.qp.optimality import Check, check, working_set
from rayscreen.qp.problem import Array, Options, Problem, Solution, Start
from rayscreen.qp.reduced import CvxoptMethod, FactorMethod
from rayscreen.qp.screening import Point, feature_norms, make_feasible, rescaled, screen

_PATIENCE = 12  # rounds without progress before a solve gives up


class Method(Protocol):
    """An inner solver. It sees only the samples that screening left in."""

    max_rows: int

    def extra_rows(self, size: int, free: int, rounds: int, warm: bool) -> int:
        """How many samples to take into a working set besides the free ones."""

    def tolerance(self, violation: float, tol: float) -> float:
        """How far to solve a working set that will be chosen again afterwards."""

    def improve(
        self, problem: Problem, rows: Array, a: Array, residual: Array, options: Options
    ) -> tuple[Array, int]:
        """Better values for a[rows], and the steps taken."""


def solve(problem: Problem, options: Options, start: Start | None = None) -> Solution:
    return _Solve(problem, options, start).run()


class _Solve:
    def __init__(self, problem, options, start):
        self.problem, self.options, self.start = problem, options, start

    def run(self):
        problem, options, start = self.problem, self.options, self.start
        gram = problem.gram
        n = len(problem.p)
        if options.solver == "cvxopt":
            method = CvxoptMethod()
        elif isinstance(gram, FactorGram):
            method = FactorMethod(gram)
        else:
            method = BlockMethod(gram)
        a = np.zeros(n) if start is None else rescaled(problem, start)
        limit = options.max_iter if options.max_iter > 0 else 20_000_000
        steps, used = 0, np.zeros(n, bool)
        for rounds in range(3000):
            residual = problem.p - gram.times(a)
            state = check(problem, a, residual)
            if state.violation <= options.tol or options.expired() or steps >= limit:
                break
            residual -= state.b
            extra = method.extra_rows(n, state.free, rounds, start is not None)
            keep = state.free + extra <= method.max_rows
            rows = working_set(
                a, residual, problem.lo, problem.hi, problem.epsilon, extra if keep else 2048, keep
            )
            inner = replace(
                options, tol=method.tolerance(state.violation, options.tol), max_iter=limit - steps
            )
            a[rows], count = method.improve(problem, rows, a, residual, inner)
            steps += count
            used[rows] = True
        ok = state.violation <= options.tol
        return Solution(
            a,
            state.b,
            problem.width,
            state.gap,
            ok,
            not ok and options.expired(),
            steps,
            0.0,
            1 - used.mean(),
        )
