"""Douglas–Rachford splitting (ADMM) on a dense block of (1), for when pair steps would crawl.

A step alternates between the quadratic with the equality, which is one solve with Q + diag(ρ) and
gives x, and the box with ε‖a‖₁, which is a clip and gives z. A few dozen steps settle nearly every
sample's state whatever C is. Only the block's `core` takes part, and is revised between bursts.
"""

from collections.abc import Callable

import numpy as np

from rayscreen.compiled.jit import compiled, reinterpret
from rayscreen.compiled.tiles import add_rows
from rayscreen.qp.buffers import Buffers
from rayscreen.qp.cholesky import extend, storage_shape, substitute
from rayscreen.qp.core import Core, revise
from rayscreen.qp.descent import move
from rayscreen.qp.optimality import clip, make_feasible
from rayscreen.qp.problem import Array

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
