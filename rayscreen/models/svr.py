"""Support vector regression."""

from typing import Any, Self

import numpy as np
from sklearn.base import RegressorMixin

from rayscreen.models.base import ScreenedEstimator
from rayscreen.models.design import Design, expansion, precision_for, worth_storing
from rayscreen.models.training import Fit, LazyMachine, TrainContext, TrainingSet
from rayscreen.qp.problem import Problem


class SVR(RegressorMixin, ScreenedEstimator):
    """ε-insensitive regression, with the parameters and the predictions of scikit-learn's SVR.

    `fit_intercept=False` drops the intercept, as Pan et al. do. See docs/models.md.
    """

    def __init__(
        self,
        *,
        kernel: Any = "rbf",
        C: float = 1.0,
        epsilon: float = 0.1,
        gamma: float | str = "scale",
        degree: int = 3,
        coef0: float = 0.0,
        tol: float = 1e-3,
        fit_intercept: bool = True,
        screening: bool | str = True,
        solver: str = "auto",
        max_iter: int = -1,
        shrinking: bool = True,
        cache_size: float | None = None,
        verbose: bool | int = False,
    ) -> None:
        self.kernel = kernel
        self.C = C
        self.epsilon = epsilon
        self.gamma = gamma
        self.degree = degree
        self.coef0 = coef0
        self.tol = tol
        self.fit_intercept = fit_intercept
        self.screening = screening
        self.solver = solver
        self.max_iter = max_iter
        self.shrinking = shrinking
        self.cache_size = cache_size
        self.verbose = verbose

    def train(self, data: TrainingSet, context: TrainContext) -> Fit:
        kernel, workspace = self._kernel(data), context.workspace
        data = self._merged(data)[0]
        bound = self.C * data.weights
        precision = precision_for(kernel, data.sample, bound, self._tolerance(data.spread))

        def build() -> Design:
            worth = worth_storing(self.C, bound, context)
            return Design(kernel, data.sample, precision, workspace.buffers, context.threads, worth)

        design = workspace.get(("kernel", data, kernel, precision), build)
        equality = bool(self.fit_intercept)
        problem = Problem(design.gram, data.y, float(self.epsilon), -bound, bound, equality)
        solution = self._solve(problem, context, spread=data.spread)
        machine = LazyMachine(lambda: expansion(kernel, data, solution), "mean")
        if data.held_out is None:
            return Fit(machine, (solution,))
        return Fit(machine, (solution,), design.held_out(solution)[:, None])

    def adopt(self, data: TrainingSet, fit: Fit) -> Self:
        merged, place = self._merged(data)
        a = fit.solutions[0].a[place] * (data.weights / merged.weights[place])
        support = np.flatnonzero(a)
        self._adopt_support(data, support)
        self.n_support_ = np.array([len(support)], np.int32)
        self._adopt_duals(data, a[None, support])
        self.intercept_ = fit.machine.expansion.intercepts
        self.shape_fit_ = (data.n_given, data.n_features)
        self.fit_status_ = int(not fit.converged)
        return super().adopt(data, fit)

    def _merged(self, data: TrainingSet) -> tuple[TrainingSet, Any]:
        """The rows to solve for, and the index that takes their values back to `data`'s rows."""
        return (self.kernel != "precomputed" and data.distinct) or (data, slice(None))

    def to_sklearn(self) -> Any:
        """A plain scikit-learn estimator with the same predictions."""
        from rayscreen.models.convert import to_sklearn

        return to_sklearn(self)
