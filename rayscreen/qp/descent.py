"""Rounds of first-order steps on ever better working sets of a dense block, outside the GIL."""

import numpy as np

from rayscreen.compiled.jit import compiled, part
from rayscreen.compiled.tiles import add_rows
from rayscreen.qp.gram import gather
from rayscreen.qp.optimality import measure, working_set
from rayscreen.qp.pairs import pair_steps, single_steps
from rayscreen.qp.problem import Array


@part
def move(Q: Array, residual: Array, a: Array, target: Array) -> None:
    """Set `a` to `target`, and update every residual in float64."""
    changed, drops, count = np.empty(len(a), np.int64), np.empty(len(a)), 0
    for i in range(len(a)):
        changed[count], drops[count] = i, a[i] - target[i]
        count += a[i] != target[i]
        a[i] = target[i]
    add_rows(Q, changed[:count], drops[:count], residual)


@part
def _every_row(size: int) -> Array:
    rows = np.empty(size, np.int64)
    for k in range(size):
        rows[k] = k
    return rows


@compiled
def descend(
    Q: Array,
    residual: Array,
    guide: Array,
    a: Array,
    lo: Array,
    hi: Array,
    epsilon: float,
    equality: bool,
    tol: float,
    limit: int,
    extra: int,
    used: Array,
    scratch: Array,
) -> tuple[int, bool]:
    """Improve `a` and `residual` in place. Returns the steps taken and whether `tol` was reached.

    A working set holds the free samples and about `extra` others, at first those that `guide`
    suggests. With `extra` = 0 it is the whole block, and `scratch` is left alone.
    """
    m, steps, count, first, crawled = len(a), 0, 0, True, False
    target = a.copy()
    while True:
        violation, b, _, free = measure(a, residual, lo, hi, epsilon, equality)
        for k in range(m):
            residual[k] -= b
        if violation <= tol or steps >= limit or violation == np.inf:
            return steps, violation <= tol
        wanted = (extra + free // 4) * (2 if first else 1)
        # Copying a large set out pays only if it then takes several steps a sample.
        if extra == 0 or free + wanted + 2 > min(
            (0.75 if count > 2 * free or free < 500 else 0.45) * m, len(scratch)
        ):
            rows, block, goal = _every_row(m), Q, (0.02 * violation if extra else 0.0)
        else:
            rows = working_set(
                a, guide if first else residual, lo, hi, epsilon, wanted, np.bool_(True)
            )
            block = scratch.reshape(-1)[: len(rows) ** 2].reshape(len(rows), len(rows))
            gather(Q, rows, rows, block)
            goal = (0.02 if first else 0.15) * violation
        size = len(rows)
        r, x, low, high = np.empty(size), np.empty(size), np.empty(size), np.empty(size)
        for k, row in enumerate(rows):
            r[k], x[k], low[k], high[k], used[row] = residual[row], a[row], lo[row], hi[row], True
        goal = goal if goal > 1.5 * tol else 0.95 * tol
        # Single steps crawl between rows that are nearly equal, which one pair step settles.
        most = limit - steps if equality else min(limit - steps, (1 if crawled else 8) * size + 64)
        if equality or crawled:
            count = pair_steps(block, r, x, low, high, epsilon, goal, most)
        else:
            count = single_steps(block, r, x, low, high, epsilon, goal, most)
        for k, row in enumerate(rows):
            target[row] = x[k]
        move(Q, residual, a, target)
        if count == 0 and not (first or crawled):
            return steps, False
        crawled = not (equality or crawled) and count == most
        steps, first = steps + count, False
