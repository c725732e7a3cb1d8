"""The twin regressors' hat matrix Q of (12), and the way back from a solution to its weights."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from rayscreen.deploy.kernel import Array
from rayscreen.models.training import Workspace
from rayscreen.models.whitening import STORED_ROWS, Factor, Whitening, factorise_shifted, grams_of
from rayscreen.qp.gram import Buffers, StoredGram
from rayscreen.qp.lapack import invert, multiply
from rayscreen.qp.problem import Gram, Solution
from rayscreen.qp.thresholds import FEW_COLUMNS

# The largest bound on the error of a prediction at which Q may be formed by a subtraction.
_INVERSE_NOISE = 1e-5
_STRIP = 64


@dataclass(frozen=True, eq=False)
class Hat:
    """Q for one ridge. `function` gives w and b of f = Q(Sy + a) = Ḡw + b."""

    gram: Gram
    residual: Array  # y − QSy
    function: Callable[[Solution], tuple[Array, float]]


class Hats:
    """The hat matrices of centred features `G`, for any ridge. It keeps the last ridge's."""

    def __init__(
        self, G: Array, removed: float, y: Array, weights: Array, buffers: Buffers
    ) -> None:
        self._G, self._y, self._weights, self._buffers = G, y, weights, buffers
        self._whitening = Whitening(G, weights, G, spanned=True, removed=removed)
        self._kept = Workspace()

    def forms(self, ridge: float, C: float) -> Iterator[Hat]:
        """Q in each form that is accurate for this C, from the fastest to the most robust."""
        (rows, columns), weights = self._G.shape, self._weights
        square = columns > FEW_COLUMNS and rows <= min(1.4 * columns, STORED_ROWS)
        error = self._whitening.noise(ridge) * (1 + C) * np.sqrt(weights.sum() / weights.min())
        if self._whitening.is_first(ridge) and square and error <= _INVERSE_NOISE:
            yield self._kept.get(ridge, partial(self._from_inverse, ridge), slot="inverse")
        yield from self._kept.get(ridge, partial(self._from_factor, ridge), slot="factor")

    def _from_factor(self, ridge: float) -> list[Hat]:
        """Q = ZZᵀ, where the last column of Z belongs to the intercept."""
        factor, level = self._whitening.factor(ridge), self._weights.sum() ** -0.5
        factor = Factor(np.column_stack([factor.Z, np.full(len(self._y), level)]), factor.weights)
        ridge_fit = (self._weights * self._y) @ factor.Z

        def function(solution: Solution) -> tuple[Array, float]:
            u = ridge_fit + factor.project(solution)
            return factor.weights(u[:-1]), u[-1] * level

        residual = self._y - factor.Z @ ridge_fit
        return [Hat(gram, residual, function) for gram in grams_of(factor.Z)]

    def _from_inverse(self, ridge: float) -> Hat:
        """By H(HᵀH + δI)⁻¹Hᵀ = I − δ(HHᵀ + δI)⁻¹, which for a square H needs less work than Z."""
        G, y, weights, H = self._G, self._y, self._weights, self._whitening.fitted()
        Q = self._buffers.take("hat", (len(H), len(H)), np.float64)
        multiply(H, Q)
        factorise_shifted(Q, ridge)
        invert(Q)
        _complete(Q, np.sqrt(ridge / weights), 1 / weights.sum())
        Q[np.diag_indices_from(Q)] += 1 / weights
        gram = StoredGram(Q, self._buffers)
        gram.roundoff = self._whitening.noise(ridge)
        residual = y - Q @ (weights * y)

        def function(solution: Solution) -> tuple[Array, float]:
            # At the optimum of (11), δw = Ḡᵀ(S(y − f) + a).
            a = solution.a
            pull = weights * (residual - gram.times(a)) + a
            return pull @ G / ridge, (weights @ y + a.sum()) / weights.sum()

        return Hat(gram, residual, function)


def _complete(upper: Array, scale: Array, constant: float) -> None:
    """From the upper triangle of a symmetric A, make all of constant − scaleᵢAᵢⱼscaleⱼ."""
    below = np.tri(_STRIP, k=-1, dtype=bool)
    for start in range(0, len(upper), _STRIP):
        stop = min(start + _STRIP, len(upper))
        strip, corner = upper[start:stop, start:], upper[start:stop, start:stop]
        np.copyto(corner, corner.T, where=below[: len(corner), : len(corner)])
        strip *= -scale[start:stop, None] * scale[start:]
        strip += constant
        upper[stop:, start:stop] = upper[start:stop, stop:].T
