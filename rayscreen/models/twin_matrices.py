"""The twin models' matrices Q = F(HᵀH + δI)⁻¹Fᵀ, for any ridge δ.

`Whitening` gives the factor Z of Q = ZZᵀ, equation (13). For the regressors F = H, and `Hats` turns
it into the hat matrix of (12), with the way back from a solution to its weights.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from scipy.linalg import lapack, solve_triangular

from rayscreen.deploy.kernel import Array
from rayscreen.models.training import Workspace
from rayscreen.qp.gram import Buffers, StoredGram
from rayscreen.qp.lapack import cholesky, divide, invert, multiply
from rayscreen.qp.linear import FactorGram
from rayscreen.qp.newton import ROUNDING
from rayscreen.qp.problem import Gram, Solution
from rayscreen.qp.thresholds import FEW_COLUMNS
from rayscreen.system.lazy import cached_property

# How large the rounding error of HᵀH may be, as a share of δ, for its Cholesky factor and for its
# truncated spectrum to give predictions to about 1e-5.
_CHOLESKY_NOISE = 1e-4
_SPECTRUM_NOISE = 1e-7
_NEGLIGIBLE = 1e-10  # an eigenvalue of Q
# Up to here Q is cheap to form, and steps on its entries beat steps on Z.
STORED_ROWS = 2500

# The largest bound on the error of a prediction at which Q may be formed by a subtraction.
_INVERSE_NOISE = 1e-5
_STRIP = 64
_TALL = 16  # rows a column


def grams_of(Z: Array) -> tuple[Gram, ...]:
    """Q = ZZᵀ in the forms to try: a formed Q is faster, but can be too ill-conditioned."""
    if len(Z) <= STORED_ROWS and Z.shape[1] > FEW_COLUMNS:
        return StoredGram(Z @ Z.T), FactorGram(Z)
    return (FactorGram(Z),)


@dataclass(frozen=True, eq=False)
class Factor:
    """Z = FM, where MMᵀ = (HᵀH + δI)⁻¹. `weights(u)` is Mu."""

    Z: Array
    weights: Callable[[Array], Array]

    def project(self, solution: Solution) -> Array:
        """Zᵀa. The linear path has it already, and more accurately."""
        return solution.a @ self.Z if solution.w is None else solution.w


@dataclass(frozen=True, eq=False)
class _Spectrum:
    """HᵀH = V diag(values) Vᵀ with rising values, and `rotated` = FV if that is small to keep."""

    values: Array
    V: Array
    rotated: Array | None


class Whitening:
    """H holds the rows that a model fits, each times the root of its weight, and F those it pushes.

    `spanned` says that the rows of F lie in the span of those of H, so that the directions
    which H lacks can be dropped. `removed` is the norm of what centring took from H: its rounding
    error stays behind, and must not be fitted.
    """

    def __init__(
        self, rows: Array, weights: Array, pushed: Array, spanned: bool, removed: float = 0.0
    ) -> None:
        self._removed = removed
        self._rows, self._weights, self._pushed, self._spanned = rows, weights, pushed, spanned
        self._first: float | None = None

    def is_first(self, ridge: float) -> bool:
        """Whether this is the first ridge asked for, and so may well be the only one."""
        self._first = self._first or ridge
        return ridge == self._first

    def noise(self, ridge: float) -> float:
        """The rounding error of HᵀH + δI as a share of δ."""
        return ROUNDING * (1 + self._trace / ridge)

    def factor(self, ridge: float) -> Factor:
        """One ridge needs only a Cholesky factor; from the second on, one spectrum serves all."""
        first, noise = self.is_first(ridge), self.noise(ridge)
        if noise > _CHOLESKY_NOISE:
            return self._scaled(self._from_rows, ridge)
        # Beside the work on a tall F, the spectrum is cheap, and it may drop columns.
        tall = len(self._pushed) > _TALL * self._rows.shape[1]
        if noise > _SPECTRUM_NOISE or (first and not tall):
            return self._triangular(ridge)
        return self._scaled(self._from_product, ridge)

    def fitted(self) -> Array:
        """H."""
        unweighted = (self._weights == 1).all()
        return self._rows if unweighted else self._rows * np.sqrt(self._weights)[:, None]

    @cached_property
    def _trace(self) -> float:
        return float(np.einsum("ij,ij->i", self._rows, self._rows) @ self._weights)

    @cached_property
    def _product(self) -> Array:
        fitted = self.fitted()
        return fitted.T @ fitted

    def _triangular(self, ridge: float) -> Factor:
        upper, Z = self._product.copy(), self._pushed.copy()
        factorise_shifted(upper, ridge)
        divide(Z, upper)
        return Factor(Z, lambda u: solve_triangular(upper, u, check_finite=False))

    def _scaled(self, spectrum: _Spectrum, ridge: float) -> Factor:
        dropped = np.searchsorted(spectrum.values, _NEGLIGIBLE * ridge) if self._spanned else 0
        V, scale = spectrum.V[:, dropped:], 1 / np.sqrt(spectrum.values[dropped:] + ridge)
        if spectrum.rotated is None:
            Z = self._pushed @ (V * scale)
        else:
            Z = spectrum.rotated[:, dropped:] * scale
        return Factor(Z, lambda u: V @ (scale * u))

    @cached_property
    def _from_product(self) -> _Spectrum:
        """A pivoted Cholesky factor shrinks the eigenproblem to the numerical rank."""
        product = self._product
        if self._spanned and len(product) > FEW_COLUMNS:
            upper, pivots, rank, _ = lapack.dpstrf(product, ROUNDING * self._trace)
            if rank < 0.85 * len(product):
                root = np.triu(upper[:rank])[:, np.argsort(pivots)]
                values, vectors = np.linalg.eigh(root @ root.T)
                kept = values > ROUNDING * self._trace
                return self._spectrum(
                    values[kept], root.T @ (vectors[:, kept] / values[kept] ** 0.5)
                )
        values, vectors = np.linalg.eigh(product)
        return self._spectrum(np.maximum(values, 0), vectors)

    @cached_property
    def _from_rows(self) -> _Spectrum:
        """The singular values of H itself: HᵀH has lost half of their digits."""
        _, singular, transposed = np.linalg.svd(_triangle(self.fitted()))
        values = np.zeros(len(transposed))
        floor = 50 * ROUNDING * max(singular[0], self._removed)
        values[: len(singular)] = np.where(singular > floor, singular**2, 0)
        return self._spectrum(values[::-1], np.ascontiguousarray(transposed[::-1].T))

    def _spectrum(self, values: Array, V: Array) -> _Spectrum:
        small = self._pushed.size <= STORED_ROWS**2
        return _Spectrum(values, V, self._pushed @ V if small else None)


def factorise_shifted(product: Array, ridge: float | Array) -> None:
    """Replace the upper triangle of HᵀH or HHᵀ by the Cholesky factor of that matrix plus δI."""
    product[np.diag_indices_from(product)] += ridge
    definite = cholesky(product)
    assert definite, "the ridge is far above the product's rounding error"


def _triangle(rows: Array) -> Array:
    """R of the QR factorisation, a block of rows at a time, as NumPy makes two copies of them."""
    triangle: Any = rows[:0]
    step = max(8192, 4 * rows.shape[1])
    for start in range(0, len(rows), step):
        triangle = np.linalg.qr(np.vstack([triangle, rows[start : start + step]]), mode="r")
    return triangle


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
