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
    by_feature = np.ascontiguousarray(points.T)
    inverse = _distances(by_feature, kernel == "laplacian")
    if kernel != "laplacian":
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
    by_points = _pulls(by_feature, by_entries, kernel == "laplacian")
    return Likelihood(loss, by_points, (targets.size - misfit) / 2, by_noise)


@compiled
def _distances(by_feature: Array, manhattan: bool) -> Array:
    """Manhattan, or else squared Euclidean."""
    count = by_feature.shape[1]
    distances = np.zeros((count, count), np.float32)
    for i in range(count):
        row = distances[i]
        for k in range(len(by_feature)):
            values = by_feature[k]
            own = values[i]
            if manhattan:
                for j in range(count):
                    row[j] += abs(values[j] - own)
            else:
                for j in range(count):
                    row[j] += (values[j] - own) * (values[j] - own)
    return distances


@compiled
def _mirror(upper: Array) -> None:
    for i in range(len(upper)):
        for j in range(i):
            upper[i, j] = upper[j, i]


@compiled
def _pulls(by_feature: Array, strengths: Array, manhattan: bool) -> Array:
    """Σⱼ strengths[i, j] · (xⱼ − xᵢ), or with the signs of those differences."""
    features, count = by_feature.shape
    pulls, zero = np.empty((count, features), np.float32), np.float32(0)
    for i in range(count):
        row = strengths[i]
        for k in range(features):
            values, total = by_feature[k], zero
            own = values[i]
            if manhattan:
                for j in range(count):
                    strength = row[j]
                    total += (strength if values[j] > own else zero) - (
                        strength if values[j] < own else zero
                    )
            else:
                for j in range(count):
                    total += row[j] * (values[j] - own)
            pulls[i, k] = total
    return pulls
