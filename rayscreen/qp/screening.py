"""The screening rules (3) to (6), as pure functions. They know no solver and no model."""

import math
from dataclasses import dataclass, replace

import numpy as np

from rayscreen.deploy.jit import compiled
from rayscreen.qp.optimality import loss_gap
from rayscreen.qp.problem import Array, Problem, Start

_CENTRE_ROWS = 16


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
    squares = gram.diagonal
    if problem.equality:
        weights = np.zeros(len(squares))
        weights[:: -(-len(squares) // _CENTRE_ROWS)] = 1
        weights /= weights.sum()
        to_centre = gram.times(weights)
        rounding = 4 * gram.roundoff * squares.max()
        squares = squares - 2 * to_centre + (weights @ to_centre + rounding)
    return np.sqrt(np.maximum(squares, 0))


def rescaled(problem: Problem, start: Start) -> Array:
    """A neighbour's solution times C/C₀, made feasible."""
    a = start.a * (problem.width / start.width)
    return make_feasible(a, problem.lo, problem.hi, problem.equality)


@compiled
def make_feasible(a: Array, lo: Array, hi: Array, equality: bool) -> Array:
    """A feasible point near `a`, which moves few entries: free ones first."""
    out = np.empty(len(a))
    excess, size = 0.0, 0.0
    for i in range(len(a)):
        # Rescaling leaves a value at its bound only to within rounding.
        near = 1e-14 * (hi[i] - lo[i])
        value = hi[i] if a[i] >= hi[i] - near else (a[i] if a[i] > lo[i] + near else lo[i])
        out[i] = 0.0 if a[i] == 0 and lo[i] <= 0 <= hi[i] else value
        excess += out[i]
        size += abs(out[i])
    for sweep in range(3 if equality else 0):
        for i in range(len(a)):
            if abs(excess) <= 1e-13 * size:
                return out
            if sweep > 0 or (lo[i] < out[i] < hi[i] and out[i] != 0):
                moved = min(max(out[i] - excess, lo[i]), hi[i])
                if sweep < 2 and moved * out[i] <= 0:
                    moved = min(max(0.0, lo[i]), hi[i])
                excess += moved - out[i]
                out[i] = moved
    return out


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


@compiled
def _proved_box(
    lower: Array, upper: Array, lo: Array, hi: Array, epsilon: float
) -> tuple[Array, Array]:
    new_lo, new_hi = np.empty(len(lo)), np.empty(len(lo))
    for i in range(len(lo)):
        new_lo[i] = hi[i] if lower[i] > epsilon else (0.0 if lower[i] > -epsilon else lo[i])
        new_hi[i] = lo[i] if upper[i] < -epsilon else (0.0 if upper[i] < epsilon else hi[i])
    return new_lo, new_hi


@compiled
def _intercept_floor(lower: Array, lo: Array, hi: Array, epsilon: float) -> float:
    """A b at which the residuals' lower ends still force Σa > 0, so b* is larger: (5)."""
    low, high, width = np.inf, -np.inf, 0.0
    for i in range(len(lower)):
        low, high = min(low, lower[i]), max(high, lower[i])
        width += hi[i] - lo[i]
    margin = 1.001 * epsilon + 1e-9 * (abs(low) + abs(high))
    low, high, floor = low - margin, high + margin, -np.inf
    for _ in range(24):
        b, least = (low + high) / 2, 0.0
        for i in range(len(lower)):
            r, up, down = lower[i] - b, hi[i], lo[i]
            least += (up if r > epsilon else 0.0) + (0.0 if r > -epsilon else down)
        if least > 1e-12 * width:
            low = floor = b
        else:
            high = b
    return floor
