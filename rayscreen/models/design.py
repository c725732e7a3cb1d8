"""Q = K for SVR and SVC, and the way back from a solution to a prediction."""

import math
from typing import Any

import numpy as np

from rayscreen.deploy.kernel import Array, Kernel
from rayscreen.deploy.machine import Expansion
from rayscreen.models.training import TrainingSet
from rayscreen.qp.buffers import Buffers
from rayscreen.qp.factor import FactorGram
from rayscreen.qp.gram import KernelGram, Sample
from rayscreen.qp.problem import Gram

_SINGLE_ROUNDING = 2.0**-24


def precision(kernel: Kernel, sample: Sample, largest_bound: float, tol: float) -> Any:
    """float32, in which LIBSVM too keeps its kernel, unless its rounding would show at `tol`."""
    if kernel.name == "linear":
        return np.float64
    entry = float(sample.diagonal(kernel).max())
    rounding = _SINGLE_ROUNDING * sample.single_precision_loss(kernel)
    noise = rounding * entry * largest_bound * math.sqrt(sample.size)
    in_range = 1e-6 < entry < 1e6 and rounding < 1e-5 and 1e-9 < tol < 1e6
    return np.float32 if in_range and noise <= 5 * tol else np.float64


class Design:
    """A kernel on a sample: as a factor if it is linear, else as a matrix."""

    def __init__(
        self, kernel: Kernel, sample: Sample, dtype: Any, buffers: Buffers, threads: int
    ) -> None:
        self.sample = sample
        self.gram: Gram
        if kernel.name == "linear":
            self.gram = FactorGram(sample.points[: sample.size])
        else:
            self.gram = KernelGram(kernel, sample, dtype, buffers, threads)

    def held_out(self, a: Array) -> Array:
        """K(held-out rows, training rows) @ a."""
        size = self.sample.size
        if isinstance(self.gram, KernelGram):
            return self.gram.all_outputs(a)[size:].copy()
        points = self.sample.points
        return points[size:] @ (a @ points[:size])


def expansion(kernel: Kernel, data: TrainingSet, duals: Array, intercepts: Any) -> Expansion:
    """The functions Σᵢ duals[i, k] K(·, xᵢ) + intercepts[k], on their support vectors alone."""
    intercepts = np.asarray(intercepts, np.float64)
    if kernel.name == "linear":
        return Expansion(kernel, None, data.X.T @ duals, intercepts)
    support = np.flatnonzero(duals.any(axis=1))
    vectors = data.rows[support] if kernel.name == "precomputed" else data.X[support]
    return Expansion(kernel, vectors, duals[support], intercepts)
