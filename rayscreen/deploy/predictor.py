"""A finished model: preprocessing, the kernel machine, and how far to trust its predictions."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rayscreen.deploy.blend import Blend, members_of
from rayscreen.deploy.encoding import Encoding
from rayscreen.deploy.machine import Machine
from rayscreen.deploy.region import Region
from rayscreen.errors import RayscreenError


@dataclass(frozen=True, eq=False, repr=False)
class Predictor:
    """What `rayscreen.load` returns.

    `data` is a data frame, a dict or a list of dicts, whose columns are matched by name, or an
    array with the columns in the order of `columns`. `machine` predicts in the target's units.
    `errors` are the absolute out-of-fold residuals in rising order, and `spread` is the training
    target's standard deviation.
    """

    encoding: Encoding
    machine: Machine | Blend
    target: str = ""
    spread: float | None = None
    errors: np.ndarray | None = None
    region: Region | None = None
    metadata: dict[str, Any] = field(default_factory=dict)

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
        encoding = self.encoding
        values = encoding.read(data)
        if encoding.keeps_sparse(values) and not any(m.steps for m in members_of(self.machine)):
            return self._decide(values.multiply(1 / encoding.scale).tocsr(), 0)
        blocks = encoding.blocks(values)
        parts = [self._decide(encoding.encode(block, start), start) for start, block in blocks]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def predict_interval(self, data: Any, coverage: float = 0.9) -> tuple[np.ndarray, np.ndarray]:
        """Bounds that hold the true value for a share `coverage` of rows like the training rows."""
        half_width = self.half_width(coverage)
        predictions = self.predict(data)
        return predictions - half_width, predictions + half_width

    def half_width(self, coverage: float = 0.9) -> float:
        """The conformal quantile: the ⌈(n + 1)·coverage⌉-th smallest of the n errors."""
        if self.classes is not None:
            raise RayscreenError("a classifier has no prediction intervals")
        if self.errors is None:
            raise RayscreenError("this model has no intervals: it was saved without residuals")
        if not 0 < coverage < 1:
            raise RayscreenError(f"coverage is a share between 0 and 1, not {coverage!r}")
        # Rounded first, because 0.07 * 100 is a little more than 7.
        rank = math.ceil(round((len(self.errors) + 1) * coverage, 9))
        if rank > len(self.errors):
            raise RayscreenError(
                f"{len(self.errors)} residuals support a coverage of at most "
                f"{math.floor(self.max_coverage * 1e4) / 1e4}, not {coverage}"
            )
        return float(self.errors[max(rank, 1) - 1])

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

    def _decide(self, features: Any, first_row: int) -> np.ndarray:
        outputs = self.machine.expansion(features)
        if not np.isfinite(outputs).all():
            row = first_row + int(np.isfinite(outputs).all(axis=1).argmin())
            raise RayscreenError(f"row {row} (counting from 0) holds numbers too large to predict")
        return self.machine.decide(outputs)

    def __repr__(self) -> str:
        kernel = " + ".join(m.machine.expansion.kernel.name for m in members_of(self.machine))
        return f"<Predictor of {self.target!r} from {len(self.columns)} columns, {kernel} kernel>"
