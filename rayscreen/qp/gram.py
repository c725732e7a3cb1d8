"""Q as a matrix, for the working-set solver."""

import math
from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from rayscreen.compiled.jit import brief, compiled
from rayscreen.compiled.tiles import add_rows
from rayscreen.errors import RayscreenError
from rayscreen.qp.buffers import Buffers
from rayscreen.qp.problem import Array

ROUNDING_UNIT = {np.dtype(kind): float(np.finfo(kind).eps) for kind in (np.float32, np.float64)}
_MOST_SUMMED = 6.0  # times the squares of a fresh product


@brief
def _changes(
    a: Array, last: Array, product: Array, summed: float, harmless: float
) -> tuple[Array, Array, float]:
    """The (rows, weights) that take `product` = Q·last to Qa; both are updated for it.

    It starts from `last`, from `last` rescaled as after a step along a C path, or from zero. The
    rounding error of `product` grows with `summed`, the squares of all weights that went into it,
    which is also returned.
    """
    n, largest, previous, squares = len(a), 0.0, 0.0, 0.0
    for i in range(n):
        largest, previous = max(largest, abs(a[i])), max(previous, abs(last[i]))
        squares += a[i] ** 2
    best, least, total = 0.0, np.inf, squares
    for scale in (1.0, largest / previous if previous > 0 else 0.0, 0.0):
        count, error = 0, scale**2 * summed
        for i in range(n):
            count += abs(a[i] - scale * last[i]) > 1e-15 * abs(a[i])
            error += (a[i] - scale * last[i]) ** 2
        # Going on from `last` keeps the rounding that an inner solver has just worked against.
        if count < 0.6 * least and error <= _MOST_SUMMED * squares + harmless:
            best, least, total = scale, count, error
    rows, weights, count = np.empty(n, np.int64), np.empty(n), 0
    for i in range(n):
        rows[count], weights[count] = i, a[i] - best * last[i]
        count += abs(weights[count]) > 1e-15 * abs(a[i])
        last[i] = a[i]
    for j in range(len(product)):
        product[j] = best * product[j] if best else 0.0
    return rows[:count], weights[:count], total


@compiled
def gather(matrix: Array, rows: Array, columns: Array, out: Array) -> None:
    for i in range(len(rows)):
        source, target = matrix[rows[i]], out[i]
        for j in range(len(columns)):
            target[j] = source[np.uint64(columns[j])]


class MatrixGram(ABC):
    """A Gram for the working-set solver. It remembers its last product, so serves one thread."""

    def __init__(self, diagonal: Array, columns: int, dtype: Any, buffers: Buffers | None) -> None:
        total = float(np.add.reduce(diagonal))
        if not math.isfinite(total):
            raise RayscreenError(
                "the kernel's values are not finite: scale the features, or lower gamma or degree"
            )
        size = self.size = len(diagonal)
        self.diagonal, self.typical = diagonal, total / size
        self.dtype, self.buffers = np.dtype(dtype), buffers or Buffers()
        self.roundoff = self.unit = ROUNDING_UNIT[self.dtype]
        self._last, self._product, self._summed = np.zeros(size), np.zeros(columns), 0.0
        self.tol = 0.0  # of the solve that it serves
        self.at_hand = np.empty(0, np.int64)  # rows whose `working_block` costs nothing

    @property
    def block_bytes(self) -> int:
        """What a working block may take. Its factor takes half as much again."""
        return self.buffers.budget // 3

    def times(self, a: Array) -> Array:
        """Qa, from the rows where `a` differs from the last call's."""
        return self.all_outputs(a)[: self.size].copy()

    def all_outputs(self, a: Array) -> Array:
        """Qa followed by the held-out columns' sums; valid until the next call."""
        harmless = (self.tol / (self.roundoff * (self.typical or 1.0))) ** 2
        rows, weights, self._summed = _changes(a, self._last, self._product, self._summed, harmless)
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
        self.matrix = matrix if matrix.flags.carray else matrix.copy()
        self.at_hand = np.arange(self.size)

    def working_block(self, rows: Array) -> Array:
        return self.matrix if rows is self.at_hand else super().working_block(rows)

    def _add(self, rows: Array, weights: Array, out: Array) -> None:
        add_rows(self.matrix, rows, weights, out)

    def _fill_block(self, rows: Array, out: Array) -> None:
        gather(self.matrix, rows, rows, out)
