"""Q as a matrix: stored if that pays, else computed from a kernel as it is needed."""

import math
from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from rayscreen.compiled.jit import brief
from rayscreen.compiled.lanes import LINE_BYTES, lane_count
from rayscreen.compiled.stored import add_rows, gather
from rayscreen.compiled.tiles import QUICK, Precision, Tiles, entry_cost, is_compiled, origin, place
from rayscreen.deploy.kernel import Kernel, Points, is_sparse, squared_norms
from rayscreen.errors import RayscreenError
from rayscreen.qp import thresholds as tuned
from rayscreen.qp.cholesky import storage_shape
from rayscreen.qp.problem import Array, Entries, Method, Problem
from rayscreen.qp.smo import MAX_BLOCK, PADDING
from rayscreen.qp.working_set import BlockMethod
from rayscreen.system.lazy import cached_property
from rayscreen.system.threads import in_parts

DEFAULT_BUDGET = 1 << 30


class Buffers:
    """One thread's scratch space. `budget` is the most bytes to spend on stored kernel entries."""

    def __init__(self, budget: int = DEFAULT_BUDGET) -> None:
        self.budget = budget
        self._held: dict[str, Array] = {}
        self._last: dict[str, Array] = {}
        self._touched: dict[str, int] = {}

    def take(self, name: str, shape: tuple[int, ...], dtype: Any) -> Array:
        """An uninitialised array that stays valid until `name` is taken again."""
        last = self._last.get(name)
        if last is not None and last.shape == shape and last.dtype == dtype:
            return last
        size = math.prod(shape) * np.dtype(dtype).itemsize
        held = self._held.get(name)
        if held is None or len(held) < size:
            # Pages that are never touched cost nothing, so leave room to grow.
            held = np.empty(size + min(15 * size, 256 << 20) + LINE_BYTES, np.uint8)
            # From a cache line's start, so that no load of lanes straddles two.
            held = self._held[name] = held[-held.ctypes.data % LINE_BYTES :]
        self._touched[name] = max(size, self._touched.get(name, 0))
        last = self._last[name] = np.ndarray(shape, dtype, held)
        return last

    def trim(self, name: str, nbytes: int) -> None:
        """Let go of that memory if more than `nbytes` of it has been used."""
        if self._touched.get(name, 0) > nbytes:
            del self._held[name], self._last[name], self._touched[name]


ROUNDING_UNIT = {np.dtype(kind): float(np.finfo(kind).eps) for kind in (np.float32, np.float64)}


@brief
def changes(
    a: Array, last: Array, product: Array, summed: Array, harmless: float
) -> tuple[Array, Array]:
    """The (rows, weights) that take `product` = Q·last to Qa; both are updated for it.

    It starts from `last`, from `last` rescaled as after a step along a C path, or from zero. The
    rounding error of `product` grows with summed[0], the squares of all weights that went into it,
    and is of no concern while their root is below `harmless`.
    """
    n, largest, previous, squares = len(a), 0.0, 0.0, 0.0
    for i in range(n):
        largest, previous = max(largest, abs(a[i])), max(previous, abs(last[i]))
        squares += a[i] ** 2
    best, least, total = 0.0, np.inf, squares
    for scale in (1.0, largest / previous if previous > 0 else 0.0, 0.0):
        count, error = 0, scale**2 * summed[0]
        for i in range(n):
            count += abs(a[i] - scale * last[i]) > 1e-15 * abs(a[i])
            error += (a[i] - scale * last[i]) ** 2
        # Going on from `last` keeps the rounding that an inner solver has just worked against.
        if count < tuned.FEWER_ROWS * least and error <= tuned.MOST_SUMMED * squares + harmless**2:
            best, least, total = scale, count, error
    rows, weights, count = np.empty(n, np.int64), np.empty(n), 0
    for i in range(n):
        rows[count], weights[count] = i, a[i] - best * last[i]
        count += abs(weights[count]) > 1e-15 * abs(a[i])
        last[i] = a[i]
    for j in range(len(product)):
        product[j] = best * product[j] if best else 0.0
    summed[0] = total
    return rows[:count], weights[:count]


class MatrixGram(ABC):
    """A Gram for the working-set solver. It remembers its last product, so serves one thread."""

    polish_steps = tuned.POLISH_SMO_STEPS
    drops_poor_starts = True

    def __init__(self, diagonal: Array, columns: int, dtype: Any, buffers: Buffers | None) -> None:
        total = float(np.add.reduce(diagonal))
        if not math.isfinite(total):
            raise RayscreenError(
                "the kernel's values are not finite: scale the features, or lower gamma or degree"
            )
        size = self.size = len(diagonal)
        self.diagonal, self.typical = diagonal, total / size
        self.dtype, self.buffers = np.dtype(dtype), buffers or Buffers()
        self.roundoff = ROUNDING_UNIT[self.dtype]
        self.noise = self.roundoff * self.typical
        self._last, self._product, self._summed = np.zeros(size), np.zeros(columns), np.zeros(1)
        self.columns = columns
        self._tol = 0.0  # of the solve that it serves
        self.at_hand = np.empty(0, np.int64)  # rows whose `working_block` costs nothing

    @property
    def block_bytes(self) -> int:
        """What a working block may take. Its factor takes half as much again."""
        return self.buffers.budget // 3

    def scratch(self, name: str, shape: tuple[int, ...]) -> Array:
        return self.buffers.take(name, shape, self.dtype)

    def method(self, tol: float) -> Method:
        self._tol = tol
        return BlockMethod(self)

    def subsample(self) -> "tuple[Array, MatrixGram] | None":
        return None

    def outputs(self, problem: Problem, a: Array, tol: float) -> tuple[Array, None]:
        return self.times(a), None

    def entries(self, tol: float) -> Entries | None:
        return None

    def room(self, rows: int, factorises: bool = True, matrix: Array | None = None) -> Entries:
        side = min(rows, tuned.LARGEST_COPY)
        scratch = self.scratch("set", (side, side + PADDING))
        lines = self.scratch("factor", storage_shape(rows * factorises, self.dtype))
        traits = self.diagonal, self.typical or 1.0, float(self.roundoff), self.noise
        memory = self._last, self._product, self._summed, scratch, lines
        return Entries(scratch[:0] if matrix is None else matrix, *traits, *memory)

    def times(self, a: Array) -> Array:
        """Qa, from the rows where `a` differs from the last call's."""
        return self.all_outputs(a)[: self.size].copy()

    def all_outputs(self, a: Array) -> Array:
        """Qa followed by the held-out columns' sums; valid until the next call."""
        harmless = self._tol / (self.roundoff * (self.typical or 1.0))
        rows, weights = changes(a, self._last, self._product, self._summed, harmless)
        if len(rows):
            try:
                self._add(rows, weights, self._product)
            except BaseException:
                self._last[:], self._product[:] = 0, 0
                raise
        return self._product[: self.columns]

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
        out = self.scratch("block", (len(rows), len(rows) + -len(rows) % lane_count(self.dtype)))
        self._fill_block(rows, out)
        return out

    @abstractmethod
    def _add(self, rows: Array, weights: Array, out: Array) -> None:
        """out += weights @ Q[rows]."""

    @abstractmethod
    def _fill_block(self, rows: Array, out: Array) -> None:
        """out[:, : len(rows)] = Q[rows][:, rows]."""


class StoredGram(MatrixGram):
    """A symmetric matrix in float32 or float64, followed by any held-out columns."""

    def __init__(self, matrix: Array, buffers: Buffers | None = None, padding: int = 0) -> None:
        """`padding` counts last columns that mean nothing."""
        diagonal = matrix.diagonal().astype(np.float64)
        super().__init__(diagonal, matrix.shape[1], matrix.dtype, buffers)
        self.matrix = matrix if matrix.flags.carray else matrix.copy()
        self.at_hand, self.columns = np.arange(self.size), matrix.shape[1] - padding

    def entries(self, tol: float) -> Entries | None:
        self._tol = tol
        return self.room(self.size, matrix=self.matrix) if self.size <= MAX_BLOCK else None

    def working_block(self, rows: Array) -> Array:
        return self.matrix if rows is self.at_hand else super().working_block(rows)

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

    def nbytes(self, precision: Precision) -> int:
        """Of a whole kernel matrix."""
        return self.size * self.points.shape[0] * np.dtype(precision.dtype).itemsize

    def origin(self, kernel: Kernel, dtype: Any) -> Array | None:
        """The centre for `place`. `single_precision_loss` accounts for that of float32."""
        return origin(kernel, self.points[: self.size]) if dtype == np.float64 else self.centre

    def diagonal(self, kernel: Kernel) -> Array:
        if kernel.type.unit_diagonal:
            return np.ones(self.size)
        if kernel.name == "precomputed":
            return self.points.diagonal().copy()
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
        kind = kernel.type
        if not kind.compiled:
            return 1.0
        if not kind.squared:
            return max(1.0, kernel.gamma * math.sqrt(self.spread) / 4)
        return max(1.0, math.sqrt(kernel.gamma * self.spread) / 4, self.points.shape[1] ** 0.5 / 6)

    def roundoff(self, kernel: Kernel, precision: Precision) -> float:
        loss = self.single_precision_loss(kernel) * (4 if precision == QUICK else 1)
        return ROUNDING_UNIT[np.dtype(precision.dtype)] * loss


class KernelGram(MatrixGram):
    """K(training, training), with the held-out points as extra columns.

    Rows are computed when needed. Costly ones are kept while `buffers` has room for them.
    """

    def __init__(
        self,
        kernel: Kernel,
        sample: Sample,
        precision: Precision,
        buffers: Buffers,
        threads: int = 1,
    ) -> None:
        size, columns = sample.size, sample.points.shape[0]
        super().__init__(sample.diagonal(kernel), columns, precision.dtype, buffers)
        self.kernel, self.sample, self.precision, self.threads = kernel, sample, precision, threads
        self.roundoff = sample.roundoff(kernel, precision)
        self.points = place(kernel, sample.points, sample.origin(kernel, self.dtype), self.dtype)
        capacity = min(size, buffers.budget // (columns * self.dtype.itemsize))
        # Keeping a small share of compiled rows gains less than larger working sets do.
        if _is_cheap(kernel, sample, precision) or (
            is_compiled(kernel, self.points) and capacity < tuned.LEAST_STORED * size
        ):
            capacity = 0
        shape = capacity, columns
        self._stored = take_rows(buffers, shape, self.dtype) if capacity else np.empty(shape)
        self._slots, self._used = np.full(size, -1), 0
        self._block = np.empty((0, 0), self.dtype)

    def subsample(self) -> tuple[Array, MatrixGram] | None:
        if self._used or len(self.at_hand):  # the subsample's matrix would overwrite these
            return None
        random = np.random.default_rng(0)
        rows = np.sort(random.choice(self.size, self.size // tuned.SUBSAMPLE, replace=False))
        sample = Sample(self.sample.points[rows], len(rows))
        return rows, kernel_gram(self.kernel, sample, self.precision, self.buffers, self.threads)

    @property
    def block_bytes(self) -> int:
        return super().block_bytes if len(self._stored) else self.buffers.budget

    def working_block(self, rows: Array) -> Array:
        if rows is not self.at_hand:
            # The last block is about to be overwritten or freed, and filling may be interrupted.
            self.at_hand, self._block = rows[:0], np.empty((0, 0))
            if not len(self._stored):
                self.buffers.trim("rows", tuned.SMALL_MATRIX_BYTES)
            self._block = super().working_block(rows)
            self.at_hand = rows
        return self._block

    @cached_property
    def _whole(self) -> Tiles:
        return self._tiles(self.points)

    def _tiles(self, points: Points) -> Tiles:
        return Tiles(self.kernel, points, self.precision, self.threads)

    def _store(self, rows: Array) -> Array:
        """Compute and keep those of `rows` that fit; return each row's slot, or −1."""
        room = len(self._stored) - self._used
        slots = self._slots[rows]
        if room and len(missing := rows[slots < 0][:room]):
            end = self._used + len(missing)
            self._whole.fill(self.points[missing], self._stored[self._used : end])
            self._slots[missing], self._used = np.arange(self._used, end), end
            slots = self._slots[rows]
        return slots

    def _add(self, rows: Array, weights: Array, out: Array) -> None:
        if len(self._stored):
            slots = self._store(rows)
            kept = slots >= 0
            add_rows(self._stored, slots[kept], weights[kept], out)
            rows, weights = rows[~kept], weights[~kept]
        if not len(rows):
            return
        if not is_compiled(self.kernel, self.points) or len(rows) < tuned.FEW_ROWS:
            self._whole.accumulate(self.points[rows], weights[:, None], out[None])
            return
        places = np.full(len(out), -1)
        places[self.at_hand] = np.arange(len(self.at_hand))
        if places[rows].min() >= 0:
            self._add_from_block(rows, weights, places, out)
        else:
            self._add_by_symmetry(rows, weights, out)

    def _add_from_block(self, rows: Array, weights: Array, places: Array, out: Array) -> None:
        """Besides saving work, the block's own entries round as they did in the inner solver."""
        inside, others = np.zeros(len(self.at_hand)), (places < 0).nonzero()[0]
        add_rows(self._block, places[rows], weights, inside)
        out[self.at_hand] += inside
        outside = np.zeros((1, len(others)))
        tiles = self._tiles(self.points.take(others, axis=0))
        tiles.accumulate(self.points.take(rows, axis=0), weights[:, None], outside)
        out[others] += outside[0]

    def _add_by_symmetry(self, rows: Array, weights: Array, out: Array) -> None:
        others = np.ones(len(out), np.bool_)
        others[rows] = False
        order, sums = np.concatenate([rows, others.nonzero()[0]]), np.zeros(len(out))
        self._tiles(self.points.take(order, axis=0)).accumulate_own(weights, sums)
        out[order] += sums

    def _fill_block(self, rows: Array, out: Array) -> None:
        if len(self._stored) and (slots := self._store(rows)).min() >= 0:
            in_parts(
                lambda i, j: gather(self._stored, slots[i:j], rows, out[i:j]),
                len(rows),
                len(rows),
                self.threads,
            )
        else:
            self._tiles(self.points[rows]).fill_own(out)


def take_rows(buffers: Buffers, shape: tuple[int, int], dtype: Any) -> Array:
    """Rows share the budget with smaller blocks than an earlier matrix may have had."""
    buffers.trim("block", buffers.budget // 3)
    buffers.trim("factor", buffers.budget // 5)
    return buffers.take("rows", shape, dtype)


def _is_cheap(kernel: Kernel, sample: Sample, precision: Precision) -> bool:
    cost = entry_cost(kernel, sample.points, precision)
    return cost < tuned.CHEAP_ENTRY * np.dtype(precision.dtype).itemsize


def kernel_gram(
    kernel: Kernel,
    sample: Sample,
    precision: Precision,
    buffers: Buffers,
    threads: int = 1,
    worth: float = 0.0,
) -> MatrixGram:
    """The kernel matrix of `sample`, kept in the way that suits its size.

    `worth` is how many bytes its expected use makes worth storing, however cheap the entries.
    """
    # Nearly every row of a costly kernel gets used, and symmetry halves the cost of them all.
    nbytes = sample.nbytes(precision)
    is_stored = nbytes <= tuned.SMALL_MATRIX_BYTES or kernel.name == "precomputed"
    pays = not is_stored and (nbytes <= worth or not _is_cheap(kernel, sample, precision))
    if is_stored or (pays and nbytes <= buffers.budget):
        return stored_gram(kernel, sample, precision, buffers, threads)
    return KernelGram(kernel, sample, precision, buffers, threads)


def stored_gram(
    kernel: Kernel, sample: Sample, precision: Precision, buffers: Buffers, threads: int
) -> StoredGram:
    size, dtype = sample.size, precision.dtype
    columns = sample.points.shape[0]
    # Whole lanes, so that every row starts a cache line.
    padding = -columns % lane_count(dtype) if is_compiled(kernel, sample.points) else 0
    matrix = take_rows(buffers, (size, columns + padding), dtype)
    if kernel.name == "precomputed":
        matrix[:, :size], matrix[:, size:] = sample.points[:size], sample.points[size:].T
        return StoredGram(matrix, buffers)
    points = place(kernel, sample.points, sample.origin(kernel, dtype), dtype)
    Tiles(kernel, points, precision, threads).fill_own(matrix)
    gram = StoredGram(matrix, buffers, padding)
    gram.roundoff = sample.roundoff(kernel, precision)
    return gram
