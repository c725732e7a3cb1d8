"""The twin regressors: two bound functions (11), each the solution of one problem (12)."""

from abc import abstractmethod
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import RegressorMixin

from rayscreen.deploy.kernel import Array
from rayscreen.deploy.machine import Machine
from rayscreen.models.training import Fit, TrainContext, TrainingSet
from rayscreen.models.twin_base import TwinEstimator, TwinFit
from rayscreen.models.twin_features import Columns
from rayscreen.models.twin_matrices import Hat, Hats
from rayscreen.models.twin_refinement import Box, LeastSquares, refine
from rayscreen.qp.gram import Buffers
from rayscreen.qp.problem import Options, Problem, Solution

# The trace of K that a fit may omit, over √δ/(1 + C). Predictions then move by about 1e-5.
_NEGLIGIBLE = 1e-3
_FEWEST_REFINED = 1200  # columns; with fewer, Q costs less than the passes of refinement

Function = tuple[Array, float]  # w on G and b, in the target's units


class Bound(NamedTuple):
    """A function that fits y + `fitted`, and pays `C` to be on the wrong side of y + `limit`."""

    side: int  # +1: it is pushed above the limit; −1: below
    C: float
    fitted: float
    limit: float


def _spread(data: TrainingSet) -> float:
    share = data.weights / data.weights.sum()
    deviation = np.sqrt(share @ (data.y - share @ data.y) ** 2) if np.ptp(data.y) else 0.0
    return float(deviation) or 1.0


class _Regression:
    """All that depends on the fold and the kernel alone. y is standardised, as tol is relative."""

    def __init__(self, columns: Columns, data: TrainingSet, exact: bool, buffers: Buffers) -> None:
        self.columns, self.weights, self.buffers = columns, data.weights, buffers
        self._is_new = True
        share = data.weights / data.weights.sum()
        self.mean = float(share @ data.y)
        self.spread = _spread(data)
        self.y = (data.y - self.mean) / self.spread
        G = columns.values
        # Subtracting a row first makes a constant column exactly zero.
        self.centre = G[0].copy()
        G -= self.centre
        offset = share @ G
        G -= offset
        self.centre += offset
        rounded = 0.0 if exact else float(np.linalg.norm(self.centre))
        self.hats = Hats(G, rounded * data.weights.sum() ** 0.5, self.y, data.weights, buffers)

    def for_one_fit(self, ridge: float, allowed: bool) -> LeastSquares | None:
        """What refinement needs, if it pays. A second fit suggests many more, which repay Q."""
        is_new, self._is_new, G = self._is_new, False, self.columns.values
        if not (allowed and is_new and G.shape[1] >= _FEWEST_REFINED):
            return None
        centre = self.centre if self.columns.is_kernel else None
        squares = LeastSquares(G, self.y, self.weights, ridge, centre, self.buffers)
        return squares if squares.whitener else None

    def refined(
        self, squares: LeastSquares, bounds: tuple[Bound, ...], options: Options
    ) -> dict[int, tuple[Solution, Function]]:
        """By their index, the bounds for which refinement did not fail."""
        boxes = [Box(self.y + self._offset(bound), *self._box(bound)) for bound in bounds]
        return {
            index: (solution, self._in_units(v[:-1], v[-1], bounds[index]))
            for index, (solution, v) in enumerate(refine(squares, boxes, options))
            if solution.converged or solution.timed_out
        }

    def problem(self, hat: Hat, bound: Bound) -> Problem:
        """(12)."""
        p = hat.residual + self._offset(bound)
        return Problem(hat.gram, p, 0.0, *self._box(bound), equality=False)

    def function(self, hat: Hat, solution: Solution, bound: Bound) -> Function:
        """f = Q(St + a)."""
        return self._in_units(*hat.function(solution), bound)

    def _offset(self, bound: Bound) -> float:
        """Q reproduces constants, so only the distance between the two offsets enters."""
        return (bound.limit - bound.fitted) / self.spread

    def _box(self, bound: Bound) -> tuple[Array, Array]:
        edge = bound.side * bound.C / self.spread * self.weights
        return np.minimum(edge, 0), np.maximum(edge, 0)

    def _in_units(self, w: Array, b: float, bound: Bound) -> Function:
        intercept = self.mean + bound.fitted + self.spread * (b - self.centre @ w)
        return self.spread * self.columns.lift(w), intercept


class TwinRegressor(RegressorMixin, TwinEstimator):
    """The mean of a lower and an upper bound function. A family says what each one fits."""

    def __init__(
        self,
        *,
        kernel: Any = "rbf",
        gamma: float | str = "scale",
        degree: int = 3,
        coef0: float = 0.0,
        C: float = 1.0,
        epsilon: float = 0.1,
        ridge: float = 0.03,
        n_basis: int | str = "auto",
        tol: float = 1e-7,
        C1: float | None = None,
        C2: float | None = None,
        epsilon1: float | None = None,
        epsilon2: float | None = None,
        screening: bool | str = True,
        solver: str = "auto",
        max_iter: int = -1,
    ) -> None:
        self.kernel = kernel
        self.gamma = gamma
        self.degree = degree
        self.coef0 = coef0
        self.C = C
        self.epsilon = epsilon
        self.ridge = ridge
        self.n_basis = n_basis
        self.tol = tol
        self.C1 = C1
        self.C2 = C2
        self.epsilon1 = epsilon1
        self.epsilon2 = epsilon2
        self.screening = screening
        self.solver = solver
        self.max_iter = max_iter

    @abstractmethod
    def _bounds(self, C1: float, C2: float, epsilon1: float, epsilon2: float) -> tuple[Bound, ...]:
        """The lower bound function, then the upper."""

    def train(self, data: TrainingSet, context: TrainContext) -> Fit:
        # The linear kernel's features are exact, however far from zero.
        exact, buffers = self.kernel == "linear", context.workspace.buffers
        build = partial(_Regression, data=data, exact=exact, buffers=buffers)
        negligible = _NEGLIGIBLE * self.ridge**0.5 / (1 + max(self._penalties()) / _spread(data))
        kept = self._shared(build, negligible, data, context)
        regression: _Regression = kept.made
        epsilons = (self.epsilon if e is None else e for e in (self.epsilon1, self.epsilon2))
        ridge, options = float(self.ridge), self._options(context, 1.0)
        # Refinement is a way of setting samples aside, and takes steps of its own.
        plain = options.set_aside and options.solver == "auto" and options.max_iter < 0
        squares = regression.for_one_fit(ridge, plain and not context.path_end)
        bounds = self._bounds(*self._penalties(), *epsilons)
        solved = regression.refined(squares, bounds, options) if squares else {}
        del squares  # Q may need its memory
        for index, bound in enumerate(bounds):
            if index not in solved:
                hats = regression.hats.forms(ridge, bound.C / regression.spread)
                problem = partial(regression.problem, bound=bound)
                function = partial(regression.function, bound=bound)
                solved[index] = self._solve_in_turn(hats, problem, function, context, index)
        solutions, functions = zip(*(solved[index] for index in range(len(bounds))), strict=True)
        weights, intercepts = (np.array(part).T for part in zip(*functions, strict=True))
        machine = Machine(kept.features.expansion(weights, intercepts), "mean")
        outputs = kept.outputs(weights, intercepts)
        return TwinFit(machine, solutions, outputs, kept.features.basis)

    def predict_bounds(self, X: Any) -> Array:
        """The lower and the upper bound function, shape (len(X), 2); `predict` is their mean."""
        return self._outputs(X)


class TSVR(TwinRegressor):
    """Peng's twin support vector regression. See docs/models.md.

    C1 and epsilon1 belong to the lower bound, which fits y − ε₁ and is pushed below it.
    """

    def _bounds(self, C1: float, C2: float, epsilon1: float, epsilon2: float) -> tuple[Bound, ...]:
        return Bound(-1, C1, -epsilon1, -epsilon1), Bound(+1, C2, epsilon2, epsilon2)


class TWSVR(TwinRegressor):
    """Regression by a twin SVM between the targets shifted up and down. See docs/models.md.

    C1 belongs to the upper bound, which fits y + ε₁ and is pushed above y − ε₂.
    """

    def _bounds(self, C1: float, C2: float, epsilon1: float, epsilon2: float) -> tuple[Bound, ...]:
        return Bound(-1, C2, -epsilon2, epsilon1), Bound(+1, C1, epsilon1, -epsilon2)
