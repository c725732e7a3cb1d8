"""The inner solvers' rounds: which samples each works on, and by which method.

SMO suits problems whose multipliers are small. As C grows it needs hundreds of steps for each free
sample, and ADMM is far cheaper although it must factorise.
"""

import itertools
import math
from abc import ABC, abstractmethod
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np

from rayscreen.qp import thresholds as tuned
from rayscreen.qp.admm import Admm, Scale
from rayscreen.qp.cholesky import storage_shape
from rayscreen.qp.optimality import Statistics, is_free, statistics, working_set
from rayscreen.qp.problem import Array, Gram, Iterate, Options, Problem
from rayscreen.qp.smo import MAX_BLOCK, Selection, Subproblem, descend

_NO_ROWS = np.empty(0, np.int64)


class Matrix(Protocol):
    """What the block method needs of Q."""

    diagonal: Array
    typical: float  # the mean of the diagonal
    roundoff: float
    dtype: Any
    at_hand: Array  # rows whose `working_block` costs nothing

    @property
    def block_bytes(self) -> int:
        """What a working block may take."""

    def working_block(self, rows: Array) -> Array:
        """Q[rows][:, rows], perhaps with further columns."""

    def scratch(self, name: str, shape: tuple[int, ...]) -> Array:
        """An uninitialised array of Q's type, valid until `name` is asked for again."""


class Plan(NamedTuple):
    rows: Array
    tol: float
    by_admm: bool
    size: float  # a typical |aᵢ|
    noise: float  # a typical residual


class Planner:
    """Plans the rounds of one solve, from what the earlier ones cost."""

    def __init__(self, gram: Matrix) -> None:
        self.gram, self.may_use_admm = gram, True
        affordable = math.isqrt(gram.block_bytes // gram.dtype.itemsize)
        self.max_rows = min(MAX_BLOCK, max(tuned.LEAST_SET_LIMIT, affordable))
        self._steps, self._free, self._last_cost = 0, 0, 0.0
        self._kept = self._queue = _NO_ROWS

    def record(self, plan: Plan, steps: int) -> None:
        self._steps += steps
        cost = tuned.smo_cost(steps, self._free)
        self._last_cost = 0.0 if plan.by_admm else cost

    def plan(self, problem: Problem, point: Iterate, options: Options) -> Plan:
        found = statistics(problem, point)
        self._free = found.free
        noise = max(found.residual + tuned.NOISE_FLOOR * found.spread, options.tol)
        n, final = len(point.a), tuned.FINAL_TOL * options.tol
        fits = found.free + tuned.ROOM_FOR_VIOLATORS < self.max_rows
        by_admm = fits and self._admm_pays(found, noise, point, options.tol)
        extra = tuned.extra_rows(found.free, found.violators, n, by_admm, point.guided)
        wants_all = tuned.is_nearly_all(found.free + extra, n) or not options.set_aside
        if len(self.gram.at_hand) == n <= MAX_BLOCK and options.set_aside:
            # The compiled loops then choose working sets by themselves, outside the GIL.
            rows, tol = self.gram.at_hand, final
        elif n <= self.max_rows and wants_all:
            rows, tol = problem.unfixed, final
        elif not fits:
            rows = self._some_free(problem, point, min(extra, found.violators + tuned.FEW_SAMPLES))
            tol = max(tuned.SHARE_TOL * point.violation, options.tol / tuned.NEAR_TOL)
        else:
            rows = self._all_free(problem, point, found, extra)
            near = min(point.violation, noise) if by_admm or len(self._kept) else point.violation
            tol = (tuned.ADMM_SET_TOL if by_admm else tuned.SMO_SET_TOL) * near
            tol = tol if tol > tuned.NEAR_TOL * options.tol else final
        return Plan(rows, tol, by_admm, found.size, noise)

    def _all_free(self, problem: Problem, point: Iterate, found: Statistics, extra: int) -> Array:
        # A guided set that left many violators outside lacked some samples, but its own are
        # still the likeliest to be free; dropping them would undo the neighbour's work.
        grow = 0 < len(self._kept) < min(found.violators, tuned.LARGEST_KEPT)
        extra = min(extra, len(self._kept) if grow else extra, self.max_rows - found.free - 2)
        box = problem.lo, problem.hi, problem.epsilon
        rows = working_set(point.a, point.guide, *box, extra, True)
        if grow and len(grown := np.union1d(rows, self._kept)) <= self.max_rows:
            rows = grown
        self._kept = rows if grow or point.guided else _NO_ROWS
        return rows

    def _some_free(self, problem: Problem, point: Iterate, extra: int) -> Array:
        """The worst violators, and the next share of the free ones in a random order.

        The worst alone lie at the extremes of a few smooth functions, and would zigzag.
        """
        a, box = point.a, (problem.lo, problem.hi, problem.epsilon)
        extra = min(extra, int(tuned.SHARE_FOR_VIOLATORS * self.max_rows))
        rows = working_set(a, point.guide, *box, extra, False)
        if not len(self._queue):
            free = is_free.py_func(a, *box)
            self._queue = self._random.permutation(free.nonzero()[0])
        shares = math.ceil(len(self._queue) / (self.max_rows - len(rows)))
        share, self._queue = np.split(self._queue, [math.ceil(len(self._queue) / shares)])
        return np.union1d(rows, share)

    @cached_property
    def _random(self) -> np.random.Generator:
        return np.random.default_rng(0)

    def _admm_pays(self, found: Statistics, noise: float, point: Iterate, tol: float) -> bool:
        """Whether ADMM will beat SMO."""
        n, free, pull = len(point.a), found.free, found.size * self.gram.typical
        large = tuned.has_large_multipliers(pull, noise, free, n)
        cost = tuned.admm_cost(free)
        slow = tuned.smo_cost(self._steps, free) > tuned.SLOW_SMO * cost
        ahead = self._last_cost * math.log(point.violation / tol) > cost
        near = point.guided or found.violators < tuned.few_violators(free, large)
        return self.may_use_admm and near and (large or slow or ahead)


class Block:
    """A working set's own problem, and the best point found for it."""

    def __init__(self, gram: Matrix, problem: Problem, point: Iterate, plan: Plan) -> None:
        rows, self.plan, self.gram = plan.rows, plan, gram
        state = gram.working_block(rows), point.residual[rows], point.a[rows]
        box = problem.lo[rows], problem.hi[rows], problem.epsilon
        self.best = Subproblem(*state, *box, problem.equality)
        self.guide = point.guide[rows] if point.guided else None
        self.scratch = gram.scratch("set", (min(len(rows), tuned.LARGEST_COPY),) * 2)
        self.used, self.steps, self.limit = np.zeros(len(rows), np.bool_), 0, point.steps_left

    def by_smo(self, limit: int, extra: int) -> bool:
        """Take SMO steps, and say whether they reached the plan's tolerance."""
        guide = self.best.residual if self.guide is None else self.guide
        selection = Selection(guide, extra, self.used, self.scratch)
        limit = min(limit, self.limit - self.steps)
        steps, done = descend(self.best, selection, self.plan.tol, limit)
        self.steps, self.guide = self.steps + steps, None
        return done

    def by_admm(self, options: Options) -> bool:
        """Solve by ADMM, and finish by SMO. False if that failed."""
        first, admm = self.best, self.admm()
        for attempt in itertools.count(1):
            goal = tuned.ADMM_TOL * self.plan.tol / 2**attempt
            settled = admm.approach(goal, options.expired)
            if admm.failed:
                break
            a, residual = admm.point()
            self.best, self.guide = first._replace(a=a, residual=residual), None
            self.steps += 1
            self.used |= admm.core.joins > 0
            limit = tuned.FINISHING_SWEEPS * attempt * (admm.count + tuned.SET_OVERHEAD)
            if self.by_smo(limit, tuned.FINISHING_EXTRA):
                return True
            if not settled or self.steps >= self.limit:
                break
        # ADMM does not descend steadily, so its outcome must prove better to be kept.
        last = self.best
        penalty_change = first.epsilon * (np.abs(last.a) - np.abs(first.a)).sum()
        if not penalty_change < (last.a - first.a) @ (first.residual + last.residual) / 2:
            self.best = first
        return False

    def admm(self) -> Admm:
        gram, plan, size = self.gram, self.plan, len(self.plan.rows)
        floor = 4 * gram.roundoff * math.sqrt(size) * gram.diagonal[plan.rows]
        scale = Scale(plan.size or 1.0, plan.noise, floor, len(gram.diagonal))
        lines = gram.scratch("factor", storage_shape(size, gram.dtype))
        return Admm(self.best, scale, self.guide, lines)


class BlockMethod:
    """One solve's inner solver for a matrix. A round works on one working set's dense block."""

    patience = tuned.PATIENCE
    is_costly = False

    def __init__(self, gram: Matrix) -> None:
        self.gram, self.planner = gram, Planner(gram)

    def improve(self, problem: Problem, point: Iterate, options: Options) -> int:
        plan = self.planner.plan(problem, point, options)
        block, size = Block(self.gram, problem, point, plan), len(plan.rows)
        if plan.by_admm:
            # SMO may finish a nearly solved set for less than the factorisation costs.
            nearly = not point.guided and point.violation < tuned.NEARLY_SOLVED * plan.tol
            if not (nearly and block.by_smo(size, tuned.FINISHING_EXTRA)):
                self.planner.may_use_admm = block.by_admm(options)
        else:
            extra = tuned.inner_extra_rows(size) if options.set_aside else 0
            block.by_smo(tuned.round_steps(size), extra)
        point.a[plan.rows] = block.best.a
        point.used[plan.rows[block.used]] = True
        self.planner.record(plan, block.steps)
        self.is_costly = tuned.dwarfs_screening(size, block.steps, len(point.a))
        return block.steps


class WholeMethod(ABC):
    """For the linear path and cvxopt. A round is a full solve, so the working set grows fast."""

    patience = tuned.WHOLE_PATIENCE
    is_costly = True

    def __init__(self) -> None:
        self.rounds = 0
        self.exhausted: Problem | None = None

    def improve(self, problem: Problem, point: Iterate, options: Options) -> int:
        if problem is self.exhausted:
            return 0
        rows = self._rows(problem, point, options)
        self.rounds += 1
        inner = replace(options, tol=tuned.FINAL_TOL * options.tol, max_iter=point.steps_left)
        a, steps = self._solve(problem, rows, point, inner)
        if rows is problem.unfixed and np.array_equal(a, point.a[rows]):
            # Rounding has ended the progress, and another round would repeat this one exactly.
            self.exhausted = problem
        point.a[rows] = a
        point.used[rows] = True
        return steps

    def _rows(self, problem: Problem, point: Iterate, options: Options) -> Array:
        box, n = (problem.lo, problem.hi, problem.epsilon), len(point.a)
        found = statistics(problem, point)
        extra = tuned.whole_extra_rows(found.free, found.violators, n, self.rounds)
        if found.free + extra > n // 2 or not (options.set_aside and point.a.any()):
            return problem.unfixed
        return working_set(point.a, point.guide, *box, extra, True)

    @abstractmethod
    def _solve(
        self, problem: Problem, rows: Array, point: Iterate, options: Options
    ) -> tuple[Array, int]:
        """The best a[rows] with the other samples held still, and the steps taken."""


def restricted(problem: Problem, gram: Gram, rows: Array, point: Iterate) -> Problem:
    """The problem in `rows` alone; the other samples' pull has moved into p."""
    p = point.residual[rows] + gram.times(point.a[rows])
    return replace(problem, gram=gram, p=p, lo=problem.lo[rows], hi=problem.hi[rows])
