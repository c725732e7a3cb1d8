"""The table of kernels, and their values in NumPy. `tiles` has compiled forms for large jobs."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from rayscreen.errors import RayscreenError

Array = NDArray[Any]
Points = Any  # rows of a dense array or of a SciPy CSR matrix

# A distance taken from dot products is off by about 1e-16 of its points' squared lengths. Up to
# this γ‖x‖², that changes a kernel entry by less than 1e-10.
_REACH = 1e5
_NEGLIGIBLE_EXPONENT = 100.0
# A cusp magnifies that error, but under a hundredfold beyond this share of the squared lengths.
_NEAR_CUSP = 1e-4
LARGEST_EXPONENT = 1e3  # beyond it Matérn 3/2 is 0, and at infinity it would be ∞ × 0
_PAIR_CELLS = 1 << 18


@dataclass(frozen=True)
class KernelType:
    """What the rest of the package may know about a kernel. The defaults describe a callable."""

    parameters: tuple[str, ...] = ()  # those of gamma, degree and coef0 that it uses
    # Either it is `of_distance(distances, gamma)`, or `of_dots(dots, kernel, A, columns)`.
    # Both overwrite their first argument, as a fresh array costs more than the arithmetic.
    distance: Literal["sqeuclidean", "manhattan"] | None = None
    of_distance: Callable[[Array, float], Array] | None = None
    of_dots: Callable[[Array, "Kernel", Points, "KernelColumns"], Array] | None = None
    nu: float | None = None  # a Matérn kernel's smoothness ν; its exponent is √(2νγ) ‖x − z‖
    unit_diagonal: bool = False  # K(x, x) = 1
    compiled: bool = False  # `tiles` has loops for it: exp(−γ distance), or ν = 1/2 or 3/2
    raw_features: bool = False  # scaling its columns would change their meaning
    in_sklearn: bool = False  # `pairwise_kernels` knows it by this name

    @property
    def squared(self) -> bool:
        """Whether it is a function of the squared Euclidean distance, which dot products give."""
        return self.distance == "sqeuclidean"

    @property
    def cusp(self) -> bool:
        """Whether it is infinitely steep in the squared distance at 0, where dot products fail."""
        return self.nu == 0.5


def _exponential(distances: Array, gamma: float) -> Array:
    distances *= -gamma
    return np.exp(distances, out=distances)


def _matern12(squares: Array, gamma: float) -> Array:
    return _exponential(np.sqrt(squares, out=squares), math.sqrt(gamma))


def _matern32(squares: Array, gamma: float) -> Array:
    exponent = np.sqrt(squares, out=squares)
    exponent *= -math.sqrt(3 * gamma)
    np.maximum(exponent, -LARGEST_EXPONENT, out=exponent)
    decay = np.exp(exponent)
    return np.multiply(np.subtract(1, exponent, out=exponent), decay, out=exponent)


def _polynomial(dots: Array, kernel: "Kernel", A: Points, columns: "KernelColumns") -> Array:
    dots *= kernel.gamma
    dots += kernel.coef0
    with np.errstate(over="ignore"):
        return _power(dots, kernel.degree)


def _tanimoto(dots: Array, kernel: "Kernel", A: Points, columns: "KernelColumns") -> Array:
    own = squared_norms(A)[:, None]
    # Two rows of zeros are alike, so 0/0 is to be 1.
    dots[np.ix_(own[:, 0] == 0, columns.norms == 0)] = 1
    union = np.where(own == 0, 2.0, own) - dots
    union += columns.norms
    return np.divide(dots, union, out=dots)


_RADIAL: dict[str, Any] = {"parameters": ("gamma",), "unit_diagonal": True, "compiled": True}

# Other code asks for a name only with "linear" and "precomputed", which keep no support vectors.
KERNELS = {
    "linear": KernelType(of_dots=lambda dots, *_: dots),
    "poly": KernelType(("gamma", "degree", "coef0"), of_dots=_polynomial, in_sklearn=True),
    "rbf": KernelType(**_RADIAL, distance="sqeuclidean", of_distance=_exponential, in_sklearn=True),
    "laplacian": KernelType(
        **_RADIAL, distance="manhattan", of_distance=_exponential, in_sklearn=True
    ),
    "matern12": KernelType(**_RADIAL, distance="sqeuclidean", of_distance=_matern12, nu=0.5),
    "matern32": KernelType(**_RADIAL, distance="sqeuclidean", of_distance=_matern32, nu=1.5),
    "tanimoto": KernelType(of_dots=_tanimoto, unit_diagonal=True, raw_features=True),
    "precomputed": KernelType(raw_features=True),
}
_CALLABLE = KernelType()


def kernel_type(kernel: object) -> KernelType:
    """The row for any value of an estimator's `kernel`."""
    return KERNELS.get(kernel, _CALLABLE) if isinstance(kernel, str) else _CALLABLE


@dataclass(frozen=True)
class Kernel:
    """One of `KERNELS` with its parameters, or "callable" with a `function(A, B)`."""

    name: str
    gamma: float = 1.0
    degree: int = 3
    coef0: float = 0.0
    function: Callable[[Points, Points], Any] | None = None

    @property
    def type(self) -> KernelType:
        return KERNELS.get(self.name, _CALLABLE)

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


def middle(points: Array) -> Array:
    """Roughly each column's median, which unlike the mean stays with most points."""
    some = points[:: 1 + len(points) // 64]
    return np.sort(some, axis=0)[len(some) // 2].astype(np.float64)


def is_within_reach(kernel: Kernel, points: Points) -> bool:
    """Whether dot products give a kernel with no cusp accurately, from these points to any."""
    return bool(kernel.gamma * squared_norms(points).max() <= _REACH)


def common_centre(kernel: Kernel, points: Array) -> Array | None:
    """An origin that has all points within reach, or None if they lie too far apart."""
    centre = points.mean(axis=0, dtype=np.float64)
    return centre if is_within_reach(kernel, points - centre) else None


def _usual_point(kernel: Kernel, points: Points) -> Array | None:
    """An origin near most points, so that few distances need correcting. None if it is no help."""
    if kernel.type.distance is None or not points.shape[0]:
        return None
    if not is_sparse(points):
        return middle(points) if kernel.type.squared else None
    # A bound that costs next to nothing, as the solver asks for each block.
    largest = float(np.abs(points.data).max(initial=0))
    term = largest * largest if kernel.type.squared else largest
    if kernel.gamma * term * np.diff(points.indptr).max() <= _REACH:
        return None
    # Only columns that are mostly filled, such as a year, can move without filling the matrix.
    filled = np.flatnonzero(2 * np.bincount(points.indices) > points.shape[0])
    centre = np.zeros(points.shape[1])
    centre[filled] = middle(dense(points[:, filled]))
    return centre


class KernelColumns:
    """K(·, points), with the work that depends on `points` alone done once."""

    def __init__(self, kernel: Kernel, points: Points) -> None:
        self.kernel, self.points = kernel, points
        self.centre = _usual_point(kernel, points)
        self.shifted = self._shift(points)
        self._norms: Array | None = None

    @property
    def norms(self) -> Array:
        # Before Python 3.12, a `cached_property` would make all threads share one lock.
        if self._norms is None:
            self._norms = squared_norms(self.shifted)
        return self._norms

    def rows(self, A: Points) -> Array:
        """K(A, points), shape (len(A), len(points))."""
        kernel, kind = self.kernel, self.kernel.type
        if kernel.name == "precomputed":
            return dense(A[:, self.points])
        if kernel.function is not None:
            return self._called(kernel.function, A)
        if kind.of_distance is not None:
            with np.errstate(over="ignore", invalid="ignore"):
                distances = self._squared(A) if kind.squared else self._manhattan(A)
                return kind.of_distance(distances, kernel.gamma)
        assert kind.of_dots is not None
        dots = dense(A @ self.points.T).astype(np.float64, copy=False)
        return kind.of_dots(dots, kernel, A, self)

    def _shift(self, A: Points) -> Points:
        if self.centre is None:
            return A
        if is_sparse(A) and is_sparse(self.points):
            return A - type(self.points)(self.centre[None])[np.zeros(A.shape[0], int)]
        return dense(A) - self.centre

    def _squared(self, A: Points) -> Array:
        shifted = self._shift(A)
        own = squared_norms(shifted)
        distances = dense(shifted @ self.shifted.T).astype(np.float64, copy=False)
        distances *= -2
        distances += own[:, None]
        distances += self.norms
        np.maximum(distances, 0, out=distances)
        return self._corrected(distances, A, own, squared_norms)

    def _manhattan(self, A: Points) -> Array:
        shifted, B = self._shift(A), self.shifted
        distances = np.empty((A.shape[0], B.shape[0]))
        if not is_sparse(B):
            for i, row in enumerate(dense(A)):
                distances[i] = np.abs(B - row).sum(axis=1)
            return distances
        by_column, lengths = B.tocsc(), _absolute_sums(B)
        for i in range(A.shape[0]):
            row = dense(shifted[i : i + 1]).ravel()
            used = np.flatnonzero(row)
            shared = by_column[:, used].toarray()
            distances[i] = lengths + (np.abs(shared - row[used]) - np.abs(shared)).sum(axis=1)
        return self._corrected(distances, A, _absolute_sums(shifted), _absolute_sums)

    def _corrected(
        self, distances: Array, A: Points, own: Array, length: Callable[[Points], Array]
    ) -> Array:
        """Where sums as large as `own` cancelled, redo the near distances by differences."""
        gamma, kind, B = self.kernel.gamma, self.kernel.type, self.points
        far = (gamma * own > _REACH).nonzero()[0]
        if not (len(far) or kind.cusp):
            return distances
        doubtful = distances < (_NEAR_CUSP * own[:, None] if kind.cusp else 0)
        if len(far):
            least = gamma * (distances[far] - 1e-12 * own[far, None])
            doubtful[far] = ~(least > _NEGLIGIBLE_EXPONENT ** (2 if kind.nu else 1))
        if not doubtful.any():
            return distances
        rows, columns = np.divmod(np.flatnonzero(doubtful), B.shape[0])
        A = type(B)(A) if is_sparse(B) else dense(A)
        width = A.nnz // len(own) + B.nnz // B.shape[0] if is_sparse(B) else B.shape[1]
        step = 1 + _PAIR_CELLS // (1 + width)
        for start in range(0, len(rows), step):
            i, j = rows[start : start + step], columns[start : start + step]
            distances[i, j] = length(A[i] - B[j])
        return distances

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


def _absolute_sums(points: Points) -> Array:
    return np.asarray(abs(points).sum(axis=1)).ravel()
