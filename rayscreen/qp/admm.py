"""ADMM on a dense block of (1), for when SMO would crawl: the steps (7) to (9).

A few dozen steps settle nearly every sample's state whatever C is. Only the block's *core* takes
them: at first the free samples and those nearest to becoming free. Violators join it, which only
extends its factor. When a new factor pays, settled samples leave and every ρ is set anew by (10).
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from rayscreen.compiled.jit import brief, compiled, leaf, reinterpret
from rayscreen.compiled.tiles import add_rows
from rayscreen.qp.cholesky import extend, storage_shape, substitute
from rayscreen.qp.gram import Buffers
from rayscreen.qp.optimality import (
    BLOCKED,
    clip,
    demanded,
    is_free,
    keenness,
    make_feasible,
    mark_largest,
)
from rayscreen.qp.problem import Array
from rayscreen.qp.smo import move


class Core(NamedTuple):
    """`rows` begins with the core, in its factor's order. Other arrays follow the block's."""

    rows: Array
    joins: Array  # how often a sample was needed; from the second time on it stays
    z: Array  # the point in the box
    v: Array  # z + (the estimate of the optimal residual) / ρ
    penalty: Array
    floor: Array  # the least ρ that outweighs the rounding of Q
    lo: Array
    hi: Array
    epsilon: float
    noise: float  # a typical residual
    reach: float  # the largest residual that a sample brings into the core


@leaf
def _enrol(core: Core, i: int, residual: float, size: float, late: bool) -> None:
    """Set ρ near (typical residual) / (typical |a|): less deep in the box, more far from the edge.

    Once states have nearly settled, a stark contrast makes the steps almost Newton's.
    """
    a, lo, hi = core.z[i], core.lo[i], core.hi[i]
    if is_free(a, lo, hi, core.epsilon):
        slack = min(hi - a, a - lo, abs(a))
        penalty = core.noise / (6 * size + 60 * slack if late else 1.2 * (size + slack))
    else:
        margin = -keenness(a, residual, lo, hi, core.epsilon)
        margin = margin if 0 < margin < BLOCKED else 0.0
        penalty = (1.5 * core.noise + 100 * margin if late else 0.85 * core.noise) / size
    core.penalty[i] = penalty + core.floor[i]
    core.v[i] = a + clip(residual, -core.reach, core.reach) / core.penalty[i]


@leaf
def _newcomers(violators: int, members: int) -> int:
    """Few at a time: once the worst have moved, most of the others no longer violate."""
    return 16 + min(violators, 64 + members // 25)


@brief
def begin(core: Core, guide: Array, size: float, guided: bool, n_samples: int) -> int:
    """Choose the first core, and return its size. `guided`: `guide` is a neighbour's residual."""
    n, z, lo, hi, epsilon = len(guide), core.z, core.lo, core.hi, core.epsilon
    keen, chosen, free, violators = np.empty(n), np.empty(n, np.bool_), 0, 0
    for i in range(n):
        chosen[i] = is_free(z[i], lo[i], hi[i], epsilon)
        keen[i] = -BLOCKED if chosen[i] else keenness(z[i], guide[i], lo[i], hi[i], epsilon)
        if guided and keen[i] > 0.45 * core.noise:  # so plainly wrong that it needs no steps
            z[i] = demanded(guide[i], lo[i], hi[i], epsilon)
            keen[i] = keenness(z[i], guide[i], lo[i], hi[i], epsilon)
        free, violators = free + chosen[i], violators + (keen[i] > 0)
    near = 48 + 0.03 * free + 0.06 * n_samples + min(violators, 0.6 * free + 0.075 * n_samples)
    mark_largest(keen, int(near) if guided else _newcomers(violators, free), chosen)
    count, late = 0, not guided and 10 * violators < free
    for i in range(n):
        if chosen[i]:
            core.rows[count], core.joins[i], count = i, 1, count + 1
            _enrol(core, i, guide[i], size, late)
    return count


@leaf
def _factor_cost(rows: int) -> float:
    """In nanoseconds, as is a step's."""
    return (rows / 240 + 0.5) * rows * rows + 8000


@leaf
def _step_cost(rows: int) -> float:
    return (0.075 * rows + 4) * rows


@leaf
def _is_worth_refactoring(count: int, kept: int, new: int, steps: int, far: bool) -> bool:
    """Whether a smaller core repays its factor soon, or the steps on this one have stalled."""
    afresh = _factor_cost(kept + new)
    extended = _factor_cost(count + new) - _factor_cost(count)
    saved = 25 * (_step_cost(count + new) - _step_cost(kept + new))
    stalled = steps * _step_cost(count) > (0.6 if far else 2.0) * afresh
    return kept > 0 and (afresh < extended + saved or stalled)


@brief
def revise(
    core: Core, count: int, x: Array, residual: Array, error: float, goal: float, steps: int
) -> tuple[int, int, int]:
    """Change the core after `steps` steps on its factor, which left x and z `error` apart.

    Returns how many of the factor's rows still hold, the core's size, and the violators outside.
    """
    n, z, lo, hi, epsilon = len(x), core.z, core.lo, core.hi, core.epsilon
    keen, joining, stays = np.empty(n), np.empty(n, np.bool_), np.empty(n, np.bool_)
    size, support, kept, violators, new = 0.0, 0, 0, 0, 0
    for i in range(n):
        keen[i], joining[i] = keenness(z[i], residual[i], lo[i], hi[i], epsilon), False
        size, support = size + abs(z[i]), support + (z[i] != 0)
    size = size / support if support else 1.0
    margin = 0.05 * min(core.noise, 4 * error + 0.05 * core.noise)
    for k in range(count):
        i = core.rows[k]
        unsettled = keen[i] > -margin or abs(z[i] - x[i]) > 0.05 * size
        stays[k] = unsettled or core.joins[i] > 1 or is_free(z[i], lo[i], hi[i], epsilon)
        kept, keen[i] = kept + stays[k], -BLOCKED
    for i in range(n):
        violators += keen[i] > 0.6 * goal
    if violators:
        mark_largest(keen, _newcomers(violators, count), joining)
    elif error < goal:
        return count, count, 0
    for i in range(n):
        new += joining[i]
    known, late = count, False
    if _is_worth_refactoring(count, kept, new, steps, error > 2 * goal):
        members, known, count = count, 0, 0
        late = error < 0.1 * core.noise and 10 * violators < members
        for k in range(members):
            if stays[k]:
                i = core.rows[count] = core.rows[k]
                count += 1
                _enrol(core, i, core.penalty[i] * (core.v[i] - z[i]), size, late)
    for i in range(n):
        if joining[i]:
            core.rows[count], count = i, count + 1
            core.joins[i] += keen[i] > 0
            _enrol(core, i, residual[i], size, late)
    return known, count, violators


_RELAXATION = 1.7
_MOST_BURSTS = 100
# Steps in a burst: while many violators wait outside the core, and afterwards.
_FEW_STEPS, _MANY_STEPS = 7, 21


class Splitting:
    """The method's state on one block. `a` and its `residual` are left as they are."""

    def __init__(
        self,
        Q: Array,
        a: Array,
        residual: Array,
        core: Core,
        count: int,
        equality: bool,
        buffers: Buffers,
    ) -> None:
        self.core, self.count, self.failed = core, count, False
        self._Q, self._x, self._residual = Q, a.copy(), residual.copy()
        self._equality, self._sum = equality, float(a.sum())
        self._lines = buffers.take("factor", storage_shape(len(a), Q.dtype), Q.dtype)
        self._known = self._steps_on_factor = self._bursts = 0

    def approach(self, goal: float, expired: Callable[[], bool]) -> bool:
        """Step until ρ|x − z| and all violations are below `goal`. False if it gave up."""
        core, point = self.core, (self._x, self._residual)
        steps = _MANY_STEPS if self._bursts else _FEW_STEPS // 2
        while self._bursts < _MOST_BURSTS and not expired():
            self._bursts += 1
            factor = self._Q, self._lines, self._known, self.count
            error, taken = _burst(*factor, core, *point, self._equality, self._sum, steps, goal)
            if not error < np.inf:
                self.failed = True
                return False
            taken += self._steps_on_factor
            self._known, self.count, violators = revise(
                core, self.count, *point, error, goal, taken
            )
            self._steps_on_factor = taken if self._known else 0
            if error < goal and not violators:
                return True
            steps = _FEW_STEPS if 50 * violators > self.count else _MANY_STEPS
        return False

    def point(self) -> tuple[Array, Array]:
        """A feasible point near x and z, and its residual."""
        core, residual = self.core, self._residual.copy()
        # z's states with x's values, as Q magnifies any departure from x.
        free = (core.lo < core.z) & (core.z < core.hi) & (core.z * self._x > 0)
        a = np.where(free, self._x, core.z)
        make_feasible(a, core.lo, core.hi, self._equality, self._sum)
        moved = (a != self._x).nonzero()[0]
        add_rows(self._Q, moved, (self._x - a)[moved], residual)
        return a, residual


@compiled
def _burst(
    Q: Array,
    lines: Array,
    known: int,
    count: int,
    core: Core,
    x: Array,
    residual: Array,
    equality: bool,
    total: float,
    steps: int,
    goal: float,
) -> tuple[float, int]:
    """Extend the factor and take up to `steps` steps. Returns the last ρ|x − z|, and how many."""
    rows, padded = core.rows[:count], -(-count // lines.shape[1]) * lines.shape[1]
    if known < count and not extend(Q, rows, core.penalty, lines, known):
        return np.inf, 0
    for k in range(count):
        core.z[rows[k]] = x[rows[k]]
    move(Q, residual, x, core.z)  # the samples that have left the core
    step, level = np.empty(padded, Q.dtype), np.empty(padded, Q.dtype)
    for k in range(padded):
        step[k], level[k] = 0, k < count
    y, z, v, rho = np.empty(count), np.empty(count), np.empty(count), np.empty(count)
    lo, hi, base, pull = np.empty(count), np.empty(count), np.empty(count), np.empty(count)
    for k in range(count):
        i = rows[k]
        y[k], v[k], rho[k], lo[k], hi[k] = x[i], core.v[i], core.penalty[i], core.lo[i], core.hi[i]
        base[k], pull[k] = residual[i] - rho[k] * x[i], 0
    excess, mass, b, error, last, taken = -total, 0.0, 0.0, np.inf, np.inf, 0
    if equality:
        substitute(lines, level)
        for k in range(count):
            mass += level[k]
        for i in range(len(x)):
            excess += x[i]
    while True:
        for k in range(count):
            kink = core.epsilon / rho[k]
            z[k] = clip(v[k] - clip(v[k], -kink, kink), lo[k], hi[k])
            # Solving for the change alone makes float32's error shrink as the steps do.
            wanted = base[k] + rho[k] * (2 * z[k] - v[k])
            step[k], pull[k] = wanted - pull[k], wanted
        # While the error falls fast, further steps are cheaper than the pair steps they save.
        if taken == steps or error < goal / 3 or 0.85 * last < error < goal:
            break
        substitute(lines, step)
        for k in range(count):
            excess += step[k]
        drift, excess, worst = excess / mass if equality else 0.0, 0.0, np.int32(0)
        for k in range(count):
            y[k] += step[k] - drift * level[k]
            v[k] += _RELAXATION * (y[k] - z[k])
            worst = max(worst, reinterpret(np.float32(abs(rho[k] * (y[k] - z[k]) / goal))))
        b, taken, last, error = b + drift, taken + 1, error, goal * reinterpret(np.int32(worst))
    for k in range(count):
        core.v[rows[k]], core.z[rows[k]] = v[k], y[k]
    move(Q, residual, x, core.z)
    for k in range(count):
        core.z[rows[k]] = z[k]
    for i in range(len(x)):
        residual[i] -= b
    return error, taken
