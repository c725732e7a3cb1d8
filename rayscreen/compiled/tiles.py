"""Kernel entries and their weighted sums, a tile at a time.

A compiled kernel is a function of the distance t = ½‖x − z‖² or ‖x − z‖₁ between packed points:
2⁻ᵗ, or for a Matérn kernel 2^−√t, with ν = 3/2 times 1 + √t ln 2. A tile is a group of four rows
against a panel of columns, one for each lane, and its sums stay in registers.
Other kernels' entries come from NumPy.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from rayscreen.compiled.jit import brief, compiled, leaf, part
from rayscreen.compiled.lanes import (
    LINE_BYTES,
    SQUARE,
    add_to,
    any_below,
    barrier,
    capped,
    half_power,
    lane_count,
    load,
    put,
    reflect,
    root,
    store,
    total,
    zeros,
)
from rayscreen.compiled.stored import add_rows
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

_GROUP = 4  # rows of a tile
_STRIP = 32  # panels, which stay in the cache while the rows pass
_BAND = 64  # rows whose strip is still in the cache when it is mirrored
_TILE_ROWS = 256
_TILE_ENTRIES = 1 << 18
_PREDICTED_ROWS = 1024
_LONGEST_CALL = 50e6  # nanoseconds, during which Ctrl-C must wait
_FEW_FEATURES = 6  # up to here, differences cost less than guarding a cusp from dot products
_LN2 = math.log(2)


class Precision(NamedTuple):
    """How entries are computed: see `_Metric` for `reach`, and `accumulate_tiles` for `run`."""

    dtype: Any
    reach: float
    run: int


DOUBLE = Precision(np.float64, 64.0, 8)
SINGLE = Precision(np.float32, 0.0, 1)
# Up to twice as fast as SINGLE, with two to ten times its rounding error.
QUICK = Precision(np.float32, 16.0, 8)


def is_compiled(kernel: Kernel, points: Points) -> bool:
    """Whether entries come from the compiled loops, and not from NumPy."""
    return kernel.type.compiled and not is_sparse(points)


def entry_cost(kernel: Kernel, points: Points, precision: Precision) -> float:
    """Roughly the nanoseconds that an entry takes. Fetching one from memory takes a quarter."""
    if not is_compiled(kernel, points):
        return math.inf
    by_dots = _reach(kernel, points, precision) > 0
    single = (0.4 if kernel.type.nu else 0.3) + points.shape[1] * (0.022 if by_dots else 0.044)
    return single if precision.dtype == np.float32 else 2.4 * single


class Tiles:
    """K(·, points). Both sides are points that went through `place`."""

    def __init__(self, kernel: Kernel, points: Points, precision: Precision, threads: int) -> None:
        self.precision, self.threads, self.size = precision, threads, points.shape[0]
        self.points = points
        self.plain = None if is_compiled(kernel, points) else KernelColumns(kernel, points)
        if self.plain is None:
            kind, reach = kernel.type, _reach(kernel, points, precision)
            factor = _factor(kernel) if precision.dtype == np.float64 else 1.0
            self._metric = _Metric(kind.squared, reach, factor, kind.nu or 0.0, False)
            self._panels = _pack(points, lane_count(precision.dtype))
            self._row_cost = self.size * entry_cost(kernel, points, precision)

    def fill(self, A: Points, out: Array) -> None:
        """out[:] = K(A, points). Further columns, up to whole lanes, are padding."""
        if self.plain is None:
            in_parts(
                lambda i, j: self._fill(A[i:j], out[i:j]), len(A), self._row_cost, self.threads
            )
            return
        step = max(32, _TILE_ENTRIES // self.size)
        with np.errstate(over="ignore"):
            for i in range(0, A.shape[0], step):
                out[i : i + step, : self.size] = self.plain.rows(A[i : i + step])

    def fill_own(self, out: Array) -> None:
        """out[:] = K(points[:len(out)], points), by symmetry."""
        count = len(out)
        if self.plain is not None:
            return self.fill(self.points[:count], out)
        rows, cost = _pack(self.points[:count], _GROUP), count * self._row_cost
        if cost < _LONGEST_CALL and self.threads == 1:
            return fill_tiles(rows, self._panels, self._metric, out, True, (0, 1))
        shares = threads_for(count, self._row_cost, self.threads) * (1 + int(cost / _LONGEST_CALL))
        waiting = iter(range(shares))

        def take_shares(*_: int) -> None:
            for share in waiting:
                fill_tiles(rows, self._panels, self._metric, out, True, (share, shares))

        in_parts(take_shares, count, self._row_cost, self.threads)

    def fill_distances(self, out: Array) -> None:
        """As `fill_own`, but with t, or √t for a Matérn kernel, which `fill_entries` takes."""
        rows, metric = _pack(self.points[: len(out)], _GROUP), self._metric._replace(bare=True)
        fill_tiles(rows, self._panels, metric, out, True, (0, 1))

    def accumulate(self, A: Points, weights: Array, out: Array) -> None:
        """out += weights.T @ K(A, points), without storing K. `out` is float64, (k, points)."""
        if self.plain is None and len(out) == 1:
            return self._accumulate(A, weights[:, 0], out[0], 0)
        count, weights = A.shape[0], np.ascontiguousarray(weights.T)
        buffer = np.empty((min(count, _TILE_ROWS), self.size), self.precision.dtype)
        for i in range(0, count, _TILE_ROWS):
            tile = buffer[: min(_TILE_ROWS, count - i)]
            self.fill(A[i : i + _TILE_ROWS], tile)
            for sums, row in zip(out, weights, strict=True):
                add_rows(tile, np.arange(len(tile)), row[i:], sums)

    def accumulate_own(self, weights: Array, out: Array) -> None:
        """out += weights @ K(points[:len(weights)], points), by symmetry. Compiled kernels only."""
        if self.precision == SINGLE:  # the long sums along a row would spoil its accuracy
            return self._accumulate(self.points[: len(weights)], weights, out, 0)
        width = self._panels.shape[2]
        mirrored = -(-len(weights) // width)
        self._accumulate(self.points[: mirrored * width], weights, out, mirrored)

    def _accumulate(self, A: Array, weights: Array, out: Array, mirrored: int) -> None:
        rows, run = _pack(A, _GROUP), self.precision.run
        padded = np.zeros(len(A) + self._panels.shape[2], A.dtype)
        padded[: len(weights)] = weights
        threads = threads_for(len(rows), _GROUP * self._row_cost, self.threads)
        totals = [out, *(np.zeros(len(out)) for _ in range(threads - 1))]

        def take_share(index: int, _: int) -> None:
            arguments = rows, padded, self._panels, self._metric
            accumulate_tiles(*arguments, totals[index], mirrored, run, (index, threads))

        in_parts(take_share, threads, math.inf, threads)
        for other in totals[1:]:
            out += other

    def _fill(self, A: Array, out: Array) -> None:
        fill_tiles(_pack(A, _GROUP), self._panels, self._metric, out, False, (0, 1))


def _factor(kernel: Kernel) -> float:
    """What turns the distance of the points as given into t."""
    if kernel.type.nu:
        return 4 * kernel.type.nu * kernel.gamma / _LN2**2
    return (2 if kernel.type.squared else 1) * kernel.gamma / _LN2


def stretch(kernel: Kernel, gamma: float) -> float:
    """The factor that takes what `fill_distances` gave at `gamma` to this kernel's γ."""
    return math.sqrt(kernel.gamma / gamma) if kernel.type.nu else kernel.gamma / gamma


def _reach(kernel: Kernel, points: Points, precision: Precision) -> float:
    kind = kernel.type
    if not kind.squared or (kind.cusp and points.shape[1] <= _FEW_FEATURES):
        return 0.0
    # Matérn 3/2 is at most a third as steep in t as RBF.
    return precision.reach * (3 if kind.nu == 1.5 else 1)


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
    if dtype == np.float64:
        return np.subtract(points, 0.0 if centre is None else centre, dtype=dtype, order="C")
    if points.dtype != np.float64 or not points.flags.carray:
        points = np.array(points, np.float64, order="C")
    scale = math.sqrt(_factor(kernel)) if kernel.type.squared else _factor(kernel)
    return _scaled(points, np.zeros(points.shape[1]) if centre is None else centre, scale)


@brief
def _scaled(points: Array, centre: Array, scale: float) -> Array:
    """In float32. An infinitely far point is as good as a very far one."""
    out = np.empty(points.shape, np.float32)
    for i in range(len(points)):
        for k in range(len(centre)):
            out[i, k] = (points[i, k] - centre[k]) * scale
    return out


def expand(kernel: Kernel, vectors: Points, weights: Points, X: Points) -> Array:
    """K(X, vectors) @ weights in float64, on every usable core."""
    centre = origin(kernel, vectors)
    placed = place(kernel, vectors, centre, np.float64)
    if not is_sparse(weights):
        weights = np.array(weights, np.float64, order="F")
    outputs = np.empty((X.shape[0], weights.shape[1]))
    step = _BAND if is_sparse(weights) else _PREDICTED_ROWS

    def expand_rows(start: int, stop: int) -> None:
        for i in range(start, stop, step):
            rows = X[i : min(i + step, stop)]
            rows = type(vectors)(rows) if is_sparse(vectors) else dense(rows)
            tiles = Tiles(kernel, place(kernel, rows, centre, np.float64), DOUBLE, 1)
            if is_sparse(weights):
                entries = np.empty((weights.shape[0], tiles.size))
                tiles.fill(placed, entries)
                totals = weights.T @ entries
            else:
                totals = np.zeros((weights.shape[1], tiles.size))
                tiles.accumulate(placed, weights, totals)
            outputs[i : i + rows.shape[0]] = totals.T

    with own_threads() as threads:
        in_parts(expand_rows, X.shape[0], weights.shape[0] * (1 + X.shape[1] / 20), threads)
    return outputs


class _Metric(NamedTuple):
    """Rows within the distance `reach` of the origin get their distances from dot products.

    That takes half the time of summing squared differences, but cancels further out. Distances
    are multiplied by `factor`. `nu` is that of a Matérn kernel, or 0. `bare` asks for the
    distances in place of the entries.
    """

    squared: bool
    reach: float
    factor: float
    nu: float
    bare: bool


@brief
def _pack(points: Array, width: int) -> Array:
    """Shape (groups, features + 1, width): each group of points transposed, then their ½‖x‖²."""
    features = points.shape[1]
    out = np.zeros((-(-len(points) // width), features + 1, width), points.dtype)
    for group in range(len(out)):
        for lane in range(min(width, len(points) - group * width)):
            length = 0.0
            for k in range(features):
                value = points[np.uint64(group * width + lane), k]
                out[group, k, lane] = value
                length += np.float64(value) * value
            out[group, features, lane] = length / 2
    return out


@leaf
def _distances(
    rows: Array, group: int, panels: Array, first: int, stop: int, metric: _Metric, tiles: Array
) -> None:
    """A group's t, or √t, to panels[first:stop]. `tiles` has shape (_GROUP, _STRIP, lanes)."""
    last, factor = np.uint64(rows.shape[1] - 1), metric.factor
    n0, n1 = rows[group, last, 0], rows[group, last, 1]
    n2, n3 = rows[group, last, 2], rows[group, last, 3]
    # A loop for each way: in a shared one, the others' constants push the sums out of registers.
    if not metric.squared:
        for panel in range(first, stop):
            _keep(_by_absolutes(rows, group, panels, panel), factor, False, tiles, panel - first)
    elif not max(n0, n1, n2, n3) * factor < metric.reach:
        for panel in range(first, stop):
            sums = _by_squares(rows, group, panels, panel)
            _keep(sums, factor, metric.nu > 0, tiles, panel - first)
    elif metric.nu == 0:
        for panel in range(first, stop):
            _keep(_by_dots(rows, group, panels, panel), factor, False, tiles, panel - first)
    else:
        # At a cusp, dot products are off by about n/√t roundings. Keep that under half of `reach`.
        near = 4 * factor / metric.reach**2
        limits = near * n0 * n0, near * n1 * n1, near * n2 * n2, near * n3 * n3
        for panel in range(first, stop):
            sums = _by_dots(rows, group, panels, panel)
            if metric.nu == 0.5 and any_below(sums, limits):
                sums = _by_squares(rows, group, panels, panel)
            _keep(sums, factor, True, tiles, panel - first)


@leaf
def _by_dots(rows: Array, group: int, panels: Array, panel: int) -> Any:
    features = np.uint64(rows.shape[1] - 1)
    z = load(panels, (panel, features, 0))
    t0, t1 = z + rows[group, features, 0], z + rows[group, features, 1]
    t2, t3 = z + rows[group, features, 2], z + rows[group, features, 3]
    for k in range(features):
        z = load(panels, (panel, k, 0))
        t0, t1 = t0 - z * rows[group, k, 0], t1 - z * rows[group, k, 1]
        t2, t3 = t2 - z * rows[group, k, 2], t3 - z * rows[group, k, 3]
    return t0, t1, t2, t3


@leaf
def _by_squares(rows: Array, group: int, panels: Array, panel: int) -> Any:
    t0 = t1 = t2 = t3 = zeros(rows)
    for k in range(np.uint64(rows.shape[1] - 1)):
        z = load(panels, (panel, k, 0))
        d0, d1 = z - rows[group, k, 0], z - rows[group, k, 1]
        t0, t1 = t0 + d0 * d0, t1 + d1 * d1
        barrier()  # more differences at once overflow AVX2's registers
        d2, d3 = z - rows[group, k, 2], z - rows[group, k, 3]
        t2, t3 = t2 + d2 * d2, t3 + d3 * d3
    return t0 * 0.5, t1 * 0.5, t2 * 0.5, t3 * 0.5


@leaf
def _by_absolutes(rows: Array, group: int, panels: Array, panel: int) -> Any:
    t0 = t1 = t2 = t3 = zeros(rows)
    for k in range(np.uint64(rows.shape[1] - 1)):
        z = load(panels, (panel, k, 0))
        t0, t1 = t0 + abs(z - rows[group, k, 0]), t1 + abs(z - rows[group, k, 1])
        barrier()
        t2, t3 = t2 + abs(z - rows[group, k, 2]), t3 + abs(z - rows[group, k, 3])
    return t0, t1, t2, t3


@leaf
def _keep(sums: Any, factor: float, rooted: bool, tiles: Array, slot: int) -> None:
    t0, t1, t2, t3 = sums
    if factor != 1:
        t0, t1, t2, t3 = t0 * factor, t1 * factor, t2 * factor, t3 * factor
    if rooted:  # here, to overlap with the next panel's sums; dot products can round to below 0
        t0, t1, t2, t3 = root(abs(t0)), root(abs(t1)), root(abs(t2)), root(abs(t3))
    put(tiles, (0, slot, 0), t0)
    put(tiles, (1, slot, 0), t1)
    put(tiles, (2, slot, 0), t2)
    put(tiles, (3, slot, 0), t3)


@leaf
def _entries(exponent: Any, smooth: bool) -> Any:
    """The kernel at what `_distances` left. `smooth` means ν = 3/2."""
    exponent = capped(exponent)
    decay = half_power(exponent)
    return decay * (exponent * _LN2 + 1) if smooth else decay


@compiled
def fill_tiles(
    rows: Array, panels: Array, metric: _Metric, out: Array, mirrored: bool, share: tuple[int, int]
) -> None:
    """out[:] = K(rows, panels), for the share[0]-th of every share[1] bands of rows.

    If `mirrored`, the rows are the first columns, and a band also fills the entries that mirror it.
    """
    width = panels.shape[2]
    tiles = np.empty((_GROUP, _STRIP, width), rows.dtype)
    for top in range(share[0] * _BAND, len(out), share[1] * _BAND):
        bottom = min(top + _BAND, len(out))
        for first in range(top // width if mirrored else 0, len(panels), _STRIP):
            stop = min(first + _STRIP, len(panels))
            for group in range(top // _GROUP, -(-bottom // _GROUP)):
                _distances(rows, group, panels, first, stop, metric, tiles)
                for i in range(min(_GROUP, len(out) - _GROUP * group)):
                    row = _GROUP * group + i
                    if metric.bare:  # LLVM would leave these tests inside the loop
                        _store_row(tiles, i, first, stop, out, row, True, False)
                    elif metric.nu == 1.5:
                        _store_row(tiles, i, first, stop, out, row, False, True)
                    else:
                        _store_row(tiles, i, first, stop, out, row, False, False)
            if mirrored:
                _mirror(out, top, max(first * width, bottom), min(stop * width, len(out)))


@leaf
def _mirror(out: Array, top: int, start: int, stop: int) -> None:
    """Copy a band's columns from `start` to `stop` into the rows that mirror them."""
    whole = stop - stop % SQUARE
    for j in range(start, whole, SQUARE):
        for i in range(top, top + _BAND, SQUARE):
            reflect(out, (i, j))
    for j in range(max(start, whole), stop):
        for i in range(top, top + _BAND):
            out[j, i] = out[i, j]


@leaf
def _store_row(
    tiles: Array, i: int, first: int, stop: int, out: Array, row: int, bare: bool, smooth: bool
) -> None:
    for panel in range(first, stop):
        t = load(tiles, (i, panel - first, 0))
        store(out, (row, panel * tiles.shape[2]), t if bare else _entries(t, smooth))


@part
def fill_entries(distances: Array, factor: float, smooth: bool, out: Array) -> None:
    """The kernel at `factor` times the distances. Rows are whole lanes; `smooth` means ν = 3/2."""
    width = LINE_BYTES // out.itemsize
    for i in range(len(out)):
        if smooth:
            for j in range(0, out.shape[1], width):
                put(out, (i, j), _entries(load(distances, (i, j)) * factor, True))
        else:
            for j in range(0, out.shape[1], width):
                put(out, (i, j), _entries(load(distances, (i, j)) * factor, False))


@compiled
def accumulate_tiles(
    rows: Array,
    weights: Array,
    panels: Array,
    metric: _Metric,
    out: Array,
    mirrored: int,
    run: int,
    share: tuple[int, int],
) -> None:
    """out += weights @ K(rows, panels), for the share[0]-th of every share[1] groups of rows.

    `run` groups at a time are added up in `sums`, in the rows' own precision. If the rows fill the
    first `mirrored` panels, an entry among them is computed once and serves both of its points.
    """
    width = panels.shape[2]
    tiles = np.empty((_GROUP, _STRIP, width), rows.dtype)
    sums = np.zeros((_STRIP, width), rows.dtype)
    for first in range(0, len(panels), _STRIP):
        stop = min(first + _STRIP, len(panels))
        groups = min(len(rows), stop * width // _GROUP) if mirrored else len(rows)
        for count, group in enumerate(range(share[0], groups, share[1])):
            own = group * _GROUP // width if mirrored else -1
            begin = max(first, own)
            _distances(rows, group, panels, begin, stop, metric, tiles)
            for i in range(_GROUP):
                row, span = _GROUP * group + i, (first, begin, stop)
                if metric.nu == 1.5:
                    back = _add_row(tiles, i, span, weights, row, sums, own, mirrored, True)
                else:
                    back = _add_row(tiles, i, span, weights, row, sums, own, mirrored, False)
                if first < mirrored and row < len(out):
                    out[row] += total(back)
            if (count + 1) % run == 0 or group + share[1] >= groups:
                for panel in range(first, stop):
                    add_to(out, (panel * width,), load(sums, (panel - first, 0)))
                    put(sums, (panel - first, 0), zeros(sums))


@leaf
def _add_row(
    tiles: Array,
    i: int,
    span: tuple[int, int, int],
    weights: Array,
    row: int,
    sums: Array,
    own: int,
    mirrored: int,
    smooth: bool,
) -> Any:
    """Add a row's weighted entries to `sums`, and return what the mirrored ones add to the row.

    That leaves out its `own` panel, whose entries are met from both sides.
    """
    (first, begin, stop), back, weight = span, zeros(tiles), weights[row]
    for panel in range(begin, stop):
        entries = _entries(load(tiles, (i, panel - begin, 0)), smooth)
        put(sums, (panel - first, 0), load(sums, (panel - first, 0)) + entries * weight)
        if panel < mirrored and panel != own:
            back = back + entries * load(weights, (panel * tiles.shape[2],))
    return back
