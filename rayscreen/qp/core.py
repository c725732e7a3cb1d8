"""Which samples take part in splitting steps, and with what penalties ρ.

The core starts as the free samples and those nearest to becoming free. Violators join it, which
only extends its factor. When a new factor pays, settled samples leave and every ρ is set anew.
The numbers here were chosen by measurement; none of them affects the answer.
"""

from typing import NamedTuple

import numpy as np

from rayscreen.compiled.jit import brief, leaf
from rayscreen.qp.optimality import BLOCKED, clip, demanded, is_free, keenness, mark_largest
from rayscreen.qp.problem import Array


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
