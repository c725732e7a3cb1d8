"""The linear path: problem (1) with Q = ZZᵀ, solved on Z without an n × n matrix.

With many columns dual coordinate descent goes first, as a pass costs one sweep over the entries of
Z. Newton steps do the rest.
"""

import math
from typing import Any

import numpy as np
from scipy import sparse

from rayscreen.compiled.jit import compiled, leaf
from rayscreen.deploy.kernel import dense
from rayscreen.qp import thresholds as tuned
from rayscreen.qp.newton import ROUNDING, Incumbent, newton, primal_weights
from rayscreen.qp.optimality import clip, violation_of
from rayscreen.qp.problem import Array, Iterate, Method, Options, Problem
from rayscreen.qp.working_set import WholeMethod, restricted


class FactorGram:
    """Q = ZZᵀ for a dense or sparse Z of shape (n, k)."""

    polish_steps = tuned.POLISH_NEWTON_STEPS
    drops_poor_starts = False
    noise = 0.0  # the outputs are exactly those of w, which also predicts

    def __init__(self, Z: Any) -> None:
        if sparse.issparse(Z) and Z.shape[1] > tuned.FEW_COLUMNS:
            self.Z: Any = sparse.csr_array(Z, dtype=np.float64, copy=True)
            self.Z.sum_duplicates()
            self.diagonal: Array = self.Z.multiply(self.Z).sum(axis=1)
        else:
            self.Z = np.require(dense(Z), np.float64, ["C", "W"])
            self.diagonal = np.einsum("ij,ij->i", self.Z, self.Z)
        self.roundoff = ROUNDING

    def times(self, a: Array) -> Array:
        return self.Z @ (a @ self.Z)

    def outputs(self, problem: Problem, a: Array, tol: float) -> tuple[Array, Array]:
        w = primal_weights(self.Z, problem, a, tol)
        return self.Z @ w, w

    def method(self, tol: float) -> Method:
        return _FactorMethod(self)

    def entries(self, tol: float) -> None:
        return None

    def subsample(self) -> None:
        return None

    def mean_row(self, rows: Array) -> Array:
        return self.Z @ self.Z[rows].mean(axis=0)

    def block(self, rows: Array) -> Array:
        part = self.Z[rows]
        return dense(part @ part.T)

    def restrict(self, rows: Array) -> "FactorGram":
        return FactorGram(self.Z[rows])


class _FactorMethod(WholeMethod):
    def __init__(self, gram: FactorGram) -> None:
        super().__init__()
        self.gram = gram

    def _solve(
        self, problem: Problem, rows: Array, point: Iterate, options: Options
    ) -> tuple[Array, int]:
        gram = self.gram
        if len(rows) < len(point.a):
            gram = gram.restrict(rows)
            problem = restricted(problem, gram, rows, point)
        return solve_factored(gram.Z, problem, point.a[rows], options)


def solve_factored(Z: Any, problem: Problem, a: Array, options: Options) -> tuple[Array, int]:
    """Improve the feasible `a` until it meets (2) to `options.tol`, keeping Σa if it is fixed.

    Returns the best point seen, which is feasible, and the number of Newton steps and of passes
    of coordinate descent. The deadline, `max_iter` or rounding error can end the solve early.
    """
    incumbent = Incumbent(Z, problem, a, options)
    if Z.shape[1] > tuned.FEW_COLUMNS:
        _coordinate_descent(incumbent)
    if not incumbent.finished:
        newton(incumbent)
    return incumbent.best, incumbent.iterations


def _coordinate_descent(incumbent: Incumbent) -> None:
    """Run epochs of the update (10) until `incumbent` is finished or Newton steps are cheaper.

    The equality is held by an augmented Lagrangian, whose multiplier b moves after each pass. An
    epoch starts with every variable, so it also undoes the last one's shrinking.
    """
    Z, problem = incumbent.Z, incumbent.problem
    diagonal = problem.gram.diagonal
    penalty = tuned.EQUALITY_PENALTY * (float(diagonal.mean()) or 1.0) if problem.equality else 0.0
    rows = _compressed_rows(Z)
    a, b = incumbent.best.copy(), incumbent.b
    random = np.random.default_rng(0)
    for _ in range(_affordable_epochs(Z)):
        if incumbent.finished:
            return
        b, passes = _epoch(
            rows,
            (problem.p, problem.lo, problem.hi, diagonal),
            (problem.epsilon, penalty, tuned.EPOCH_TOL * incumbent.options.tol),
            (a, a @ Z, random.permutation(np.flatnonzero(problem.lo < problem.hi))),
            b,
            -incumbent.missing(a),
            int(min(incumbent.iterations_left, tuned.MOST_PASSES)),
        )
        incumbent.iterations += passes
        incumbent.offer(a)


def _affordable_epochs(Z: Any) -> int:
    """About as many epochs as cost one solve by Newton steps."""
    order, sweep = min(*Z.shape, tuned.LARGEST_SYSTEM), Z.size + tuned.VISIT_COST * Z.shape[0]
    return min(
        tuned.MOST_EPOCHS, math.ceil(tuned.LEAST_EPOCHS + order**3 / (tuned.EPOCH_SWEEPS * sweep))
    )


def _compressed_rows(Z: Any) -> tuple[Array, Array, Array]:
    """Row starts, columns and values. A dense Z has no list of columns."""
    if sparse.issparse(Z):
        return Z.indptr.astype(np.int64), Z.indices.astype(np.uint32), Z.data
    return np.arange(len(Z) + 1, dtype=np.int64) * Z.shape[1], np.empty(0, np.uint32), Z.ravel()


@compiled
def _epoch(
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
    while passes < max_passes and visits < tuned.EPOCH_SWEEPS * len(order):
        worst, kept = 0.0, 0
        for position in range(active):
            i = order[position]
            row, where = values[starts[i] : starts[i + 1]], columns[starts[i] : starts[i + 1]]
            r = p[i] - _dot(row, where, w) - b - penalty * excess
            violation = violation_of(a[i], r, lo[i], hi[i], epsilon)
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


@leaf
def _dot(row: Array, columns: Array, w: Array) -> float:
    total = 0.0
    if len(columns):
        for j in range(len(row)):
            total += row[j] * w[columns[j]]
    else:
        for j in range(len(row)):
            total += row[j] * w[j]
    return total


@leaf
def _add(row: Array, columns: Array, scale: float, w: Array) -> None:
    if len(columns):
        for j in range(len(row)):
            w[columns[j]] += scale * row[j]
    else:
        for j in range(len(row)):
            w[j] += scale * row[j]
