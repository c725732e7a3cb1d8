"""Dual coordinate descent with shrinking for (1) with Q = ZZᵀ: the update (10).

A pass costs one sweep over the entries of Z, whatever its number of columns. The equality is held
by an augmented Lagrangian, whose multiplier b moves after each pass.
"""

import math
from typing import Any

import numpy as np
from scipy import sparse

from rayscreen.compiled.jit import compiled, part
from rayscreen.qp.optimality import clip, fall_offset, rise_offset
from rayscreen.qp.problem import Array
from rayscreen.qp.progress import Progress
from rayscreen.qp.systems import LARGEST_SYSTEM

# A burst starts with every variable, so it also undoes the last burst's shrinking.
SWEEPS_PER_BURST = 10
MAX_BURSTS = 300
_ENTRIES_FOR_A_VISIT = 30  # what it costs to visit a row, even an empty one


def coordinate_descent(progress: Progress) -> None:
    """Run bursts of passes until `progress` is finished or Newton steps would be cheaper."""
    Z, problem = progress.Z, progress.problem
    diagonal = problem.gram.diagonal
    penalty = (float(diagonal.mean()) or 1.0) / 4 if problem.equality else 0.0
    rows = _compressed_rows(Z)
    a, b = progress.best.copy(), progress.b
    random = np.random.default_rng(0)
    for _ in range(_affordable_bursts(Z)):
        if progress.finished:
            return
        b, passes = _burst(
            rows,
            (problem.p, problem.lo, problem.hi, diagonal),
            (problem.epsilon, penalty, progress.options.tol / 4),
            (a, a @ Z, random.permutation(np.flatnonzero(problem.lo < problem.hi))),
            b,
            -progress.missing(a),
            int(min(progress.iterations_left, 100 * SWEEPS_PER_BURST)),
        )
        progress.iterations += passes
        progress.offer(a)


def _affordable_bursts(Z: Any) -> int:
    """About as many bursts as cost one solve by Newton steps."""
    order, sweep = min(*Z.shape, LARGEST_SYSTEM), Z.size + _ENTRIES_FOR_A_VISIT * Z.shape[0]
    return min(MAX_BURSTS, math.ceil(3 + order**3 / (SWEEPS_PER_BURST * sweep)))


def _compressed_rows(Z: Any) -> tuple[Array, Array, Array]:
    """Row starts, columns and values. A dense Z has no list of columns."""
    if sparse.issparse(Z):
        return Z.indptr.astype(np.int64), Z.indices.astype(np.uint32), Z.data
    return np.arange(len(Z) + 1, dtype=np.int64) * Z.shape[1], np.empty(0, np.uint32), Z.ravel()


@compiled
def _burst(
    rows: tuple[Array, Array, Array],
    vectors: tuple[Array, Array, Array, Array],
    constants: tuple[float, float, float],
    state: tuple[Array, Array, Array],
    b: float,
    excess: float,
    max_passes: int,
) -> tuple[float, int]:
    """Update a and w in place, and return b and the number of passes."""
    starts, columns, values = rows
    p, lo, hi, diagonal = vectors
    epsilon, penalty, tol = constants
    a, w, order = state
    active, visits, passes, margin, seed = len(order), 0, 0, np.inf, 1
    while passes < max_passes and visits < SWEEPS_PER_BURST * len(order):
        worst, kept = 0.0, 0
        for position in range(active):
            i = order[position]
            row, where = values[starts[i] : starts[i + 1]], columns[starts[i] : starts[i + 1]]
            r = p[i] - _dot(row, where, w) - b - penalty * excess
            rise = r + rise_offset(a[i], hi[i], epsilon)
            violation = max(rise, -r - fall_offset(a[i], lo[i], epsilon))
            if violation < -margin:
                continue
            # Shuffle the survivors as they are kept: a fixed order converges far more slowly.
            seed = seed * 48271 % 2147483647
            other = seed % (kept + 1)
            order[kept] = order[other]
            order[other] = i
            kept += 1
            if violation > 0:
                worst = max(worst, violation)
                curvature = max(diagonal[i] + penalty, 1e-300)
                pull = a[i] * curvature + r
                new = clip((pull - clip(pull, -epsilon, epsilon)) / curvature, lo[i], hi[i])
                _add(row, where, new - a[i], w)
                excess += new - a[i]
                a[i] = new
        b += penalty * excess
        visits += active
        passes += 1
        active, margin = kept, worst
        if active == 0 or max(worst, abs(penalty * excess)) <= tol:
            break
    return b, passes


@part
def _dot(row: Array, columns: Array, w: Array) -> float:
    total = 0.0
    if len(columns):
        for j in range(len(row)):
            total += row[j] * w[columns[j]]
    else:
        for j in range(len(row)):
            total += row[j] * w[j]
    return total


@part
def _add(row: Array, columns: Array, scale: float, w: Array) -> None:
    if len(columns):
        for j in range(len(row)):
            w[columns[j]] += scale * row[j]
    else:
        for j in range(len(row)):
            w[j] += scale * row[j]
