"""The linear path: problem (1) with Q = ZZᵀ, solved on Z without an n × n matrix."""

from typing import Any

import numpy as np
from scipy import sparse

from rayscreen.qp.coordinate import descend
from rayscreen.qp.newton import newton
from rayscreen.qp.problem import Array, Options, Problem
from rayscreen.qp.progress import Progress

# Up to this many columns, a Newton step costs about as much as a pass of coordinate descent.
FEW_COLUMNS = 48
# Copying rows pays only if it spares most of Z.
SPARSE_SHARE = 0.2


class FactorGram:
    """Q = ZZᵀ for a dense or sparse Z of shape (n, k)."""

    def __init__(self, Z: Any) -> None:
        if sparse.issparse(Z) and Z.shape[1] > FEW_COLUMNS:
            self.Z: Any = sparse.csr_array(Z, dtype=np.float64, copy=True)
            self.Z.sum_duplicates()
            self.diagonal: Array = self.Z.multiply(self.Z).sum(axis=1)
        else:
            self.Z = np.require(Z.toarray() if sparse.issparse(Z) else Z, np.float64, "CW")
            self.diagonal = np.einsum("ij,ij->i", self.Z, self.Z)
        self.roundoff = float(np.finfo(np.float64).eps)

    def project(self, a: Array) -> Array:
        """The primal weights w = Zᵀa."""
        rows = np.flatnonzero(a)
        if len(rows) < SPARSE_SHARE * len(a):
            return a[rows] @ self.Z[rows]
        return a @ self.Z

    def times(self, a: Array) -> Array:
        return self.Z @ self.project(a)

    def block(self, rows: Array) -> Array:
        part = self.Z[rows]
        product = part @ part.T
        return product.toarray() if sparse.issparse(product) else product

    def restrict(self, rows: Array) -> "FactorGram":
        return FactorGram(self.Z[rows])


def solve_factored(problem: Problem, a: Array, options: Options) -> tuple[Array, int]:
    """Improve the feasible `a` until it meets (2) to `options.tol`, keeping Σa if it is fixed.

    Returns the best point seen, which is feasible, and the number of Newton steps and of passes
    of coordinate descent. The deadline, `max_iter` or rounding error can end the solve early.
    """
    assert isinstance(problem.gram, FactorGram)
    Z = problem.gram.Z
    progress = Progress(problem, a, options)
    if Z.shape[1] > FEW_COLUMNS:
        descend(Z, progress)
    if not progress.finished:
        newton(Z, progress)
    return progress.best, progress.iterations


def compile_factored() -> None:
    """Compile the loops of the linear path, or load them from the cache."""
    ones = np.ones(2)
    for columns in (2, FEW_COLUMNS + 1):
        problem = Problem(FactorGram(np.eye(2, columns)), ones, 0.0, -ones, ones, equality=False)
        solve_factored(problem, np.zeros(2), Options())
