"""Fitted preprocessing: the one implementation of table -> features, in training and after it."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from rayscreen.deploy.cells import cell_error
from rayscreen.deploy.columns import UNSEEN, Column, DateColumn
from rayscreen.deploy.conventions import Conventions
from rayscreen.deploy.inputs import as_matrix, pick_by_name, read_columns
from rayscreen.deploy.kernel import dense, is_sparse
from rayscreen.errors import RayscreenError

BLOCK_CELLS = 2**21


@dataclass(frozen=True, eq=False)
class Encoding:
    """features = (expanded columns, with `fill` where missing, − `centre`) / `scale`.

    The arrays have one entry a feature. A `fill` of NaN refuses missing values, and an infinite
    `scale` silences a column. Unless the columns are `named`, a frame is taken by position.
    """

    columns: tuple[Column, ...]
    fill: np.ndarray
    centre: np.ndarray
    scale: np.ndarray
    named: bool = True
    conventions: Conventions = field(default_factory=Conventions)

    @cached_property
    def names(self) -> tuple[str, ...]:
        return tuple(column.name for column in self.columns)

    @property
    def width(self) -> int:
        return len(self.fill)

    @property
    def dimension(self) -> int:
        """About the features' total variance, to which a kernel's gamma is relative."""
        cycles = sum(len(c.cycles) for c in self.columns if isinstance(c, DateColumn))
        return len(self.columns) + cycles

    @property
    def owners(self) -> list[int]:
        """For each feature, the position of the column that it comes from."""
        return [at for at, column in enumerate(self.columns) for _ in column.feature_names]

    @cached_property
    def all_numbers(self) -> bool:
        return all(column.kind == "number" for column in self.columns)

    def transform(self, data: Any) -> np.ndarray:
        """(n, width) float64 features."""
        values = self.read(data)
        features = np.empty((values.shape[0], self.width))
        for start, block in self.blocks(values):
            features[start : start + len(block)] = self.encode(block, start)
        return features

    def read(self, data: Any) -> Any:
        """(n, columns) numbers, as each column reads its cells; sparse input stays sparse."""
        plain = type(data) is np.ndarray and data.dtype.names is None
        by_name = not plain and (self.named or not hasattr(data, "iloc"))
        table = pick_by_name(data, self.names) if by_name else None
        if table is None:
            table = as_matrix(data, len(self.columns))
            if self.all_numbers and table.dtype.kind in "fiub":
                return table
            if is_sparse(table):
                raise RayscreenError("a sparse matrix can only hold columns of real numbers")
        elif self.all_numbers and _is_numeric_frame(table):
            return table.to_numpy(dtype=np.float64)
        return read_columns(table, self.columns, self.conventions)

    def blocks(self, values: Any) -> Iterator[tuple[int, np.ndarray]]:
        """(first row, dense rows) of what `read` gave, few enough to encode in little memory."""
        step = BLOCK_CELLS // self.width or 1
        for start in range(0, values.shape[0] or 1, step):
            yield start, dense(values[start : start + step])

    def keeps_sparse(self, values: Any) -> bool:
        """Whether `values` are sparse, and can be encoded by a division that keeps them so."""
        if not is_sparse(values) or self.centre.any() or self.conventions.missing_numbers:
            return False
        return bool(np.isfinite(values.data).all())

    def encode(self, values: np.ndarray, first_row: int = 0) -> np.ndarray:
        """The features of one block; `first_row` is only for messages."""
        if marks := self.conventions.missing_numbers:
            is_number = [column.kind == "number" for column in self.columns]
            values = np.where(np.isin(values, marks) & is_number, np.nan, values)
        features = values if self.all_numbers else self._expand(values)
        if not np.isfinite(features).all():
            features = np.where(np.isnan(features), self.fill, features)
            self._refuse_non_finite(features, first_row)
        features = np.subtract(features, self.centre, dtype=np.float64, order="C")
        features /= self.scale
        return features

    def unseen(self, values: np.ndarray) -> np.ndarray:
        """Which rows of a block hold a category that training never saw."""
        text = [position for position, column in enumerate(self.columns) if column.kind == "text"]
        return (values[:, text] == UNSEEN).any(axis=1)

    def _expand(self, values: np.ndarray) -> np.ndarray:
        parts = [column.expand(cells) for column, cells in zip(self.columns, values.T, strict=True)]
        return np.concatenate(parts, axis=1, dtype=np.float64)

    def _refuse_non_finite(self, features: np.ndarray, first_row: int) -> None:
        finite = np.isfinite(features)
        if finite.all():
            return
        row, feature = divmod(int(finite.argmin()), self.width)
        fault = "the value is infinite"
        if np.isnan(features[row, feature]):
            fault = "the value is missing, and this model was fitted without imputing"
        raise cell_error(self.names[self.owners[feature]], first_row + row, fault)


def _is_numeric_frame(table: Any) -> bool:
    return hasattr(table, "dtypes") and all(dtype.kind in "fiub" for dtype in table.dtypes)
