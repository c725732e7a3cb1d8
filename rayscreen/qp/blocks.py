"""The inner solver for a kernel matrix. It works on the dense block of one working set.

Pair steps suit problems whose multipliers are small. As C grows they need hundreds of steps for
each free sample, and one Cholesky factorisation followed by splitting steps is far cheaper.
The sizes below were chosen by measurement; none of them affects the answer.
"""

import math
from typing import NamedTuple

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
_STIFFNESS = 60
_STEPS_FOR_EACH_FREE = 80
_MOST_EXTRA_ROWS = 2048
MAX_WORKING_SET = 8192
_SPLIT_CYCLES = (28, *[16] * 11)  # splitting steps between attempts to finish by pair steps


class _Plan(NamedTuple):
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
        self.used, self.steps, self.limit = np.zeros(len(rows), np.bool_), 0, point.steps_left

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
            limit = min(size * (2 + cycle) // 2, self.limit - self.steps)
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
    is_costly = False

    def __init__(self, gram: MatrixGram) -> None:
        self.gram = gram
        self.max_rows = min(
            MAX_WORKING_SET, math.isqrt(gram.buffers.budget // (3 * gram.dtype.itemsize))
        )
        self.max_rows = max(self.max_rows, _MOST_EXTRA_ROWS + 2)
        self.steps, self.may_split, self.kept = 0, True, np.empty(0, np.int64)

    def improve(self, problem: Problem, point: Iterate, options: Options) -> int:
        plan = self._plan(problem, point, options)
        block, size = _Block(self.gram, problem, point, plan), len(plan.rows)
        if plan.split:
            # Pair steps may finish a nearly solved set for less than the factorisation costs.
            nearly = not point.guided and point.violation < 30 * plan.tol
            if not (nearly and block.descend(min(size, point.steps_left))):
                self.may_split = block.split(self.gram.roundoff, options)
        else:
            # Short enough to notice a deadline, and to change to splitting in good time.
            limit = min(20 * size + 2000, 10**8 // size, point.steps_left)
            block.descend(limit, 48 + size // 16 if options.set_aside else 0)
        point.a[plan.rows] = block.a
        point.used[plan.rows[block.used]] = True
        self.steps += block.steps
        self.is_costly = size * (size + block.steps) > 2000 * (len(point.a) + 2000)
        return block.steps

    def _plan(self, problem: Problem, point: Iterate, options: Options) -> _Plan:
        n, box = len(point.a), (problem.lo, problem.hi, problem.epsilon)
        found = Census(*census(point.a, point.guide, problem.p, *box))
        noise = max(found.residual + 0.1 * found.spread, options.tol)
        free_fit = found.free + 256 < self.max_rows
        split = free_fit and self._is_stiff(found, noise, point)
        extra, final = _extra_rows(found, n, split, point.guided), 0.9 * options.tol
        # With Q stored whole, `descend` chooses working sets by itself, outside the GIL.
        if isinstance(self.gram, StoredGram) and n <= MAX_BLOCK and options.set_aside and not split:
            return _Plan(np.arange(n), final, split, found.size, noise)
        if n <= self.max_rows and (found.free + extra > 0.8 * n or not options.set_aside):
            return _Plan(problem.unfixed, final, split, found.size, noise)
        # A guided set that left many violators outside lacked some samples, but its own are
        # still the likeliest to be free; dropping them would undo the neighbour's work.
        grow = 0 < len(self.kept) < min(3 * found.violators, self.max_rows - 1024)
        extra = min(extra, len(self.kept) // 4 if grow else n)
        extra = min(extra, self.max_rows - found.free - 2) if free_fit else _MOST_EXTRA_ROWS
        rows = working_set(point.a, point.guide, *box, extra, free_fit)
        if grow:
            rows = np.concatenate([rows, np.setdiff1d(self.kept, rows)])[: self.max_rows]
        self.kept = rows if grow or point.guided else rows[:0]
        tol = 0.2 * (min(point.violation, noise) if split or len(self.kept) else point.violation)
        return _Plan(rows, tol if tol > 3 * options.tol else final, split, found.size, noise)

    def _is_stiff(self, found: Census, noise: float, point: Iterate) -> bool:
        """Whether splitting will beat pair steps. Far from the optimum, it does not."""
        near = point.guided or found.violators < found.free + len(point.a) // 6 + 64
        large = found.size * self.gram.typical > _STIFFNESS * noise
        slow = self.steps > _STEPS_FOR_EACH_FREE * (found.free + 100)
        return self.may_split and near and (large or slow)


def _extra_rows(found: Census, n: int, split: bool, guided: bool) -> int:
    """How many samples to take besides the free ones: fewer if a row costs a factorisation's."""
    free, violators = found.free, found.violators
    if split and guided:
        extra = 64 + 0.6 * free + 0.06 * n + min(violators, free + n // 8)
    elif split:
        extra = 64 + 0.15 * free + min(violators, free + n // 16)
    elif guided:
        extra = 128 + 0.6 * free + 0.15 * n + violators
    else:
        extra = 64 + 0.25 * free + 0.04 * n + min(2 * violators, 512)
    return min(int(extra), _MOST_EXTRA_ROWS + free // 2 + (n // 5 if guided else 0))
