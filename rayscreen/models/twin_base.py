"""What the three twin models share: their features, two penalties, and their attributes."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from sklearn.base import is_classifier

from rayscreen.deploy.kernel import Array
from rayscreen.models.base import ScreenedEstimator
from rayscreen.models.features import Features, basis_size, has_own_columns
from rayscreen.models.training import Fit, TrainContext, TrainingSet
from rayscreen.models.whitening import STORED_ROWS
from rayscreen.qp.problem import Solution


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
        assert isinstance(fit, TwinFit)
        expansion = fit.machine.expansion
        self.intercept_ = expansion.intercepts
        if expansion.vectors is None:
            for name in ("support_", "support_vectors_", "dual_coef_"):
                self.__dict__.pop(name, None)
        else:
            self.support_ = data.rows[fit.basis].astype(np.int32)
            precomputed = self.kernel == "precomputed"
            self.support_vectors_ = np.empty((0, 0)) if precomputed else expansion.vectors
            self.dual_coef_ = expansion.weights.T
        return super().adopt(data, fit)

    @property
    def coef_(self) -> Array:
        """A row of feature weights for each bound or plane; for the linear kernel only."""
        return self._linear_weights()

    def kernel_key(self) -> Hashable:
        return super().kernel_key(), self.n_basis

    def memory_needed(self, n_rows: int, n_features: int) -> int:
        own = self.kernel == "linear" and has_own_columns(n_rows, n_features)
        columns = n_features if own else basis_size(self.n_basis, n_rows)
        matrices = 5 * n_rows * columns + 8 * columns**2 + 2 * min(n_rows, STORED_ROWS) ** 2
        return 8 * (matrices + n_rows * (2 * n_features + 32))

    def _penalties(self) -> tuple[float, float]:
        return self.C if self.C1 is None else self.C1, self.C if self.C2 is None else self.C2

    def _has_stalled(self, solution: Solution) -> bool:
        """Whether rounding ended the solve, so that another form of Q may do better."""
        return not (solution.converged or solution.timed_out or self.max_iter >= 0)

    def _shared(
        self,
        build: Callable[[Features], Any],
        data: TrainingSet,
        context: TrainContext,
        *key: Hashable,
    ) -> Any:
        """What `build` makes of the features, kept for the next fit with this fold and kernel."""
        kernel = self._kernel(data)
        return context.workspace.get(
            (is_classifier(self), data, kernel, self.n_basis, *key),
            lambda: build(Features(kernel, data, self.n_basis)),
        )
