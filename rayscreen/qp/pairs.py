"""First-order steps on a small dense block of (1), as branch-free loops that vectorise.

With the equality these are pair steps with second-order selection (Fan, Chen and Lin, 2005);
without it, greedy single-coordinate steps.
"""

from typing import Any

import numpy as np

from rayscreen.deploy.jit import compiled, part, reinterpret
from rayscreen.qp.optimality import fall_offset, rise_offset
from rayscreen.qp.problem import Array

# An argmax does not vectorise, but an integer maximum does, and positive floats sort as their
# bits do. So the index rides in a score's low bits; it only blurs the choice between near ties.
MAX_BLOCK = 1 << 13
_INDEX = MAX_BLOCK - 1
_FLAT = 1e-12


@part
def _tagged(score: float, index: int) -> np.int32:
    return np.int32((reinterpret(np.float32(score)) & ~_INDEX) | index)


@part
def _room(a: float, limit: float, epsilon: float) -> float:
    """The value at which `a`, moving towards `limit`, meets it or the kink at zero."""
    return 0.0 if epsilon > 0 and a * limit < 0 else limit


@part
def _rates(Q: Array, residual: Array, a: Array, lo: Array, hi: Array, epsilon: float) -> Any:
    """Residuals and offsets in Q's precision, measured from the nearer edge of the tube.

    There the values that matter are near zero, so float32 resolves them whatever ε is.
    """
    m = len(a)
    r, rise, fall = np.empty(m, Q.dtype), np.empty(m, Q.dtype), np.empty(m, Q.dtype)
    edge = np.empty(m)
    for k in range(m):
        edge[k] = epsilon if residual[k] > 0 else -epsilon
        r[k] = residual[k] - edge[k]
        rise[k] = edge[k] + rise_offset(a[k], hi[k], epsilon)
        fall[k] = edge[k] + fall_offset(a[k], lo[k], epsilon)
    return r, rise, fall, edge


@compiled
def pair_steps(
    Q: Array,
    residual: Array,
    a: Array,
    lo: Array,
    hi: Array,
    epsilon: float,
    tol: float,
    limit: int,
) -> tuple[int, bool]:
    """Improve `a` in place, keeping Σa. Returns the steps taken and whether `tol` was reached."""
    m, real = len(a), Q.dtype.type
    r, rise, fall, edge = _rates(Q, residual, a, lo, hi, epsilon)
    half, i = np.empty(m, Q.dtype), 0
    for k in range(m):
        half[k] = Q[k, k] / 2
        i = k if r[k] + rise[k] > r[i] + rise[i] else i
    zero, unit = real(0), real(1 / tol)
    for step in range(limit):
        top, own = r[i] + rise[i], half[i]
        flat = real(_FLAT) * own + real(1e-20)
        best, widest = np.int32(0), np.int32(0)
        for k in range(m):
            slope = (top - r[k] - fall[k]) * unit
            slope = slope if slope > zero else zero
            curvature = own + half[k] - Q[i, k]
            curvature = curvature if curvature > flat else flat
            best = max(best, _tagged(slope * slope / curvature, k))
            widest = max(widest, reinterpret(np.float32(slope)))
        if not reinterpret(np.int32(widest)) > 1:
            return step, True
        j = best & _INDEX
        stop_i, stop_j = _room(a[i], hi[i], epsilon), _room(a[j], lo[j], epsilon)
        room_i, room_j = stop_i - a[i], a[j] - stop_j
        bottom = r[j] + fall[j]
        length = min((top - bottom) / (2 * max(own + half[j] - Q[i, j], flat)), room_i, room_j)
        a[i] = stop_i if length >= room_i else a[i] + length
        a[j] = stop_j if length >= room_j else a[j] - length
        for k in (i, j):
            rise[k] = edge[k] + rise_offset(a[k], hi[k], epsilon)
            fall[k] = edge[k] + fall_offset(a[k], lo[k], epsilon)
        # Measured from j's rate, which can now rise, the best score is not negative.
        moved = real(length)
        level = r[j] - moved * (Q[i, j] - Q[j, j]) + rise[j]
        best = np.int32(j)
        for k in range(m):
            value = r[k] - moved * (Q[i, k] - Q[j, k])
            r[k] = value
            best = max(best, _tagged(value + rise[k] - level, k))
        i = best & _INDEX
    return limit, False


@compiled
def single_steps(
    Q: Array,
    residual: Array,
    a: Array,
    lo: Array,
    hi: Array,
    epsilon: float,
    tol: float,
    limit: int,
) -> tuple[int, bool]:
    """As `pair_steps`, for problems without the equality."""
    m, real = len(a), Q.dtype.type
    r, rise, fall, edge = _rates(Q, residual, a, lo, hi, epsilon)
    i, moved = 0, real(0)
    for step in range(limit):
        best = np.int32(0)
        for k in range(m):
            value = r[k] - moved * Q[i, k]
            r[k] = value
            up, down = value + rise[k], -value - fall[k]
            best = max(best, _tagged(up if up > down else down, k))
        i = best & _INDEX
        up, down = r[i] + rise[i], -r[i] - fall[i]
        if not 2 * max(up, down) > tol:
            return step, True
        old, curvature = a[i], max(Q[i, i], 1e-30)
        if up > down:
            a[i] = min(old + up / curvature, _room(old, hi[i], epsilon))
        else:
            a[i] = max(old - down / curvature, _room(old, lo[i], epsilon))
        moved = real(a[i] - old)
        rise[i] = edge[i] + rise_offset(a[i], hi[i], epsilon)
        fall[i] = edge[i] + fall_offset(a[i], lo[i], epsilon)
    return limit, False
