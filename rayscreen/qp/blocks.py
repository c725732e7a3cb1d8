"""The inner solver for a kernel matrix. It works on the dense block of one working set.

Pair steps suit problems whose multipliers are small. As C grows they need hundreds of steps for
each free sample, and one Cholesky factorisation followed by splitting steps is far cheaper.
The sizes below were chosen by measurement; none of them affects the answer.
"""

import math
from dataclasses import dataclass

import numpy as np

from rayscreen.deploy.tiles import add_rows
from rayscreen.qp.descent import descend
from rayscreen.qp.gram import MatrixGram, StoredGram
from rayscreen.qp.optimality import Census, census, make_feasible, working_set
from rayscreen.qp.pairs import MAX_BLOCK
from rayscreen.qp.problem import Array, Iterate, Options, Problem
from rayscreen.qp.splitting import factorise, penalties, split_steps

# Splitting takes over when a typical |aᵢ|Qᵢᵢ is this many typical residuals, or when pair
# steps have taken this many steps for each free sample.
_STIFFNESS = 50
_STEPS_FOR_EACH_FREE = 80
_MOST_EXTRA_ROWS = 2048
_SPLIT_CYCLES = (28, *[16] * 11)  # splitting steps between attempts to finish by pair steps


@dataclass(frozen=True)
class _Plan:
    rows: Array
    tol: float
    split: bool
    size: float  # a typical |aᵢ|
    noise: float  # a typical residual


class _Block:
    """A working set's own problem, and the best point found for it."""

    def __init__(self, gram: MatrixGram, problem: Problem, point: Iterate, plan: _Plan) -> None:
        rows, self.plan = plan.rows, plan
        self.Q = gram.working_block(rows)
        self.scratch = gram.buffers.take("factor", (len(rows), len(rows)), gram.dtype)
        self.a, self.residual, self.guide = point.a[rows], point.residual[rows], point.guide[rows]
        self.terms = problem.lo[rows], problem.hi[rows], problem.epsilon, problem.equality
        self.used, self.steps = np.zeros(len(rows), np.bool_), 0

    def descend(self, limit: int, extra: int = 0) -> bool:
        """Take first-order steps, and say whether they reached the plan's tolerance."""
        arguments = *self.terms, self.plan.tol, limit, extra, self.used, self.scratch
        steps, done = descend(self.Q, self.residual, self.guide, self.a, *arguments)
        self.steps, self.guide = self.steps + steps, self.residual
        return done

    def split(self, roundoff: float, options: Options) -> bool:
        """Solve by splitting. False if Q is indefinite, when only first-order steps are safe."""
        size, plan = len(self.a), self.plan
        penalty = penalties(self.a, self.guide, *self.terms[:3], plan.size, plan.noise)
        penalty += 4 * roundoff * math.sqrt(size) * self.Q.diagonal()
        if not factorise(self.Q, penalty, self.scratch):
            return False
        self.used[:] = True
        for cycle, steps in enumerate(_SPLIT_CYCLES):
            limit = min(size * (2 + cycle) // 2, options.max_iter - self.steps)
            if limit <= 0 or options.expired() or self._cycle(penalty, steps, limit):
                break
        return True

    def _cycle(self, penalty: Array, steps: int, limit: int) -> bool:
        a, residual = self.a, self.residual
        lo, hi, epsilon, equality = self.terms
        z = split_steps(self.scratch, penalty, residual, self.guide, a, *self.terms, steps)
        make_feasible(z, lo, hi, equality, a.sum())
        moved = (z != a).nonzero()[0]
        self.a, self.residual, self.steps = z, residual.copy(), self.steps + 1
        add_rows(self.Q, moved, (a - z)[moved], self.residual)
        if self.descend(limit - 1):
            return True
        # Splitting does not descend steadily, so its outcome must prove better to be kept.
        penalty_change = epsilon * (np.abs(z) - np.abs(a)).sum()
        if penalty_change < (z - a) @ (residual + self.residual) / 2:
            return False
        self.a, self.residual = a, residual
        return self.descend(limit)


class BlockMethod:
    """One solve's inner solver."""

    patience = 8

    def __init__(self, gram: MatrixGram) -> None:
        self.gram = gram
        self.max_rows = min(MAX_BLOCK, math.isqrt(gram.buffers.budget // (3 * gram.dtype.itemsize)))
        self.max_rows = max(self.max_rows, 1024)
        self.steps, self.may_split = 0, True

    def improve(self, problem: Problem, point: Iterate, options: Options) -> int:
        plan = self._plan(problem, point, options)
        block, size = _Block(self.gram, problem, point, plan), len(plan.rows)
        if plan.split:
            # Pair steps may finish a nearly solved set for less than the factorisation costs.
            nearly = not point.guided and point.violation < 30 * plan.tol
            if not (nearly and block.descend(min(size, options.max_iter))):
                self.may_split = block.split(self.gram.roundoff, options)
        else:
            # Short enough to notice a deadline, and to change to splitting in good time.
            limit = min(20 * size + 2000, 10**8 // size, options.max_iter)
            block.descend(limit, 48 + size // 16 if options.set_aside else 0)
        point.a[plan.rows] = block.a
        point.used[plan.rows[block.used]] = True
        self.steps += block.steps
        return block.steps

    def _plan(self, problem: Problem, point: Iterate, options: Options) -> _Plan:
        n, box = len(point.a), (problem.lo, problem.hi, problem.epsilon)
        found = Census(*census(point.a, point.guide, problem.p, *box))
        free, violators = found.free, found.violators
        noise = max(found.residual + 0.1 * found.spread, options.tol)
        stiff = found.size * self.gram.typical > _STIFFNESS * noise
        stiff |= self.steps > _STEPS_FOR_EACH_FREE * (free + 100)
        split = stiff and self.may_split and (point.guided or violators < free + n // 6 + 64)
        if split and point.guided:
            extra = 64 + 0.6 * free + 0.06 * n + min(violators, free + n // 8)
        elif split:
            extra = 64 + 0.15 * free + min(violators, free + n // 16)
        elif point.guided:
            extra = 128 + 0.6 * free + 0.12 * n + violators
        else:
            extra = 64 + 0.25 * free + 0.04 * n + min(2 * violators, 512)
        keep_free = free + 256 < self.max_rows
        split &= keep_free
        extra = min(int(extra), (n // 5 if point.guided else 0) + _MOST_EXTRA_ROWS + free // 2, self.max_rows - free - 2)
        everything = free + extra > 0.8 * n or not options.set_aside
        if (everything or (isinstance(self.gram, StoredGram) and not split)) and n <= self.max_rows:
            return _Plan(problem.unfixed, 0.9 * options.tol, split, found.size, noise)
        if not keep_free:
            extra = min(_MOST_EXTRA_ROWS, self.max_rows - 2)
        rows = working_set(point.a, point.guide, *box, extra, keep_free)
        tol = 0.1 * (min(point.violation, noise) if split or point.guided else point.violation)
        return _Plan(
            rows, tol if tol > 2 * options.tol else 0.9 * options.tol, split, found.size, noise
        )
