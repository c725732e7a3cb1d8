"""ADMM on a dense block of (1), for when SMO would crawl: the steps (A1) to (A3).

A few dozen steps settle nearly every sample's state whatever C is. Only the block's *core* takes
them: at first the free samples and those nearest to becoming free. Violators join it, which only
extends its factor. When a new factor pays, settled samples leave and every ρ is set anew by (A4).
"""

from typing import Any, NamedTuple

import numpy as np

from rayscreen.compiled.jit import leaf, part, reinterpret
from rayscreen.qp import thresholds as tuned
from rayscreen.qp.cholesky import extend, substitute
from rayscreen.qp.optimality import (
    BLOCKED,
    assign,
    clip,
    demanded,
    has_expired,
    is_free,
    make_feasible,
    mark_largest,
    violation_of,
)
from rayscreen.qp.problem import Array, Progress
from rayscreen.qp.smo import Selection, Subproblem, descend, move


class Scale(NamedTuple):
    """What ρ and the core's size are set by."""

    size: float  # a typical |aᵢ|
    noise: float  # a typical residual
    floor: Array  # the least ρ that outweighs the rounding of Q
    samples: int  # of the whole problem


class Core(NamedTuple):
    """`rows` begins with the core, in its factor's order. Other arrays follow the block's."""

    rows: Array
    joins: Array  # how often a sample was needed; from the second time on it stays
    z: Array  # of (A1): the point in the box
    v: Array  # z + (the estimate of the optimal residual) / ρ
    penalty: Array  # ρ
    floor: Array
    lo: Array
    hi: Array
    epsilon: float
    noise: float
    reach: float  # the largest residual that a sample brings into the core


@part
def solve_by_admm(
    host: int,
    block: Subproblem,
    selection: Selection,
    scale: Scale,
    lines: Array,
    tol: float,
    progress: Progress,
) -> bool:
    """Improve `block` in place by ADMM, and finish by SMO. False if that missed `tol`.

    `lines` is room for a Cholesky factor.
    """
    Q, residual, a, lo, hi, epsilon, equality = block
    guide, extra, used, scratch = selection
    m, total = len(a), 0.0
    # A step moves an estimate by about `noise`, so a wild one would take very many. Only the
    # whole problem is sure to end with tame residuals.
    reach = epsilon + tuned.TAME_RESIDUAL * scale.noise if m == scale.samples else np.inf
    rows, joins, room = np.empty(m, np.int64), np.empty(m, np.int64), np.empty((7, m))
    core = Core(
        rows, joins, room[0], room[1], room[2], scale.floor, lo, hi, epsilon, scale.noise, reach
    )
    at_x = Subproblem(Q, room[3], room[4], lo, hi, epsilon, equality)
    best = Subproblem(Q, room[5], room[6], lo, hi, epsilon, equality)
    for i in range(m):
        core.z[i] = at_x.a[i] = best.a[i] = a[i]
        at_x.residual[i] = best.residual[i] = residual[i]
        joins[i], total = 0, total + a[i]
    count = _begin(core, guide, scale.size, progress.guided, scale.samples)
    known: Any = np.int64(0)  # for a literal, numba would compile its callees once more
    on_factor, attempt, done, steps = known, 1, False, tuned.FEW_ADMM_STEPS // 2
    for revision in range(tuned.MOST_REVISIONS):
        if has_expired(host, progress, tuned.admm_cost(count)):
            break
        goal = tuned.ADMM_TOL * tol / 2.0**attempt
        error, taken = _take_steps(at_x, core, (lines, known, count), total, steps, goal)
        if not error < np.inf:
            break
        known, count, violators = _revise(core, count, at_x, error, goal, on_factor + taken)
        on_factor = on_factor + taken if known else 0
        many = violators > tuned.MANY_VIOLATORS * count
        steps = tuned.FEW_ADMM_STEPS if many else tuned.MANY_ADMM_STEPS
        if (error < goal and not violators) or revision == tuned.MOST_REVISIONS - 1:
            _round_off(at_x, core.z, total, best)
            progress.steps += 1
            sweeps = tuned.FINISHING_SWEEPS * attempt * (count + tuned.SET_OVERHEAD)
            limit = min(sweeps, progress.limit - progress.steps)
            taken, done = descend(best, Selection(best.residual, extra, used, scratch), tol, limit)
            progress.steps, attempt = progress.steps + taken, attempt + 1
            if done or progress.steps >= progress.limit:
                break
    # ADMM does not descend steadily, so its outcome must prove better to be kept.
    gain = 0.0
    for i in range(m):
        used[i] |= joins[i] > 0
        gain += (best.a[i] - a[i]) * (residual[i] + best.residual[i]) / 2
        gain -= epsilon * (abs(best.a[i]) - abs(a[i]))
    if done or gain > 0:
        assign(a, best.a)
    return done


@part
def _round_off(at_x: Subproblem, z: Array, total: float, out: Subproblem) -> None:
    """A feasible point near x and z, and its residual."""
    _, residual, x, lo, hi, _, equality = at_x
    target = np.empty(len(x))
    for i in range(len(x)):
        # z's states with x's values, as Q magnifies any departure from x.
        target[i] = x[i] if lo[i] < z[i] < hi[i] and z[i] * x[i] > 0 else z[i]
        out.a[i], out.residual[i] = x[i], residual[i]
    make_feasible(target, lo, hi, equality, total)
    move(out, target)


@part
def _take_steps(
    block: Subproblem,
    core: Core,
    factor: tuple[Array, int, int],
    total: float,
    steps: int,
    goal: float,
) -> tuple[float, int]:
    """Take up to `steps` steps that keep Σx = `total`. Returns the last ρ|x − z|, and how many.

    `factor` is the lines of the Cholesky factor, the rows that it holds, and the core's size.
    """
    Q, residual, x, _, _, _, equality = block
    lines, known, count = factor
    rows, padded = core.rows[:count], -(-count // lines.shape[1]) * lines.shape[1]
    if known < count and not extend(Q, rows, core.penalty, lines, known):
        return np.inf, 0
    target = np.empty(len(x))
    assign(target, core.z)
    for k in range(count):
        target[rows[k]] = x[rows[k]]
    move(block, target)  # the samples that have left the core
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
            z[k] = clip(v[k] - clip(v[k], -kink, kink), lo[k], hi[k])  # (A1)
            # Solving for the change alone makes float32's error shrink as the steps do.
            wanted = base[k] + rho[k] * (2 * z[k] - v[k])
            step[k], pull[k] = wanted - pull[k], wanted
        # While the error falls fast, further steps are cheaper than the SMO steps they save.
        if (
            taken == steps
            or error < tuned.ADMM_SURPLUS * goal
            or tuned.ADMM_PROGRESS * last < error < goal
        ):
            break
        substitute(lines, step)
        for k in range(count):
            excess += step[k]
        drift, excess, worst = excess / mass if equality else 0.0, 0.0, np.int32(0)
        for k in range(count):
            y[k] += step[k] - drift * level[k]  # (A2), as y is x on the core
            v[k] += tuned.RELAXATION * (y[k] - z[k])  # (A3)
            worst = max(worst, reinterpret(np.float32(abs(rho[k] * (y[k] - z[k]) / goal))))
        b, taken, last, error = b + drift, taken + 1, error, goal * reinterpret(np.int32(worst))
    for k in range(count):
        core.v[rows[k]], core.z[rows[k]], target[rows[k]] = v[k], z[k], y[k]
    move(block, target)
    for i in range(len(x)):
        residual[i] -= b
    return error, taken


@leaf
def _enrol(core: Core, i: int, residual: float, size: float, late: bool) -> None:
    """Set ρ by (A4), and v to match. ρ is less deep in the box, more far from the edge.

    Once states have nearly settled, a stark contrast makes the steps almost Newton's.
    """
    a, lo, hi = core.z[i], core.lo[i], core.hi[i]
    if is_free(a, lo, hi, core.epsilon):
        slack = min(hi - a, a - lo, abs(a))
        span = (tuned.LATE_SIZE if late else tuned.EARLY_SIZE) * size + slack
        penalty = core.noise / (tuned.CONTRAST * span if late else span)
    else:
        margin = -violation_of(a, residual, lo, hi, core.epsilon)
        margin = margin if late and 0 < margin < BLOCKED else 0.0
        penalty = (tuned.BOUND_NOISE * core.noise + tuned.CONTRAST * margin) / size
    core.penalty[i] = penalty + core.floor[i]
    core.v[i] = a + clip(residual, -core.reach, core.reach) / core.penalty[i]


@part
def _begin(core: Core, guide: Array, size: float, guided: bool, n_samples: int) -> int:
    """Choose the first core, and return its size. `guided`: `guide` is a neighbour's residual."""
    n, z, lo, hi, epsilon = len(guide), core.z, core.lo, core.hi, core.epsilon
    violations, chosen, free, violators = np.empty(n), np.empty(n, np.bool_), 0, 0
    for i in range(n):
        chosen[i] = is_free(z[i], lo[i], hi[i], epsilon)
        violations[i] = (
            -BLOCKED if chosen[i] else violation_of(z[i], guide[i], lo[i], hi[i], epsilon)
        )
        if guided and violations[i] > tuned.PLAINLY_WRONG * core.noise:
            z[i] = demanded(guide[i], lo[i], hi[i], epsilon)
            violations[i] = violation_of(z[i], guide[i], lo[i], hi[i], epsilon)
        free, violators = free + chosen[i], violators + (violations[i] > 0)
    near = tuned.guided_newcomers(violators, free, n_samples)
    mark_largest(violations, near if guided else tuned.newcomers(violators, free), chosen)
    count, late = 0, not guided and violators < tuned.LATE * free
    for i in range(n):
        if chosen[i]:
            core.rows[count], core.joins[i], count = i, 1, count + 1
            _enrol(core, i, guide[i], size, late)
    return count


@part
def _revise(
    core: Core, count: int, block: Subproblem, error: float, goal: float, steps: int
) -> tuple[int, int, int]:
    """Change the core after `steps` steps on its factor, which left x and z `error` apart.

    Returns how many of the factor's rows still hold, the core's size, and the violators outside.
    """
    x, residual = block.a, block.residual
    n, z, lo, hi, epsilon = len(x), core.z, core.lo, core.hi, core.epsilon
    violations, joining, stays = np.empty(n), np.empty(n, np.bool_), np.empty(n, np.bool_)
    size, support, kept, violators, new = 0.0, 0, 0, 0, 0
    for i in range(n):
        violations[i], joining[i] = violation_of(z[i], residual[i], lo[i], hi[i], epsilon), False
        size, support = size + abs(z[i]), support + (z[i] != 0)
    size = size / support if support else 1.0
    margin = tuned.settled_margin(core.noise, error)
    for k in range(count):
        i = core.rows[k]
        unsettled = violations[i] > -margin or abs(z[i] - x[i]) > tuned.SETTLED * size
        stays[k] = unsettled or core.joins[i] > 1 or is_free(z[i], lo[i], hi[i], epsilon)
        kept, violations[i] = kept + stays[k], -BLOCKED
    for i in range(n):
        violators += violations[i] > tuned.WORTH_JOINING * goal
    if violators:
        mark_largest(violations, tuned.newcomers(violators, count), joining)
    elif error < goal:
        return count, count, 0
    for i in range(n):
        new += joining[i]
    known, late = count, False
    if tuned.is_worth_refactoring(count, kept, new, steps):
        members, known, count = count, 0, 0
        late = error < tuned.LATE * core.noise and violators < tuned.LATE * members
        for k in range(members):
            if stays[k]:
                i = core.rows[count] = core.rows[k]
                count += 1
                _enrol(core, i, core.penalty[i] * (core.v[i] - z[i]), size, late)
    for i in range(n):
        if joining[i]:
            core.rows[count], count = i, count + 1
            core.joins[i] += violations[i] > 0
            _enrol(core, i, residual[i], size, late)
    return known, count, violators
