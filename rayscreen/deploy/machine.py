"""What is left of any model after training: a kernel expansion and a rule to read it."""

import sys
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from rayscreen.deploy.kernel import Array, Kernel, KernelColumns, Points
from rayscreen.system.lazy import cached_property

# Kernel entries above which compiled code pays: at once if it is loaded, else for its import.
_WORTH_CALLING = 20_000
_WORTH_LOADING = 30_000_000
_TILE_ENTRIES = 1 << 16
_MANY_OUTPUTS = 45  # the pairs of ten classes
_KERNEL_OPERATIONS = 10  # what one kernel value costs, besides its distance


@dataclass(frozen=True, eq=False)
class Expansion:
    """The k functions K(x, vectors) @ weights + intercepts.

    For the linear kernel `vectors` is None and `weights` has a row for each feature. For a
    precomputed one, `vectors` holds the numbers of the training rows.
    """

    kernel: Kernel
    vectors: Points | None
    weights: Array
    intercepts: Array

    def __call__(self, X: Points) -> Array:
        """The functions' values, shape (len(X), k)."""
        if self.vectors is None:
            return X @ self.weights + self.intercepts
        n_rows, n_vectors = X.shape[0], len(self.weights)
        if n_rows * n_vectors == 0:
            return np.tile(self.intercepts, (n_rows, 1))
        worth = _WORTH_CALLING if "rayscreen.compiled.tiles" in sys.modules else _WORTH_LOADING
        if n_rows >= 32 and n_rows * n_vectors > worth and self.kernel.type.compiled:
            from rayscreen.compiled.tiles import expand

            return expand(self.kernel, self.vectors, self._weights, X) + self.intercepts
        step = max(16, X.shape[1] // 2, _TILE_ENTRIES // n_vectors)
        if n_rows <= step:
            return self._prepared.rows(X) @ self._weights + self.intercepts
        tiles = (self._prepared.rows(X[i : i + step]) for i in range(0, n_rows, step))
        return np.concatenate([tile @ self._weights for tile in tiles]) + self.intercepts

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @cached_property
    def _weights(self) -> Any:
        """Sparse with many classes, as a vector serves only its own class's pairs."""
        weights = self.weights
        if weights.shape[1] < _MANY_OUTPUTS or np.count_nonzero(weights) > weights.size / 4:
            return weights
        from scipy.sparse import csc_array  # slow to import

        return csc_array(weights)

    @cached_property  # pickles of 0.1.0 hold an outdated one as `_columns`
    def _prepared(self) -> KernelColumns:
        return KernelColumns(self.kernel, self.vectors)


class Decider:
    """Turns an expansion's outputs into predictions, by a `rule`. With no classes, their mean.

    "sign": one output for each pair of classes i < j, positive for i.
    "nearest": two for each pair, the signed distances to the planes of i and of j.
    """

    rule: Any
    classes: Any

    def decide(self, outputs: Array) -> Array:
        """Predictions from the expansion's outputs. A tied vote goes to the first class."""
        if self.classes is None:
            return outputs[:, 0] if outputs.shape[1] == 1 else outputs.mean(axis=1)
        return self.classes[self._votes(self.margins(outputs)).argmax(axis=1)]

    def margins(self, outputs: Array) -> Array:
        """Shape (n, pairs): positive where a pair's first class wins."""
        if self.rule == "nearest":
            return np.abs(outputs[:, 1::2]) - np.abs(outputs[:, 0::2])
        return outputs

    def decision_function(self, outputs: Array) -> Array:
        """As scikit-learn's SVC: the second class's margin, or votes with ties broken."""
        margins = self.margins(outputs)
        if margins.shape[1] == 1:
            return -margins[:, 0]
        confidence = self._tally(margins, -margins)
        return self._votes(margins) + confidence / (3 * (np.abs(confidence) + 1))

    def _votes(self, margins: Array) -> Array:
        return self._tally(margins > 0, margins <= 0)

    def _tally(self, for_first: Array, for_second: Array) -> Array:
        """Each class's sum over its pairs, shape (n, classes)."""
        assert self.classes is not None
        count, start = len(self.classes), 0
        totals = np.zeros((len(for_first), count), np.result_type(for_first, np.int32), order="F")
        for i in range(count - 1):
            pairs = slice(start, start + count - 1 - i)
            totals[:, i] += for_first[:, pairs].sum(axis=1, dtype=totals.dtype)
            totals[:, i + 1 :] += for_second[:, pairs]
            start = pairs.stop
        return totals


@dataclass(frozen=True, eq=False)
class Machine(Decider):
    """A trained model. A regressor's rule is "mean"."""

    expansion: Expansion
    rule: str
    classes: Array | None = None

    @property
    def operations(self) -> int:
        """About how much arithmetic one row takes."""
        vectors = self.expansion.vectors
        kernel = 0 if vectors is None else vectors.size + _KERNEL_OPERATIONS * vectors.shape[0]
        return 1 + kernel + self.expansion.weights.size

    def predict(self, X: Points) -> Array:
        return self.decide(self.expansion(X))
