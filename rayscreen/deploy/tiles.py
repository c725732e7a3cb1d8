"""Kernel rows at speed: compiled, vectorised, and summed in tiles that stay in the cache."""

import math
from typing import Any

import numpy as np

from rayscreen.deploy.jit import compiled, half_power, part
from rayscreen.deploy.kernel import (
    Array,
    Kernel,
    KernelColumns,
    Points,
    dense,
    is_sparse,
    squared_norms,
)
from rayscreen.deploy.threads import in_parts, own_threads

# Up to here a loop over differences beats BLAS, and it does not cancel.
FEW_FEATURES = 24
_STRIP = 512
_TILE_ROWS = 256
_TILE_ENTRIES = 1 << 18


@part
def _strip(x: Array, columns: Array, first: int, squared: bool, out: Array) -> None:
    """out[j] = 2^−distance(x, columns[:, first + j]), squared Euclidean or Manhattan."""
    n, zero = len(out), out.dtype.type(0)
    grouped = len(x) - len(x) % 4 if squared else 0
    for k in range(0, grouped, 4):
        z0, z1 = columns[k, first:], columns[k + 1, first:]
        z2, z3 = columns[k + 2, first:], columns[k + 3, first:]
        x0, x1, x2, x3 = x[k], x[k + 1], x[k + 2], x[k + 3]
        for j in range(n):
            d0, d1, d2, d3 = z0[j] - x0, z1[j] - x1, z2[j] - x2, z3[j] - x3
            out[j] = (out[j] if k else zero) + d0 * d0 + d1 * d1 + d2 * d2 + d3 * d3
    for k in range(grouped, len(x)):
        z0, x0 = columns[k, first:], x[k]
        for j in range(n):
            d0 = z0[j] - x0
            out[j] = (out[j] if k else zero) + (d0 * d0 if squared else abs(d0))
    for j in range(n):
        out[j] = half_power(out[j])


@compiled
def _fill(A: Array, columns: Array, squared: bool, out: Array) -> None:
    for i in range(len(A)):
        for first in range(0, columns.shape[1], 2 * _STRIP):
            _strip(A[i], columns, first, squared, out[i, first : first + 2 * _STRIP])


@compiled
def _accumulate(
    A: Array, weights: Array, columns: Array, squared: bool, out: Array, start: int, stop: int
) -> None:
    buffer, rows = np.empty((4, _STRIP), A.dtype), np.arange(4)
    for first in range(start, stop, _STRIP):
        width = min(_STRIP, stop - first)
        for i in range(0, len(A), 4):
            count = min(4, len(A) - i)
            for k in range(count):
                _strip(A[i + k], columns, first, squared, buffer[k, :width])
            for k in range(len(out)):
                add_rows(buffer, rows[:count], weights[k, i:], out[k, first : first + width])


@compiled
def _dots_to_rbf(dots: Array, row_norms: Array, column_norms: Array, first: int) -> None:
    zero = dots.dtype.type(0)
    for i in range(len(dots)):
        row, norm, others = dots[i, first:], row_norms[i], column_norms[first:]
        noise = dots.dtype.type(2e-14) * norm
        for j in range(len(row)):
            distance = norm + others[j] - (row[j] + row[j])
            row[j] = half_power(distance if distance > noise else zero)


@compiled
def _mirror(square: Array, start: int, stop: int) -> None:
    """Copy rows start to stop, from column `stop` on, into the columns that mirror them."""
    for j in range(stop, len(square)):
        target = square[j, start:stop]
        for i in range(len(target)):
            target[i] = square[np.uint64(start + i), np.uint64(j)]


@compiled
def add_rows(matrix: Array, rows: Array, weights: Array, out: Array) -> None:
    """out += weights @ matrix[rows], summed in float64."""
    grouped = len(rows) - len(rows) % 4
    for k in range(0, grouped, 4):
        q0, q1 = matrix[rows[k]], matrix[rows[k + 1]]
        q2, q3 = matrix[rows[k + 2]], matrix[rows[k + 3]]
        w0, w1, w2, w3 = weights[k], weights[k + 1], weights[k + 2], weights[k + 3]
        for j in range(len(out)):
            out[j] += w0 * q0[j] + w1 * q1[j] + w2 * q2[j] + w3 * q3[j]
    for k in range(grouped, len(rows)):
        q0, w0 = matrix[rows[k]], weights[k]
        for j in range(len(out)):
            out[j] += w0 * q0[j]


def is_direct(kernel: Kernel, points: Points) -> bool:
    """Whether rows come from the compiled loop, about as cheaply as from memory."""
    if is_sparse(points):
        return False
    return kernel.name == "laplacian" or (kernel.name == "rbf" and points.shape[1] <= FEW_FEATURES)


class Tiles:
    """K(·, points) in `dtype`. Both sides are points that went through `place`."""

    def __init__(self, kernel: Kernel, points: Points, dtype: Any, threads: int) -> None:
        self.dtype, self.threads, self.size = dtype, threads, points.shape[0]
        self.points, self.squared = points, kernel.name == "rbf"
        self.direct = is_direct(kernel, points)
        self.plain = None if _is_rescaled(kernel, points) else KernelColumns(kernel, points)
        if self.direct:
            self.columns = np.ascontiguousarray(points.T)
        elif self.plain is None:
            self.norms = squared_norms(points)

    def fill(self, A: Points, out: Array) -> None:
        """out[:] = K(A, points)."""
        if self.plain is None:
            in_parts(lambda i, j: self._fill(A[i:j], out[i:j]), len(A), self._cost, self.threads)
            return
        step = max(32, _TILE_ENTRIES // self.size)
        with np.errstate(over="ignore"):
            for i in range(0, A.shape[0], step):
                out[i : i + step] = self.plain.rows(A[i : i + step])

    def fill_own(self, out: Array) -> None:
        """out[:] = K(points[:len(out)], points), by symmetry where an entry is costly."""
        count = len(out)
        if self.direct or self.plain is not None:
            return self.fill(self.points[:count], out)
        strips = iter(range(0, count, _TILE_ROWS))

        def take_strips(*_: int) -> None:
            for i in strips:
                stop = min(i + _TILE_ROWS, count)
                self._fill(self.points[i:stop], out[i:stop], i)
                _mirror(out, i, stop)

        in_parts(take_strips, count, self._cost, self.threads)

    def accumulate(self, A: Points, weights: Array, out: Array) -> None:
        """out += weights.T @ K(A, points), without storing K. `out` is float64, (k, points)."""
        weights = np.ascontiguousarray(weights.T)
        if self.direct:
            arguments = (A, weights, self.columns, self.squared, out)
            in_parts(lambda i, j: _accumulate(*arguments, i, j), self.size, len(A), self.threads)
            return
        count = A.shape[0]
        buffer = np.empty((min(count, _TILE_ROWS), self.size), self.dtype)
        for i in range(0, count, _TILE_ROWS):
            tile = buffer[: min(_TILE_ROWS, count - i)]
            self.fill(A[i : i + _TILE_ROWS], tile)
            for total, row in zip(out, weights, strict=True):
                add_rows(tile, np.arange(len(tile)), row[i:], total)

    @property
    def _cost(self) -> int:
        """Roughly the nanoseconds that one row takes."""
        return self.size * (1 + self.points.shape[1] // 32)

    def _fill(self, A: Array, out: Array, first: int = 0) -> None:
        if self.direct:
            _fill(A, self.columns, self.squared, out)
        else:
            np.matmul(A, self.points[first:].T, out=out[:, first:])
            _dots_to_rbf(out, squared_norms(A), self.norms, first)


def _is_rescaled(kernel: Kernel, points: Points) -> bool:
    return kernel.name in ("rbf", "laplacian") and not is_sparse(points)


def place(kernel: Kernel, points: Points, centre: Array | None, dtype: Any) -> Points:
    """Points as `Tiles` takes them: dense distance kernels become 2^−distance in `dtype`."""
    if not _is_rescaled(kernel, points):
        return points
    scale = kernel.gamma / math.log(2)
    scale = math.sqrt(scale) if kernel.name == "rbf" else scale
    placed = np.empty(points.shape, dtype)
    return np.multiply(points - centre, scale, out=placed, casting="same_kind")


def expand(kernel: Kernel, vectors: Points, weights: Array, X: Points) -> Array:
    """K(X, vectors) @ weights in float64, on every usable core."""
    centre = None if is_sparse(vectors) else vectors.mean(axis=0)
    placed = place(kernel, vectors, centre, np.float64)
    weights = np.array(weights, np.float64, order="F")
    outputs = np.empty((X.shape[0], weights.shape[1]))

    def expand_rows(start: int, stop: int) -> None:
        for i in range(start, stop, 2 * _STRIP):
            rows = X[i : min(i + 2 * _STRIP, stop)]
            rows = type(vectors)(rows) if centre is None else dense(rows)
            totals = np.zeros((weights.shape[1], rows.shape[0]))
            tiles = Tiles(kernel, place(kernel, rows, centre, np.float64), np.float64, 1)
            tiles.accumulate(placed, weights, totals)
            outputs[i : i + rows.shape[0]] = totals.T

    with own_threads() as threads:
        in_parts(expand_rows, X.shape[0], len(weights) * (2 + X.shape[1] // 8), threads)
    return outputs
