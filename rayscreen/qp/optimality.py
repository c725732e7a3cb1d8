"""Conditions (2): how far a point is from them, and which samples are nearest to breaking them."""

from typing import NamedTuple

import numpy as np

from rayscreen.deploy.jit import compiled, part
from rayscreen.qp.problem import Array, Problem

# Stands for "cannot move", and is finite in float32 so that sums with it are too.
BLOCKED = 1e30


@part
def rise_offset(a: float, hi: float, epsilon: float) -> float:
    """Raising aᵢ lowers the objective at the rate rᵢ + this."""
    return -BLOCKED if a >= hi else (epsilon if a < 0 else -epsilon)


@part
def fall_offset(a: float, lo: float, epsilon: float) -> float:
    """Lowering aᵢ raises the objective at the rate rᵢ + this."""
    return BLOCKED if a <= lo else (-epsilon if a > 0 else epsilon)


@part
def is_free(a: float, lo: float, hi: float, epsilon: float) -> bool:
    return (a > lo) & (a < hi) & ((a != 0) | (epsilon == 0))


class Check(NamedTuple):
    """`violation` is LIBSVM's measure, which a solve brings below its tolerance."""

    violation: float
    b: float
    gap: float
    free: int


def check(problem: Problem, a: Array, residual: Array) -> Check:
    """Check (2) on every sample. `residual` is p − Qa, without the intercept."""
    return Check(*_check(a, residual, problem.lo, problem.hi, problem.epsilon, problem.equality))


@compiled
def loss_gap(a: Array, residual: Array, b: float, lo: Array, hi: Array, epsilon: float) -> float:
    """The sum in (3), which is the duality gap when `residual` belongs to `a`."""
    total = 0.0
    for i in range(len(a)):
        r = residual[i] - b
        above, below = hi[i] * (r - epsilon), lo[i] * (r + epsilon)
        loss = above if r > epsilon else (below if r < -epsilon else 0.0)
        total += loss - a[i] * r + epsilon * abs(a[i])
    return total


@compiled
def _check(
    a: Array, residual: Array, lo: Array, hi: Array, epsilon: float, equality: bool
) -> tuple[float, float, float, int]:
    highest, lowest, total, free = -BLOCKED, BLOCKED, 0.0, 0
    for i in range(len(a)):
        rise = residual[i] + rise_offset(a[i], hi[i], epsilon)
        fall = residual[i] + fall_offset(a[i], lo[i], epsilon)
        highest = rise if rise > highest else highest
        lowest = fall if fall < lowest else lowest
        inside = is_free(a[i], lo[i], hi[i], epsilon)
        total += rise if inside else 0.0
        free += inside
    if not equality:
        b, violation = 0.0, 2 * max(highest, -lowest)
    else:
        violation = highest - lowest
        if free:
            b = total / free
        elif highest > -BLOCKED / 2:
            b = (highest + lowest) / 2 if lowest < BLOCKED / 2 else highest
        else:
            b = lowest if lowest < BLOCKED / 2 else 0.0
    gap = loss_gap(a, residual, b, lo, hi, epsilon)
    return (max(violation, 0.0) if np.isfinite(gap) else np.inf), b, gap, free


@part
def _mark_largest(keys: Array, count: int, chosen: Array) -> None:
    """Choose the largest key and about `count` − 1 more of the largest, none of them blocked."""
    low, high, best = BLOCKED, -BLOCKED, 0
    for i in range(len(keys)):
        if keys[i] > high:
            high, best = keys[i], i
        low = keys[i] if -BLOCKED / 2 < keys[i] < low else low
    if high < -BLOCKED / 2:
        return
    chosen[best] = True
    certain = 0
    for _ in range(40):
        middle, above = (low + high) / 2, 0
        for i in range(len(keys)):
            above += keys[i] > middle
        if above > count:
            low = middle
        else:
            high, certain = middle, above
            if above >= count - count // 8:
                break
    for i in range(len(keys)):
        if keys[i] >= low and (keys[i] > high or certain < count - count // 8):
            chosen[i] = True
            certain += keys[i] <= high


@compiled
def working_set(
    a: Array, residual: Array, lo: Array, hi: Array, epsilon: float, extra: int, keep_free: bool
) -> Array:
    """The free samples if `keep_free`, and `extra` others: the keenest to rise and to fall."""
    n = len(a)
    chosen, rise, fall = np.empty(n, np.bool_), np.empty(n), np.empty(n)
    for i in range(n):
        chosen[i] = keep_free & is_free(a[i], lo[i], hi[i], epsilon)
        rise[i] = -BLOCKED if chosen[i] else residual[i] + rise_offset(a[i], hi[i], epsilon)
        fall[i] = -BLOCKED if chosen[i] else -residual[i] - fall_offset(a[i], lo[i], epsilon)
    _mark_largest(rise, extra // 2, chosen)
    _mark_largest(fall, extra // 2, chosen)
    rows, count = np.empty(n, np.int64), 0
    for i in range(n):
        rows[count] = i
        count += chosen[i]
    return rows[:count]
