"""The kernel functions, in plain NumPy. `tiles` has compiled forms for large jobs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rayscreen.errors import RayscreenError

Array = NDArray[Any]
Points = Any  # rows of a dense array or of a SciPy CSR matrix

KERNEL_NAMES = ("linear", "poly", "rbf", "laplacian", "tanimoto", "precomputed")


@dataclass(frozen=True)
class Kernel:
    """One of `KERNEL_NAMES` with its parameters, or "callable" with a `function(A, B)`."""

    name: str
    gamma: float = 1.0
    degree: int = 3
    coef0: float = 0.0
    function: Callable[[Points, Points], Any] | None = None

    def matrix(self, A: Points, B: Points) -> Array:
        """K(A, B) in float64. For "precomputed", `B` is a vector of columns of `A`."""
        return KernelColumns(self, B).rows(A)


def is_sparse(points: Points) -> bool:
    # Asking SciPy would mean importing it, which a loaded model otherwise never does.
    return hasattr(points, "tocsr")


def dense(points: Points) -> Array:
    return points.toarray() if is_sparse(points) else np.asarray(points)


def squared_norms(points: Points) -> Array:
    if is_sparse(points):
        return np.asarray(points.multiply(points).sum(axis=1)).ravel()
    return np.einsum("ij,ij->i", points, points)


class KernelColumns:
    """K(·, points), with the work that depends on `points` alone done once."""

    def __init__(self, kernel: Kernel, points: Points) -> None:
        self.kernel = kernel
        # Distances from dot products cancel badly far from the origin.
        centred = kernel.name == "rbf" and not is_sparse(points) and len(points) > 0
        self.centre = points.mean(axis=0) if centred else None
        self.points = points if self.centre is None else points - self.centre
        if kernel.name in ("rbf", "tanimoto"):
            self.norms = squared_norms(self.points)

    def rows(self, A: Points) -> Array:
        """K(A, points), shape (len(A), len(points))."""
        kernel = self.kernel
        if kernel.name == "precomputed":
            return dense(A[:, self.points])
        if kernel.function is not None:
            return self._called(kernel.function, A)
        if kernel.name == "laplacian":
            return np.exp(-kernel.gamma * _manhattan(A, self.points))
        if self.centre is not None:
            A = dense(A) - self.centre
        # In place from here on: a fresh array costs more than the arithmetic.
        dots = dense(A @ self.points.T).astype(np.float64, copy=False)
        if kernel.name == "linear":
            return dots
        if kernel.name == "poly":
            dots *= kernel.gamma
            dots += kernel.coef0
            with np.errstate(over="ignore"):
                return _power(dots, kernel.degree)
        own = squared_norms(A)[:, None]
        if kernel.name == "rbf":
            dots *= -2
            dots += own
            dots += self.norms
            # A distance below its own rounding error is that of a point from itself.
            dots *= dots > 2e-14 * own
            dots *= -kernel.gamma
            return np.exp(dots, out=dots)
        # Two rows of zeros are alike, so 0/0 is to be 1.
        dots[np.ix_(own[:, 0] == 0, self.norms == 0)] = 1
        union = np.where(own == 0, 2.0, own) - dots
        union += self.norms
        return np.divide(dots, union, out=dots)

    def _called(self, function: Callable[[Points, Points], Any], A: Points) -> Array:
        values = dense(function(A, self.points)).astype(np.float64)
        expected = (A.shape[0], self.points.shape[0])
        if values.shape != expected:
            raise RayscreenError(
                f"the kernel function returned shape {values.shape}; expected {expected}"
            )
        return values


def _power(base: Array, degree: int) -> Array:
    """By squaring, which overwrites `base`. `**` is some thirty times slower."""
    if degree < 2:
        return base if degree else np.ones_like(base)
    if degree % 2 == 0:
        return _power(np.square(base, out=base), degree // 2)
    return np.multiply(base, _power(np.square(base), degree // 2), out=base)


def _manhattan(A: Points, B: Points) -> Array:
    distances = np.empty((A.shape[0], B.shape[0]))
    if not is_sparse(B):
        for i, row in enumerate(dense(A)):
            distances[i] = np.abs(B - row).sum(axis=1)
        return distances
    by_column, lengths = B.tocsc(), np.asarray(abs(B).sum(axis=1)).ravel()
    for i in range(A.shape[0]):
        row = dense(A[i : i + 1]).ravel()
        used = np.flatnonzero(row)
        shared = by_column[:, used].toarray()
        distances[i] = lengths + (np.abs(shared - row[used]) - np.abs(shared)).sum(axis=1)
    return distances
