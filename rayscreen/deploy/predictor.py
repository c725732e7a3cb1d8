"""A finished model: preprocessing, the kernel machine, and how far to trust its predictions."""

import math
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NoReturn

import numpy as np

from rayscreen.deploy.blend import Blend, members_of
from rayscreen.deploy.encoding import Encoding
from rayscreen.deploy.machine import Machine
from rayscreen.deploy.region import Region
from rayscreen.deploy.steps import Warp
from rayscreen.errors import RayscreenError


@dataclass(frozen=True, eq=False)
class Widths:
    """How the size of an error follows the prediction: as exp(`curve`(prediction)).

    `scores` are the absolute out-of-fold residuals over that size, in rising order.
    """

    curve: Warp
    scores: np.ndarray


def conformal(scores: np.ndarray, coverage: float) -> float:
    """The conformal quantile: the ⌈(n + 1)·coverage⌉-th smallest of n sorted scores."""
    if not 0 < coverage < 1:
        raise RayscreenError(f"coverage is a share between 0 and 1, not {coverage!r}")
    # Rounded first, because 0.07 * 100 is a little more than 7.
    count = len(scores)
    rank = math.ceil(round((count + 1) * coverage, 9))
    if rank > count:
        raise RayscreenError(
            f"{count} residuals support a coverage of at most "
            f"{math.floor(count / (count + 1) * 1e4) / 1e4}, not {coverage}"
        )
    return float(scores[max(rank, 1) - 1])


@dataclass(frozen=True, eq=False, repr=False)
class Predictor:
    """What `rayscreen.load` returns.

    `data` is a data frame, a dict or a list of dicts, whose columns are matched by name, or an
    array with the columns in the order of `columns`. `machine` predicts in the target's units.
    `errors` are the absolute out-of-fold residuals in rising order, and `spread` is the training
    target's standard deviation. Without `widths`, all intervals are equally wide.
    """

    encoding: Encoding
    machine: Machine | Blend
    target: str = ""
    spread: float | None = None
    errors: np.ndarray | None = None
    region: Region | None = None
    metadata: dict[str, Any] = field(default_factory=dict)
    widths: Widths | None = None

    @property
    def columns(self) -> tuple[str, ...]:
        return self.encoding.names

    @property
    def kinds(self) -> dict[str, str]:
        """Each column's kind: "number", "text" or "date"."""
        return {column.name: column.kind for column in self.encoding.columns}

    @property
    def classes(self) -> np.ndarray | None:
        return self.machine.classes

    @property
    def has_intervals(self) -> bool:
        return self.errors is not None

    @property
    def has_far_flag(self) -> bool:
        return self.region is not None

    @property
    def max_coverage(self) -> float:
        """The largest coverage that the number of residuals can support."""
        return 0.0 if self.errors is None else len(self.errors) / (len(self.errors) + 1)

    def predict(self, data: Any) -> np.ndarray:
        """One prediction a row: a number in the target's units, or a class label."""
        parts = [self.machine.decide(outputs) for outputs in self._outputs(data)]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def predict_interval(self, data: Any, coverage: float = 0.9) -> tuple[np.ndarray, np.ndarray]:
        """Bounds that hold the true value for a share `coverage` of rows like the training rows."""
        return self.bounds(self.predict(data), coverage)

    def bounds(self, predictions: np.ndarray, coverage: float) -> tuple[np.ndarray, np.ndarray]:
        """The intervals of predictions that are already made."""
        if self.widths is None:
            half_widths: Any = self.half_width(coverage)
        else:
            sizes = np.exp(self.widths.curve(predictions[:, None])[:, 0])
            half_widths = conformal(self.widths.scores, coverage) * sizes
        return predictions - half_widths, predictions + half_widths

    def half_width(self, coverage: float = 0.9) -> float:
        """The one distance from the prediction that holds a share `coverage` of all true values."""
        if self.classes is not None:
            raise RayscreenError("a classifier has no prediction intervals")
        if self.errors is None:
            raise RayscreenError("this model has no intervals: it was saved without residuals")
        return conformal(self.errors, coverage)

    def is_far(self, data: Any) -> np.ndarray:
        """Which rows are unlike the training rows, or hold a category that none of them had."""
        if self.region is None:
            raise RayscreenError("this model cannot flag far rows: it was saved without X")
        encoding = self.encoding
        parts = [
            encoding.unseen(values) | self.region.excludes(encoding.encode(values, start))
            for start, values in encoding.blocks(encoding.read(data))
        ]
        return np.concatenate(parts)

    def decision_function(self, data: Any) -> np.ndarray:
        """As scikit-learn's SVC: the second class's margin, or each class's votes."""
        if self.classes is None:
            raise RayscreenError("a regressor has no decision function: use predict")
        return self.machine.decision_function(np.concatenate(list(self._outputs(data))))

    def score(self, data: Any, y: Any, sample_weight: Any = None) -> float:
        """R², or a classifier's accuracy."""
        predictions, y = self.predict(data), np.ravel(y)
        if len(y) != len(predictions):
            raise RayscreenError(f"there are {len(predictions)} rows but {len(y)} true values")
        if self.classes is not None:
            return float(np.average(predictions == y, weights=sample_weight))
        mean = np.average(y, weights=sample_weight)
        error, total = (
            np.average((y - p) ** 2, weights=sample_weight) for p in (predictions, mean)
        )
        return float(1 - error / total if total else error == 0)

    # scikit-learn's inspection tools ask for the next four.

    @property
    def classes_(self) -> np.ndarray:
        if self.classes is None:
            raise AttributeError("a regressor has no classes_")
        return self.classes

    def fit(self, X: Any, y: Any = None) -> NoReturn:
        raise RayscreenError("a loaded model cannot be fitted again: fit and save a new one")

    def __sklearn_is_fitted__(self) -> bool:
        return True

    def __sklearn_tags__(self) -> Any:
        utils = sys.modules["sklearn.utils"]  # only scikit-learn calls this
        tags = utils.Tags("regressor", utils.TargetTags(required=True))
        if self.classes is None:
            tags.regressor_tags = utils.RegressorTags()
        else:
            tags.estimator_type, tags.classifier_tags = "classifier", utils.ClassifierTags()
        tags.input_tags.allow_nan = not np.isnan(self.encoding.fill).all()
        return tags

    def _outputs(self, data: Any) -> Iterator[np.ndarray]:
        encoding = self.encoding
        values = encoding.read(data)
        if encoding.keeps_sparse(values) and not any(m.steps for m in members_of(self.machine)):
            yield self._expand(values.multiply(1 / encoding.scale).tocsr(), 0)
            return
        for start, block in encoding.blocks(values):
            yield self._expand(encoding.encode(block, start), start)

    def _expand(self, features: Any, first_row: int) -> np.ndarray:
        outputs = self.machine.expansion(features)
        if not np.isfinite(outputs).all():
            row = first_row + int(np.isfinite(outputs).all(axis=1).argmin())
            raise RayscreenError(f"row {row} (counting from 0) holds numbers too large to predict")
        return outputs

    def __repr__(self) -> str:
        kernel = " + ".join(m.machine.expansion.kernel.name for m in members_of(self.machine))
        return f"<Predictor of {self.target!r} from {len(self.columns)} columns, {kernel} kernel>"
