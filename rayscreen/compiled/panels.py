"""The compiled loops behind kernel rows: 2^−distance between packed points, a tile at a time.

The distance is ½‖x − z‖², or ‖x − z‖₁. A tile is a group of four rows against a panel of columns,
one for each lane, and its sums stay in registers.
"""

from typing import Any, NamedTuple

import numpy as np

from rayscreen.compiled.jit import brief, compiled, leaf
from rayscreen.compiled.lanes import add_to, half_power, load, put, store, total, zeros
from rayscreen.deploy.kernel import Array

GROUP = 4
_STRIP = 32  # panels, which stay in the cache while the rows pass


class Metric(NamedTuple):
    """Rows within the distance `reach` of the origin get their distances from dot products.

    That takes half the time of summing squared differences, but cancels further out. Distances
    are multiplied by `factor`.
    """

    squared: bool
    reach: float
    factor: float


@brief
def pack(points: Array, width: int) -> Array:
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
    rows: Array, group: int, panels: Array, first: int, stop: int, metric: Metric, tiles: Array
) -> None:
    """A group's distances to panels[first:stop]. `tiles` has shape (GROUP, _STRIP, lanes)."""
    features = np.uint64(rows.shape[1] - 1)
    n0, n1 = rows[group, features, 0], rows[group, features, 1]
    n2, n3 = rows[group, features, 2], rows[group, features, 3]
    factor = metric.factor
    by_dots = max(n0, n1, n2, n3) * factor < metric.reach
    for panel in range(first, stop):
        t0 = t1 = t2 = t3 = zeros(rows)
        if by_dots:
            z = load(panels, (panel, features, 0))
            t0, t1, t2, t3 = z + n0, z + n1, z + n2, z + n3
            for k in range(features):
                z = load(panels, (panel, k, 0))
                t0, t1 = t0 - z * rows[group, k, 0], t1 - z * rows[group, k, 1]
                t2, t3 = t2 - z * rows[group, k, 2], t3 - z * rows[group, k, 3]
        elif metric.squared:
            for k in range(features):
                d0, d1, d2, d3 = _differences(rows, group, load(panels, (panel, k, 0)), k)
                t0, t1, t2, t3 = t0 + d0 * d0, t1 + d1 * d1, t2 + d2 * d2, t3 + d3 * d3
            t0, t1, t2, t3 = t0 * 0.5, t1 * 0.5, t2 * 0.5, t3 * 0.5
        else:
            for k in range(features):
                d0, d1, d2, d3 = _differences(rows, group, load(panels, (panel, k, 0)), k)
                t0, t1, t2, t3 = t0 + abs(d0), t1 + abs(d1), t2 + abs(d2), t3 + abs(d3)
        if factor != 1:
            t0, t1, t2, t3 = t0 * factor, t1 * factor, t2 * factor, t3 * factor
        put(tiles, (0, panel - first, 0), t0)
        put(tiles, (1, panel - first, 0), t1)
        put(tiles, (2, panel - first, 0), t2)
        put(tiles, (3, panel - first, 0), t3)


@leaf
def _differences(rows: Array, group: int, z: Any, k: Any) -> Any:
    d0, d1 = z - rows[group, k, 0], z - rows[group, k, 1]
    return d0, d1, z - rows[group, k, 2], z - rows[group, k, 3]


@compiled
def fill(rows: Array, panels: Array, metric: Metric, out: Array, start: int) -> None:
    """out[:] = K(rows, panels), from the panel `start` on."""
    width = panels.shape[2]
    tiles = np.empty((GROUP, _STRIP, width), rows.dtype)
    for first in range(start, len(panels), _STRIP):
        stop = min(first + _STRIP, len(panels))
        for group in range(len(rows)):
            _distances(rows, group, panels, first, stop, metric, tiles)
            for i in range(min(GROUP, len(out) - GROUP * group)):
                for k in range(stop - first):
                    entries = half_power(load(tiles, (i, k, 0)))
                    store(out, (GROUP * group + i, (first + k) * width), entries)


@compiled
def accumulate(
    rows: Array,
    weights: Array,
    panels: Array,
    metric: Metric,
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
    tiles = np.empty((GROUP, _STRIP, width), rows.dtype)
    sums = np.zeros((_STRIP, width), rows.dtype)
    for first in range(0, len(panels), _STRIP):
        stop = min(first + _STRIP, len(panels))
        groups = min(len(rows), stop * width // GROUP) if mirrored else len(rows)
        for count, group in enumerate(range(share[0], groups, share[1])):
            own = group * GROUP // width if mirrored else -1
            begin = max(first, own)
            _distances(rows, group, panels, begin, stop, metric, tiles)
            for i in range(GROUP):
                row, back, weight = GROUP * group + i, zeros(rows), weights[GROUP * group + i]
                if begin == own:  # these entries are met from both sides, so each counts half
                    put(tiles, (i, 0, 0), load(tiles, (i, 0, 0)) + 1)
                for panel in range(begin, stop):
                    entries = half_power(load(tiles, (i, panel - begin, 0)))
                    put(sums, (panel - first, 0), load(sums, (panel - first, 0)) + entries * weight)
                    if panel < mirrored:
                        back = back + entries * load(weights, (panel * width,))
                if first < mirrored and row < len(out):
                    out[row] += total(back)
            if (count + 1) % run == 0 or group + share[1] >= groups:
                for panel in range(first, stop):
                    add_to(out, (panel * width,), load(sums, (panel - first, 0)))
                    put(sums, (panel - first, 0), zeros(sums))
