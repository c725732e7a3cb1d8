"""How the training file spelt its values, so that new data spelt alike is understood."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from rayscreen.deploy.cells import as_text, fold, numbers_among
from rayscreen.deploy.columns import Column, dtype_kind
from rayscreen.errors import RayscreenError


@dataclass(frozen=True)
class Conventions:
    spellings: Mapping[str, str] = field(default_factory=dict)  # decimal mark or date order
    missing: tuple[str, ...] = ()  # the user's own marks for no value

    @cached_property
    def missing_numbers(self) -> list[float]:
        return numbers_among(self.missing)

    def read(self, column: Column, cells: Any) -> np.ndarray:
        blanks = dict.fromkeys(map(fold, self.missing))
        if column.kind == "text" or dtype_kind(cells) in "fiubM":
            return column.read(cells, blanks)
        # Plain numbers and ISO dates need no pandas. Beside decimal commas, 1.234 is not plain.
        if self.spellings.get(column.name) != "comma":
            with suppress(RayscreenError):
                return column.read(cells, blanks)
        return column.read(cells, self._meanings(column, cells) | blanks)

    def _meanings(self, column: Column, cells: Any) -> dict[str, Any]:
        """Each text's value in the column's spelling or, if it showed none, in all spellings."""
        text = list({as_text(cell): None for cell in cells if isinstance(cell, str)})
        if not text:
            return {}
        import pandas as pd

        from rayscreen.deploy.spellings import READINGS

        readings = READINGS[column.kind](pd.Series(text, dtype="str"))
        spelling = self.spellings.get(column.name, "")
        if spelling == "comma" and "comma" in readings:
            # One plain 1.5 shows that the points of this column are decimal after all.
            is_plain = np.isnan(readings["comma"]) & np.isfinite(readings["point"])
            spelling = "point" if is_plain.any() else spelling
        values = np.array([readings[spelling]] if spelling in readings else [*readings.values()])
        agreed = np.flatnonzero((values == values[0]).all(axis=0))
        return {fold(text[at]): values[0, at] for at in agreed}
