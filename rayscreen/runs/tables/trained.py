"""Type a file's cells for a model: each means what it would have meant in the training file."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
import pyarrow as pa

from rayscreen.deploy.conventions import SPELT, Conventions
from rayscreen.deploy.spellings import model_reading, sole_reading
from rayscreen.runs.tables.codes import code_beyond
from rayscreen.runs.tables.values import MISSING_TEXT, OPTIONS, Column, Typist


@dataclass
class TrainedTypist(Typist):
    """Types the blocks of a file, in which no cell's value depends on another cell.

    A file in another spelling than the training file's is read, as long as none of its cells
    needs the training file's. If one does, the first cell in the other spelling is refused.
    """

    trained: Conventions = field(default_factory=Conventions)
    categories: Mapping[str, Sequence[str]] = field(default_factory=dict)
    ranges: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    # By scope, which is one column or all the columns of a spelling:
    _relied_on: set[tuple[str, str]] = field(default_factory=set)
    _conflicts: dict[tuple[str, str], tuple[str, str]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.numbered += self.trained.dates

    def _blanks(self, name: str) -> Sequence[str]:
        categories = self.categories.get(name, ())
        return [word for word in MISSING_TEXT if not word or word not in categories]

    def _expected(self, name: str, kind: str) -> str | None:
        return self._given(kind) or self.trained.spellings.get(name)

    def _duration(self, name: str, cells: pa.Array) -> pa.Array:
        if self.trained.ticks:
            note = f"Read {name!r} in {cells.type.unit}, as this older model knows no unit of time."
            self.notes += [note] * (note not in self.notes)
            return cells.cast(pa.int64())
        if name not in self.trained.durations and cells.null_count < len(cells):
            self.faults[name] = (
                f"column {name!r} holds durations, but the training file did not; "
                "write them as they were written there, in the same unit"
            )
        return super()._duration(name, cells)

    def _categories(self, name: str, cells: pa.Array) -> object:
        return pd.array(cells, dtype="str")  # A model finds its own categories.

    def _code(self, name: str, values: np.ndarray) -> float | None:
        return code_beyond(values, *self.ranges[name]) if name in self.ranges else None

    def _advice(self, name: str, column: Column, unread: np.ndarray) -> str:
        if any(np.isfinite(values[unread[0]]) for values in column.readings.values()):
            return column.doubt(unread[0], list(column.readings))
        return self._misfit(column, unread, ", which the model needs here")

    def _settle(self, name: str, column: Column, shown: set[str]) -> np.ndarray:
        spelling = self._expected(name, column.kind)
        own, sole = model_reading(column.readings, spelling), sole_reading(column.readings)
        if spelling is None and self.delimiter == ";":  # where 1.234 is often a thousand and more
            own = np.where(np.isnan(sole), sole, own)
        if spelling := spelling or ("point" if column.kind == "number" else None):
            self._check_one_spelling(name, column, spelling, own, sole)
        return np.where(np.isnan(own), sole, own)

    def _check_one_spelling(
        self, name: str, column: Column, spelling: str, own: np.ndarray, sole: np.ndarray
    ) -> None:
        is_read = np.isfinite(own)
        in_column = (spelling, name)
        in_file = in_column if self._given(column.kind) else (spelling, "")
        differs = any((is_read & (own != values)).any() for values in column.readings.values())
        if differs or list(column.readings) == ["point"]:
            self._relied_on.add(in_column)
            self.spellings[name] = spelling
        if (is_read & np.isnan(sole)).any():
            self._relied_on.add(in_file)
        if len(foreign := np.flatnonzero(~is_read & np.isfinite(sole))):
            at = foreign[0]
            other = next(key for key, values in column.readings.items() if np.isfinite(values[at]))
            self.spellings[name] = other
            option = OPTIONS[column.kind]
            source = option if self._given(column.kind) else "the model"
            advice = (
                f"is written {SPELT[other]}, but {source} reads other cells {SPELT[spelling]}; "
                f"correct it, or give {option} {other} if that is the file's spelling"
            )
            for scope in (in_column, in_file):
                self._conflicts.setdefault(scope, (name, self._fault(name, column, at, advice)))
        for scope in (in_column, in_file):
            if scope in self._relied_on and scope in self._conflicts:
                self.faults.setdefault(*self._conflicts[scope])
