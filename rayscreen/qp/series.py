"""Many instances of (1) in one call: the same samples under one γ, C and ε after another.

On a small sample, Python would spend as long between two solves as they take, and would hold the
GIL meanwhile. The distances are computed once, so a new γ costs only the exponentials.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from rayscreen.compiled.calls import hosted, ticks
from rayscreen.compiled.jit import compiled, leaf, part
from rayscreen.compiled.lanes import lane_count
from rayscreen.compiled.tiles import SINGLE, Tiles, fill_entries, is_compiled, place, stretch
from rayscreen.deploy.kernel import Kernel
from rayscreen.qp import thresholds as tuned
from rayscreen.qp.gram import Buffers, Sample, StoredGram, take_rows
from rayscreen.qp.optimality import assign
from rayscreen.qp.problem import PROGRESS, Array, Entries, Options, Solution, Start, Terms
from rayscreen.qp.screening import (
    PATH_SLACK,
    Point,
    carry_over,
    fix_constants,
    has_constants,
    held_norms,
)
from rayscreen.qp.solve import Settings, Vectors, run
from rayscreen.system import clock

# Within these, a distance that overflows float32 is too far to count at any γ.
LEAST_GAMMA, _LEAST_SPREAD, _MOST_SPREAD = 1e-15, 1e-15, 1e15


class Instance(NamedTuple):
    kernel: Kernel
    C: float
    epsilon: float
    source: int | Start | None  # an earlier instance's index, or a neighbour from elsewhere
    growth: float  # of C, to the end of its path
    deadline: float
    seconds: float  # the most that it may take


_ROW = np.dtype(
    [
        ("stretch", float),  # of the distances
        ("roundoff", float),
        ("C", float),
        ("epsilon", float),
        ("growth", float),
        ("source", np.int64),  # its start's index in `found`
        ("source_c", float),  # or 0 without one
        ("guided", np.int64),
        ("ticks", np.int64),
    ]
)
_STATE = np.dtype(
    [
        ("stretch", float),  # that the matrix has now
        ("epsilon", float),  # of the present C path, and its range of C
        ("first_c", float),
        ("last_c", float),
        ("has_constants", bool),
        ("position", np.int64),  # the instance being solved
        ("is_late", bool),  # for a new kernel
    ],
    align=True,
)
_State = Any  # one such record


class _Common(NamedTuple):
    unit: Terms  # at C = 1
    distances: Array
    smooth: bool
    entries: Entries
    constants: Array  # the box that SVR-SBF's first step proved on the present C path


def suits_series(kernel: Kernel, sample: Sample) -> bool:
    """Whether a series can serve this sample, with kernels of this name from `LEAST_GAMMA` on."""
    is_small = sample.size > tuned.TINY and sample.nbytes(SINGLE) <= tuned.SMALL_MATRIX_BYTES
    return (
        is_small
        and is_compiled(kernel, sample.points)
        and _LEAST_SPREAD < sample.spread < _MOST_SPREAD
    )


class Series:
    """Solves in float32, with `unit` for the terms at C = 1."""

    def __init__(self, name: str, sample: Sample, unit: Terms, buffers: Buffers) -> None:
        size, columns = sample.size, len(sample.points)
        shape = size, columns + -columns % lane_count(SINGLE.dtype)
        # At this γ the distances are near one, and so within float32's range.
        usual = Kernel(name, sample.spread ** (-1 if Kernel(name).type.squared else -0.5))
        distances = buffers.take("distances", shape, SINGLE.dtype)
        points = place(usual, sample.points, sample.centre, SINGLE.dtype)
        Tiles(usual, points, SINGLE, 1).fill_distances(distances)
        matrix = take_rows(buffers, shape, SINGLE.dtype)
        np.fill_diagonal(matrix, 1)
        entries = StoredGram(matrix, buffers).room(size, matrix=matrix)
        self._common = _Common(unit, distances, usual.type.nu == 1.5, entries, np.empty((2, size)))
        self._sample, self._gamma, self._width = sample, usual.gamma, (unit.hi - unit.lo).sum()
        self._state = np.zeros(1, _STATE)[0]
        self._state["stretch"] = math.nan

    def solve(
        self, instances: Sequence[Instance], options: Options, pause: float
    ) -> Iterator[tuple[Solution, Array, float]]:
        """Each one's solution, its function on the held-out rows, and its share of the time.

        They end early at one that times out, or before a new kernel after the time `pause`.
        """
        sample, state, count, began = self._sample, self._state, len(instances), clock.now()
        given = [each.source for each in instances if isinstance(each.source, Start)]
        found = np.empty((count + len(given), 2, sample.size))
        rows, reports = self._rows(instances, found), np.zeros(count, PROGRESS)
        outputs = np.empty((count, len(sample.points) - sample.size))
        seen = {0: began}

        def allows(_: int) -> bool:
            now, position = clock.now(), int(state["position"])
            own, state["is_late"] = instances[position], now >= pause
            deadline = min(own.deadline, seen.setdefault(position, now) + own.seconds)
            return now <= deadline and not (options.cancel and options.cancel.is_set())

        reports[0]["timed_out"], state["is_late"] = options.expired(), began >= pause
        work = self._common, state, rows, Settings.of(options), reports, found, outputs
        done = hosted(_solve_in_turn, allows, *work)
        spent = np.maximum(rows["ticks"][:done], 1)
        shares = (spent / spent.sum()).tolist()
        # A copy, or the stored solutions would keep the unused rows of `found` alive.
        solved = zip(found[:done].copy(), reports[:done].tolist(), instances, strict=False)
        for k, (own, report, instance) in enumerate(solved):
            width = instance.C * self._width
            yield Solution(own[0], report[0], own[1], width, *report[1:7]), outputs[k], shares[k]

    def _rows(self, instances: Sequence[Instance], found: Array) -> Array:
        """Starts from elsewhere go to the end of `found`."""
        rows, spare, last = [], len(instances), None
        for kernel, C, epsilon, source, growth, _, _ in instances:
            if kernel is not last:
                traits = stretch(kernel, self._gamma), self._sample.roundoff(kernel, SINGLE)
            if isinstance(source, Start):
                found[spare] = source.a, source.a if source.residual is None else source.residual
                start = spare, source.width / self._width, source.residual is not None
                spare += 1
            elif source is None:
                start = 0, 0.0, False
            else:  # rounded as a start's C is, so that a cut between the two changes no digit
                start = source, instances[source].C * self._width / self._width, True
            rows.append((*traits, C, epsilon, growth, *start, 0))
            last = kernel
        return np.array(rows, _ROW)


@compiled
def _solve_in_turn(
    host: int,
    common: _Common,
    state: _State,
    rows: Array,
    settings: Settings,
    reports: Array,
    found: Array,
    outputs: Array,
) -> int:
    """Returns how many instances it has ended. `found` is given each one's a and residuals."""
    unit, held, n = common.unit, common.entries, found.shape[2]
    room, used = np.empty((6, n)), np.empty(n, np.bool_)
    for k in range(len(rows)):
        row, progress, began = rows[k], reports[k], ticks()
        if k:
            progress.unwatched = reports[k - 1].unwatched
        if row.stretch != state.stretch:
            if k and state.is_late:
                return k
            _change_kernel(common, state, row.stretch)
        state.position, progress.guided = k, row.guided != 0
        terms = Terms(unit.p, room[0], room[1], row.epsilon, unit.equality)
        vectors = Vectors(found[k, 0], found[k, 1], used, room[2], room[3], room[4], room[5])
        for i in range(n):
            terms.lo[i] = vectors.lo[i] = row.C * unit.lo[i]
            terms.hi[i] = vectors.hi[i] = row.C * unit.hi[i]
            vectors.a[i], vectors.guide[i] = found[row.source, 0, i], found[row.source, 1, i]
            used[i] = False
        on_path = row.epsilon == state.epsilon and state.first_c <= row.C <= state.last_c
        if on_path and state.has_constants:
            carry_over(common.constants[0], common.constants[1], vectors.lo, vectors.hi)
        entries = Entries(held.matrix, held.diagonal, held.typical, row.roundoff, *held[4:])
        growth = row.C / row.source_c if row.source_c else 0.0
        run(host, terms, entries, vectors, growth, settings, progress)
        for j in range(outputs.shape[1]):
            outputs[k, j] = held.product[n + j] + progress.b
        if settings.prove and row.growth > 1 and not on_path:
            state.epsilon, state.first_c = row.epsilon, row.C
            state.last_c = row.C * row.growth * PATH_SLACK
            state.has_constants = _begin_path(common, terms, entries, vectors, row.growth)
        row.ticks = ticks() - began
        if progress.timed_out:
            return k + 1
    return len(rows)


@leaf
def _change_kernel(common: _Common, state: _State, factor: float) -> None:
    entries = common.entries
    fill_entries(common.distances, factor, common.smooth, entries.matrix)
    state.stretch, state.last_c, entries.summed[0] = factor, 0.0, 0.0
    for i in range(len(entries.last)):
        entries.last[i] = 0.0
    for j in range(len(entries.product)):
        entries.product[j] = 0.0


@part
def _begin_path(
    common: _Common, terms: Terms, entries: Entries, vectors: Vectors, growth: float
) -> bool:
    """SVR-SBF's first step, from the solution in `vectors`. Returns whether it was taken."""
    point = Point(vectors.a, entries.product)
    if not has_constants(terms, point, vectors.residual, growth):
        return False
    box = Terms(terms.p, common.constants[0], common.constants[1], terms.epsilon, terms.equality)
    assign(box.lo, terms.lo)
    assign(box.hi, terms.hi)
    norms = held_norms(entries, terms.equality)
    fix_constants(box, point, growth, norms, entries.diagonal, entries.roundoff)
    return True
