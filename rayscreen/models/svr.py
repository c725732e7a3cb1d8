"""Support vector regression."""

from collections.abc import Iterable, Iterator
from operator import attrgetter
from typing import Any, Self

import numpy as np
from sklearn.base import RegressorMixin

from rayscreen.compiled.tiles import DOUBLE, Precision
from rayscreen.deploy.kernel import Array, Kernel
from rayscreen.models.base import ScreenedEstimator
from rayscreen.models.design import Design, expansion, precision_for, worth_storing
from rayscreen.models.training import (
    Fit,
    LazyMachine,
    Step,
    TrainContext,
    TrainingSet,
    usable_start,
)
from rayscreen.qp.problem import Problem, Solution, Terms
from rayscreen.qp.series import LEAST_GAMMA, Instance, Series, suits_series
from rayscreen.qp.solve import is_compiled_whole

_common_parameters = attrgetter(
    "kernel", "tol", "fit_intercept", "screening", "solver", "max_iter", "shrinking"
)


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
        precision = self._precision(kernel, data)

        def build() -> Design:
            worth = worth_storing(self.C, bound, context)
            return Design(kernel, data.sample, precision, workspace.buffers, context.threads, worth)

        design = workspace.get(("kernel", data, kernel, precision), build)
        equality = bool(self.fit_intercept)
        problem = Problem(design.gram, data.y, float(self.epsilon), -bound, bound, equality)
        solution = self._solve(problem, context, spread=data.spread)
        held_out = None if data.held_out is None else design.held_out(solution)
        return _fit(kernel, data, solution, held_out)

    def train_series(
        self, data: TrainingSet, context: TrainContext, steps: Iterable[Step], pause: float
    ) -> list[tuple[Fit, float]]:
        given, data = data, self._merged(data)[0]
        options = self._options(context, data.spread)
        if not (is_compiled_whole(options) and suits_series(self._kernel(given), data.sample)):
            return []
        if not (instances := list(self._instances(given, steps))):
            return []
        unit = Terms(data.y, -data.weights, data.weights, 0.0, bool(self.fit_intercept))
        series = context.workspace.get(
            ("series", data, self.kernel, unit.equality),
            lambda: Series(self.kernel, data.sample, unit, context.workspace.buffers),
        )
        solved = zip(instances, series.solve(instances, options, pause), strict=False)
        return [
            (_fit(instance.kernel, data, solution, held_out), share)
            for instance, (solution, held_out, share) in solved
        ]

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

    def _instances(self, data: TrainingSet, steps: Iterable[Step]) -> Iterator[Instance]:
        """For as long as the steps differ from this model only in γ, C and ε, and suit float32."""
        common, merged = _common_parameters(self), self._merged(data)[0]
        for model, source, path_end, deadline, seconds in steps:
            if type(model) is not SVR or _common_parameters(model) != common:
                return
            kernel = model._kernel(data)
            if kernel.gamma < LEAST_GAMMA or model._precision(kernel, merged) is DOUBLE:
                return
            start = source if isinstance(source, int) else usable_start(source, 0, merged.y)
            C, growth = float(model.C), model._growth(path_end)
            yield Instance(kernel, C, model.epsilon, start, growth, deadline, seconds)

    def _precision(self, kernel: Kernel, data: TrainingSet) -> Precision:
        bound, tol = float(self.C) * data.weight_norm, self._tolerance(data.spread)
        return precision_for(kernel, data.sample, bound, tol)

    def _merged(self, data: TrainingSet) -> tuple[TrainingSet, Any]:
        """The rows to solve for, and the index that takes their values back to `data`'s rows."""
        return (self.kernel != "precomputed" and data.distinct) or (data, slice(None))

    def to_sklearn(self) -> Any:
        """A plain scikit-learn estimator with the same predictions."""
        from rayscreen.models.convert import to_sklearn

        return to_sklearn(self)


def _fit(kernel: Kernel, data: TrainingSet, solution: Solution, held_out: Array | None) -> Fit:
    machine = LazyMachine(lambda: expansion(kernel, data, solution), "mean")
    return Fit(machine, (solution,), None if held_out is None else held_out[:, None])
