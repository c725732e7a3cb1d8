"""What the three twin models share: two penalties, what a search reuses, and their attributes."""

import math
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Any, Self, TypeVar

from sklearn.base import is_classifier

from rayscreen.deploy.kernel import Array
from rayscreen.models.base import ScreenedEstimator
from rayscreen.models.training import Fit, TrainContext, TrainingSet
from rayscreen.models.twin_features import Columns, Features, basis_size, has_own_columns
from rayscreen.models.twin_matrices import STORED_ROWS
from rayscreen.qp.problem import Problem, Solution

# A fit that finds the kept columns too few omits only this share of what it may, as a grid goes on.
_AHEAD = 0.01

T = TypeVar("T")
R = TypeVar("R")


@dataclass(eq=False)
class _Kept:
    """What a family has made of a fold's columns, and what those omit."""

    features: Features
    omitted: float = math.inf
    made: Any = None

    def outputs(self, weights: Array, intercepts: Array) -> Array | None:
        held_out = self.features.held_out
        return None if held_out is None else held_out @ weights + intercepts


@dataclass(frozen=True, eq=False)
class TwinFit(Fit):
    """`basis` indexes the training rows on which the kernel is expanded."""

    basis: Array | None = None


class TwinEstimator(ScreenedEstimator):
    factorises = True
    ridge: float
    n_basis: int | str
    C1: float | None
    C2: float | None

    def adopt(self, data: TrainingSet, fit: Fit) -> Self:
        assert isinstance(fit, TwinFit) and fit.basis is not None
        expansion = fit.machine.expansion
        self.intercept_ = expansion.intercepts
        if expansion.vectors is None:
            for name in ("support_", "support_vectors_", "dual_coef_"):
                self.__dict__.pop(name, None)
        else:
            self._adopt_support(data, fit.basis, expansion.vectors)
            self.dual_coef_ = expansion.weights.T
        return super().adopt(data, fit)

    def kernel_key(self) -> Hashable:
        return super().kernel_key(), self.n_basis

    def memory_needed(self, n_rows: int, n_features: int) -> int:
        own = self.kernel == "linear" and has_own_columns(n_rows, n_features)
        columns = n_features if own else basis_size(self.n_basis, n_rows)
        matrices = 5 * n_rows * columns + 8 * columns**2 + 2 * min(n_rows, STORED_ROWS) ** 2
        return 8 * (matrices + n_rows * (2 * n_features + 32))

    def _penalties(self) -> tuple[float, float]:
        return self.C if self.C1 is None else self.C1, self.C if self.C2 is None else self.C2

    def _solve_in_turn(
        self,
        forms: Iterable[T],
        problem: Callable[[T], Problem],
        function: Callable[[T, Solution], R | None],
        context: TrainContext,
        index: int,
    ) -> tuple[Solution, R]:
        """Go on to the next form of Q for as long as rounding ends the solve or spoils its result.

        `function` gives None for a spoilt result, which the last form's never is.
        """
        for form in forms:
            solution = self._solve(problem(form), context, index)
            found = function(form, solution)
            ended = solution.converged or solution.timed_out or self.max_iter >= 0
            if ended and found is not None:
                break
        assert found is not None
        return solution, found

    def _shared(
        self,
        build: Callable[[Columns], Any],
        negligible: float,
        data: TrainingSet,
        context: TrainContext,
        *key: Hashable,
    ) -> _Kept:
        """What `build` makes of the columns, kept for the next fit with this fold and kernel."""
        kernel = self._kernel(data)
        kept = context.workspace.get(
            (is_classifier(self), data, kernel, self.n_basis, *key),
            lambda: _Kept(Features(kernel, data, self.n_basis)),
        )
        if kept.omitted > negligible:
            negligible *= 1 if kept.made is None else _AHEAD
            kept.omitted, kept.made = math.inf, None  # frees its memory first
            columns = kept.features.training(negligible)
            kept.made, kept.omitted = build(columns), columns.omitted
        return kept
