"""SMO on a dense block of (1), in rounds on ever better working sets, outside the GIL.

With the equality a step moves a pair, by second-order selection (Fan, Chen and Lin, 2005); without
it, the one worst violator. The steps are branch-free passes in lanes.
"""

from typing import Any, NamedTuple

import numpy as np

from rayscreen.compiled.argmax import best_place, keep_best, no_best, over_root
from rayscreen.compiled.jit import compiled, leaf, part
from rayscreen.compiled.lanes import LINE_BYTES, load, load_until, put
from rayscreen.compiled.stored import add_rows
from rayscreen.qp import thresholds as tuned
from rayscreen.qp.optimality import (
    BLOCKED,
    assign,
    clip,
    fall_offset,
    measure,
    rise_offset,
    working_set,
)
from rayscreen.qp.problem import Array

MAX_BLOCK = 1 << 14
_FLAT = 1e-12
_ROUNDED = 4  # units of rounding, which keep a curvature from falling below zero
PADDING = 16  # of a copied row, as the entries that vector instructions leave over cost the most


class Subproblem(NamedTuple):
    """(1) on m samples with the others held still, and a feasible point of it."""

    Q: Array  # (m, m), perhaps with further columns
    residual: Array  # p − Qa − b
    a: Array
    lo: Array
    hi: Array
    epsilon: float
    equality: bool


class Selection(NamedTuple):
    """How `descend` picks working sets within a block: the free samples and some others."""

    guide: Array  # the residual by which the first set is chosen
    extra: int  # about how many others. With 0 the set is the whole block
    used: Array  # is marked for each sample that a set held
    scratch: Array  # room for a set's Q with padded rows, left alone if `extra` is 0


class Origin(NamedTuple):
    """The Q from which a working set's rows are copied when a step first needs them."""

    Q: Array
    rows: Array
    missing: Array
    span: int  # the set's size, or that of its rows with their padding


@leaf
def _fetch(Q: Array, origin: Origin, i: int) -> None:
    if origin.missing[i]:
        origin.missing[i] = False
        source, target, rows = origin.Q[origin.rows[i]], Q[i], origin.rows
        for k in range(len(rows)):
            target[k] = source[np.uint64(rows[k])]
        for k in range(len(rows), origin.span):
            target[k] = 0


@leaf
def _room(a: float, limit: float, epsilon: float) -> float:
    """The value at which `a`, moving towards `limit`, meets it or the kink at zero."""
    return 0.0 if epsilon > 0 and a * limit < 0 else limit


@part
def _rates(block: Subproblem, tol: float) -> Any:
    """Residuals and offsets in Q's precision: in units of `tol`, from the tube's nearer edge.

    The values that matter are then near one, so float32 resolves them at any scale and any ε.
    """
    Q, residual, a, lo, hi, epsilon, _ = block
    m, span = len(a), -(-len(a) // PADDING) * PADDING
    r, rise, fall = np.empty(span, Q.dtype), np.empty(span, Q.dtype), np.empty(span, Q.dtype)
    edge = np.empty(m)
    for k in range(m, span):
        r[k], rise[k], fall[k] = 0, -BLOCKED, BLOCKED
    for k in range(m):
        edge[k] = epsilon if residual[k] > 0 else -epsilon
        r[k] = (residual[k] - edge[k]) / tol
        rise[k], fall[k] = _offsets(edge[k], a[k], lo[k], hi[k], epsilon, tol)
    return r, rise, fall, edge


@leaf
def _offsets(edge: float, a: float, lo: float, hi: float, epsilon: float, tol: float) -> Any:
    rise, fall = edge + rise_offset(a, hi, epsilon), edge + fall_offset(a, lo, epsilon)
    return rise / tol, fall / tol


@part
def pair_steps(block: Subproblem, origin: Origin, tol: float, limit: int) -> int:
    """Improve `a` in place, keeping Σa, until it meets (2) to `tol`. Returns the steps taken."""
    Q, _, a, lo, hi, epsilon, _ = block
    span, width, real = origin.span, LINE_BYTES // Q.itemsize, Q.dtype.type
    r, rise, fall, edge = _rates(block, tol)
    m, i = len(r), np.uint64(0)
    half, largest = np.empty(m, Q.dtype), real(1e-30)
    for k in range(m):
        row = origin.rows[k if k < len(a) else 0]
        half[k] = origin.Q[row, row] / 2
        largest = half[k] if half[k] > largest else largest
        i = np.uint64(k) if r[k] + rise[k] > r[i] + rise[i] else i
    overshoot, raised = tuned.overshoot(m), real(1 + _ROUNDED * np.finfo(Q.dtype).eps)
    for step in range(limit):
        _fetch(Q, origin, i)
        top, own = r[i] + rise[i], half[i]
        flat = real(_FLAT) * (own if own > 0 else largest)
        best, bent = no_best(Q), raised * own + flat
        for k in range(0, m, width):
            slope = top - (load(r, (k,)) + load(fall, (k,)))
            curvature = load(half, (k,)) + bent - load_until(Q, (i, k), span)
            best = keep_best(best, over_root(slope, curvature), k)
        j = best_place(best)
        if not top - (r[j] + fall[j]) > 1:  # only then can the end have come
            best = no_best(Q)
            for k in range(0, m, width):
                best = keep_best(best, top - (load(r, (k,)) + load(fall, (k,))), k)
            widest = best_place(best)
            if not top - (r[widest] + fall[widest]) > 1:
                return step
            j = j if top - (r[j] + fall[j]) > tuned.LEAST_SLOPE else widest
        _fetch(Q, origin, j)
        stop_i, stop_j = _room(a[i], hi[i], epsilon), _room(a[j], lo[j], epsilon)
        room_i, room_j = stop_i - a[i], a[j] - stop_j
        bend = 2 * clip(own + half[j] - Q[i, j], flat, np.inf)
        length = overshoot * tol * (top - r[j] - fall[j]) / bend
        length = clip(length, 0.0, room_i if room_i < room_j else room_j)
        # A value left a rounding error from its bound would count as free, and set b.
        reach = length + 1e-13 * (abs(a[i]) + abs(a[j]) + length)
        a[i] = stop_i if reach >= room_i else a[i] + length
        a[j] = stop_j if reach >= room_j else a[j] - length
        for n in (i, j):
            rise[n], fall[n] = _offsets(edge[n], a[n], lo[n], hi[n], epsilon, tol)
        # Measured from j's rate, the best scores are small, and their blur with them.
        moved = real(length / tol)
        best, level = no_best(Q), r[j] - moved * (Q[i, j] - Q[j, j]) + rise[j]
        for k in range(0, m, width):
            pull = load_until(Q, (i, k), span) - load_until(Q, (j, k), span)
            value = load(r, (k,)) - pull * moved
            put(r, (k,), value)
            best = keep_best(best, value + load(rise, (k,)) - level, k)
        i = best_place(best)
    return limit


@part
def single_steps(block: Subproblem, origin: Origin, tol: float, limit: int) -> int:
    """As `pair_steps`, for problems without the equality."""
    Q, _, a, lo, hi, epsilon, _ = block
    span, width, real = origin.span, LINE_BYTES // Q.itemsize, Q.dtype.type
    r, rise, fall, edge = _rates(block, tol)
    i, moved = np.uint64(0), real(0)
    _fetch(Q, origin, i)
    for step in range(limit):
        best = no_best(Q)
        for k in range(0, len(r), width):
            value = load(r, (k,)) - load_until(Q, (i, k), span) * moved
            put(r, (k,), value)
            best = keep_best(best, value + load(rise, (k,)), k)
            best = keep_best(best, 0 - (value + load(fall, (k,))), k)
        i = best_place(best)
        up, down = r[i] + rise[i], -r[i] - fall[i]
        if not (up > 0.5 or down > 0.5):
            return step
        _fetch(Q, origin, i)
        old, stride = a[i], tol / clip(Q[i, i], 1e-300, np.inf)
        if up > down:
            a[i] = clip(old + up * stride, old, _room(old, hi[i], epsilon))
        else:
            a[i] = clip(old - down * stride, _room(old, lo[i], epsilon), old)
        moved = real((a[i] - old) / tol)
        rise[i], fall[i] = _offsets(edge[i], a[i], lo[i], hi[i], epsilon, tol)
    return limit


@part
def move(block: Subproblem, target: Array) -> None:
    """Set `a` to `target`, and update every residual in float64."""
    a = block.a
    changed, drops, count = np.empty(len(a), np.int64), np.empty(len(a)), 0
    for i in range(len(a)):
        changed[count], drops[count] = i, a[i] - target[i]
        count += a[i] != target[i]
        a[i] = target[i]
    add_rows(block.Q, changed[:count], drops[:count], block.residual)


@part
def _every_row(size: int) -> Array:
    rows = np.empty(size, np.int64)
    for k in range(size):
        rows[k] = k
    return rows


@compiled
def descend(block: Subproblem, selection: Selection, tol: float, limit: int) -> tuple[int, bool]:
    """Improve `block` in place. Returns the steps taken, and whether `tol` was reached."""
    Q, residual, a, lo, hi, epsilon, equality = block
    guide, extra, used, scratch = selection
    m, steps, first, crawled = len(a), 0, True, False
    target = np.empty(m)
    assign(target, a)
    while True:
        violation, b, _, free = measure(a, residual, lo, hi, epsilon, equality)
        for k in range(m):
            residual[k] -= b
        if violation <= tol or steps >= limit or violation == np.inf:
            return steps, violation <= tol
        wanted = int(extra + tuned.INNER_EXTRA_A_FREE * free) * (2 if first else 1)
        if extra == 0 or free + wanted + 2 > min(tuned.WORTH_COPYING * m, len(scratch)):
            rows, share = _every_row(m), (tuned.FIRST_INNER_TOL if extra else 0.0)
        else:
            estimate = guide if first else residual
            rows = working_set(a, estimate, lo, hi, epsilon, wanted, np.bool_(True))
            share = tuned.FIRST_INNER_TOL if first else tuned.INNER_TOL
        goal = share * violation
        goal = goal if goal > tuned.INNER_NEAR_TOL * tol else tuned.FINAL_TOL * tol
        size = len(rows)
        span, entries, missing = -(-size // PADDING) * PADDING, Q, np.empty(size, np.bool_)
        copied = size < m or (extra > 0 and size <= tuned.WORTH_PADDING)
        if copied:
            entries = scratch.reshape(-1)[: size * span].reshape(size, span)
        origin = Origin(Q, rows, missing, span if copied else size)
        r, x, low, high = np.empty(size), np.empty(size), np.empty(size), np.empty(size)
        for k, row in enumerate(rows):
            r[k], x[k], low[k], high[k], used[row] = residual[row], a[row], lo[row], hi[row], True
            missing[k] = copied
        inner = Subproblem(entries, r, x, low, high, epsilon, equality)
        # Single steps crawl between rows that are nearly equal, which one pair step settles.
        spell = (1 if crawled else tuned.SINGLE_SWEEPS) * size + tuned.FEW_SAMPLES
        most = limit - steps if equality else min(limit - steps, spell)
        if equality or crawled:
            count = pair_steps(inner, origin, goal, most)
        else:
            count = single_steps(inner, origin, goal, most)
        for k, row in enumerate(rows):
            target[row] = x[k]
        move(block, target)
        if count == 0 and not (first or crawled):
            return steps, False
        crawled = not (equality or crawled) and count == most
        steps, first = steps + count, False
