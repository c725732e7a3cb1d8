"""Q = K for SVR and SVC, and the way back from a solution to a prediction."""

import math

import numpy as np

from rayscreen.compiled.tiles import DOUBLE, QUICK, SINGLE, Precision, is_compiled
from rayscreen.deploy.kernel import Array, Kernel
from rayscreen.deploy.machine import Expansion
from rayscreen.models.training import TrainContext, TrainingSet
from rayscreen.qp.gram import Buffers, MatrixGram, Sample, kernel_gram
from rayscreen.qp.linear import FactorGram
from rayscreen.qp.problem import Gram, Solution
from rayscreen.qp.thresholds import MOSTLY_FREE, PATH_MATRIX_BYTES, SMALL_MATRIX_BYTES, TINY

_SINGLE_ROUNDING = 2.0**-24


def precision_for(kernel: Kernel, sample: Sample, bound: float, tol: float) -> Precision:
    """float32, in which LIBSVM too keeps its kernel, unless its rounding would show at `tol`.

    `bound` is the length of the vector of the samples' bounds.
    """
    if kernel.name == "linear" or sample.size <= TINY:
        return DOUBLE
    entry = 1.0 if kernel.type.unit_diagonal else float(sample.diagonal(kernel).max())
    rounding = _SINGLE_ROUNDING * sample.single_precision_loss(kernel)
    noise = rounding * entry * bound
    in_range = 1e-6 < entry < 1e6 and rounding < 1e-5 and 1e-9 < tol < 1e6
    if not (in_range and noise <= 5 * tol):
        return DOUBLE
    return QUICK if noise <= tol / 2 and is_compiled(kernel, sample.points) else SINGLE


def worth_storing(C: float, bound: Array, context: TrainContext) -> float:
    """The `worth` of a kernel matrix, from a search's plans and the neighbour."""
    start = context.starts[0] if context.starts else None
    if (
        start is not None
        and start.a.shape == bound.shape
        and 16 * len(bound) ** 2 > SMALL_MATRIX_BYTES
    ):
        shares = np.abs(start.a) / bound
        if np.mean((shares > 0) & (shares < 0.999 * shares.max())) > MOSTLY_FREE:
            return math.inf
    return PATH_MATRIX_BYTES if context.path_end and context.path_end > C else 0.0


class Design:
    """A kernel on a sample: as a factor if it is linear, else as a matrix."""

    def __init__(
        self,
        kernel: Kernel,
        sample: Sample,
        precision: Precision,
        buffers: Buffers,
        threads: int,
        worth: float = 0.0,
    ) -> None:
        self.sample = sample
        self.gram: Gram
        if kernel.name == "linear":
            self.gram = FactorGram(sample.points[: sample.size])
        else:
            self.gram = kernel_gram(kernel, sample, precision, buffers, threads, worth)

    def held_out(self, solution: Solution) -> Array:
        """The solution's function on the held-out rows."""
        size = self.sample.size
        if isinstance(self.gram, MatrixGram):
            return self.gram.all_outputs(solution.a)[size:] + solution.b
        return self.sample.points[size:] @ solution.w + solution.b


def expansion(kernel: Kernel, data: TrainingSet, solution: Solution) -> Expansion:
    """The function Σᵢ aᵢ K(·, xᵢ) + b, on its support vectors alone."""
    intercepts = np.array([solution.b])
    if solution.w is not None:
        return Expansion(kernel, None, solution.w[:, None].copy(), intercepts)
    support = solution.a.nonzero()[0]
    return Expansion(kernel, data.vectors(kernel, support), solution.a[support, None], intercepts)
