"""The inner solvers' rounds: which samples each works on, and by which method.

SMO suits problems whose multipliers are small. As C grows it needs hundreds of steps for each free
sample, and ADMM is far cheaper although it must factorise.
"""

import itertools
import math
from functools import cached_property
from typing import NamedTuple

import numpy as np

from rayscreen.qp.admm import Core, Splitting, begin
from rayscreen.qp.gram import MatrixGram
from rayscreen.qp.optimality import Census, census, is_free, working_set
from rayscreen.qp.problem import Array, Iterate, Options, Problem
from rayscreen.qp.smo import MAX_BLOCK, descend

_SMALLEST_LIMIT = 2048


class Plan(NamedTuple):
    rows: Array
    tol: float
    split: bool
    size: float  # a typical |aᵢ|
    noise: float  # a typical residual


class Planner:
    """Plans the rounds of one solve, from what the earlier ones cost."""

    def __init__(self, gram: MatrixGram) -> None:
        self.gram, self.may_split = gram, True
        affordable = math.isqrt(gram.block_bytes // gram.dtype.itemsize)
        self.max_rows = min(MAX_BLOCK, max(_SMALLEST_LIMIT, affordable))
        self._steps, self._free, self._last_cost = 0, 0, 0.0
        self._kept = self._queue = _NO_ROWS

    def record(self, plan: Plan, steps: int) -> None:
        self._steps += steps
        stepped = min(len(plan.rows), 1.3 * self._free + 200)
        self._last_cost = 0.0 if plan.split else 0.75 * steps * stepped  # nanoseconds

    def plan(self, problem: Problem, point: Iterate, options: Options) -> Plan:
        box = problem.lo, problem.hi, problem.epsilon
        found = Census(*census(point.a, point.guide, problem.p, *box))
        self._free, noise = found.free, max(found.residual + 0.1 * found.spread, options.tol)
        n, final, fits = len(point.a), 0.9 * options.tol, found.free + 256 < self.max_rows
        split = fits and self._is_stiff(found, noise, point, options.tol)
        extra = _extra_rows(found, n, split, point.guided)
        # A whole block also serves later rounds, but much fresh memory is slow to touch.
        most = 0.55 if n < 5000 else 0.85
        if len(self.gram.at_hand) == n <= MAX_BLOCK and options.set_aside:
            # The compiled loops then choose working sets by themselves, outside the GIL.
            rows, tol = self.gram.at_hand, final
        elif n <= self.max_rows and (found.free + extra > most * n or not options.set_aside):
            rows, tol = problem.unfixed, final
        elif not fits:
            rows = self._some_free(problem, point, min(extra, found.violators + 64))
            tol = max(0.03 * point.violation, options.tol / 3)
        else:
            rows = self._all_free(problem, point, found, extra)
            near = min(point.violation, noise) if split or len(self._kept) else point.violation
            tol = (0.02 if split else 0.09) * near
            tol = tol if tol > 3 * options.tol else final
        return Plan(rows, tol, split, found.size, noise)

    def _all_free(self, problem: Problem, point: Iterate, found: Census, extra: int) -> Array:
        # A guided set that left many violators outside lacked some samples, but its own are
        # still the likeliest to be free; dropping them would undo the neighbour's work.
        grow = 0 < len(self._kept) < min(found.violators, 8000)
        extra = min(extra, len(self._kept) if grow else extra, self.max_rows - found.free - 2)
        box = problem.lo, problem.hi, problem.epsilon
        rows = working_set(point.a, point.guide, *box, extra, True)
        if grow and len(grown := np.union1d(rows, self._kept)) <= self.max_rows:
            rows = grown
        self._kept = rows if grow or point.guided else _NO_ROWS
        return rows

    def _some_free(self, problem: Problem, point: Iterate, extra: int) -> Array:
        """The keenest samples, and the next share of the free ones in a random order.

        The keenest alone lie at the extremes of a few smooth functions, and would zigzag.
        """
        a, box = point.a, (problem.lo, problem.hi, problem.epsilon)
        rows = working_set(a, point.guide, *box, min(extra, self.max_rows // 3), False)
        if not len(self._queue):
            free = is_free.py_func(a, *box)
            self._queue = self._random.permutation(free.nonzero()[0])
        shares = math.ceil(len(self._queue) / (self.max_rows - len(rows)))
        share, self._queue = np.split(self._queue, [math.ceil(len(self._queue) / shares)])
        return np.union1d(rows, share)

    @cached_property
    def _random(self) -> np.random.Generator:
        return np.random.default_rng(0)

    def _is_stiff(self, found: Census, noise: float, point: Iterate, tol: float) -> bool:
        """Whether splitting will beat pair steps. The more samples are free, the more it costs.

        On a few hundred samples, its time in Python counts too.
        """
        n, free = len(point.a), found.free
        large = found.size * self.gram.typical > (10 + free / 34 + 12_000 / n) * (
            noise + 0.18 * found.spread
        )
        slow = self._steps > (15 + free / 60) * (free + 100) + 3000
        core = 1.15 * free + 100
        ahead = (
            self._last_cost * math.log(point.violation / tol)
            > (core / 480 + 1.7) * core**2 + 30_000
        )
        near = point.guided or found.violators < (1000 if large else 64) + 0.2 * free + 0.02 * n
        return self.may_split and near and (large or slow or ahead)


_NO_ROWS = np.empty(0, np.int64)


def _extra_rows(found: Census, n: int, split: bool, guided: bool) -> int:
    """How many samples to take besides the free ones."""
    free, violators = found.free, found.violators
    if split and guided:
        extra = 80 + 1.7 * free + 0.2 * n + 1.5 * violators
    elif split:
        extra = 64 + 0.2 * free + 0.015 * n + 1.5 * violators
    elif guided:
        extra = 128 + 1.3 * free + 0.08 * n + violators
    else:
        extra = 64 + 0.1 * free + 0.015 * n + min(violators, 500 + free + 0.03 * n)
    return int(min(extra, 2048 + free / 2 + (min(0.2 * n, 4000) if guided else 0.02 * n)))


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
