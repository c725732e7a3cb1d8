"""Douglas–Rachford splitting (ADMM) on a dense block of (1), for when pair steps would crawl.

It alternates between the quadratic with the equality, one solve with Q + diag(ρ), and the box
with ε‖a‖₁, a clip. With ρ near (typical residual) / (typical |aᵢ|), a few dozen such steps settle
nearly every sample's state whatever C is, and pair steps then finish quickly.
"""

import numpy as np

from rayscreen.deploy.jit import brief, compiled, part
from rayscreen.qp.lapack import cholesky
from rayscreen.qp.optimality import clip
from rayscreen.qp.problem import Array

_PENALTY = 0.6
_RELAXATION = 1.7


def factorise(Q: Array, penalty: Array, out: Array) -> bool:
    """Write U with UᵀU = Q + diag(penalty) into the upper triangle of `out`, if there is one."""
    _shifted_upper(Q, penalty, out)
    return cholesky(out)


@compiled
def _shifted_upper(Q: Array, penalty: Array, out: Array) -> None:
    for i in range(len(Q)):
        source, target = Q[i, i:], out[i, i:]
        for j in range(len(target)):
            target[j] = source[j]
        target[0] += penalty[i]


@part
def _substitute(U: Array, x: Array) -> None:
    """x ← (UᵀU)⁻¹x, four rows of U at a time."""
    m, zero = len(x), U.dtype.type(0)
    grouped = m - m % 4
    for i in range(0, m, 4):
        end = min(i + 4, m)
        for k in range(i, end):
            x[k] /= U[k, k]
            for j in range(k + 1, end):
                x[j] -= x[k] * U[k, j]
        if i < grouped:
            x0, x1, x2, x3 = x[i], x[i + 1], x[i + 2], x[i + 3]
            for j in range(np.uint64(end), np.uint64(m)):
                x[j] -= x0 * U[i, j] + x1 * U[i + 1, j] + x2 * U[i + 2, j] + x3 * U[i + 3, j]
    for i in range(grouped, -1, -4):
        end = min(i + 4, m)
        if i < grouped:
            s0 = s1 = s2 = s3 = zero
            for j in range(np.uint64(end), np.uint64(m)):
                s0 += U[i, j] * x[j]
                s1 += U[i + 1, j] * x[j]
                s2 += U[i + 2, j] * x[j]
                s3 += U[i + 3, j] * x[j]
            x[i] -= s0
            x[i + 1] -= s1
            x[i + 2] -= s2
            x[i + 3] -= s3
        for k in range(end - 1, i - 1, -1):
            for j in range(k + 1, end):
                x[k] -= x[j] * U[k, j]
            x[k] /= U[k, k]


@brief
def penalties(
    a: Array, guide: Array, lo: Array, hi: Array, epsilon: float, size: float, noise: float
) -> Array:
    """ρ: smaller for a sample deep in its box, larger for one far from the tube's edge."""
    penalty = np.empty(len(a))
    for k in range(len(a)):
        slack = min(hi[k] - a[k], a[k] - lo[k], abs(a[k]))
        margin = abs(abs(guide[k]) - epsilon) if slack == 0 else 0.0
        penalty[k] = _PENALTY * (noise + margin) / (size + slack)
    return penalty


@compiled
def split_steps(
    U: Array,
    penalty: Array,
    residual: Array,
    guide: Array,
    a: Array,
    lo: Array,
    hi: Array,
    epsilon: float,
    equality: bool,
    steps: int,
) -> Array:
    """A point in the box, from `a` and an estimate `guide` of the optimal residual."""
    m = len(a)
    shift, z, v, pull, kink = np.empty(m), np.empty(m), np.empty(m), np.empty(m), np.empty(m)
    step, level = np.empty(m, U.dtype), np.empty(m, U.dtype)
    for k in range(m):
        shift[k], pull[k], level[k] = 0, 0, 1
        v[k], kink[k] = a[k] + guide[k] / penalty[k], epsilon / penalty[k]
    total = 0.0
    if equality:
        _substitute(U, level)
        for k in range(m):
            total += level[k]
    for count in range(steps + 1):
        for k in range(m):
            z[k] = clip(v[k] - clip(v[k], -kink[k], kink[k]), lo[k], hi[k])
            # Solving for the change alone makes float32's error shrink as the steps do.
            wanted = residual[k] + penalty[k] * (2 * z[k] - v[k] - a[k])
            step[k], pull[k] = wanted - pull[k], wanted
        if count == steps:
            break
        _substitute(U, step)
        drift = 0.0
        if equality:
            for k in range(m):
                drift += shift[k] + step[k]
            drift /= total
        for k in range(m):
            shift[k] += step[k] - drift * level[k]
            v[k] += _RELAXATION * (a[k] + shift[k] - z[k])
    return z
