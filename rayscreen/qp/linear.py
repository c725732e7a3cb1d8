"""The linear path: problem (1) with Q = ZZᵀ, solved on Z without an n × n matrix.

With many columns dual coordinate descent goes first, as a pass costs one sweep over the entries of
Z. Newton steps do the rest.
"""

import math
from typing import Any

import numpy as np
from scipy import sparse

from rayscreen.compiled.jit import compiled, part
from rayscreen.deploy.kernel import dense
from rayscreen.qp.newton import LARGEST_SYSTEM, ROUNDING, Progress, newton, primal_weights
from rayscreen.qp.optimality import clip, fall_offset, rise_offset
from rayscreen.qp.problem import Array, Options, Problem
from rayscreen.qp.thresholds import FEW_COLUMNS


class FactorGram:
    """Q = ZZᵀ for a dense or sparse Z of shape (n, k)."""

    def __init__(self, Z: Any) -> None:
        if sparse.issparse(Z) and Z.shape[1] > FEW_COLUMNS:
            self.Z: Any = sparse.csr_array(Z, dtype=np.float64, copy=True)
            self.Z.sum_duplicates()
            self.diagonal: Array = self.Z.multiply(self.Z).sum(axis=1)
        else:
            self.Z = np.require(dense(Z), np.float64, ["C", "W"])
            self.diagonal = np.einsum("ij,ij->i", self.Z, self.Z)
        self.roundoff = ROUNDING

    def times(self, a: Array) -> Array:
        return self.Z @ (a @ self.Z)

    def weights(self, problem: Problem, a: Array, tol: float) -> Array:
        """Zᵀa as a solution needs it, where the rounding of that sum would show at `tol`."""
        return primal_weights(self.Z, problem, a, tol)

    def mean_row(self, rows: Array) -> Array:
        return self.Z @ self.Z[rows].mean(axis=0)

    def block(self, rows: Array) -> Array:
        part = self.Z[rows]
        return dense(part @ part.T)

    def restrict(self, rows: Array) -> "FactorGram":
        return FactorGram(self.Z[rows])


def solve_factored(problem: Problem, a: Array, options: Options) -> tuple[Array, int]:
    """Improve the feasible `a` until it meets (2) to `options.tol`, keeping Σa if it is fixed.

    Returns the best point seen, which is feasible, and the number of Newton steps and of passes
    of coordinate descent. The deadline, `max_iter` or rounding error can end the solve early.
    """
    assert isinstance(problem.gram, FactorGram)
    Z = problem.gram.Z
    progress = Progress(Z, problem, a, options)
    if Z.shape[1] > FEW_COLUMNS:
        coordinate_descent(progress)
    if not progress.finished:
        newton(progress)
    return progress.best, progress.iterations


def compile_factored() -> None:
    """Compile the loops of the linear path, or load them from the cache."""
    ones = np.ones(2)
    for columns in (2, FEW_COLUMNS + 1):
        problem = Problem(FactorGram(np.eye(2, columns)), ones, 0.0, -ones, ones, equality=False)
        solve_factored(problem, np.zeros(2), Options())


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
