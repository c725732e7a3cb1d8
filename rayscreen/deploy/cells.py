"""What one cell of a user's table means: a number, a moment, a category, or nothing."""

import math
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from datetime import UTC, date, datetime, timedelta
from typing import Any
from unicodedata import normalize

import numpy as np

from rayscreen.errors import RayscreenError

MISSING_WORDS = frozenset({"", "?", "na", "n/a", "#n/a", "nan", "nat", "null", "none"})
_PLAIN_WORDS = frozenset({"y", "n", "yes", "no", "ok", "true", "false"})
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)

# What to read in place of a cell, by its folded text.
Meanings = Mapping[str, Any]


def fold(text: str) -> str:
    """The spelling by which names and categories are compared: one case, single spaces."""
    return " ".join(text.split()).casefold()


def as_seen(text: str) -> str:
    """The spelling without what the eye cannot tell apart: Unicode form and spacing."""
    return normalize("NFC", " ".join(text.split()))


def loosen(text: str) -> str:
    """As `fold`, and also without regard to Unicode form or a final period."""
    return fold(normalize("NFKC", text)).rstrip(".")


def is_rival(spelling: str, count: int, usual_count: int) -> bool:
    """Whether a variant of a category is too common to be a slip, as aa is beside AA."""
    is_common = count >= max(3, usual_count / 10) or count >= max(2, usual_count / 2)
    return is_common and loosen(spelling) not in _PLAIN_WORDS


def numbers_among(marks: Iterable[str]) -> list[float]:
    numbers = []
    for mark in marks:
        with suppress(ValueError):
            numbers.append(float(mark))
    return numbers


def as_text(cell: Any) -> str:
    """The cell as a category; a missing one is the empty text, and 4.0 is "4"."""
    if isinstance(cell, str):
        return " ".join(cell.split())
    if isinstance(cell, bytes):
        return as_text(cell.decode())
    if isinstance(cell, float | np.floating) and cell.is_integer():
        return str(int(cell))
    # Compared as text because pandas is not imported here, and its NA has no truth value.
    text = str(cell)
    return "" if text in ("None", "nan", "NaT", "<NA>") else text


def as_number(cell: Any) -> float:
    if fold(as_text(cell)) in MISSING_WORDS:
        return math.nan
    if isinstance(cell, np.complexfloating | np.datetime64 | np.timedelta64):
        raise TypeError("NumPy would convert it, but to something else")
    return float(cell)


def in_hours(cells: Any) -> Any:
    """A column with its durations as numbers of hours, whatever unit they are stored in."""
    if hasattr(cells, "dtype") and cells.dtype.kind == "m":
        return np.asarray(cells) / np.timedelta64(1, "h")
    return [
        _hours(cell) if isinstance(cell, timedelta | np.timedelta64) else cell for cell in cells
    ]


def _hours(duration: Any) -> float:
    hour = timedelta(hours=1) if isinstance(duration, timedelta) else np.timedelta64(1, "h")
    return duration / hour


def as_seconds(cell: Any) -> float:
    """Seconds since 1970; a time without a zone is taken as UTC."""
    if not isinstance(cell, str | date | np.datetime64) and as_text(cell):
        raise TypeError("a number is not a date")
    text = as_text(cell)
    if fold(text) in MISSING_WORDS:
        return math.nan
    if text[:9].isdigit() and len(text) > 8:
        raise ValueError("Python would take the hour's first digit for a separator")
    moment = datetime.fromisoformat(text)
    return (moment.replace(tzinfo=moment.tzinfo or UTC) - _EPOCH) / timedelta(seconds=1)


def parse_cells(
    name: str, cells: Any, parse: Callable[[Any], float], wanted: str, meanings: Meanings | None
) -> np.ndarray:
    """Parse a column, naming the first cell that is not what is `wanted`."""
    if hasattr(cells, "factorize"):
        codes, distinct = cells.factorize(use_na_sentinel=False)
    else:
        codes, distinct = np.arange(len(cells)), cells
    values = np.empty(len(distinct))
    for code, cell in enumerate(distinct):
        try:
            values[code] = parse(meanings.get(fold(as_text(cell)), cell) if meanings else cell)
        except (TypeError, ValueError, OverflowError):
            row = int(np.argmax(codes == code))
            raise cell_error(name, row, f"{str(cell)[:60]!r} is not {wanted}") from None
    return values[codes]


def cell_error(name: str, row: int, fault: str) -> RayscreenError:
    return RayscreenError(f"column {name!r}, row {row} (counting from 0): {fault}")


def listing(items: Iterable[object], most: int = 8) -> str:
    """The first few items, for a message."""
    shown = [str(item) for item in items]
    rest = f" and {len(shown) - most:,} more" if len(shown) > most else ""
    return ", ".join(shown[:most]) + rest
