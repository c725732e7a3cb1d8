"""Conditions (2): how far a point is from them, and which samples are nearest to breaking them."""

from typing import NamedTuple

import numpy as np

from rayscreen.compiled.calls import ask
from rayscreen.compiled.jit import brief, leaf, part, reinterpret
from rayscreen.qp import thresholds as tuned
from rayscreen.qp.problem import Array, Problem, Progress, Terms

# The offset of a sample that cannot move: it loses every comparison without a branch.
BLOCKED = np.inf


@leaf
def rise_offset(a: float, hi: float, epsilon: float) -> float:
    """Raising aᵢ lowers the objective at the rate rᵢ + this."""
    return -BLOCKED if a >= hi else (epsilon if a < 0 else -epsilon)


@leaf
def fall_offset(a: float, lo: float, epsilon: float) -> float:
    """Lowering aᵢ raises the objective at the rate rᵢ + this."""
    return BLOCKED if a <= lo else (-epsilon if a > 0 else epsilon)


@leaf
def is_free(a: float, lo: float, hi: float, epsilon: float) -> bool:
    return (a > lo) & (a < hi) & ((a != 0) | (epsilon == 0))


@leaf
def violation_of(a: float, r: float, lo: float, hi: float, epsilon: float) -> float:
    """The rate at which moving aᵢ the better way lowers the objective; negative if (2) holds."""
    rise, fall = r + rise_offset(a, hi, epsilon), -r - fall_offset(a, lo, epsilon)
    return rise if rise > fall else fall


@leaf
def clip(value: float, lo: float, hi: float) -> float:
    return lo if value < lo else (hi if value > hi else value)


@leaf
def demanded(r: float, lo: float, hi: float, epsilon: float) -> float:
    """The aᵢ that (2) demands at the residual r; on the tube's edge, the inner choice."""
    return hi if r > epsilon else (lo if r < -epsilon else clip(0.0, lo, hi))


class Check(NamedTuple):
    """`violation` is LIBSVM's measure, which a solve brings below its tolerance."""

    violation: float
    b: float
    gap: float
    free: int


def check(problem: Problem, a: Array, residual: Array) -> Check:
    """Check (2) on every sample. `residual` is p − Qa, without the intercept."""
    return Check(*measure(a, residual, problem.lo, problem.hi, problem.epsilon, problem.equality))


@brief
def loss_gap(a: Array, residual: Array, b: float, lo: Array, hi: Array, epsilon: float) -> float:
    """The sum in (3), which is the duality gap when `residual` belongs to `a`."""
    total = 0.0
    for i in range(len(a)):
        r = residual[i] - b
        best = demanded(r, lo[i], hi[i], epsilon)
        total += (best - a[i]) * r - epsilon * (abs(best) - abs(a[i]))
    return total


@leaf
def _rank(value: float) -> int:
    """An integer that sorts as the float does. Only a maximum of integers vectorises."""
    return _flipped(reinterpret(value))


@leaf
def _ranked(rank: int) -> float:
    return reinterpret(_flipped(rank))


@leaf
def _flipped(bits: int) -> int:
    return bits ^ (bits >> 63 & 0x7FFF_FFFF_FFFF_FFFF)


@brief
def measure(
    a: Array, residual: Array, lo: Array, hi: Array, epsilon: float, equality: bool
) -> tuple[float, float, float, int]:
    top, bottom, total, free = _rank(-BLOCKED), _rank(BLOCKED), 0.0, 0
    for i in range(len(a)):
        rise = residual[i] + rise_offset(a[i], hi[i], epsilon)
        fall = residual[i] + fall_offset(a[i], lo[i], epsilon)
        top, bottom = max(top, _rank(rise)), min(bottom, _rank(fall))
        inside = is_free(a[i], lo[i], hi[i], epsilon)
        total += rise if inside else 0.0
        free += inside
    highest, lowest = _ranked(top), _ranked(bottom)
    if not equality:
        b, violation = 0.0, 2 * (highest if highest > -lowest else -lowest)
    else:
        violation = highest - lowest
        if free:
            b = total / free
        elif highest > -BLOCKED:
            b = (highest + lowest) / 2 if lowest < BLOCKED else highest
        else:
            b = lowest if lowest < BLOCKED else 0.0
    gap = loss_gap(a, residual, b, lo, hi, epsilon)
    return (clip(violation, 0.0, np.inf) if abs(gap) < np.inf else np.inf), b, gap, free


@brief
def has_stalled(
    progress: Progress, violation: float, objective: float, patience: int, counts: bool
) -> bool:
    """Whether rounds no longer lower either number. Only one that `counts` tries the patience."""
    if progress.rounds == 0:
        progress.least_violation = progress.least_objective = np.inf
    progress.rounds += 1
    if violation < tuned.PROGRESS * progress.least_violation:
        progress.least_violation, progress.idle = violation, 0
    elif objective < progress.least_objective - 1e-12 * abs(objective):
        progress.least_objective, progress.idle = objective, 0
    else:
        progress.idle += counts
    return progress.idle > patience


@leaf
def has_expired(host: int, progress: Progress, work: float) -> bool:
    """Before about `work` more nanoseconds: whether a deadline or Ctrl-C has ended the solve."""
    progress.unwatched += work
    if progress.unwatched > tuned.WATCH and not progress.timed_out:
        progress.unwatched, progress.timed_out = 0.0, not ask(host, 0)
    return progress.timed_out


@leaf
def dot(x: Array, y: Array) -> float:
    total = 0.0
    for i in range(len(x)):
        total += x[i] * y[i]
    return total


@leaf
def assign(target: Array, source: Array) -> None:
    """target[:] = source, which numba takes seconds to compile."""
    for i in range(len(target)):
        target[i] = source[i]


class Statistics(NamedTuple):
    """What an inner solver plans by."""

    free: int
    violators: int
    size: float  # the mean of the non-zero |aᵢ|
    residual: float  # the mean |rᵢ|
    spread: float  # the standard deviation of p


@brief
def statistics(terms: Terms, a: Array, r: Array) -> Statistics:
    p, lo, hi, epsilon, _ = terms
    n, free, violators, support = len(a), 0, 0, 0
    size = residual = total = squares = 0.0
    for i in range(n):
        inside = is_free(a[i], lo[i], hi[i], epsilon)
        free += inside
        violators += (not inside) & (demanded(r[i], lo[i], hi[i], epsilon) != a[i])
        support += a[i] != 0
        size += abs(a[i])
        residual += abs(r[i])
        total += p[i] - p[0]
        squares += (p[i] - p[0]) ** 2
    spread = np.sqrt(abs(squares / n - (total / n) ** 2))
    return Statistics(free, violators, size / (support + (support == 0)), residual / n, spread)


@brief
def make_feasible(a: Array, lo: Array, hi: Array, equality: bool, total: float) -> None:
    """Move `a` into the box and, if `equality`, onto Σa = total: by free entries first."""
    excess, size = -total, 0.0
    for i in range(len(a)):
        # Rescaling leaves a value at its bound only to within rounding.
        if a[i] >= hi[i] - 1e-14 * abs(hi[i]):
            a[i] = hi[i]
        elif a[i] <= lo[i] + 1e-14 * abs(lo[i]):
            a[i] = lo[i]
        excess += a[i]
        size += abs(a[i])
    for sweep in range(3 if equality else 0):
        for i in range(len(a)):
            if abs(excess) <= 1e-13 * size:
                return
            if sweep > 0 or (lo[i] < a[i] < hi[i] and a[i] != 0):
                moved = clip(a[i] - excess, lo[i], hi[i])
                if sweep < 2 and moved * a[i] <= 0:
                    moved = clip(0.0, lo[i], hi[i])
                excess += moved - a[i]
                a[i] = moved


@part
def mark_largest(keys: Array, count: int, chosen: Array) -> None:
    """Choose the largest key and about `count` − 1 more of the largest, none of them blocked."""
    bottom, top = _rank(BLOCKED), _rank(-BLOCKED)
    for i in range(len(keys)):
        top = max(top, _rank(keys[i] if keys[i] > -BLOCKED else -BLOCKED))
        bottom = min(bottom, _rank(keys[i] if keys[i] > -BLOCKED else BLOCKED))
    low, high = _ranked(bottom), _ranked(top)
    if high == -BLOCKED:
        return
    for i in range(len(keys)):
        if keys[i] == high:
            chosen[i] = True
            break
    certain, low, enough = 0, low - 1e-9 * abs(low), count - int(tuned.SET_SHORTFALL * count)
    for _ in range(40):
        middle, above = (low + high) / 2, 0
        for i in range(len(keys)):
            above += keys[i] > middle
        if above > count:
            low = middle
        else:
            high, certain = middle, above
            if above >= enough:
                break
    for i in range(len(keys)):
        if keys[i] >= low and (keys[i] > high or certain < enough):
            chosen[i] = True
            certain += keys[i] <= high


@brief
def working_set(
    a: Array, residual: Array, lo: Array, hi: Array, epsilon: float, extra: int, keep_free: bool
) -> Array:
    """The free samples if `keep_free`, and `extra` others: the worst violators each way."""
    n = len(a)
    chosen, rise, fall = np.empty(n, np.bool_), np.empty(n), np.empty(n)
    for i in range(n):
        chosen[i] = keep_free & is_free(a[i], lo[i], hi[i], epsilon)
        rise[i] = -BLOCKED if chosen[i] else residual[i] + rise_offset(a[i], hi[i], epsilon)
        fall[i] = -BLOCKED if chosen[i] else -residual[i] - fall_offset(a[i], lo[i], epsilon)
    mark_largest(rise, extra // 2, chosen)
    mark_largest(fall, extra // 2, chosen)
    rows, count = np.empty(n, np.int64), 0
    for i in range(n):
        rows[count] = i
        count += chosen[i]
    return rows[:count]
