"""Q as a matrix: stored whole, or computed from a kernel a few rows at a time."""

import math
from abc import ABC, abstractmethod
from functools import cached_property
from typing import Any

import numpy as np

from rayscreen.deploy.jit import brief, compiled
from rayscreen.deploy.kernel import Kernel, Points, is_sparse, squared_norms
from rayscreen.deploy.threads import in_parts
from rayscreen.deploy.tiles import Tiles, add_rows, is_direct, place
from rayscreen.errors import RayscreenError
from rayscreen.qp.buffers import Buffers
from rayscreen.qp.problem import Array

# Beyond the processor's caches, a direct kernel row is computed about as fast as it is fetched.
_WORTH_STORING_DIRECT = 256 << 20
# A matrix that fits in those caches is computed whole, at once.
_SMALL = 10 << 20

UNIT_DIAGONAL = ("rbf", "laplacian", "tanimoto")


@brief
def _changes(a: Array, last: Array, product: Array) -> tuple[Array, Array]:
    """The fewest (rows, weights) that take `product` = Q·last to Qa; both are updated for it.

    It starts from zero, from `last`, or from `last` rescaled, as after a step along a C path.
    """
    n, largest, previous = len(a), 0.0, 0.0
    for i in range(n):
        largest, previous = max(largest, abs(a[i])), max(previous, abs(last[i]))
    best, fewest = 0.0, n + 1
    for scale in (0.0, 1.0, largest / previous if previous > 0 else 0.0):
        count = 0
        for i in range(n):
            count += abs(a[i] - scale * last[i]) > 1e-15 * abs(a[i])
        if count < fewest:
            best, fewest = scale, count
    rows, weights, count = np.empty(n, np.int64), np.empty(n), 0
    for i in range(n):
        rows[count], weights[count] = i, a[i] - best * last[i]
        count += abs(weights[count]) > 1e-15 * abs(a[i])
        last[i] = a[i]
    for j in range(len(product)):
        product[j] = best * product[j] if best else 0.0
    return rows[:count], weights[:count]


@compiled
def gather(matrix: Array, rows: Array, columns: Array, out: Array) -> None:
    for i in range(len(rows)):
        source, target = matrix[rows[i]], out[i]
        for j in range(len(columns)):
            target[j] = source[np.uint64(columns[j])]


class MatrixGram(ABC):
    """A Gram for the working-set solver. It remembers its last product, so serves one thread."""

    def __init__(self, diagonal: Array, columns: int, dtype: Any, buffers: Buffers | None) -> None:
        if not np.isfinite(diagonal).all():
            raise RayscreenError(
                "the kernel's values are not finite: scale the features, or lower gamma or degree"
            )
        size = self.size = len(diagonal)
        self.diagonal, self.typical = diagonal, float(diagonal.mean())
        self.dtype, self.buffers = np.dtype(dtype), buffers or Buffers()
        self.roundoff = float(np.finfo(dtype).eps)
        self._last, self._product = np.zeros(size), np.zeros(columns)

    def times(self, a: Array) -> Array:
        """Qa, from the rows where `a` differs from the last call's."""
        return self.all_outputs(a)[: self.size].copy()

    def all_outputs(self, a: Array) -> Array:
        """Qa followed by the held-out columns' sums; valid until the next call."""
        rows, weights = _changes(a, self._last, self._product)
        if len(rows):
            try:
                self._add(rows, weights, self._product)
            except BaseException:
                self._last[:], self._product[:] = 0, 0
                raise
        return self._product

    def mean_row(self, rows: Array) -> Array:
        total = np.zeros(len(self._product))
        self._add(rows, np.full(len(rows), 1 / len(rows)), total)
        return total[: self.size]

    def block(self, rows: Array) -> Array:
        return self.working_block(rows)[:, : len(rows)].astype(np.float64)

    def working_block(self, rows: Array) -> Array:
        """Q[rows][:, rows] in this matrix's own precision, perhaps with further columns.

        It must not be changed, and is valid until the next call.
        """
        out = self.buffers.take("block", (len(rows), len(rows)), self.dtype)
        self._fill_block(rows, out)
        return out

    @abstractmethod
    def _add(self, rows: Array, weights: Array, out: Array) -> None:
        """out += weights @ Q[rows]."""

    @abstractmethod
    def _fill_block(self, rows: Array, out: Array) -> None:
        """out[:] = Q[rows][:, rows]."""


class StoredGram(MatrixGram):
    """A symmetric matrix in float32 or float64, followed by any held-out columns."""

    def __init__(self, matrix: Array, buffers: Buffers | None = None) -> None:
        diagonal = matrix.diagonal().astype(np.float64)
        super().__init__(diagonal, matrix.shape[1], matrix.dtype, buffers)
        self.matrix = np.require(matrix, requirements=["C", "W"])

    def working_block(self, rows: Array) -> Array:
        if len(rows) == self.size and (rows[1:] > rows[:-1]).all():
            return self.matrix
        return super().working_block(rows)

    def _add(self, rows: Array, weights: Array, out: Array) -> None:
        add_rows(self.matrix, rows, weights, out)

    def _fill_block(self, rows: Array, out: Array) -> None:
        gather(self.matrix, rows, rows, out)


class Sample:
    """Training points, then held-out ones, with what every kernel matrix on them shares."""

    def __init__(self, points: Points, size: int) -> None:
        self.points, self.size = points, size
        self._last_diagonal: tuple[Kernel | None, Array] = (None, np.empty(0))

    @cached_property
    def centre(self) -> Array | None:
        return None if is_sparse(self.points) else self.points[: self.size].mean(axis=0)

    @cached_property
    def spread(self) -> float:
        """The mean squared distance of the training points from their centre."""
        if self.centre is None:
            return 0.0
        return float(squared_norms(self.points[: self.size] - self.centre).mean())

    def diagonal(self, kernel: Kernel) -> Array:
        if kernel.name in UNIT_DIAGONAL:
            return np.ones(self.size)
        if kernel.name == "precomputed":
            return self.points.diagonal()
        known, diagonal = self._last_diagonal
        if known == kernel:
            return diagonal
        parts = []
        for start in range(0, self.size, 64):
            rows = np.arange(start, min(start + 64, self.size))
            parts.append(kernel.matrix(self.points[rows], self.points[rows]).diagonal())
        diagonal = np.concatenate(parts)
        self._last_diagonal = kernel, diagonal
        return diagonal

    def columns(self, kernel: Kernel, rows: Array) -> Points:
        return rows if kernel.name == "precomputed" else self.points[rows]

    def single_precision_loss(self, kernel: Kernel) -> float:
        """By how much computing this kernel in float32 multiplies the error of rounding it."""
        if kernel.name not in ("rbf", "laplacian"):
            return 1.0
        if kernel.name == "laplacian":
            return max(1.0, kernel.gamma * math.sqrt(self.spread) / 4)
        extent = kernel.gamma * self.spread
        return max(1.0, math.sqrt(extent) / 4 if is_direct(kernel, self.points) else 4 * extent)


class KernelGram(MatrixGram):
    """K(training, training), with the held-out points as extra columns.

    Rows are computed when first needed and kept while `buffers` has room for them.
    """

    def __init__(
        self, kernel: Kernel, sample: Sample, dtype: Any, buffers: Buffers, threads: int = 1
    ) -> None:
        size, columns = sample.size, sample.points.shape[0]
        super().__init__(sample.diagonal(kernel), columns, dtype, buffers)
        self.kernel, self.sample, self.threads = kernel, sample, threads
        self.roundoff *= sample.single_precision_loss(kernel)
        self.points = place(kernel, sample.points, sample.centre, dtype)
        self.tiles = Tiles(kernel, self.points, dtype, threads)
        row_bytes = columns * self.dtype.itemsize
        capacity = min(size, buffers.budget // row_bytes)
        if self.tiles.direct and size * row_bytes > _WORTH_STORING_DIRECT:
            capacity = 0
        self._stored = buffers.take("rows", (capacity, columns), dtype)
        self._slots, self._used = np.full(size, -1), 0

    def restrict(self, rows: Array) -> MatrixGram:
        """The matrix of some of the rows. It borrows the buffers, so use it before this one."""
        assert not self._used
        sample = Sample(self.sample.points[rows], len(rows))
        return kernel_gram(self.kernel, sample, self.dtype, self.buffers, self.threads)

    @property
    def is_untouched(self) -> bool:
        return not self._used

    def _store(self, rows: Array) -> Array:
        """Compute and keep those of `rows` that fit; return each row's slot, or −1."""
        room = len(self._stored) - self._used
        slots = self._slots[rows]
        if room and len(missing := rows[slots < 0][:room]):
            end = self._used + len(missing)
            self.tiles.fill(self.points[missing], self._stored[self._used : end])
            self._slots[missing], self._used = np.arange(self._used, end), end
            slots = self._slots[rows]
        return slots

    def _add(self, rows: Array, weights: Array, out: Array) -> None:
        slots = self._store(rows)
        if len(self._stored) < self.size:
            kept = slots >= 0
            self.tiles.accumulate(self.points[rows[~kept]], weights[~kept, None], out[None])
            slots, weights = slots[kept], weights[kept]
        add_rows(self._stored, slots, weights, out)

    def _fill_block(self, rows: Array, out: Array) -> None:
        if not self.tiles.direct and (slots := self._store(rows)).min() >= 0:
            in_parts(
                lambda i, j: gather(self._stored, slots[i:j], rows, out[i:j]),
                len(rows),
                len(rows),
                self.threads,
            )
        else:
            points = self.points[rows]
            Tiles(self.kernel, points, self.dtype, self.threads).fill_own(out)


def kernel_gram(
    kernel: Kernel, sample: Sample, dtype: Any, buffers: Buffers, threads: int = 1
) -> MatrixGram:
    """The kernel matrix of `sample`, kept in the way that suits its size."""
    size, columns = sample.size, sample.points.shape[0]
    if kernel.name == "precomputed":
        matrix = buffers.take("rows", (size, columns), dtype)
        matrix[:, :size], matrix[:, size:] = sample.points[:size], sample.points[size:].T
        return StoredGram(matrix, buffers)
    # Nearly every row of a costly kernel gets used, and symmetry halves the cost of them all.
    limit = _SMALL if is_direct(kernel, sample.points) else max(_SMALL, buffers.budget)
    if size * columns * np.dtype(dtype).itemsize > limit:
        return KernelGram(kernel, sample, dtype, buffers, threads)
    points = place(kernel, sample.points, sample.centre, dtype)
    matrix = buffers.take("rows", (size, columns), dtype)
    Tiles(kernel, points, dtype, threads).fill_own(matrix)
    gram = StoredGram(matrix, buffers)
    gram.roundoff *= sample.single_precision_loss(kernel)
    return gram
