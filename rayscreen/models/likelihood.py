"""A Gaussian process's marginal likelihood on a block of rows, and its gradient by their places.

The covariance is amplitude · (K + noise / weights); docs/maths.md has the formulas. It only steers
the learning of scales, for which float32 is enough and twice as fast.
"""

import math
from typing import NamedTuple

import numpy as np

from rayscreen.compiled.jit import compiled
from rayscreen.deploy.kernel import Array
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
    else:
        np.sqrt(inverse, out=inverse)
    np.minimum(inverse, _FARTHEST, out=inverse)
    slope = np.exp(-inverse)  # to become −(dK/dr) / r, or −dK/dr for the Laplacian
    if kernel == "matern12":
        inverse, slope = slope, slope / np.maximum(inverse, _NEAREST)
    else:
        inverse = slope * (inverse + 1) if kernel == "matern32" else slope.copy()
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
    # Twice the loss's gradient by the entries of K.
    by_entries = inverse
    by_entries *= outputs
    by_entries -= np.dot(solved, solved.T / np.float32(amplitude))
    by_noise = float(by_entries.diagonal() @ variances) / 2
    by_entries *= slope
    np.fill_diagonal(by_entries, 0)
    by_points = np.empty_like(points)
    by_points[:, looped] = _signed_sums(by_feature, by_entries)
    pulls = by_entries @ squared - by_entries.sum(axis=1)[:, None] * squared
    by_points[:, ~looped] = per_square * pulls
    return Likelihood(loss, by_points, (targets.size - misfit) / 2, by_noise)


def _squared_distances(points: Array) -> Array:
    lengths, ones = np.einsum("ij,ij->i", points, points), np.ones(len(points), np.float32)
    squares = np.c_[points, lengths, ones] @ np.c_[-2 * points, ones, lengths].T
    np.fill_diagonal(squares, 0)
    return np.maximum(squares, 0, out=squares)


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
