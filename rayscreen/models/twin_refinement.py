"""A twin regressor's bound function (11) by iterative refinement (16), without forming Q.

A cheap T with TTᵀ ≈ (ḠᵀSḠ + δI)⁻¹ gives the steps and G itself the residuals, so T decides only
how many steps it takes. Only the samples of a working set need their rows of Z = ḠT.
"""

import itertools
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from rayscreen.deploy.kernel import Array
from rayscreen.qp.gram import Buffers, StoredGram
from rayscreen.qp.lapack import cholesky, divide, invert, multiply
from rayscreen.qp.optimality import measure
from rayscreen.qp.problem import Options, Problem, Solution, Start
from rayscreen.qp.solve import solve

_SINGLE = float(np.finfo(np.float32).eps)
# How large the rounding error of HᵀH may be, as a share of δ, for steps that converge fast.
_SINGLE_NOISE, _DOUBLE_NOISE = 1.5, 1e-4
_FACTOR_NOISE = 0.03  # and that of its factor, as a share of √δ

_MOST_STEPS, _MOST_GROWTH = 50, 100  # of the first error; beyond either, T is too rough
_GRADIENT_STEPS = 2  # before any sample joins the working set; one costs what 40 rows of Z do
_HORIZON = 3  # gradient steps; a sample that reaches its bound in fewer need not join
_NEWCOMERS = 0.1  # of the samples, in one step; once these have moved, many others settle
_WORTH_INVERTING = 0.3  # of the samples, in one bound's working set
_FAST = 0.42  # a gradient step this much shorter than the last needs no working set
_SPARE = 24  # samples near the edge that join with them
_MEMORY = 6  # steps that Anderson's extrapolation combines
_INNER_TOL = 0.003  # of the present error


class _Triangular:
    """T = R⁻¹."""

    def __init__(self, G: Array, upper: Array) -> None:
        self._G, self._upper = G, upper

    def rows(self, F: Array) -> Array:
        """FT, for one row or many."""
        return _divided(F, self._upper)

    def weights(self, u: Array) -> Array:
        """Tu."""
        return _divided(u, self._upper, transposed=True)

    def of_samples(self, samples: Array, expected: int) -> Array:
        """Their rows of Z, of about `expected` that will be wanted."""
        return self.rows(self._G[samples])


class _Shifted(_Triangular):
    """T = [P z] of (17), where P⁻¹ = A + √δI = RᵀR, and z makes up for the centring."""

    def __init__(self, G: Array, upper: Array, centre: Array, root: Array, ridge: float) -> None:
        super().__init__(G, upper)
        self._centre, self._root, self._shift = centre, root, ridge**0.5
        # Centring adds zzᵀ to the inverse, where z = Av/√(δqᵀv), v = (A² + δI)⁻¹q and q = S^½1.
        # `series` tends to P⁻¹v.
        first = series = self._solved(root).astype(np.float64)
        for _ in range(3):
            series = first + 2 * self._shift * self._solved(self._times_ap(series))
        self._z = self._times_ap(series) / np.sqrt(ridge * (first @ series))
        self._inverse: Array | None = None

    def rows(self, F: Array) -> Array:
        return self._with_z(self._solved(F), F)

    def weights(self, u: Array) -> Array:
        return self._solved(u[:-1]) + u[-1] * self._z

    def of_samples(self, samples: Array, expected: int) -> Array:
        """With P itself at hand, AP = I − √δP costs nothing."""
        if self._inverse is None:
            if expected < _WORTH_INVERTING * len(self._G):
                return super().of_samples(samples, expected)
            self._inverse = np.triu(self._upper)
            invert(self._inverse)
        Z = self._inverse[samples] + self._inverse[:, samples].T
        diagonal = np.arange(len(samples)), samples
        Z *= -self._shift
        Z[diagonal] = 1 + Z[diagonal] / 2
        Z /= self._root[samples, None]
        Z -= self._solved(self._centre)
        return self._with_z(Z, self._G[samples])

    def _solved(self, F: Array) -> Array:
        return _divided(_divided(F, self._upper), self._upper, transposed=True)

    def _times_ap(self, vector: Array) -> Array:
        return vector - self._shift * self._solved(vector)

    def _with_z(self, solved: Array, F: Array) -> Array:
        return np.concatenate([solved, (F @ self._z)[..., None]], axis=-1, dtype=np.float32)


@dataclass(frozen=True, eq=False)
class LeastSquares:
    """The smooth part of (11), for centred features G. A function is v = (w, b).

    `centre` is what centring took from G, if G was a positive definite kernel on all rows.
    """

    G: Array
    y: Array
    weights: Array
    ridge: float
    centre: Array | None
    buffers: Buffers

    @cached_property
    def whitener(self) -> _Triangular | None:
        """The cheapest T that rounding allows."""
        fits_single = 1e-12 < self.ridge < 1e12
        if self.centre is not None and fits_single and self.ridge**0.5 > 2 * _SINGLE * self._total:
            return self._from_kernel(self.centre)
        size = float(np.einsum("ij,ij->i", self.G, self.G) @ self.weights) / self.ridge
        upper = self._factor("f") if fits_single and size * _SINGLE < _SINGLE_NOISE else None
        if upper is None and size * np.finfo(float).eps < _DOUBLE_NOISE:
            upper = self._factor("d")
        if upper is None:
            return None
        # The factor's condition number is only the root of the product's.
        single = fits_single and size**0.5 * _SINGLE < _FACTOR_NOISE
        return _Triangular(self.G, upper.astype("f", copy=False) if single else upper)

    def rows(self, samples: Array, expected: int) -> Array:
        """Of Z, with a last column for the intercept."""
        assert self.whitener
        Z = self.whitener.of_samples(samples, expected)
        return np.column_stack([Z, np.full(len(Z), self._total**-0.5, Z.dtype)])

    def descent(self, v: Array, f: Array, a: Array) -> Array:
        """The negative gradient at v, whose outputs are f, in the coordinates of Z."""
        assert self.whitener
        pull = self.weights * (self.y - f) + a
        u = self.whitener.rows(pull @ self.G - self.ridge * v[:-1])
        return np.append(u, u.dtype.type(pull.sum() * self._total**-0.5))

    def step(self, u: Array) -> Array:
        """The change of v for a step u in those coordinates."""
        assert self.whitener
        return np.append(self.whitener.weights(u[:-1]), float(u[-1]) * self._total**-0.5)

    @cached_property
    def ridge_fit(self) -> Array:
        """Roughly v for a = 0."""
        zeros = np.zeros(len(self.y))
        return self.step(self.descent(np.zeros(self.G.shape[1] + 1), zeros, zeros))

    @cached_property
    def _total(self) -> float:
        return float(self.weights.sum())

    def _from_kernel(self, centre: Array) -> _Triangular | None:
        """(17)."""
        root = np.sqrt(self.weights)
        upper = np.empty(self.G.shape, np.float32)
        # The constant keeps the factor clear of subnormal numbers, which are slow.
        np.add(self.G, centre + 1e-9 * root, out=upper, casting="same_kind")
        if (root != 1).any():
            upper *= root[:, None].astype(np.float32)
        upper[np.diag_indices_from(upper)] += self.ridge**0.5
        return _Shifted(self.G, upper, centre, root, self.ridge) if cholesky(upper) else None

    def _factor(self, dtype: Any) -> Array | None:
        """The Cholesky factor of HᵀH + δI."""
        H = self.G
        if H.dtype != dtype or (self.weights != 1).any():
            H = np.empty(H.shape, dtype)
            np.multiply(self.G, np.sqrt(self.weights)[:, None], out=H, casting="same_kind")
        upper = np.zeros((H.shape[1],) * 2, dtype)
        multiply(H, upper, transposed=True)
        upper[np.diag_indices_from(upper)] += self.ridge
        return upper if cholesky(upper) else None


def _divided(rows: Array, upper: Array, transposed: bool = False) -> Array:
    rows = rows.astype(upper.dtype)
    divide(rows, upper, transposed)
    return rows


class _WorkingSet:
    """The samples that are solved for together, on their ZZᵀ. It only grows."""

    Z: Array
    gram: StoredGram

    def __init__(self, squares: LeastSquares, lo: Array, hi: Array) -> None:
        self.squares, self.lo, self.hi = squares, lo, hi
        self.samples, self.outside = np.empty(0, np.int64), np.ones(len(lo), np.bool_)
        self.steps, self.proved = 0, 0.0

    def admit(self, a: Array, residual: Array) -> None:
        """The samples that gradient steps will not soon settle, and a few near the edge."""
        weights, above, below = self.squares.weights, self.hi - a, a - self.lo
        ahead = np.where(residual > 0, above, below)
        slow = self.outside & (ahead > _HORIZON * weights * np.abs(residual))
        if slow.any():
            rank = np.where(slow, -np.minimum(above, below) / weights, np.abs(residual))
            order = np.argsort(rank)
            count = min(slow.sum(), int(_NEWCOMERS * len(a))) + _SPARE
            new = order[self.outside[order]][:count]
            self._extend(new, self.squares.rows(new, len(self.samples) + slow.sum()))

    def _extend(self, new: Array, rows: Array) -> None:
        old = len(self.samples)
        self.samples, self.outside[new] = np.append(self.samples, new), False
        Q = np.empty((len(self.samples),) * 2)
        Q[old:, old:] = rows @ rows.T
        if old:
            Q[:old, :old], Q[old:, :old] = self.gram.matrix, rows @ self.Z.T
            Q[:old, old:] = Q[old:, :old].T
        # This keeps Q definite in spite of rounding. It shortens steps, but keeps their limit.
        diagonal = np.arange(old, len(Q))
        Q[diagonal, diagonal] *= 1 + 30 * float(np.finfo(rows.dtype).eps)
        self.Z = np.vstack([self.Z, rows]) if old else rows
        self.gram = StoredGram(Q, self.squares.buffers)

    def improve(self, a: Array, residual: Array, u: Array, options: Options) -> Array:
        """Solve for these samples' a, given the smooth part's step u. Returns all the step."""
        samples = self.samples
        if not len(samples):
            return u
        old, lo, hi = a[samples], self.lo[samples], self.hi[samples]
        p = residual[samples] - self.Z @ u + self.gram.times(old)
        problem = Problem(self.gram, p, 0.0, lo, hi, equality=False)
        solution = solve(problem, options, Start(old, problem.width))
        a[samples] = solution.a
        self.steps += solution.iterations
        self.proved = solution.proved * len(samples)
        return u + (solution.a - old).astype(u.dtype) @ self.Z


def refine(
    squares: LeastSquares, limit: Array, lo: Array, hi: Array, options: Options
) -> tuple[Solution, Array]:
    """The solution of (12) and its v. It is unconverged if T was too rough."""
    n, weights = len(limit), squares.weights
    a, v, working = np.zeros(n), squares.ridge_fit, _WorkingSet(squares, lo, hi)
    history: list[tuple[Array, Array]] = []
    first, moved = 0.0, 0.0
    for count in itertools.count(1):
        f = squares.G @ v[:-1] + v[-1]
        residual = limit - f
        # Q is at most S⁻¹, so a projected gradient step of this length descends.
        last, a = a, np.clip(a + working.outside * weights * residual, lo, hi)
        moved, before = float(np.linalg.norm((a - last) / weights)), moved
        u = squares.descent(v, f, a)
        violation, _, gap, _ = measure(a, residual, lo, hi, 0.0, False)
        # ‖u‖ bounds how far the outputs behind `residual` are from Q(Sy + a).
        error = float(np.maximum(violation, np.linalg.norm(u) / np.sqrt(weights.mean())))
        first = first or error
        if (
            not options.tol < error < _MOST_GROWTH * first
            or count == _MOST_STEPS
            or options.expired()
        ):
            break
        if moved > options.tol / 4:
            history.clear()
            if count > _GRADIENT_STEPS and (len(working.samples) or moved > _FAST * before):
                working.admit(a, residual)
        inner = replace(options, tol=max(options.tol / 4, _INNER_TOL * error))
        u = working.improve(a, residual, u, inner)
        history = [*history[1 - _MEMORY :], (u, np.append(a, v + squares.step(u)))]
        a, v = np.split(_extrapolated(history), [n])
        a = a.clip(lo, hi)
    converged = error <= options.tol
    return Solution(
        a=a,
        b=0.0,
        residual=residual,
        width=float((hi - lo).sum()),
        gap=max(gap, 0.0),
        converged=converged,
        timed_out=not converged and options.expired(),
        iterations=count + working.steps,
        proved=working.proved / n,
        set_aside=float(working.outside.mean()),
    ), v


def _extrapolated(history: list[tuple[Array, Array]]) -> Array:
    """Anderson's method: the affine mix of the points whose mix of steps is the shortest."""
    steps, points = (np.array(part, np.float64) for part in zip(*history, strict=True))
    shares = np.linalg.lstsq((steps[:-1] - steps[-1]).T, -steps[-1], rcond=1e-6)[0]
    return points[-1] + shares @ (points[:-1] - points[-1])
