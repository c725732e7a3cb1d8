"""The linear path: problem (1) with Q = ZZᵀ, solved on Z without an n × n matrix."""

from typing import Any

import numpy as np
from scipy import sparse

from rayscreen.deploy.kernel import dense
from rayscreen.qp.coordinate import coordinate_descent
from rayscreen.qp.newton import newton
from rayscreen.qp.problem import Array, Options, Problem
from rayscreen.qp.progress import Progress, primal_weights
from rayscreen.qp.systems import FEW_COLUMNS, ROUNDING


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
