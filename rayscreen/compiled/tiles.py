"""Kernel rows at speed, for any kernel, in tiles that stay in the cache and on several threads."""

import math
from typing import Any, NamedTuple

import numpy as np

from rayscreen.compiled import panels
from rayscreen.compiled.jit import compiled
from rayscreen.compiled.lanes import lane_count
from rayscreen.deploy.kernel import (
    Array,
    Kernel,
    KernelColumns,
    Points,
    common_centre,
    dense,
    is_sparse,
)
from rayscreen.system.threads import in_parts, own_threads, threads_for

_TILE_ROWS = 256
_TILE_ENTRIES = 1 << 18
_PREDICTED_ROWS = 1024


class Precision(NamedTuple):
    """How a kernel's entries are computed. `reach` and `run` are those of `panels`."""

    dtype: Any
    reach: float
    run: int


DOUBLE = Precision(np.float64, 64.0, 8)
SINGLE = Precision(np.float32, 0.0, 1)
# Up to twice as fast as SINGLE, with two to ten times its rounding error.
QUICK = Precision(np.float32, 16.0, 8)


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


@compiled
def gather(matrix: Array, rows: Array, columns: Array, out: Array) -> None:
    for i in range(len(rows)):
        source, target = matrix[rows[i]], out[i]
        for j in range(len(columns)):
            target[j] = source[np.uint64(columns[j])]


def is_compiled(kernel: Kernel, points: Points) -> bool:
    """Whether entries come from the compiled loops, and not from NumPy."""
    return kernel.type.compiled and not is_sparse(points)


def entry_cost(kernel: Kernel, points: Points, precision: Precision) -> float:
    """Roughly the nanoseconds that an entry takes. Fetching one from memory takes a quarter."""
    if not is_compiled(kernel, points):
        return math.inf
    by_dots = precision.reach and kernel.type.squared
    single = 0.3 + points.shape[1] * (0.022 if by_dots else 0.044)
    return single if precision.dtype == np.float32 else 2.4 * single


class Tiles:
    """K(·, points). Both sides are points that went through `place`."""

    def __init__(self, kernel: Kernel, points: Points, precision: Precision, threads: int) -> None:
        self.precision, self.threads, self.size = precision, threads, points.shape[0]
        self.points = points
        self.plain = None if is_compiled(kernel, points) else KernelColumns(kernel, points)
        if self.plain is None:
            squared = kernel.type.squared
            factor = _factor(kernel) if precision.dtype == np.float64 else 1.0
            self._metric = panels.Metric(squared, precision.reach if squared else 0.0, factor)
            self._panels = panels.pack(points, lane_count(precision.dtype))
            self._row_cost = self.size * entry_cost(kernel, points, precision)

    def fill(self, A: Points, out: Array) -> None:
        """out[:] = K(A, points)."""
        if self.plain is None:
            in_parts(
                lambda i, j: self._fill(A[i:j], out[i:j]), len(A), self._row_cost, self.threads
            )
            return
        step = max(32, _TILE_ENTRIES // self.size)
        with np.errstate(over="ignore"):
            for i in range(0, A.shape[0], step):
                out[i : i + step] = self.plain.rows(A[i : i + step])

    def fill_own(self, out: Array) -> None:
        """out[:] = K(points[:len(out)], points), by symmetry where an entry is costly."""
        count = len(out)
        if self.plain is not None or self._row_cost < 1.5 * self.size:
            return self.fill(self.points[:count], out)
        strips = iter(range(0, count, _TILE_ROWS))

        def take_strips(*_: int) -> None:
            for i in strips:
                stop = min(i + _TILE_ROWS, count)
                self._fill(self.points[i:stop], out[i:stop], i)
                _mirror(out, i, stop)

        in_parts(take_strips, count, self._row_cost, self.threads)

    def accumulate(self, A: Points, weights: Array, out: Array) -> None:
        """out += weights.T @ K(A, points), without storing K. `out` is float64, (k, points)."""
        if self.plain is None and len(out) == 1:
            return self._accumulate(A, weights[:, 0], out[0], 0)
        count, weights = A.shape[0], np.ascontiguousarray(weights.T)
        buffer = np.empty((min(count, _TILE_ROWS), self.size), self.precision.dtype)
        for i in range(0, count, _TILE_ROWS):
            tile = buffer[: min(_TILE_ROWS, count - i)]
            self.fill(A[i : i + _TILE_ROWS], tile)
            for total, row in zip(out, weights, strict=True):
                add_rows(tile, np.arange(len(tile)), row[i:], total)

    def accumulate_own(self, weights: Array, out: Array) -> None:
        """out += weights @ K(points[:len(weights)], points), by symmetry. Compiled kernels only."""
        if self.precision == SINGLE:  # the long sums along a row would spoil its accuracy
            return self._accumulate(self.points[: len(weights)], weights, out, 0)
        width = self._panels.shape[2]
        mirrored = -(-len(weights) // width)
        self._accumulate(self.points[: mirrored * width], weights, out, mirrored)

    def _accumulate(self, A: Array, weights: Array, out: Array, mirrored: int) -> None:
        rows, run = panels.pack(A, panels.GROUP), self.precision.run
        padded = np.zeros(len(A) + self._panels.shape[2], A.dtype)
        padded[: len(weights)] = weights
        threads = threads_for(len(rows), panels.GROUP * self._row_cost, self.threads)
        totals = [out, *(np.zeros(len(out)) for _ in range(threads - 1))]

        def take_share(index: int, _: int) -> None:
            arguments = rows, padded, self._panels, self._metric
            panels.accumulate(*arguments, totals[index], mirrored, run, (index, threads))

        in_parts(take_share, threads, math.inf, threads)
        for other in totals[1:]:
            out += other

    def _fill(self, A: Array, out: Array, first: int = 0) -> None:
        rows = panels.pack(A, panels.GROUP)
        panels.fill(rows, self._panels, self._metric, out, first // self._panels.shape[2])


def _factor(kernel: Kernel) -> float:
    """What turns a compiled kernel into 2^−(factor × distance)."""
    return (2 if kernel.type.squared else 1) * kernel.gamma / math.log(2)


def origin(kernel: Kernel, points: Points) -> Array | None:
    """The centre for `place` in float64. None where moving the points would only round them."""
    return common_centre(kernel, points) if kernel.type.squared and not is_sparse(points) else None


def place(kernel: Kernel, points: Points, centre: Array | None, dtype: Any) -> Points:
    """Points as `Tiles` takes them.

    In float32 they are scaled here, which brings them into its range. In float64 their distances
    are scaled instead, so that neighbours far from the origin keep every digit of their difference.
    """
    if not is_compiled(kernel, points):
        return points
    centred = np.subtract(points, 0.0 if centre is None else centre, dtype=np.float64, order="C")
    if dtype == np.float64:
        return centred
    scale = math.sqrt(_factor(kernel)) if kernel.type.squared else _factor(kernel)
    with np.errstate(over="ignore"):  # an infinitely far point is as good as a very far one
        return np.multiply(centred, scale, out=np.empty(points.shape, dtype), casting="same_kind")


def expand(kernel: Kernel, vectors: Points, weights: Array, X: Points) -> Array:
    """K(X, vectors) @ weights in float64, on every usable core."""
    centre = origin(kernel, vectors)
    placed = place(kernel, vectors, centre, np.float64)
    weights = np.array(weights, np.float64, order="F")
    outputs = np.empty((X.shape[0], weights.shape[1]))

    def expand_rows(start: int, stop: int) -> None:
        for i in range(start, stop, _PREDICTED_ROWS):
            rows = X[i : min(i + _PREDICTED_ROWS, stop)]
            rows = type(vectors)(rows) if is_sparse(vectors) else dense(rows)
            totals = np.zeros((weights.shape[1], rows.shape[0]))
            tiles = Tiles(kernel, place(kernel, rows, centre, np.float64), DOUBLE, 1)
            tiles.accumulate(placed, weights, totals)
            outputs[i : i + rows.shape[0]] = totals.T

    with own_threads() as threads:
        in_parts(expand_rows, X.shape[0], len(weights) * (1 + X.shape[1] / 20), threads)
    return outputs
