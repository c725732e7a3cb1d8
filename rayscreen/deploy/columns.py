"""The three kinds of column.

Each one reads cells into one float a row (`read`: the number, the category's index, or seconds
since 1970), and turns those into its features (`expand`), where NaN stands for a missing one.
"""

import math
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from rayscreen.deploy.cells import (
    MISSING_WORDS,
    Meanings,
    as_number,
    as_seconds,
    as_seen,
    as_text,
    fold,
    loosen,
    parse_cells,
)
from rayscreen.system.lazy import cached_property

DAY = 86_400.0
PERIODS = {"year": 365.2425 * DAY, "week": 7 * DAY, "day": DAY}
# 1 January 1970 was a Thursday, so weekends began two days into each week since.
WEEKEND_PHASES = (2 / 7, 4 / 7)
UNSEEN = -1


def dtype_kind(cells: Any) -> str:
    """NumPy's letter for the type of an array or a pandas series; "O" for a list."""
    return cells.dtype.kind if hasattr(cells, "dtype") else "O"


@dataclass(frozen=True)
class NumberColumn:
    kind: ClassVar[str] = "number"
    name: str

    @property
    def feature_names(self) -> list[str]:
        return [self.name]

    def read(self, cells: Any, meanings: Meanings | None = None) -> np.ndarray:
        if dtype_kind(cells) in "fiub":
            return np.asarray(cells.astype(np.float64))
        return parse_cells(self.name, cells, as_number, "a number", meanings)

    def expand(self, values: np.ndarray) -> np.ndarray:
        return values[:, None]


@dataclass(frozen=True)
class TextColumn:
    """One indicator a category, none of which is set for a category that training never saw."""

    kind: ClassVar[str] = "text"
    name: str
    categories: tuple[str, ...]
    exact: bool = False  # whether letter case and a final period tell categories apart
    imputed: str | None = None  # the category that takes the place of a missing value

    @property
    def feature_names(self) -> list[str]:
        return [f"{self.name}={category}" for category in self.categories]

    def read(self, cells: Any, meanings: Meanings | None = None) -> np.ndarray:
        own = set(map(fold, self.categories)) if meanings else set()
        others = {key: cell for key, cell in (meanings or {}).items() if key not in own}
        return parse_cells(self.name, cells, self._index_of, "text", others)

    def expand(self, values: np.ndarray) -> np.ndarray:
        return values[:, None] == np.arange(len(self.categories))

    def _index_of(self, cell: Any) -> int:
        spelling = self._key(as_text(cell))
        if spelling in self._by_spelling:
            return self._by_spelling[spelling]
        if fold(spelling) in MISSING_WORDS:
            return self.blank
        if not self.exact and (loose := loosen(spelling)) in self._by_loose_spelling:
            return self._by_loose_spelling[loose]
        try:
            return self._by_value.get(float(spelling), UNSEEN)
        except ValueError:
            return UNSEEN

    def _key(self, text: str) -> str:
        return as_seen(text) if self.exact else fold(text)

    @cached_property
    def blank(self) -> int:
        """A missing value's category: the empty one, `imputed`, or "None", which pandas blanks."""
        stand_in = self._key("None" if self.imputed is None else self.imputed)
        return self._by_spelling.get("", self._by_spelling.get(stand_in, UNSEEN))

    @cached_property
    def _by_loose_spelling(self) -> dict[str, int]:
        return {loosen(category): index for index, category in enumerate(self.categories)}

    @cached_property
    def _by_spelling(self) -> dict[str, int]:
        return {self._key(category): index for index, category in enumerate(self.categories)}

    @cached_property
    def _by_value(self) -> dict[float, int]:
        """Another reader may turn the category "007" into 7; usable unless two share a value."""
        indices: dict[float, int] = {}
        for index, category in enumerate(self.categories):
            with suppress(ValueError):
                value = float(category)
                indices[value] = UNSEEN if value in indices else index
        return indices


@dataclass(frozen=True)
class DateColumn:
    """A trend from 0 at `first` to 1 at `last`, level beyond them, and a point on each cycle."""

    kind: ClassVar[str] = "date"
    name: str
    first: float
    last: float
    cycles: tuple[str, ...]

    @property
    def feature_names(self) -> list[str]:
        parts = ["trend", *(f"{cycle} {wave}" for cycle in self.cycles for wave in ("sin", "cos"))]
        if "week" in self.cycles:
            parts.append("weekend")
        return [f"{self.name} {part}" for part in parts]

    @property
    def duration(self) -> float:
        return self.last - self.first or 1.0

    def read(self, cells: Any, meanings: Meanings | None = None) -> np.ndarray:
        if dtype_kind(cells) != "M":
            return parse_cells(self.name, cells, as_seconds, "a date such as 2024-12-31", meanings)
        moments = np.asarray(cells, dtype="datetime64[us]")
        return (moments - np.datetime64(0, "us")) / np.timedelta64(1, "s")

    def expand(self, values: np.ndarray) -> np.ndarray:
        features = [(np.clip(values, self.first, self.last) - self.first) / self.duration]
        for cycle in self.cycles:
            angle = 2 * math.pi * _phase(values, cycle)
            features += [np.sin(angle), np.cos(angle)]
        if "week" in self.cycles:
            phase = _phase(values, "week")
            weekend = (phase >= WEEKEND_PHASES[0]) & (phase < WEEKEND_PHASES[1])
            features.append(np.where(np.isnan(values), np.nan, weekend))
        return np.column_stack(features)


def _phase(seconds: np.ndarray, cycle: str) -> np.ndarray:
    return seconds % PERIODS[cycle] / PERIODS[cycle]


Column = NumberColumn | TextColumn | DateColumn
