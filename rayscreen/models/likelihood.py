"""A Gaussian process's marginal likelihood on a block of rows, and its gradient by their places.

The covariance is amplitude · (K + noise / weights); docs/maths.md has the formulas. It only steers
the learning of scales, for which float32 is enough and twice as fast.
"""

import math
from typing import NamedTuple

import numpy as np

from rayscreen.compiled.jit import compiled
from rayscreen.deploy.kernel import KERNELS, Array
from rayscreen.qp import lapack

_FARTHEST = 30.0  # keeps the products of kernel entries clear of subnormal numbers, which are slow
_NO_GAP = 1e-12
_NEAREST = 0.01  # rounds the tip of Matérn 1/2, where its gradient has no direction


class Likelihood(NamedTuple):
    """The negative logarithm, and its gradients: by the points and by two logarithms."""

    loss: float
    by_points: Array
    by_amplitude: float
    by_noise: float


def likelihood(
    kernel: str, points: Array, targets: Array, weights: Array, amplitude: float, noise: float
) -> Likelihood | None:
    """`targets` has shape (n, outputs). None if the covariance is singular in float32."""
    points = (points - np.median(points, axis=0)).astype(np.float32)
    # For a column of two values, such as a category's, a difference is its square over their gap.
    # So only the Laplacian's other columns need loops, and all else is a matrix product.
    per_square, looped = np.ones(points.shape[1], np.float32), np.zeros(points.shape[1], bool)
    if kernel == "laplacian":
        low, high = points.min(axis=0), points.max(axis=0)
        looped = ((low < points) & (points < high)).any(axis=0)
        per_square = np.divide(1, high - low, out=0 * per_square, where=high - low > _NO_GAP)
    by_feature = np.ascontiguousarray(points.T[looped])
    squared, per_square = points[:, ~looped], per_square[~looped]
    inverse = _squared_distances(squared * np.sqrt(per_square))
    if kernel == "laplacian":
        _add_differences(by_feature, inverse)
    slope = _to_exponents(inverse, kernel != "laplacian")
    _to_entries(inverse, np.exp(slope, out=slope), KERNELS[kernel].nu or 0.0)
    variances = noise / weights
    inverse.flat[:: len(points) + 1] += variances
    if not lapack.cholesky(inverse):
        return None
    log_determinant = 2 * np.log(inverse.diagonal(), dtype=np.float64).sum()
    lapack.invert(inverse)
    _mirror(inverse)
    solved = inverse @ targets.astype(np.float32)
    misfit, outputs = (
        float(np.sum(solved * targets, dtype=np.float64)) / amplitude,
        targets.shape[1],
    )
    loss = (outputs * log_determinant + targets.size * math.log(amplitude) + misfit) / 2
    # Twice the loss's gradient by the entries of K is outputs · inverse − solved · solvedᵀ / v.
    solved /= math.sqrt(amplitude)
    by_noise = float((outputs * inverse.diagonal() - np.vecdot(solved, solved)) @ variances) / 2
    by_entries, totals = slope, _weigh(slope, inverse, np.ascontiguousarray(solved.T))
    by_points = np.empty_like(points)
    by_points[:, looped] = _signed_sums(by_feature, by_entries)
    pulls = by_entries @ squared - totals[:, None] * squared
    by_points[:, ~looped] = per_square * pulls
    return Likelihood(loss, by_points, (targets.size - misfit) / 2, by_noise)


def _squared_distances(points: Array) -> Array:
    lengths, ones = np.einsum("ij,ij->i", points, points), np.ones(len(points), np.float32)
    squares = np.c_[points, lengths, ones] @ np.c_[-2 * points, ones, lengths].T
    np.fill_diagonal(squares, 0)
    return squares


@compiled
def _to_exponents(distances: Array, squared: bool) -> Array:
    """Make them plain distances, no farther than `_FARTHEST`, and return their negatives."""
    exponents, zero, farthest = np.empty_like(distances), np.float32(0), np.float32(_FARTHEST)
    for i in range(len(distances)):
        for j in range(len(distances)):
            r = max(distances[i, j], zero)
            distances[i, j] = r = min(np.sqrt(r) if squared else r, farthest)
            exponents[i, j] = -r
    return exponents


@compiled
def _to_entries(distances: Array, decays: Array, nu: float) -> None:
    """Turn r into K, and e⁻ʳ into −(dK/dr) / r, or into −dK/dr for the Laplacian's `nu` of 0."""
    one, nearest = np.float32(1), np.float32(_NEAREST)
    for i in range(len(distances)):
        for j in range(len(distances)):
            r, decay = distances[i, j], decays[i, j]
            distances[i, j] = decay * (r + one) if nu == 1.5 else decay
            decays[i, j] = decay / max(r, nearest) if nu == 0.5 else decay


@compiled
def _weigh(slope: Array, inverse: Array, solved: Array) -> Array:
    """Off its diagonal, multiply `slope` by twice the gradient by K. Returns its rows' sums."""
    size, outputs = len(slope), np.float32(len(solved))
    totals, row = np.empty(size, np.float32), np.empty(size, np.float32)
    for i in range(size):
        for j in range(size):
            row[j] = outputs * inverse[i, j]
        for k in range(len(solved)):
            own = solved[k, i]
            for j in range(size):
                row[j] -= own * solved[k, j]
        row[i], total = 0, np.float32(0)
        for j in range(size):
            slope[i, j] *= row[j]
            total += slope[i, j]
        totals[i] = total
    return totals


@compiled
def _add_differences(by_feature: Array, distances: Array) -> None:
    for i in range(len(distances)):
        row = distances[i]
        for k in range(len(by_feature)):
            values = by_feature[k]
            own = values[i]
            for j in range(len(row)):
                row[j] += abs(values[j] - own)


@compiled
def _mirror(upper: Array) -> None:
    for i in range(len(upper)):
        for j in range(i):
            upper[i, j] = upper[j, i]


@compiled
def _signed_sums(by_feature: Array, strengths: Array) -> Array:
    """Σⱼ strengths[i, j] · sign(xⱼ − xᵢ), for each row i and feature."""
    sums, zero = np.empty((len(strengths), len(by_feature)), np.float32), np.float32(0)
    for i in range(len(strengths)):
        row = strengths[i]
        for k in range(len(by_feature)):
            values, total = by_feature[k], zero
            own = values[i]
            for j in range(len(row)):
                strength = row[j]
                above = strength if values[j] > own else zero
                total += above - (strength if values[j] < own else zero)
            sums[i, k] = total
    return sums
