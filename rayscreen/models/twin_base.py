"""What the three twin models share: their features, two penalties, and their attributes.

Each is linear in the features G, which are X itself or a kernel on basis rows.
"""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from functools import reduce
from typing import Any, Self, TypeVar

import numpy as np
from sklearn.base import is_classifier

from rayscreen.compiled.tiles import DOUBLE, Tiles, place
from rayscreen.deploy.kernel import Array, Kernel, Points, dense, is_sparse
from rayscreen.deploy.machine import Expansion
from rayscreen.errors import RayscreenError
from rayscreen.models.base import ScreenedEstimator
from rayscreen.models.training import Fit, TrainContext, TrainingSet
from rayscreen.models.twin_matrices import STORED_ROWS
from rayscreen.qp.problem import Problem, Solution

FULL_BASIS_ROWS = 2000
SMALLEST_BASIS = 200
# G and the few arrays of its size that a fit needs stay within 2 GiB.
AUTO_ENTRIES = 32_000_000
MAX_ENTRIES = 1 << 30

T = TypeVar("T")


def basis_size(n_basis: int | str, n_rows: int) -> int:
    if n_basis == "auto":
        n_basis = min(FULL_BASIS_ROWS, max(SMALLEST_BASIS, AUTO_ENTRIES // n_rows))
    return min(int(n_basis), n_rows)


def has_own_columns(n_rows: int, n_features: int) -> bool:
    """Whether a linear model works on the features, and not on the span of its basis rows."""
    return n_features <= min(n_rows, FULL_BASIS_ROWS)


class Features:
    """The map from rows to G, and from weights on G back to an `Expansion`."""

    def __init__(self, kernel: Kernel, data: TrainingSet, n_basis: int | str) -> None:
        self.kernel, self.data = kernel, data
        n_rows = len(data.y)
        size = basis_size(n_basis, n_rows)
        self.basis = np.sort(np.random.default_rng(0).permutation(n_rows)[:size])
        # A basis row of weight s stands for s equal columns, which share their coefficient.
        self.scale = np.sqrt(data.weights[self.basis])
        self.maps: tuple[Any, ...] = ()
        if kernel.name == "linear" and has_own_columns(*data.X.shape):
            return
        if n_rows * size > MAX_ENTRIES:
            raise RayscreenError(
                f"n_basis={size:,} on {n_rows:,} rows needs over 8 GiB for one matrix: lower it"
            )
        if kernel.name == "linear":
            self.maps = _orthonormal_span(data.X[self.basis])

    def of(self, X: Points) -> Array:
        """G for these rows, as a new array."""
        if self.kernel.name == "linear":
            return reduce(_product, self.maps, X) if self.maps else np.array(dense(X))
        kernel, centre = self.kernel, self.data.sample.origin(self.kernel, np.float64)
        columns = place(kernel, self.data.sample.columns(kernel, self.basis), centre, np.float64)
        G = np.empty((X.shape[0], len(self.basis)))
        Tiles(kernel, columns, DOUBLE, 1).fill(place(kernel, X, centre, np.float64), G)
        G *= self.scale
        if not -1e140 < G.min() <= G.max() < 1e140:
            raise RayscreenError(
                "the kernel's values are not finite: scale the features, or lower gamma or degree"
            )
        return G

    def expansion(self, weights: Array, intercepts: Array) -> Expansion:
        """The functions G @ weights + intercepts."""
        if self.kernel.name == "linear":
            for matrix in reversed(self.maps):
                weights = matrix @ weights
            return Expansion(self.kernel, None, weights, intercepts)
        vectors = self.data.vectors(self.kernel, self.basis)
        return Expansion(self.kernel, vectors, weights * self.scale[:, None], intercepts)


def _product(A: Points, B: Points) -> Array:
    return dense(A @ B)


def _orthonormal_span(rows: Points) -> tuple[Any, ...]:
    """Matrices whose product has orthonormal columns that span `rows`, which may stay sparse."""
    if not is_sparse(rows):
        return (np.linalg.qr(rows.T)[0],)
    values, vectors = np.linalg.eigh(_product(rows, rows.T))
    kept = values > 1e-13 * values[-1]
    return rows.T, vectors[:, kept] / np.sqrt(values[kept])


@dataclass(frozen=True, eq=False)
class TwinFit(Fit):
    """`basis` indexes the training rows on which the kernel is expanded."""

    basis: Array | None = None


class TwinEstimator(ScreenedEstimator):
    factorises = True
    ridge: float
    n_basis: int | str
    C1: float | None
    C2: float | None

    def adopt(self, data: TrainingSet, fit: Fit) -> Self:
        assert isinstance(fit, TwinFit) and fit.basis is not None
        expansion = fit.machine.expansion
        self.intercept_ = expansion.intercepts
        if expansion.vectors is None:
            for name in ("support_", "support_vectors_", "dual_coef_"):
                self.__dict__.pop(name, None)
        else:
            self._adopt_support(data, fit.basis, expansion.vectors)
            self.dual_coef_ = expansion.weights.T
        return super().adopt(data, fit)

    def kernel_key(self) -> Hashable:
        return super().kernel_key(), self.n_basis

    def memory_needed(self, n_rows: int, n_features: int) -> int:
        own = self.kernel == "linear" and has_own_columns(n_rows, n_features)
        columns = n_features if own else basis_size(self.n_basis, n_rows)
        matrices = 5 * n_rows * columns + 8 * columns**2 + 2 * min(n_rows, STORED_ROWS) ** 2
        return 8 * (matrices + n_rows * (2 * n_features + 32))

    def _penalties(self) -> tuple[float, float]:
        return self.C if self.C1 is None else self.C1, self.C if self.C2 is None else self.C2

    def _solve_in_turn(
        self, forms: Iterable[T], problem: Callable[[T], Problem], context: TrainContext, index: int
    ) -> tuple[T, Solution]:
        """Go on to the next form of Q for as long as it is rounding that ends the solve."""
        for form in forms:
            solution = self._solve(problem(form), context, index)
            if solution.converged or solution.timed_out or self.max_iter >= 0:
                break
        return form, solution

    def _shared(
        self,
        build: Callable[[Features], Any],
        data: TrainingSet,
        context: TrainContext,
        *key: Hashable,
    ) -> Any:
        """What `build` makes of the features, kept for the next fit with this fold and kernel."""
        kernel = self._kernel(data)
        return context.workspace.get(
            (is_classifier(self), data, kernel, self.n_basis, *key),
            lambda: build(Features(kernel, data, self.n_basis)),
        )
