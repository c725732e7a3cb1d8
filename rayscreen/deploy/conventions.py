"""How the training file spelt its values, so that new data spelt alike is understood."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from rayscreen.deploy.cells import as_text, cell_error, fold, in_hours, numbers_among
from rayscreen.deploy.columns import Column, dtype_kind
from rayscreen.errors import RayscreenError

SPELT = {
    "point": "with a decimal point",
    "comma": "with a decimal comma",
    "dmy": "as day, month, year",
    "mdy": "as month, day, year",
    "ymd": "as year, month, day",
}


@dataclass(frozen=True)
class Conventions:
    spellings: Mapping[str, str] = field(default_factory=dict)  # decimal mark or date order
    missing: tuple[str, ...] = ()  # the user's own marks for no value
    dates: tuple[str, ...] = ()  # the columns where a number, such as 45292, is a date
    durations: tuple[str, ...] = ()  # the columns that count hours
    ticks: bool = False  # format 1 counted a file's durations in the unit that they were stored in

    @cached_property
    def missing_numbers(self) -> list[float]:
        return numbers_among(self.missing)

    def read(self, column: Column, cells: Any) -> np.ndarray:
        blanks = dict.fromkeys(map(fold, self.missing))
        is_numbered = column.name in self.dates
        if column.name in self.durations and dtype_kind(cells) in "mO":
            cells = in_hours(cells)
        if column.kind == "text" or dtype_kind(cells) in ("M" if is_numbered else "fiubM"):
            return column.read(cells, blanks)
        # Plain numbers and ISO dates need no pandas. Beside decimal commas, 1.234 is not plain.
        if self.spellings.get(column.name) != "comma" and not is_numbered:
            with suppress(RayscreenError):
                return column.read(cells, blanks)
        # A true number has no spelling, even if a text beside it looks the same.
        text = [as_text(cell) if is_numbered or isinstance(cell, str) else "" for cell in cells]
        meanings = self._meanings(column, text)
        meant = [meanings.get(spelt, cell) for spelt, cell in zip(text, cells, strict=True)]
        return column.read(meant)

    def _meanings(self, column: Column, text: list[str]) -> dict[str, Any]:
        """The value of each text that has one. Refuses a text in another spelling."""
        marks, found = set(map(fold, self.missing)), dict.fromkeys(filter(None, text))
        blanks = {spelt: None for spelt in found if fold(spelt) in marks}
        distinct = [spelt for spelt in found if spelt not in blanks]
        if not distinct:
            return blanks
        import pandas as pd

        from rayscreen.deploy.spellings import model_reading, read_text

        readings = read_text(
            column.kind, pd.Series(distinct, dtype="str"), column.name in self.dates
        )
        spelling = self.spellings.get(column.name)
        values = model_reading(readings, spelling)
        is_foreign = np.isnan(values) & ~np.isnan([*readings.values()]).all(axis=0)
        if spelling in SPELT and is_foreign.any():
            cell = distinct[is_foreign.argmax()]
            fault = f"{cell[:60]!r} is not written {SPELT[spelling]}, as the training file was"
            raise cell_error(column.name, text.index(cell), fault)
        return blanks | {distinct[at]: values[at] for at in np.flatnonzero(~np.isnan(values))}
