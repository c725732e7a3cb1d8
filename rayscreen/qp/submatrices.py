"""Many small instances of (1) in one call, each on some rows and columns of one stored matrix.

Their vectors lie end to end: instance k has the entries from edges[k] to edges[k + 1].
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from rayscreen.compiled.calls import hosted
from rayscreen.compiled.jit import compiled
from rayscreen.compiled.stored import add_rows, gather
from rayscreen.qp.gram import StoredGram
from rayscreen.qp.optimality import has_expired
from rayscreen.qp.problem import PROGRESS, Array, Entries, Options, Solution, Start, Terms
from rayscreen.qp.smo import PADDING
from rayscreen.qp.solve import Settings, Vectors, run


class Joined(NamedTuple):
    """All instances' solutions as one, whose own `b` is zero."""

    solution: Solution
    intercepts: Array
    steps: Array
    held_out: Array  # each instance's function on the further columns, shape (instances, columns)

    @staticmethod
    def of(solutions: Sequence[Solution], held_out: Array) -> "Joined":
        reports = np.zeros(len(solutions), PROGRESS)
        for name in ("b", "gap", "converged", "timed_out", "proved", "set_aside"):
            reports[name] = [getattr(each, name) for each in solutions]
        reports["steps"] = [each.iterations for each in solutions]
        a = np.concatenate([each.a for each in solutions])
        residual = np.concatenate([each.residual for each in solutions])
        return _summed(a, residual, sum(each.width for each in solutions), reports, held_out)


def _summed(a: Array, residual: Array, width: float, reports: Array, held_out: Array) -> Joined:
    solution = Solution(
        a,
        0.0,
        residual,
        width,
        float(reports["gap"].sum()),
        bool(reports["converged"].all()),
        bool(reports["timed_out"].any()),
        int(reports["steps"].sum()),
        float(reports["proved"].sum()) / len(reports),
        float(reports["set_aside"].sum()) / len(reports),
    )
    return Joined(solution, reports["b"].copy(), reports["steps"].copy(), held_out)


class _Blocks(NamedTuple):
    """The instances' own matrices, and what `Entries` remembers for each."""

    rows: Array
    edges: Array
    in_place: Array  # whether its rows follow each other, so that it needs no copy
    flat: Array  # the whole matrix, and as much as the last row of such a view may overhang
    entries: Array
    places: Array  # where each matrix begins in `entries`
    filled: Array  # whether it is there already
    last: Array
    product: Array
    summed: Array


class Submatrices:
    """Their matrices are copied once if all fit the memory budget, and else for every solve."""

    def __init__(self, gram: StoredGram, rows: Array, edges: Array) -> None:
        sizes = np.diff(edges)
        areas = sizes * (sizes + -sizes % PADDING)  # so that every row starts a cache line
        gaps = np.append(0, np.diff(rows) != 1).cumsum()
        in_place = gaps[edges[:-1]] == gaps[edges[1:] - 1]
        areas[in_place] = 0
        self._gram, self._largest = gram, int(sizes.max())
        self._held_out = np.ascontiguousarray(gram.matrix[:, gram.size : gram.columns])
        self._are_kept = areas.sum() * gram.dtype.itemsize <= gram.block_bytes
        places = (areas.cumsum() - areas) * self._are_kept
        entries = gram.scratch("block", (int((places + areas).max()),))
        memory = np.zeros(len(rows)), np.zeros(len(rows)), np.zeros(len(sizes))
        filled = np.zeros(len(sizes), np.bool_)
        flat = as_strided(gram.matrix, (gram.matrix.size + gram.size,), (gram.dtype.itemsize,))
        self._blocks = _Blocks(rows, edges, in_place, flat, entries, places, filled, *memory)

    def solve(self, terms: Terms, options: Options, start: Start | None) -> Joined:
        blocks, width = self._blocks, float((terms.hi - terms.lo).sum())
        reports = np.zeros(len(blocks.places), PROGRESS)
        reports[0]["timed_out"] = options.expired()
        found, growth = np.zeros((2, len(terms.p))), 0.0
        if start is not None:
            found[0], growth = start.a, width / start.width
            if start.residual is not None:
                found[1], reports["guided"] = start.residual, True
        blocks.filled[:] &= self._are_kept
        whole = self._gram.room(self._largest, matrix=self._gram.matrix)
        outputs = np.zeros((len(reports), self._held_out.shape[1]))
        work = terms, whole, blocks, found, growth, Settings.of(options), reports
        hosted(_solve_each, options.allows, *work, self._held_out, outputs)
        return _summed(found[0], found[1], width, reports, outputs)


@compiled
def _solve_each(
    host: int,
    terms: Terms,
    whole: Entries,
    blocks: _Blocks,
    found: Array,
    growth: float,
    settings: Settings,
    reports: Array,
    held_out: Array,
    outputs: Array,
) -> None:
    """`found` holds the neighbour's a and residuals, and is given the new ones."""
    for k in range(len(reports)):
        first, end, progress = blocks.edges[k], blocks.edges[k + 1], reports[k]
        m, rows = end - first, blocks.rows[first:end]
        if blocks.in_place[k]:
            # Its further columns, which are never read, run on into the next row.
            width = whole.matrix.shape[1]
            Q = blocks.flat[rows[0] * (width + 1) :][: m * width].reshape(m, width)
        else:
            place, width = blocks.places[k], m + -m % PADDING
            Q = blocks.entries[place : place + m * width].reshape(m, width)
            if not blocks.filled[k]:
                gather(whole.matrix, rows, rows, Q)
                blocks.filled[k] = True
        own = Terms(terms.p[first:end], terms.lo[first:end], terms.hi[first:end], *terms[3:])
        a, residual, room = found[0, first:end], found[1, first:end], np.empty((5, m))
        vectors = Vectors(a, residual, np.empty(m, np.bool_), room[0], room[1], room[2], room[3])
        diagonal = room[4]
        for i in range(m):
            vectors.guide[i], vectors.lo[i], vectors.hi[i] = residual[i], own.lo[i], own.hi[i]
            vectors.used[i], diagonal[i] = False, whole.diagonal[rows[i]]
        memory = blocks.last[first:end], blocks.product[first:end], blocks.summed[k : k + 1]
        entries = Entries(Q, diagonal, *whole[2:5], *memory, whole.scratch, whole.lines)
        if k:
            progress.unwatched = reports[k - 1].unwatched + m * (m + held_out.shape[1])
        run(host, own, entries, vectors, growth, settings, progress)
        if has_expired(host, progress, 0.0):
            return
        support, weights, count = np.empty(m, np.int64), room[0], 0
        for i in range(m):
            support[count], weights[count] = rows[i], a[i]
            count += a[i] != 0
        for j in range(outputs.shape[1]):
            outputs[k, j] = progress.b
        add_rows(held_out, support[:count], weights[:count], outputs[k])
