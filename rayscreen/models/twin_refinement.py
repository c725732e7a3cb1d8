"""A twin regressor's bound functions (11) by iterative refinement (16), without forming Q.

A cheap T with TTᵀ ≈ (ḠᵀSḠ + δI)⁻¹ gives the steps and G itself the residuals, so T decides only
how many steps it takes. Only the samples of a working set need their rows of Z = ḠT.
Reading G and T from memory is most of a step, so the two functions take their steps together.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from rayscreen.compiled.jit import compiled
from rayscreen.compiled.stored import add_rows, multiply_rows
from rayscreen.deploy.kernel import Array
from rayscreen.qp.gram import Buffers, StoredGram
from rayscreen.qp.lapack import cholesky, divide, invert, multiply
from rayscreen.qp.optimality import clip, measure
from rayscreen.qp.problem import Options, Problem, Solution, Start
from rayscreen.qp.solve import solve
from rayscreen.system.lazy import cached_property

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
_CACHED_ROWS = 8  # of G


class Box(NamedTuple):
    """A bound function's l of (11), and the range of its a."""

    limit: Array
    lo: Array
    hi: Array


class _Triangular:
    """T = R⁻¹."""

    def __init__(self, G: Array, upper: Array) -> None:
        self._G, self._upper = G, upper

    def rows(self, F: Array) -> Array:
        """FT, for one row or many."""
        return _divided(F, self._upper)

    def weights(self, u: Array) -> Array:
        """Tu, for one u or a few."""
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
        return self._solved(u[..., :-1]) + u[..., -1:] * self._z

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

    def whitened(self, descent: Array) -> Array:
        """Negative gradients by v, in the coordinates of Z."""
        assert self.whitener
        u = self.whitener.rows(descent[:, :-1])
        return np.concatenate([u, descent[:, -1:] * self._total**-0.5], axis=1, dtype=u.dtype)

    def steps(self, u: Array) -> Array:
        """The changes of v for steps u in those coordinates."""
        assert self.whitener
        return np.hstack([self.whitener.weights(u[:, :-1]), u[:, -1:] / np.sqrt(self._total)])

    def ridge_fit(self) -> Array:
        """Roughly v for a = 0."""
        pull = self.weights * self.y
        return self.steps(self.whitened(np.append(pull @ self.G, pull.sum())[None]))[0]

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


class _Refinement:
    """One bound function on its way. It has ended once it has a `solution`."""

    def __init__(self, squares: LeastSquares, box: Box, v: Array) -> None:
        self.box, self.v, self.a = box, v, np.zeros(len(box.limit))
        self.working = _WorkingSet(squares, box.lo, box.hi)
        self.solution: Solution | None = None
        self._weights = squares.weights
        self._history: list[tuple[Array, Array]] = []
        self._count, self._first, self._moved = 0, 0.0, 0.0

    def improve(self, a: Array, residual: Array, u: Array, options: Options) -> Array:
        """Go on from a gradient step to `a` and the smooth part's step u. Returns all the step."""
        (_, lo, hi), weights, working = self.box, self._weights, self.working
        moved, before = float(np.linalg.norm((a - self.a) / weights)), self._moved
        violation, _, gap, _ = measure(a, residual, lo, hi, 0.0, False)
        # ‖u‖ bounds how far the outputs behind `residual` are from Q(Sy + a).
        error = float(np.maximum(violation, np.linalg.norm(u) / np.sqrt(weights.mean())))
        self.a, self._moved, self._first = a, moved, self._first or error
        self._count += 1
        goes_on = options.tol < error < _MOST_GROWTH * self._first and self._count < _MOST_STEPS
        if not goes_on or options.expired():
            self._end(residual, gap, error <= options.tol, options)
            return u
        if moved > options.tol / 4:
            self._history.clear()
            if self._count > _GRADIENT_STEPS and (len(working.samples) or moved > _FAST * before):
                working.admit(a, residual)
        inner = replace(options, tol=max(options.tol / 4, _INNER_TOL * error))
        return working.improve(a, residual, u, inner)

    def move(self, u: Array, change: Array) -> None:
        """By the step u, which is this change of v."""
        self._history = [*self._history[1 - _MEMORY :], (u, np.append(self.a, self.v + change))]
        a, self.v = np.split(_extrapolated(self._history), [len(self.a)])
        self.a = a.clip(self.box.lo, self.box.hi)

    def _end(self, residual: Array, gap: float, converged: bool, options: Options) -> None:
        self.solution = Solution(
            a=self.a,
            b=0.0,
            residual=residual,
            width=float((self.box.hi - self.box.lo).sum()),
            gap=max(gap, 0.0),
            converged=converged,
            timed_out=not converged and options.expired(),
            iterations=self._count + self.working.steps,
            proved=self.working.proved / len(residual),
            set_aside=float(self.working.outside.mean()),
        )


def refine(
    squares: LeastSquares, boxes: Sequence[Box], options: Options
) -> list[tuple[Solution, Array]]:
    """For each, the solution of (12) and its v. It is unconverged if T was too rough."""
    start = squares.ridge_fit()
    every = [_Refinement(squares, box, start) for box in boxes]
    while going := [each for each in every if each.solution is None]:
        v, a = np.array([each.v for each in going]), np.array([each.a for each in going])
        # Q is at most S⁻¹, so a projected gradient step of this length descends.
        lengths = np.array([each.working.outside * squares.weights for each in going])
        terms = squares.G, squares.y, squares.weights, np.array([each.box for each in going])
        residuals, descent = gradient_step(*terms, lengths, v, a)
        descent[:, :-1] -= squares.ridge * v[:, :-1]
        u = squares.whitened(descent)
        for k, each in enumerate(going):
            u[k] = each.improve(a[k], residuals[k], u[k], options)
        for each, step, change in zip(going, u, squares.steps(u), strict=True):
            if each.solution is None:
                each.move(step, change)
    return [(each.solution, each.v) for each in every if each.solution]


@compiled
def gradient_step(
    G: Array, y: Array, weights: Array, boxes: Array, lengths: Array, v: Array, a: Array
) -> tuple[Array, Array]:
    """Move each `a` along its residual l − f. Returns those, and [Ḡ 1]ᵀ(S(y − f) + a).

    Both products take a few rows of G at a time, so that it is read from memory once.
    """
    residuals, sums = np.empty(a.shape), np.empty(v.shape)
    for k in range(len(v)):
        for j in range(v.shape[1]):
            sums[k, j] = 0.0
    rows, values = np.empty(_CACHED_ROWS, np.int64), np.empty(_CACHED_ROWS)
    for first in range(0, len(G), _CACHED_ROWS):
        count = min(_CACHED_ROWS, len(G) - first)
        for j in range(count):
            rows[j] = first + j
        for k in range(len(v)):
            multiply_rows(G, rows[:count], v[k, :-1], values)
            for j in range(count):
                i, f = first + j, values[j] + v[k, -1]
                residuals[k, i] = boxes[k, 0, i] - f
                moved = a[k, i] + lengths[k, i] * residuals[k, i]
                a[k, i] = clip(moved, boxes[k, 1, i], boxes[k, 2, i])
                values[j] = weights[i] * (y[i] - f) + a[k, i]
                sums[k, -1] += values[j]
            add_rows(G, rows[:count], values, sums[k, :-1])
    return residuals, sums


def _extrapolated(history: list[tuple[Array, Array]]) -> Array:
    """Anderson's method: the affine mix of the points whose mix of steps is the shortest."""
    steps, points = (np.array(part, np.float64) for part in zip(*history, strict=True))
    shares = np.linalg.lstsq((steps[:-1] - steps[-1]).T, -steps[-1], rcond=1e-6)[0]
    return points[-1] + shares @ (points[:-1] - points[-1])
