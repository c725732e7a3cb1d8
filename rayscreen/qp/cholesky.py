"""A Cholesky factor L of Q[rows][:, rows] + diag(ρ) that can grow by more rows.

L is kept as `lines` of lanes. A panel is as many rows of L as there are lanes, and has one line
for each of its columns, followed by the rows of the inverse of its diagonal block. Panels lie one
after another, so new rows leave the old ones where they are.
"""

import math
from functools import cache
from typing import Any

import numpy as np

from rayscreen.compiled.jit import leaf, part
from rayscreen.compiled.lanes import each, fills_one_register, lane_count, load, put, total, zeros
from rayscreen.qp.problem import Array

_CHUNK = 128  # lines of two panels, which stay in the fastest cache for all their columns


@cache
def storage_shape(rows: int, dtype: Any) -> tuple[int, int]:
    width = lane_count(dtype)
    return _first_line.py_func(-(-rows // width), width), width


@leaf
def _first_line(panel: int, width: int) -> int:
    return width * panel * (panel + 3) // 2


@part
def extend(Q: Array, rows: Array, penalty: Array, lines: Array, known: int) -> bool:
    """Take the factor of rows[:known] to that of all `rows`. False if there is none."""
    width = lines.shape[1]
    for panel in range(known // width, -(-len(rows) // width)):
        own, corner = _first_line(panel, width), panel * width
        _copy_panel(Q, rows, penalty, lines, own, corner)
        for earlier in range(panel + 1):
            other, column = _first_line(earlier, width), earlier * width
            for first in range(0, column, _CHUNK):
                for lane in range(0, width, 8 if fills_one_register() else 4):
                    count = min(_CHUNK, column - first)
                    _subtract(lines, own + column + lane, own + first, other + first, lane, count)
            if earlier < panel:
                _times_inverse(lines, own + column, other + column + width)
        if not _divide(lines, own + corner, own + corner):
            return False
        _divide(lines, own + corner + width, own + corner)
    return True


@leaf
def _copy_panel(Q: Array, rows: Array, penalty: Array, lines: Array, own: int, corner: int) -> None:
    """The panel's entries, padded as the identity, and another identity to become the inverse."""
    width = lines.shape[1]
    count, columns = min(width, len(rows) - corner), min(corner + width, len(rows))
    for line in range(own + (corner if count == width else 0), own + corner + 2 * width):
        put(lines, (line, 0), zeros(lines))
    for first in range(0, columns, 2 * _CHUNK):
        for lane in range(np.uint64(count)):
            row = np.uint64(rows[np.uint64(corner) + lane])
            for k in range(np.uint64(first), np.uint64(min(first + 2 * _CHUNK, columns))):
                lines[np.uint64(own) + k, lane] = Q[row, np.uint64(rows[k])]
    for lane in range(width):
        lines[own + corner + lane, lane] += penalty[rows[corner + lane]] if lane < count else 1
        lines[own + corner + width + lane, lane] = 1


@leaf
def _subtract(lines: Array, target: int, own: int, other: int, lane: int, count: int) -> None:
    """From 4 or 8 lines, take `count` earlier columns' products with rows of another panel."""
    first = _load_four(lines, target)
    second = _load_four(lines, target + 4) if fills_one_register() else first
    for k in range(count):
        z = load(lines, (own + k, 0))
        first = _less_products(first, z, lines, other + k, lane)
        if fills_one_register():
            second = _less_products(second, z, lines, other + k, lane + 4)
    _put_four(lines, target, first)
    if fills_one_register():
        _put_four(lines, target + 4, second)


@leaf
def _load_four(lines: Array, first: int) -> Any:
    t0, t1 = load(lines, (first, 0)), load(lines, (first + 1, 0))
    return t0, t1, load(lines, (first + 2, 0)), load(lines, (first + 3, 0))


@leaf
def _put_four(lines: Array, first: int, four: Any) -> None:
    put(lines, (first, 0), four[0])
    put(lines, (first + 1, 0), four[1])
    put(lines, (first + 2, 0), four[2])
    put(lines, (first + 3, 0), four[3])


@leaf
def _less_products(four: Any, z: Any, lines: Array, line: int, lane: int) -> Any:
    return (
        four[0] - z * each(lines, (line, lane)),
        four[1] - z * each(lines, (line, lane + 1)),
        four[2] - z * each(lines, (line, lane + 2)),
        four[3] - z * each(lines, (line, lane + 3)),
    )


@leaf
def _times_inverse(lines: Array, target: int, inverse: int) -> None:
    """As `_divide`, by the stored D⁻ᵀ. A line needs only those before it, so the last go first."""
    for j in range(lines.shape[1] - 4, -1, -4):
        t0 = t1 = t2 = t3 = zeros(lines)
        for k in range(j + 4):
            z, row = load(lines, (target + k, 0)), inverse + j
            t0, t1 = t0 + z * each(lines, (row, k)), t1 + z * each(lines, (row + 1, k))
            t2, t3 = t2 + z * each(lines, (row + 2, k)), t3 + z * each(lines, (row + 3, k))
        _put_four(lines, target + j, (t0, t1, t2, t3))


@leaf
def _divide(lines: Array, target: int, diagonal: int) -> bool:
    """Multiply a square block by D⁻ᵀ, for a diagonal block D of L. If it is D, factorise it."""
    width = lines.shape[1]
    for j in range(width):
        if target == diagonal:
            pivot = lines[diagonal + j, j]
            if not pivot > 0:
                return False
            scale = 1 / math.sqrt(pivot)
        else:
            scale = 1 / lines[diagonal + j, j]
        solved = load(lines, (target + j, 0)) * scale
        put(lines, (target + j, 0), solved)
        for k in range(j + 1, width):
            put(
                lines,
                (target + k, 0),
                load(lines, (target + k, 0)) - solved * each(lines, (diagonal + j, k)),
            )
    return True


@part
def substitute(lines: Array, x: Array) -> None:
    """x ← (LLᵀ)⁻¹x. `x` is padded with zeros to whole panels."""
    width = lines.shape[1]
    for corner in range(0, len(x), width):
        own = _first_line(corner // width, width)
        rest = load(x, (corner,)) - _combine(lines, own, x, np.int64(0), corner)
        for j in range(width):
            x[np.uint64(corner + j)] = total(load(lines, (own + corner + width + j, 0)) * rest)
    # Four panels at a time, as summing a line's lanes costs more than multiplying them.
    for end in range(len(x) // width, 0, -4):
        begin = max(end - 4, 0)
        for panel in range(end - 1, begin - 1, -1):
            own, corner = _first_line(panel, width), panel * width
            solved = _combine(lines, own + corner + width, x, corner, width)
            put(x, (corner,), solved)
            for j in range(begin * width, corner):
                x[np.uint64(j)] -= total(load(lines, (own + j, 0)) * solved)
        if begin:
            _subtract_four(lines, x, begin)


@leaf
def _subtract_four(lines: Array, x: Array, panel: int) -> None:
    """Take the solved part of x in four panels from all of x before them."""
    width = lines.shape[1]
    corner, first, second = panel * width, _first_line(panel, width), _first_line(panel + 1, width)
    third, fourth = _first_line(panel + 2, width), _first_line(panel + 3, width)
    x0, x1 = load(x, (corner,)), load(x, (corner + width,))
    x2, x3 = load(x, (corner + 2 * width,)), load(x, (corner + 3 * width,))
    for j in range(corner):
        pull = load(lines, (first + j, 0)) * x0 + load(lines, (second + j, 0)) * x1
        pull = pull + load(lines, (third + j, 0)) * x2 + load(lines, (fourth + j, 0)) * x3
        x[np.uint64(j)] -= total(pull)


@leaf
def _combine(lines: Array, first: int, x: Array, start: int, count: int) -> Any:
    """x[start : start + count] @ lines[first : first + count], for a multiple of four."""
    s0 = s1 = s2 = s3 = zeros(lines)
    for k in range(0, count, 4):
        s0 = s0 + load(lines, (first + k, 0)) * each(x, (start + k,))
        s1 = s1 + load(lines, (first + k + 1, 0)) * each(x, (start + k + 1,))
        s2 = s2 + load(lines, (first + k + 2, 0)) * each(x, (start + k + 2,))
        s3 = s3 + load(lines, (first + k + 3, 0)) * each(x, (start + k + 3,))
    return (s0 + s1) + (s2 + s3)
