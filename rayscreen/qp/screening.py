"""The screening rules (3) to (6). They know no solver and no model."""

import math
from dataclasses import dataclass, replace
from weakref import WeakKeyDictionary

import numpy as np

from rayscreen.compiled.jit import brief, part
from rayscreen.qp import thresholds as tuned
from rayscreen.qp.optimality import clip, loss_gap
from rayscreen.qp.problem import Array, Gram, Problem, Solution

_CENTRED_NORMS: WeakKeyDictionary[Gram, Array] = WeakKeyDictionary()


@dataclass(frozen=True, eq=False)
class Point:
    """A vector with its product by the problem's Q."""

    a: Array
    product: Array


def screen(problem: Problem, neighbour: Point, feasible: Point, norms: Array) -> Problem:
    """The same problem with the box that (3) and (4) prove; lo = hi where a sample is fixed.

    `neighbour` may be any vector. With the solution at the previous C this is SSR-VI, with that
    of any other trial the modified SSR-VI, and with `feasible` itself the rule during a solve.
    """
    step = feasible.a - neighbour.a
    distance = max(float(step @ (feasible.product - neighbour.product)), 0.0)
    radius = math.sqrt(distance / 4 + _gap(problem, neighbour, feasible.a))
    centre = problem.p - (feasible.product + neighbour.product) / 2
    reach = radius * norms + _slack(problem, neighbour.a, feasible.a)
    return _tighten(problem, centre - reach, centre + reach)


def constant_solutions(problem: Problem, point: Point, growth: float, norms: Array) -> Problem:
    """The box, by (6), that holds from this C up to `growth` times it, when scaled along.

    `point` is feasible for `problem`, and is best its solution.
    """
    length = math.sqrt(max(float(point.a @ point.product), 0.0))
    inexact = math.sqrt(growth * _gap(problem, point, point.a))
    slack = _slack(problem, point.a, growth * point.a)
    ends = [
        (problem.p - (1 + s) / 2 * point.product, ((s - 1) / 2 * length + inexact) * norms + slack)
        for s in (1.0, growth)
    ]
    lower = np.minimum(*(centre - reach for centre, reach in ends))
    upper = np.maximum(*(centre + reach for centre, reach in ends))
    return _tighten(problem, lower, upper)


def feature_norms(problem: Problem) -> Array:
    """The factors of R in (4). With an intercept any centre is valid; a few rows' mean will do."""
    gram = problem.gram
    if not problem.equality:
        return np.sqrt(np.maximum(gram.diagonal, 0))
    if gram not in _CENTRED_NORMS:
        n = len(problem.p)
        rows = np.arange(0, n, -(-n // tuned.CENTRE_ROWS))
        to_centre = gram.mean_row(rows)
        rounding = 4 * gram.roundoff * gram.diagonal.max()
        squares = gram.diagonal - 2 * to_centre + (to_centre[rows].mean() + rounding)
        _CENTRED_NORMS[gram] = np.sqrt(np.maximum(squares, 0))
    return _CENTRED_NORMS[gram]


def is_promising(problem: Problem, point: Point, estimate: Array, growth: float) -> bool:
    """Whether a rule could fix a useful share, with `point` feasible and `growth` = C/C₀.

    `estimate` is the neighbour's own residual. One cheap pass spares the rules' cost where R is
    plainly too large. It proves nothing.
    """
    box = problem.lo, problem.hi, problem.epsilon
    share = _share_in_reach(point.a, point.product, problem.p, *box, estimate, growth)
    return bool(share > tuned.WORTH_SCREENING)


@brief
def _share_in_reach(
    a: Array,
    product: Array,
    p: Array,
    lo: Array,
    hi: Array,
    epsilon: float,
    estimate: Array,
    s: float,
) -> float:
    n, residual = len(a), np.empty(len(a))
    length = total = squares = b = 0.0
    for i in range(n):
        residual[i] = p[i] - product[i] / s
        b += (residual[i] - estimate[i]) / n
        length += a[i] * product[i]
        total += product[i]
        squares += product[i] ** 2
    if not length > 0:
        return 0.0
    radius = np.sqrt((1 - 1 / s) ** 2 * length / 4 + abs(loss_gap(a, residual, b, lo, hi, epsilon)))
    # By Cauchy–Schwarz, the typical factor of R in (4) is at least this.
    norm = np.sqrt(abs(squares / n - (total / n) ** 2) / length)
    count = 0
    for i in range(n):
        count += abs(abs(residual[i] - b) - epsilon) > 2 * radius * norm
    return count / n


def _gap(problem: Problem, neighbour: Point, a: Array) -> float:
    """The sum in (3) at a good b, with room for the rounding of Q."""
    residual, b = problem.p - neighbour.product, 0.0
    if problem.equality:
        b = _intercept_floor(residual, problem.lo, problem.hi, problem.epsilon)
        b = b if math.isfinite(b) else 0.0
    gap = loss_gap(a, residual, b, problem.lo, problem.hi, problem.epsilon)
    return max(gap, 0.0) + _slack(problem, neighbour.a, a) * math.sqrt(a @ a)


def _slack(problem: Problem, first: Array, second: Array) -> float:
    """How far the rounding of Q may have moved a residual."""
    gram = problem.gram
    size = math.sqrt(max(first @ first, second @ second))
    return max(gram.roundoff, 1e-14) * float(gram.diagonal.max()) * size


def _tighten(problem: Problem, lower: Array, upper: Array) -> Problem:
    """Apply (2) to intervals for p − Qa*, after bounding the intercept by (5)."""
    lo, hi, epsilon = problem.lo, problem.hi, problem.epsilon
    if problem.equality:
        floor = _intercept_floor(lower, lo, hi, epsilon)
        ceiling = -_intercept_floor(-upper, -hi, -lo, epsilon)
        lower, upper = lower - ceiling, upper - floor
    new_lo, new_hi = _proved_box(lower, upper, lo, hi, epsilon)
    return replace(problem, lo=new_lo, hi=new_hi)


@part
def _least(r: float, lo: float, hi: float, epsilon: float) -> float:
    """The smallest aᵢ that (2) allows if the optimal residual is at least r."""
    return hi if r > epsilon else (clip(0.0, lo, hi) if r > -epsilon else lo)


@brief
def _proved_box(
    lower: Array, upper: Array, lo: Array, hi: Array, epsilon: float
) -> tuple[Array, Array]:
    new_lo, new_hi = np.empty(len(lo)), np.empty(len(lo))
    for i in range(len(lo)):
        new_lo[i] = _least(lower[i], lo[i], hi[i], epsilon)
        new_hi[i] = -_least(-upper[i], -hi[i], -lo[i], epsilon)
    return new_lo, new_hi


@brief
def _intercept_floor(lower: Array, lo: Array, hi: Array, epsilon: float) -> float:
    """A b at which the residuals' lower ends still force Σa > 0, so b* is larger: (5)."""
    low, high, width = np.inf, -np.inf, 0.0
    for i in range(len(lower)):
        low, high = min(low, lower[i]), max(high, lower[i])
        width += abs(hi[i]) + abs(lo[i])
    margin = 1.001 * epsilon + 1e-9 * (abs(low) + abs(high))
    low, high, floor = low - margin, high + margin, -np.inf
    for _ in range(tuned.INTERCEPT_BISECTIONS):
        b, least = (low + high) / 2, 0.0
        for i in range(len(lower)):
            least += _least(lower[i] - b, lo[i], hi[i], epsilon)
        if least > 1e-12 * width:
            low = floor = b
        else:
            high = b
    return floor


@dataclass(frozen=True, eq=False)
class Constants:
    """SVR-SBF's first step: what (6) proved from `problem` up to `growth` times its C."""

    problem: Problem
    screened: Problem
    growth: float

    @staticmethod
    def prove(problem: Problem, solution: Solution, growth: float) -> "Constants":
        point = Point(solution.a, problem.p - solution.residual - solution.b)
        ahead = Point(growth * point.a, growth * point.product)
        last = replace(problem, lo=growth * problem.lo, hi=growth * problem.hi)
        if not is_promising(last, ahead, solution.residual, growth):
            return Constants(problem, problem, growth)
        screened = constant_solutions(problem, point, growth, feature_norms(problem))
        return Constants(problem, screened, growth)

    def applied_to(self, problem: Problem) -> Problem | None:
        """`problem` with the constant samples fixed, or None if it lies off this path."""
        first = self.problem
        scale = problem.width / first.width
        if problem.gram is not first.gram or not 1 <= scale <= self.growth * (1 + 1e-12):
            return None
        if (problem.epsilon, problem.equality) != (first.epsilon, first.equality):
            return None
        if self.screened is first:
            return problem
        lo, hi, on_path = _carry_over(
            *(first.p, first.lo, first.hi, self.screened.lo, self.screened.hi),
            *(problem.p, problem.lo, problem.hi, scale),
        )
        return replace(problem, lo=lo, hi=hi) if on_path else None


@brief
def _carry_over(
    first_p: Array,
    first_lo: Array,
    first_hi: Array,
    least: Array,
    most: Array,
    p: Array,
    lo: Array,
    hi: Array,
    scale: float,
) -> tuple[Array, Array, bool]:
    """The proved box [least, most] at the new C, and whether only C has changed."""
    new_lo, new_hi, on_path = np.empty(len(p)), np.empty(len(p)), True
    for i in range(len(p)):
        drift = abs(lo[i] - scale * first_lo[i]) + abs(hi[i] - scale * first_hi[i])
        on_path &= (p[i] == first_p[i]) & (drift <= 1e-12 * (hi[i] - lo[i]))
        new_lo[i] = hi[i] if least[i] > 0 else (lo[i] if least[i] < 0 else 0.0)
        new_hi[i] = hi[i] if most[i] > 0 else (lo[i] if most[i] < 0 else 0.0)
    return new_lo, new_hi, on_path
