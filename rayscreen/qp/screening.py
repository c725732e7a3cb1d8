"""The screening rules (3) to (6). They know no solver and no model."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from rayscreen.compiled.jit import brief, leaf, part
from rayscreen.compiled.stored import add_rows
from rayscreen.qp import thresholds as tuned
from rayscreen.qp.optimality import clip, dot, loss_gap
from rayscreen.qp.problem import Array, Entries, Gram, Problem, Solution, Terms

PATH_SLACK = 1 + 1e-12  # for the rounding of a path's last C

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


@brief
def fix_constants(
    terms: Terms, point: Point, growth: float, norms: Array, diagonal: Array, roundoff: float
) -> None:
    """Narrow the box, in place, to what (6) proves from this C up to `growth` times it.

    `point` is feasible, and is best the solution.
    """
    (a, product), n = point, len(norms)
    slack = _slack(diagonal, roundoff, a, a)
    near = math.sqrt(growth * _gap(terms, point, a, slack))
    far = near + (growth - 1) / 2 * math.sqrt(max(dot(a, product), 0.0))
    lower, upper = np.empty(n), np.empty(n)
    for i in range(n):
        first, last = terms.p[i] - product[i], terms.p[i] - (1 + growth) / 2 * product[i]
        lower[i] = min(first - near * norms[i], last - far * norms[i]) - growth * slack
        upper[i] = max(first + near * norms[i], last + far * norms[i]) + growth * slack
    _tighten(terms, lower, upper)


@brief
def has_constants(terms: Terms, point: Point, residual: Array, growth: float) -> bool:
    """As `is_promising`, for `fix_constants` at a solution with this residual."""
    room = np.empty((4, len(residual)))
    for i in range(len(residual)):
        room[0, i], room[1, i] = growth * terms.lo[i], growth * terms.hi[i]
        room[2, i], room[3, i] = growth * point.a[i], growth * point.product[i]
    last = Terms(terms.p, room[0], room[1], terms.epsilon, terms.equality)
    return is_promising(last, Point(room[2], room[3]), residual, growth)


@brief
def carry_over(least: Array, most: Array, lo: Array, hi: Array) -> None:
    """Narrow a later C's box, in place, as `fix_constants` narrowed the first to [least, most]."""
    for i in range(len(lo)):
        low, high = lo[i], hi[i]
        lo[i] = high if least[i] > 0 else (low if least[i] < 0 else 0.0)
        hi[i] = high if most[i] > 0 else (low if most[i] < 0 else 0.0)


def feature_norms(problem: Problem) -> Array:
    gram = problem.gram
    if not problem.equality:
        return centred_norms(gram.diagonal, np.zeros(len(problem.p)), 0.0)
    if gram not in _CENTRED_NORMS:
        to_centre = gram.mean_row(centre_rows(len(problem.p)))
        _CENTRED_NORMS[gram] = centred_norms(gram.diagonal, to_centre, gram.roundoff)
    return _CENTRED_NORMS[gram]


@part
def held_norms(entries: Entries, equality: bool) -> Array:
    """As `feature_norms`, of a matrix that compiled code holds."""
    n = len(entries.diagonal)
    rows, to_centre = centre_rows(n), np.empty(n)
    weights = np.empty(len(rows))
    for i in range(n):
        to_centre[i] = 0.0
    for k in range(len(rows)):
        weights[k] = equality / len(rows)
    add_rows(entries.matrix, rows, weights, to_centre)
    return centred_norms(entries.diagonal, to_centre, entries.roundoff)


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
        if not has_constants(problem.terms, point, solution.residual, growth):
            return Constants(problem, problem, growth)
        gram, screened = problem.gram, _with_own_box(problem)
        traits = feature_norms(problem), gram.diagonal, float(gram.roundoff)
        fix_constants(screened.terms, point, growth, *traits)
        return Constants(problem, screened, growth)

    def applied_to(self, problem: Problem) -> Problem | None:
        """`problem` with the constant samples fixed, or None if it lies off this path."""
        first = self.problem
        scale = problem.width / first.width
        if problem.gram is not first.gram or not 1 <= scale <= self.growth * PATH_SLACK:
            return None
        if (problem.epsilon, problem.equality) != (first.epsilon, first.equality):
            return None
        if self.screened is first:
            return problem
        if not _only_c_differs(first.terms, problem.terms, scale):
            return None
        known = _with_own_box(problem)
        carry_over(self.screened.lo, self.screened.hi, known.lo, known.hi)
        return known


def _with_own_box(problem: Problem) -> Problem:
    return replace(problem, lo=problem.lo.copy(), hi=problem.hi.copy())


@brief
def _only_c_differs(first: Terms, other: Terms, scale: float) -> bool:
    is_scaled = True
    for i in range(len(first.p)):
        drift = abs(other.lo[i] - scale * first.lo[i]) + abs(other.hi[i] - scale * first.hi[i])
        is_scaled &= (other.p[i] == first.p[i]) & (drift <= 1e-12 * (other.hi[i] - other.lo[i]))
    return is_scaled
