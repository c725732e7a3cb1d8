"""Fitted preprocessing: the one implementation of table -> features, in training and after it.

The table may be a frame, a dict, records or an array.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rayscreen.deploy.cells import cell_error, fold, listing
from rayscreen.deploy.columns import UNSEEN, Column, DateColumn
from rayscreen.deploy.conventions import Conventions
from rayscreen.deploy.kernel import dense, is_sparse
from rayscreen.errors import RayscreenError
from rayscreen.system.lazy import cached_property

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
        table = _pick_by_name(data, self.names) if by_name else None
        if table is None:
            table = _as_matrix(data, len(self.columns))
            if self.all_numbers and table.dtype.kind in "fiub":
                return table
            if is_sparse(table):
                raise RayscreenError("a sparse matrix can only hold columns of real numbers")
        elif self.all_numbers and _is_numeric_frame(table):
            return table.to_numpy(dtype=np.float64)
        return self._read_columns(table)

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

    def _read_columns(self, table: Any) -> np.ndarray:
        """`table` is a frame, an array or a list of columns, all in the model's order."""
        if hasattr(table, "iloc"):
            table = [series for _, series in table.items()]
        elif isinstance(table, np.ndarray):
            table = table.T
        values = np.empty((len(table[0]), len(self.columns)), order="F")
        for position, (column, cells) in enumerate(zip(self.columns, table, strict=True)):
            values[:, position] = self.conventions.read(column, cells)
        return values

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


def match_columns(wanted: Sequence[str], available: Iterable[Any]) -> list[int]:
    """The position of each wanted name: its exact spelling, or else ignoring case and spaces."""
    names = [str(name) for name in available]
    if names == list(wanted):
        return list(range(len(names)))
    claimed = set(wanted)
    exact, loose = defaultdict(list), defaultdict(list)
    for position, name in enumerate(names):
        if name in claimed:
            exact[name].append(position)
        else:
            loose[fold(name)].append(position)
    matches = [exact.get(name) or loose.pop(fold(name), []) for name in wanted]
    if missing := [name for name, found in zip(wanted, matches, strict=True) if not found]:
        raise RayscreenError(
            f"the data lacks the column{'s' * (len(missing) > 1)} {listing(map(repr, missing))}; "
            f"it has {listing(map(repr, names)) or 'none'}"
        )
    for name, found in zip(wanted, matches, strict=True):
        if len(found) > 1:
            rivals = listing(repr(names[position]) for position in found)
            raise RayscreenError(f"more than one column could be {name!r}: {rivals}")
    return [found[0] for found in matches]


def _pick_by_name(data: Any, names: Sequence[str]) -> Any:
    """The named columns as a pandas frame or a list of columns; None if `data` has no names."""
    if hasattr(data, "iloc"):
        if data.ndim == 2:
            return data.iloc[:, match_columns(names, data.columns)]
        # A series is one row if it is indexed by names, and a plain array if not.
        is_row = any(isinstance(label, str) for label in data.index[:1])
        return _pick_by_name(data.to_frame().T, names) if is_row else None
    if isinstance(data, list | tuple) and data and all(isinstance(row, Mapping) for row in data):
        rows = [_lookup(row, list(row), names) for row in data]
        return [list(cells) for cells in zip(*rows, strict=True)]
    keys = _keys(data)
    if keys is None:
        return None
    columns = [_as_column(cells) for cells in _lookup(data, keys, names)]
    for name, cells in zip(names, columns, strict=True):
        if len(cells) != len(columns[0]):
            raise RayscreenError(
                f"column {name!r} has {len(cells)} values, but {names[0]!r} has {len(columns[0])}"
            )
    return columns


def _keys(data: Any) -> list[Any] | None:
    if isinstance(data, Mapping):
        return list(data)
    if isinstance(data, np.ndarray):
        return list(data.dtype.names) if data.dtype.names else None
    # Arrow's tables, then Polars' frames.
    keys = getattr(data, "column_names", None) or getattr(data, "columns", None)
    return None if keys is None else list(keys)


def _lookup(data: Any, keys: list[Any], names: Sequence[str]) -> list[Any]:
    return [data[keys[position]] for position in match_columns(names, keys)]


def _as_column(cells: Any) -> Any:
    if hasattr(cells, "iloc") or isinstance(cells, list | tuple):
        return cells
    if isinstance(cells, Mapping):
        return list(cells.values())
    return np.asarray(cells).reshape(-1)


def _as_matrix(data: Any, n_columns: int) -> Any:
    """`data` with two dimensions; a flat array is one row, unless the model has one column."""
    if is_sparse(data):
        matrix = data.tocsr()
    else:
        matrix = _as_array(data)
        if matrix.ndim == 1:
            matrix = matrix[:, None] if n_columns == 1 else matrix[None, :]
    if matrix.ndim != 2:
        raise RayscreenError(
            f"expected a data frame, a dict or an array of rows, not a {type(data).__name__} "
            f"with {matrix.ndim} dimensions"
        )
    if matrix.shape[1] != n_columns:
        raise RayscreenError(f"the model takes {n_columns} columns, not {matrix.shape[1]}")
    return matrix


def _as_array(data: Any) -> np.ndarray:
    if hasattr(data, "filled"):
        return data.astype(object).filled(np.nan)
    try:
        return np.asarray(data)
    except ValueError:
        raise RayscreenError("the rows do not all have the same length") from None
