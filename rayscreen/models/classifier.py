"""What SVC and TWSVM share: class weights, pairs of classes and the decision function."""

from collections.abc import Mapping
from itertools import combinations
from typing import Any, Self

import numpy as np
from sklearn.base import ClassifierMixin
from sklearn.utils.class_weight import compute_class_weight

from rayscreen.deploy.kernel import Array
from rayscreen.errors import RayscreenError
from rayscreen.models.base import ScreenedEstimator
from rayscreen.models.parameters import POSITIVE
from rayscreen.models.training import Fit, TrainingSet


def class_pairs(data: TrainingSet) -> list[tuple[int, int]]:
    """One against one, in LIBSVM's order."""
    assert data.classes is not None
    return list(combinations(range(len(data.classes)), 2))


class PairwiseClassifier(ClassifierMixin, ScreenedEstimator):
    class_weight: Mapping[Any, float] | str | None
    decision_function_shape: str
    classes_: Array

    def decision_function(self, X: Any) -> Array:
        """As scikit-learn's SVC: shape (n,) for two classes, else (n, classes) or (n, pairs)."""
        outputs = self._outputs(X)
        if self.decision_function_shape == "ovo" and len(self.classes_) > 2:
            return self.machine_.margins(outputs)
        return self.machine_.decision_function(outputs)

    def adopt(self, data: TrainingSet, fit: Fit) -> Self:
        self.class_weight_ = self._class_weights(data)
        return super().adopt(data, fit)

    def _class_weights(self, data: TrainingSet) -> Array:
        assert data.classes is not None
        if self.class_weight is None:
            return np.ones(len(data.classes))
        if isinstance(self.class_weight, Mapping) and not all(
            map(POSITIVE.accepts, self.class_weight.values())
        ):
            raise RayscreenError(
                f"each class_weight must be {POSITIVE.wanted}, not {self.class_weight!r}"
            )
        return compute_class_weight(self.class_weight, classes=data.classes, y=data.classes[data.y])
