"""The twin regressors: two bound functions (11), each the solution of one problem (12)."""

from abc import abstractmethod
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import RegressorMixin

from rayscreen.deploy.kernel import Array
from rayscreen.deploy.machine import Machine
from rayscreen.models.training import Fit, TrainContext, TrainingSet
from rayscreen.models.twin_base import Features, TwinEstimator, TwinFit
from rayscreen.models.twin_matrices import Hat, Hats
from rayscreen.qp.gram import Buffers
from rayscreen.qp.problem import Problem, Solution


class Bound(NamedTuple):
    """A function that fits y + `fitted`, and pays `C` to be on the wrong side of y + `limit`."""

    side: int  # +1: it is pushed above the limit; −1: below
    C: float
    fitted: float
    limit: float


class _Regression:
    """All that depends on the fold and the kernel alone. y is standardised, as tol is relative."""

    def __init__(self, features: Features, buffers: Buffers) -> None:
        data = features.data
        self.features, self.weights = features, data.weights
        share = data.weights / data.weights.sum()
        self.mean = float(share @ data.y)
        self.spread = float(np.sqrt(share @ (data.y - self.mean) ** 2)) if np.ptp(data.y) else 0.0
        self.spread = self.spread or 1.0
        self.y = (data.y - self.mean) / self.spread
        G = features.of(data.X)
        # Subtracting a row first makes a constant column exactly zero.
        self.centre = G[0].copy()
        G -= self.centre
        offset = share @ G
        G -= offset
        self.centre += offset
        self.held_out = None if data.held_out is None else features.of(data.held_out)
        # The linear kernel's features are exact, however far from zero.
        rounded = 0.0 if features.kernel.name == "linear" else float(np.linalg.norm(self.centre))
        self.hats = Hats(G, rounded * data.weights.sum() ** 0.5, self.y, data.weights, buffers)

    def problem(self, hat: Hat, bound: Bound) -> Problem:
        """(12). Q reproduces constants, so only the distance between the two offsets enters."""
        edge = bound.side * bound.C / self.spread * self.weights
        p = hat.residual + (bound.limit - bound.fitted) / self.spread
        return Problem(hat.gram, p, 0.0, np.minimum(edge, 0), np.maximum(edge, 0), equality=False)

    def function(self, hat: Hat, bound: Bound, solution: Solution) -> tuple[Array, float]:
        """w and b of f = Q(St + a), in the target's units."""
        w, b = hat.function(solution)
        return self.spread * w, self.mean + bound.fitted + self.spread * (b - self.centre @ w)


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
        build = partial(_Regression, buffers=context.workspace.buffers)
        regression: _Regression = self._shared(build, data, context)
        epsilons = (self.epsilon if e is None else e for e in (self.epsilon1, self.epsilon2))
        solutions, functions = [], []
        for index, bound in enumerate(self._bounds(*self._penalties(), *epsilons)):
            hats = regression.hats.forms(float(self.ridge), bound.C / regression.spread)
            problem = partial(regression.problem, bound=bound)
            hat, solution = self._solve_in_turn(hats, problem, context, index)
            solutions.append(solution)
            functions.append(regression.function(hat, bound, solution))
        weights, intercepts = (np.array(part).T for part in zip(*functions, strict=True))
        features, held_out = regression.features, regression.held_out
        machine = Machine(features.expansion(weights, intercepts), "mean")
        outputs = None if held_out is None else held_out @ weights + intercepts
        return TwinFit(machine, tuple(solutions), outputs, features.basis)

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
