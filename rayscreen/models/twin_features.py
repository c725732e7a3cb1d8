"""The features G in which a twin model is linear: X itself, or a kernel on basis rows.

The ridge hides the directions in which a kernel matrix is far below √δ. So a smooth kernel's G is
replaced by the few columns (15) that a pivoted Cholesky factor gives.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
from scipy.linalg import lapack, solve_triangular

from rayscreen.compiled.tiles import DOUBLE, Tiles, place
from rayscreen.deploy.kernel import Array, Kernel, Points, dense, is_sparse
from rayscreen.deploy.machine import Expansion
from rayscreen.errors import RayscreenError
from rayscreen.models.training import TrainingSet
from rayscreen.qp.lapack import cholesky, multiply_by_transposed
from rayscreen.qp.newton import ROUNDING
from rayscreen.system.lazy import cached_property

FULL_BASIS_ROWS = 2000
SMALLEST_BASIS = 200
# G and the few arrays of its size that a fit needs stay within 2 GiB.
AUTO_ENTRIES = 32_000_000
MAX_ENTRIES = 1 << 30

_FEWEST_COMPRESSED = 400  # basis rows; fewer are factorised in a few milliseconds
_RANK_A_ROW, _RANK_A_BASIS_ROW = 0.42, 0.6  # beyond either rank, G itself is cheaper
_MOST_OMITTED = 1e-6  # of the trace, however large the ridge: a plane's direction still counts
_CANDIDATES = 96  # rows among which a block of pivots is chosen
_SMALLEST_PIVOT = 0.01  # of the largest remainder; smaller pivots magnify rounding


def basis_size(n_basis: int | str, n_rows: int) -> int:
    if n_basis == "auto":
        n_basis = min(FULL_BASIS_ROWS, max(SMALLEST_BASIS, AUTO_ENTRIES // n_rows))
    return min(int(n_basis), n_rows)


def has_own_columns(n_rows: int, n_features: int) -> bool:
    """Whether a linear model works on the features, and not on the span of its basis rows."""
    return n_features <= min(n_rows, FULL_BASIS_ROWS)


@dataclass(frozen=True, eq=False)
class Columns:
    """The training rows' features, which the receiver may overwrite.

    `lift` takes weights on them to weights on G, and keeps their norm. `omitted` is the weighted
    trace of what they lack of the kernel matrix, and 0 if they are G itself. `is_kernel` says
    that they are a positive definite kernel with every row in the basis.
    """

    values: Array
    omitted: float = 0.0
    lift: Callable[[Array], Array] = np.asarray
    is_kernel: bool = False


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

    def training(self, negligible: float) -> Columns:
        """G, or fewer columns that omit at most `negligible`."""
        # The compiled kernels are positive definite, with ones on the diagonal.
        if self.kernel.type.compiled and len(self.basis) >= _FEWEST_COMPRESSED:
            size = len(self.data.y)
            negligible = min(negligible + 1e-200, _MOST_OMITTED * self.data.weights.sum())
            shape = int(min(_RANK_A_ROW * size, _RANK_A_BASIS_ROW * len(self.basis))), size
            found = self._pivoted(negligible, np.empty(shape))
            if found and (columns := self._compressed(*found)):
                return columns
        definite = self.kernel.type.compiled and len(self.basis) == len(self.data.y)
        return Columns(self.of(self.data.X), is_kernel=definite)

    @cached_property
    def held_out(self) -> Array | None:
        return None if self.data.held_out is None else self.of(self.data.held_out)

    def of(self, X: Points) -> Array:
        """G for these rows, as a new array."""
        if self.kernel.name == "linear":
            return reduce(_product, self.maps, X) if self.maps else np.array(dense(X))
        columns = self._placed(self.data.sample.columns(self.kernel, self.basis))
        G = np.empty((X.shape[0], len(self.basis)))
        Tiles(self.kernel, columns, DOUBLE, 1).fill(self._placed(X), G)
        if (self.scale != 1).any():
            G *= self.scale
        if not np.vdot(G, G) < 1e280:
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

    @cached_property
    def _centre(self) -> Array | None:
        return self.data.sample.origin(self.kernel, np.float64)

    def _placed(self, X: Points) -> Points:
        return place(self.kernel, X, self._centre, np.float64)

    def _pivoted(self, negligible: float, out: Array) -> tuple[Array, float] | None:
        """Lᵀ and the weighted trace of K − LLᵀ, or None if `out` has too few rows for it.

        Candidate pivots are drawn in proportion to what is left of their diagonal entries.
        """
        points, weights = self._placed(self.data.X), self.data.weights
        whole, random = Tiles(self.kernel, points, DOUBLE, 1), np.random.default_rng(0)
        left, rank, history = np.ones(len(weights)), 0, []
        while (omitted := float(weights @ left)) > negligible:
            history.append((rank, omitted))
            # Near rounding error, what is left is no longer positive definite.
            if left.max() < 1e4 * ROUNDING or _rank_ahead(history, negligible) > len(out):
                return None
            keys = weights * left / random.exponential(size=len(left))
            keys[left.argmax()] = np.inf
            rows = np.argpartition(-keys, _CANDIDATES)[:_CANDIDATES]
            known, block = out[:rank, rows], np.empty((_CANDIDATES, _CANDIDATES))
            Tiles(self.kernel, points[rows], DOUBLE, 1).fill(points[rows], block)
            block -= known.T @ known
            smallest = _SMALLEST_PIVOT * left.max()
            upper, order, count, _ = lapack.dpstrf(block, smallest)
            # LAPACK takes the first pivot whatever its size.
            if not (block.diagonal().max() > smallest and count <= len(out) - rank):
                return None
            chosen, new = order[:count] - 1, np.empty((count, len(left)))
            whole.fill(points[rows[chosen]], new)
            new -= known[:, chosen].T @ out[:rank]
            inverse = lapack.dtrtri(np.triu(upper[:count, :count]))[0]
            new = np.matmul(inverse.T, new, out=out[rank : rank + count])
            left = np.maximum(left - np.einsum("ij,ij->j", new, new), 0)
            rank += count
        return out[:rank], omitted

    def _compressed(self, transposed: Array, omitted: float) -> Columns | None:
        """(15)."""
        columns = np.array(transposed.T, order="C")
        on_basis = columns[self.basis]
        on_basis *= self.scale[:, None]
        upper = on_basis.T @ on_basis
        # A pivot far from every basis row has a column of zeros here.
        np.fill_diagonal(upper, upper.diagonal() * (1 + 16 * ROUNDING) + ROUNDING**2)
        if not cholesky(upper):
            return None
        multiply_by_transposed(columns, upper)
        return Columns(
            columns, omitted, lambda u: on_basis @ solve_triangular(upper, u, check_finite=False)
        )


def _rank_ahead(history: list[tuple[int, float]], goal: float) -> float:
    """A hopeful guess at the rank that leaves `goal`, from the ranks and traces so far."""
    rank, trace = history[-1]
    if rank < _CANDIDATES:
        return rank
    before, earlier = next(each for each in reversed(history) if each[0] <= rank / 2)
    slope = math.log(earlier / trace) / (rank**0.7 - before**0.7)
    return (rank**0.7 + math.log(trace / goal) / max(slope, 1e-9)) ** (1 / 0.7)


def _product(A: Points, B: Points) -> Array:
    return dense(A @ B)


def _orthonormal_span(rows: Points) -> tuple[Any, ...]:
    """Matrices whose product has orthonormal columns that span `rows`, which may stay sparse."""
    if not is_sparse(rows):
        return (np.linalg.qr(rows.T)[0],)
    values, vectors = np.linalg.eigh(_product(rows, rows.T))
    kept = values > 1e-13 * values[-1]
    return rows.T, vectors[:, kept] / np.sqrt(values[kept])
