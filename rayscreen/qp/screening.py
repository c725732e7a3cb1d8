"""The screening rules (3) to (6). They know no solver and no model."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from rayscreen.compiled.jit import brief, leaf, part
from rayscreen.qp import thresholds as tuned
from rayscreen.qp.optimality import clip, dot, loss_gap
from rayscreen.qp.problem import Array, Gram, Problem, Solution, Terms

_CENTRED_NORMS: WeakKeyDictionary[Gram, Array] = WeakKeyDictionary()


class Point(NamedTuple):
    """A vector with its product by the problem's Q."""

    a: Array
    product: Array


@brief
def screen(
    terms: Terms, neighbour: Point, feasible: Point, norms: Array, diagonal: Array, roundoff: float
) -> None:
    """Narrow the box, in place, to what (3) and (4) prove; lo = hi where a sample is fixed.

    `neighbour` may be any vector. With the solution at the previous C this is SSR-VI, with that
    of any other trial the modified SSR-VI, and with `feasible` itself the rule during a solve.
    """
    (a0, product0), (a, product), n, distance = neighbour, feasible, len(norms), 0.0
    for i in range(n):
        distance += (a[i] - a0[i]) * (product[i] - product0[i])
    slack = _slack(diagonal, roundoff, a0, a)
    radius = math.sqrt(max(distance, 0.0) / 4 + _gap(terms, neighbour, a, slack))
    lower, upper = np.empty(n), np.empty(n)
    for i in range(n):
        centre, reach = terms.p[i] - (product[i] + product0[i]) / 2, radius * norms[i] + slack
        lower[i], upper[i] = centre - reach, centre + reach
    _tighten(terms, lower, upper)


def constant_solutions(problem: Problem, point: Point, growth: float, norms: Array) -> Problem:
    """The box, by (6), that holds from this C up to `growth` times it, when scaled along.

    `point` is feasible for `problem`, and is best its solution.
    """
    length = math.sqrt(max(float(point.a @ point.product), 0.0))
    gram, screened = problem.gram, replace(problem, lo=problem.lo.copy(), hi=problem.hi.copy())
    slack = _slack(gram.diagonal, gram.roundoff, point.a, growth * point.a)
    inexact = math.sqrt(growth * _gap(problem.terms, point, point.a, slack / growth))
    ends = [
        (problem.p - (1 + s) / 2 * point.product, ((s - 1) / 2 * length + inexact) * norms + slack)
        for s in (1.0, growth)
    ]
    lower = np.minimum(*(centre - reach for centre, reach in ends))
    upper = np.maximum(*(centre + reach for centre, reach in ends))
    _tighten(screened.terms, lower, upper)
    return screened


def feature_norms(problem: Problem) -> Array:
    gram = problem.gram
    if not problem.equality:
        return centred_norms(gram.diagonal, np.zeros(len(problem.p)), 0.0)
    if gram not in _CENTRED_NORMS:
        to_centre = gram.mean_row(centre_rows(len(problem.p)))
        _CENTRED_NORMS[gram] = centred_norms(gram.diagonal, to_centre, gram.roundoff)
    return _CENTRED_NORMS[gram]


@brief
def centre_rows(n: int) -> Array:
    """With an intercept any centre is valid in (4); the mean of a few rows will do."""
    stride = -(-n // tuned.CENTRE_ROWS)
    rows = np.empty(-(-n // stride), np.int64)
    for k in range(len(rows)):
        rows[k] = k * stride
    return rows


@brief
def centred_norms(diagonal: Array, to_centre: Array, roundoff: float) -> Array:
    """The factors of R in (4). `to_centre` is the mean of Q's centre rows, or zero."""
    n, own = len(diagonal), 4 * roundoff * _largest(diagonal)
    rows, norms = centre_rows(n), np.empty(n)
    for k in range(len(rows)):
        own += to_centre[rows[k]] / len(rows)
    for i in range(n):
        norms[i] = math.sqrt(max(diagonal[i] - 2 * to_centre[i] + own, 0.0))
    return norms


@brief
def is_promising(terms: Terms, point: Point, estimate: Array, s: float) -> bool:
    """Whether a rule could fix a useful share, with `point` feasible and s = C/C₀.

    `estimate` is the neighbour's own residual. One cheap pass spares the rules' cost where R is
    plainly too large. It proves nothing.
    """
    (p, lo, hi, epsilon, _), (a, product) = terms, point
    n, residual = len(a), np.empty(len(a))
    length = total = squares = b = 0.0
    for i in range(n):
        residual[i] = p[i] - product[i] / s
        b += (residual[i] - estimate[i]) / n
        length += a[i] * product[i]
        total += product[i]
        squares += product[i] ** 2
    if not length > 0:
        return False
    radius = np.sqrt((1 - 1 / s) ** 2 * length / 4 + abs(loss_gap(a, residual, b, lo, hi, epsilon)))
    # By Cauchy–Schwarz, the typical factor of R in (4) is at least this.
    norm = np.sqrt(abs(squares / n - (total / n) ** 2) / length)
    count = 0
    for i in range(n):
        count += abs(abs(residual[i] - b) - epsilon) > 2 * radius * norm
    return count > tuned.WORTH_SCREENING * n


@brief
def _gap(terms: Terms, neighbour: Point, a: Array, slack: float) -> float:
    """The sum in (3) at a good b, with room for the rounding of Q."""
    p, lo, hi, epsilon, equality = terms
    residual = np.empty(len(p))
    for i in range(len(p)):
        residual[i] = p[i] - neighbour.product[i]
    b = _intercept_floor(residual, lo, hi, epsilon) if equality else 0.0
    gap = loss_gap(a, residual, b if abs(b) < np.inf else 0.0, lo, hi, epsilon)
    return max(gap, 0.0) + slack * math.sqrt(dot(a, a))


@leaf
def _largest(values: Array) -> float:
    largest = 0.0
    for i in range(len(values)):
        largest = max(largest, values[i])
    return largest


@brief
def _slack(diagonal: Array, roundoff: float, first: Array, second: Array) -> float:
    """How far the rounding of Q may have moved a residual."""
    size = math.sqrt(max(dot(first, first), dot(second, second)))
    return max(roundoff, 1e-14) * _largest(diagonal) * size


@brief
def _tighten(terms: Terms, lower: Array, upper: Array) -> None:
    """Apply (2) to intervals for p − Qa*, after bounding the intercept by (5)."""
    _, lo, hi, epsilon, equality = terms
    mirror, floor, ceiling = np.empty((3, len(lo))), 0.0, 0.0
    for i in range(len(lo)):
        mirror[0, i], mirror[1, i], mirror[2, i] = -upper[i], -hi[i], -lo[i]
    if equality:
        floor = _intercept_floor(lower, lo, hi, epsilon)
        ceiling = -_intercept_floor(mirror[0], mirror[1], mirror[2], epsilon)
    for i in range(len(lo)):
        least = _least(lower[i] - ceiling, lo[i], hi[i], epsilon)
        lo[i], hi[i] = least, -_least(floor - upper[i], -hi[i], -lo[i], epsilon)


@leaf
def _least(r: float, lo: float, hi: float, epsilon: float) -> float:
    """The smallest aᵢ that (2) allows if the optimal residual is at least r."""
    return hi if r > epsilon else (clip(0.0, lo, hi) if r > -epsilon else lo)


@part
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
        last = problem.terms._replace(lo=growth * problem.lo, hi=growth * problem.hi)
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
