"""The factor Z of a twin model's Q = F(HᵀH + δI)⁻¹Fᵀ, for any ridge δ: equation (13)."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy.linalg import lapack, solve_triangular

from rayscreen.deploy.kernel import Array
from rayscreen.qp.gram import StoredGram
from rayscreen.qp.lapack import cholesky, divide
from rayscreen.qp.linear import FactorGram
from rayscreen.qp.newton import ROUNDING
from rayscreen.qp.problem import Gram, Solution
from rayscreen.qp.thresholds import FEW_COLUMNS

# How large the rounding error of HᵀH may be, as a share of δ, for its Cholesky factor and for its
# truncated spectrum to give predictions to about 1e-5.
_CHOLESKY_NOISE = 1e-4
_SPECTRUM_NOISE = 1e-7
_NEGLIGIBLE = 1e-10  # an eigenvalue of Q
# Up to here Q is cheap to form, and steps on its entries beat steps on Z.
STORED_ROWS = 2500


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
        self._trace = float(np.einsum("ij,ij->i", rows, rows) @ weights)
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
        tall = len(self._pushed) > 4 * self._rows.shape[1]
        if noise > _SPECTRUM_NOISE or (first and not tall):
            return self._triangular(ridge)
        return self._scaled(self._from_product, ridge)

    def fitted(self) -> Array:
        """H."""
        unweighted = (self._weights == 1).all()
        return self._rows if unweighted else self._rows * np.sqrt(self._weights)[:, None]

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


def factorise_shifted(product: Array, ridge: float) -> None:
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
