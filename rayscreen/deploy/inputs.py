"""Finding a model's columns in whatever holds the data: a frame, a dict, records or an array."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from rayscreen.deploy.cells import fold, listing
from rayscreen.deploy.columns import Column
from rayscreen.deploy.conventions import Conventions
from rayscreen.deploy.kernel import is_sparse
from rayscreen.errors import RayscreenError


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


def pick_by_name(data: Any, names: Sequence[str]) -> Any:
    """The named columns as a pandas frame or a list of columns; None if `data` has no names."""
    if hasattr(data, "iloc"):
        if data.ndim == 2:
            return data.iloc[:, match_columns(names, data.columns)]
        # A series is one row if it is indexed by names, and a plain array if not.
        is_row = any(isinstance(label, str) for label in data.index[:1])
        return pick_by_name(data.to_frame().T, names) if is_row else None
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


def as_matrix(data: Any, n_columns: int) -> Any:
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


def read_columns(table: Any, columns: Sequence[Column], conventions: Conventions) -> np.ndarray:
    """(n, columns) floats from a frame, an array or a list of columns, all in the model's order."""
    if hasattr(table, "iloc"):
        table = [series for _, series in table.items()]
    elif isinstance(table, np.ndarray):
        table = table.T
    values = np.empty((len(table[0]), len(columns)), order="F")
    for position, (column, cells) in enumerate(zip(columns, table, strict=True)):
        values[:, position] = conventions.read(column, cells)
    return values
