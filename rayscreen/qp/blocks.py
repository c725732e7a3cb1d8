"""The inner solver for a kernel matrix. It works on the dense block of one working set."""

import itertools
import math

import numpy as np

from rayscreen.qp.core import Core, begin
from rayscreen.qp.descent import descend
from rayscreen.qp.gram import MatrixGram
from rayscreen.qp.plans import Plan, Planner
from rayscreen.qp.problem import Iterate, Options, Problem
from rayscreen.qp.splitting import Splitting

# A larger set within a block fits no cache either, so pair steps use the block itself.
_LARGEST_COPY = 4096


class Block:
    """A working set's own problem, and the best point found for it."""

    def __init__(self, gram: MatrixGram, problem: Problem, point: Iterate, plan: Plan) -> None:
        rows, self.plan, self.gram = plan.rows, plan, gram
        self.Q = gram.working_block(rows)
        self.scratch = gram.buffers.take("set", (min(len(rows), _LARGEST_COPY),) * 2, gram.dtype)
        self.a, self.residual, self.guide = point.a[rows], point.residual[rows], point.guide[rows]
        self.box = problem.lo[rows], problem.hi[rows], problem.epsilon
        self.equality, self.guided = problem.equality, point.guided
        self.used, self.steps, self.limit = np.zeros(len(rows), np.bool_), 0, point.steps_left

    def descend(self, limit: int, extra: int) -> bool:
        """Take first-order steps, and say whether they reached the plan's tolerance."""
        limit = min(limit, self.limit - self.steps)
        arguments = *self.box, self.equality, self.plan.tol, limit, extra, self.used, self.scratch
        steps, done = descend(self.Q, self.residual, self.guide, self.a, *arguments)
        self.steps, self.guide = self.steps + steps, self.residual
        return done

    def split(self, options: Options) -> bool:
        """Solve by splitting, and finish by pair steps. False if that failed."""
        a, residual, method = self.a, self.residual, self.splitting()
        for attempt in itertools.count(1):
            settled = method.approach(1.4 * self.plan.tol / 2**attempt, options.expired)
            if method.failed:
                break
            self.a, self.residual = method.point()
            self.guide, self.steps = self.residual, self.steps + 1
            self.used |= method.core.joins > 0
            if self.descend(4 * attempt * (method.count + 100), 32):
                return True
            if not settled or self.steps >= self.limit:
                break
        # Splitting does not descend steadily, so its outcome must prove better to be kept.
        penalty_change = self.box[2] * (np.abs(self.a) - np.abs(a)).sum()
        if not penalty_change < (self.a - a) @ (residual + self.residual) / 2:
            self.a, self.residual = a, residual
        return False

    def splitting(self) -> Splitting:
        gram, plan, size = self.gram, self.plan, len(self.a)
        floor = 4 * gram.roundoff * math.sqrt(size) * gram.diagonal[plan.rows]
        state = self.a.copy(), np.empty(size), np.empty(size)
        # A step moves an estimate by about `noise`, so a wild one would take very many. Only the
        # whole problem is sure to end with tame residuals.
        reach = self.box[2] + 2 * plan.noise if size == gram.size else math.inf
        rows, joins = np.zeros((2, size), np.int64)
        core = Core(rows, joins, *state, floor, *self.box, plan.noise, reach)
        count = begin(core, self.guide, plan.size or 1.0, self.guided, gram.size)
        return Splitting(self.Q, self.a, self.residual, core, count, self.equality, gram.buffers)


class BlockMethod:
    """One solve's inner solver."""

    patience = 8
    is_costly = False

    def __init__(self, gram: MatrixGram, tol: float) -> None:
        self.gram, self.planner = gram, Planner(gram)
        gram.tol = tol

    def improve(self, problem: Problem, point: Iterate, options: Options) -> int:
        plan = self.planner.plan(problem, point, options)
        block, size = Block(self.gram, problem, point, plan), len(plan.rows)
        if plan.split:
            # Pair steps may finish a nearly solved set for less than the factorisation costs.
            nearly = not point.guided and point.violation < 40 * plan.tol
            if not (nearly and block.descend(size, 32)):
                self.planner.may_split = block.split(options)
        else:
            # Short enough to notice a deadline, and to change to splitting in good time.
            limit = min(9 * size + 5000, 10**9 // size)
            block.descend(limit, 40 + size // 13 if options.set_aside else 0)
        point.a[plan.rows] = block.a
        point.used[plan.rows[block.used]] = True
        self.planner.record(plan, block.steps)
        self.is_costly = size * (size + block.steps) > 2000 * (len(point.a) + 2000)
        return block.steps
