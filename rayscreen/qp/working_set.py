"""The inner solvers' rounds: which samples each works on, and by which method.

SMO suits problems whose multipliers are small. As C grows it needs hundreds of steps for each free
sample, and ADMM is far cheaper although it must factorise.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Any, NamedTuple, Protocol

import numpy as np

from rayscreen.compiled.calls import hosted
from rayscreen.compiled.jit import brief, compiled
from rayscreen.qp import thresholds as tuned
from rayscreen.qp.admm import Scale, solve_by_admm
from rayscreen.qp.optimality import Statistics, is_free, statistics, working_set
from rayscreen.qp.problem import Array, Entries, Gram, Iterate, Options, Problem, Progress, Terms
from rayscreen.qp.smo import MAX_BLOCK, Selection, Subproblem, descend
from rayscreen.system.lazy import cached_property

_NO_ROWS = np.empty(0, np.int64)


class Matrix(Protocol):
    """What the block method needs of Q."""

    typical: float  # the mean of the diagonal
    dtype: Any
    at_hand: Array  # rows whose `working_block` costs nothing

    @property
    def block_bytes(self) -> int:
        """What a working block may take."""

    def working_block(self, rows: Array) -> Array:
        """Q[rows][:, rows], perhaps with further columns."""

    def room(self, rows: int, factorises: bool) -> Entries:
        """Its entries' traits, with room to work on a block of that many rows."""


class Plan(NamedTuple):
    by_admm: bool
    tol: float
    noise: float  # a typical residual
    found: Statistics


@brief
def plan_round(
    terms: Terms, a: Array, guide: Array, typical: float, tol: float, progress: Progress
) -> Plan:
    """A round to the final tolerance, by ADMM if earlier rounds suggest that it will beat SMO."""
    found, n = statistics(terms, a, guide), len(a)
    noise, free = max(found.residual + tuned.NOISE_FLOOR * found.spread, tol), found.free
    pull = found.size * typical
    large, cost = tuned.has_large_multipliers(pull, noise, free, n), tuned.admm_cost(free)
    slow = tuned.smo_cost(progress.steps, free) > tuned.SLOW_SMO * cost
    ahead = progress.smo_cost * math.log(progress.violation / tol) > cost
    near = progress.guided or found.violators < tuned.few_violators(free, large)
    by_admm = near and (large or slow or ahead) and not progress.admm_failed
    return Plan(by_admm, tuned.FINAL_TOL * tol, noise, found)


@compiled
def solve_block(
    host: int,
    block: Subproblem,
    guide: Array,
    used: Array,
    entries: Entries,
    plan: Plan,
    set_aside: bool,
    progress: Progress,
) -> None:
    """One round: improve `block.a`, and leave its residual in any state."""
    size, n, before = len(block.a), len(entries.diagonal), progress.steps
    by_admm, tol, noise, found = plan
    extra: Any = np.int64(tuned.FINISHING_EXTRA)
    limit, done = size, False
    if not by_admm:
        extra, limit = tuned.inner_extra_rows(size) if set_aside else 0, tuned.round_steps(size)
    selection = Selection(
        guide if progress.guided else block.residual, extra, used, entries.scratch
    )
    # SMO may finish a nearly solved set for less than the factorisation costs.
    if not by_admm or (not progress.guided and progress.violation < tuned.NEARLY_SOLVED * tol):
        steps, done = descend(block, selection, tol, min(limit, progress.limit - before))
        progress.steps += steps
    if by_admm and not done:
        floor = np.empty(size)
        for i in range(size):
            floor[i] = 4 * entries.roundoff * math.sqrt(size) * block.Q[i, i]
        scale = Scale(found.size if found.size else 1.0, noise, floor, n)
        done = solve_by_admm(host, block, selection, scale, entries.lines, tol, progress)
        progress.admm_failed = not done
    steps = progress.steps - before
    progress.smo_cost = 0.0 if by_admm else tuned.smo_cost(steps, found.free)
    progress.is_costly = tuned.dwarfs_screening(size, steps, n)


class BlockMethod:
    """One solve's inner solver for a matrix. A round works on one working set's dense block."""

    patience = tuned.PATIENCE

    def __init__(self, gram: Matrix) -> None:
        self.gram = gram
        affordable = math.isqrt(gram.block_bytes // gram.dtype.itemsize)
        self.max_rows = min(MAX_BLOCK, max(tuned.LEAST_SET_LIMIT, affordable))
        self._kept = self._queue = _NO_ROWS

    def improve(self, problem: Problem, point: Iterate, options: Options) -> None:
        rows, plan = self._plan(problem, point, options)
        state = self.gram.working_block(rows), point.residual[rows], point.a[rows]
        box = problem.lo[rows], problem.hi[rows], float(problem.epsilon)
        block, used = Subproblem(*state, *box, problem.equality), np.zeros(len(rows), np.bool_)
        work = block, point.guide[rows], used, self.gram.room(len(rows), plan.by_admm), plan
        hosted(solve_block, options.allows, *work, options.set_aside, point.progress)
        point.a[rows] = block.a
        point.used[rows[used]] = True

    def _plan(self, problem: Problem, point: Iterate, options: Options) -> tuple[Array, Plan]:
        by_admm, final, noise, found = plan_round(
            problem.terms, point.a, point.guide, self.gram.typical, options.tol, point.progress
        )
        n = len(point.a)
        fits = found.free + tuned.ROOM_FOR_VIOLATORS < self.max_rows
        by_admm = by_admm and fits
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
        return rows, Plan(by_admm, tol, noise, found)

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


class WholeMethod(ABC):
    """For the linear path and cvxopt. A round is a full solve, so the working set grows fast."""

    patience = tuned.WHOLE_PATIENCE

    def __init__(self) -> None:
        self.rounds = 0
        self.exhausted: Problem | None = None

    def improve(self, problem: Problem, point: Iterate, options: Options) -> None:
        progress = point.progress
        progress["is_costly"] = True
        if problem is self.exhausted:
            return
        rows = self._rows(problem, point, options)
        self.rounds += 1
        left = int(progress["limit"] - progress["steps"])
        inner = replace(options, tol=tuned.FINAL_TOL * options.tol, max_iter=left)
        a, steps = self._solve(problem, rows, point, inner)
        if rows is problem.unfixed and np.array_equal(a, point.a[rows]):
            # Rounding has ended the progress, and another round would repeat this one exactly.
            self.exhausted = problem
        point.a[rows] = a
        point.used[rows] = True
        progress["steps"] += steps

    def _rows(self, problem: Problem, point: Iterate, options: Options) -> Array:
        box, n = (problem.lo, problem.hi, problem.epsilon), len(point.a)
        found = statistics(problem.terms, point.a, point.guide)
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
