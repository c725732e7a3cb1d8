"""The values that a column's cells may have: numbers or dates in each spelling, or codes.

A code is a far-off number, such as -9999, that an instrument writes where it has no value.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from rayscreen.deploy.conventions import (
    ABOVE,
    BELOW,
    CENSORED,
    CLOCK,
    NUMBER,
    read_text,
)
from rayscreen.system.lazy import cached_property

OPTIONS = {"number": "--decimal", "date": "--date-order"}
EXACT_INTEGERS = 2**53
# Of the distinct whole numbers. With fewer dates among them, they are dates by chance.
COMPACT_SHARE = 0.9

NINES = re.compile(r"-9|-?99+(\.9+)?|-9\.9+")
# What integer types end at, and the other usual fill values.
FILLS = frozenset({-32768, -32767, 32767, 65535, 2**31 - 1, -(2**31), -7777, 7777, -8888, 8888})
HUGE_FILL = re.compile(r"-?(1|9\.9\d*|3\.40282\d)e\+[23]\d")  # of NetCDF, meters and float32
# A gap of this many spreads of the other values: for what looks like a code, and for any number.
# Lower ones would doubt the ends of heavy tails and of designs on a logarithmic scale.
CODE_GAP, ANY_GAP = 3, 100
EXTREMES = 3  # how many of the lowest and of the highest values may be codes


@dataclass(frozen=True)
class ParsedColumn:
    """A column's cells and the ways to read them, by spelling."""

    kind: str
    cells: pa.Array
    readings: dict[str, np.ndarray]

    @cached_property
    def unread(self) -> dict[str, np.ndarray]:
        """For each spelling, the positions of the cells that do not follow it."""
        return {spelling: self.lacking(values) for spelling, values in self.readings.items()}

    def lacking(self, values: np.ndarray) -> np.ndarray:
        """The positions of the filled cells that `values` has nothing for."""
        return np.flatnonzero(~_flags(self.cells.is_null(nan_is_null=True)) & ~np.isfinite(values))

    def texts(self) -> Iterator[str]:
        yield from self.cells.drop_null().unique().to_pylist()

    def first_difference(self) -> int | None:
        """The position of the first cell that the best spellings read differently."""
        first, *others = (self.readings[spelling] for spelling in self.best)
        differs = np.isfinite(first) & np.any([first != other for other in others], axis=0)
        return int(differs.argmax()) if differs.any() else None

    def starting(self, pattern: str) -> pa.Array:
        """The cells that start so. Plain numbers, which have one reading, are not searched."""
        cells = self.cells if len(self.readings) > 1 else pa.array([], pa.large_string())
        return cells.filter(pc.match_substring_regex(cells, f"^{pattern}"))

    @cached_property
    def best(self) -> list[str]:
        """The spellings that read the most cells."""
        fewest = min(map(len, self.unread.values()), default=0)
        return [spelling for spelling, cells in self.unread.items() if len(cells) == fewest]

    def is_mostly_read(self) -> bool:
        """Whether values outnumber words, counting either all cells or distinct ones.

        Limits have no vote, as <18 and >65 may be bands. Alone, they must all face one way.
        """
        unread, limits = self.unread[self.best[0]], self.starting(rf"{CENSORED}.*[\d%]$")
        is_read = np.isfinite(self.readings[self.best[0]])
        read = self.cells.filter(is_read)
        read = read.filter(pc.invert(pc.is_in(read, limits.unique())))
        if not len(read):
            return not len(unread) and not (len(self.starting(BELOW)) and len(self.starting(ABOVE)))
        words = len(self.cells.take(unread).unique())
        return len(unread) <= len(read) or len(read.unique()) > 2 * words

    def loses_digits(self) -> bool:
        """Whether long identifiers would become equal as floating-point numbers."""
        (values,) = self.readings.values()
        if not (np.abs(values) >= EXACT_INTEGERS).any() or np.isinf(values).any():
            return False
        return len(np.unique(values[~np.isnan(values)])) < pc.count_distinct(self.cells).as_py()

    def doubt(self, at: int, spellings: list[str]) -> str:
        """What to tell the user of a cell that these spellings read differently."""
        spellings = [key for key in spellings if np.isfinite(self.readings[key][at])]
        meanings = " or ".join(_show(self.readings[key][at]) for key in spellings)
        choices = " or ".join(f"{OPTIONS[self.kind]} {key}" for key in spellings)
        return f"could be {meanings}; give {choices}"


def read_as(kind: str, cells: pa.Array, numbered: bool = False) -> ParsedColumn:
    encoded = cells.dictionary_encode()
    readings = read_text(kind, encoded.dictionary, numbered)
    codes = encoded.indices.fill_null(-1).to_numpy()
    blank = np.nan if kind == "number" else np.datetime64("NaT", "us")
    return ParsedColumn(
        kind, cells, {key: np.append(v, blank)[codes] for key, v in readings.items()}
    )


def in_one_notation(column: ParsedColumn) -> ParsedColumn:
    """Times such as 8:30 and other numbers do not share a column: the fewer are left unread."""
    is_clock = _flags(pc.match_substring_regex(column.cells, f"^{CLOCK}$").fill_null(False))
    is_odd = is_clock != (2 * is_clock.sum() > len(column.cells) - column.cells.null_count)
    readings = {key: np.where(is_odd, np.nan, values) for key, values in column.readings.items()}
    return ParsedColumn(column.kind, column.cells, readings)


def as_compact_dates(numbers: ParsedColumn) -> ParsedColumn | None:
    """Whole numbers such as 20240131 or 202401 as dates, if nearly all of them are."""
    values = numbers.readings[numbers.best[0]]
    first = values[~np.isnan(values)][:20]
    digits = [str(int(value)) for value in first[first >= 190001] if value.is_integer()]
    if 2 * sum(text.startswith(("19", "20")) for text in digits) <= len(first):
        return None
    dates = read_as("date", as_strings(numbers.cells), numbered=True)
    distinct = np.unique(values[np.isfinite(dates.readings["ymd"]) & (values >= 190001)])
    if len(distinct) < COMPACT_SHARE * pc.count_distinct(numbers.cells).as_py():
        return None
    # Within a year, months are as good as numbers, and a few may well be numbers.
    return None if distinct[-1] < 1e6 and len(distinct) <= 12 else dates


def as_stored(cells: pa.Array, kind: str | None) -> ParsedColumn | None:
    """A column that the file itself stores as numbers or dates."""
    is_number = pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal
    if kind in (None, "number") and any(test(cells.type) for test in is_number):
        values = cells.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
        column = ParsedColumn("number", cells, {"": values})
        return None if not kind and column.loses_digits() else column
    if kind in (None, "date") and (
        pa.types.is_timestamp(cells.type) or pa.types.is_date(cells.type)
    ):
        moments = cells.cast(pa.timestamp("us"), safe=False).to_numpy(zero_copy_only=False)
        return ParsedColumn("date", cells, {"": moments})
    return None


def as_floats(cells: pa.Array) -> pa.Array | None:
    """The cells as Arrow itself reads numbers, if it can."""
    try:
        cells[:20].cast(pa.float64(), safe=False)  # a cast that fails is slow on a long column
        return cells.cast(pa.float64(), safe=False)
    except pa.ArrowException:
        return None


def as_plain_numbers(cells: pa.Array) -> ParsedColumn | None:
    """The quick way through a column of ordinary numbers."""
    if (numbers := as_floats(cells)) is None:
        return None
    values = numbers.to_numpy(zero_copy_only=False)
    if not pc.any(pc.match_substring(cells, ".")).as_py():
        return ParsedColumn("number", cells if np.isfinite(values).all() else numbers, {"": values})
    for part in (cells[:20], cells):
        if pc.all(pc.match_substring_regex(part, f"^{NUMBER['comma']}$")).as_py() is False:
            return ParsedColumn("number", numbers, {"point": values})
    return None


def as_strings(cells: pa.Array) -> pa.Array:
    try:
        return cells.cast(pa.large_string())
    except (pa.ArrowNotImplementedError, pa.ArrowInvalid):  # Parquet's lists and raw bytes
        spelt = [None if cell is None else str(cell) for cell in cells.to_pylist()]
        return pa.array(spelt, pa.large_string())


def _flags(mask: pa.Array) -> np.ndarray:
    return mask.to_numpy(zero_copy_only=False)


def _show(value: np.generic) -> str:
    return (
        f"{pd.Timestamp(value):%d %B %Y}" if isinstance(value, np.datetime64) else f"{value:.12g}"
    )


def _looks_like_code(value: float) -> bool:
    is_round = value <= -100 and value % 100 == 0 and len(f"{-value:.0f}".rstrip("0")) == 1
    is_fill = value in FILLS or bool(HUGE_FILL.fullmatch(f"{value:.7g}"))
    return is_round or is_fill or _is_nines(value)


def _is_nines(value: float) -> bool:
    return bool(NINES.fullmatch(f"{value:.7g}") or NINES.fullmatch(f"{value:.15g}"))


def find_code(values: np.ndarray) -> float | None:
    """A repeated value that stands apart from the column, and is unlikely to be measured."""
    values = values[~np.isnan(values)]
    if not (np.abs(values) >= 9).any():
        return None
    distinct, counts = np.unique(values, return_counts=True)
    positions = np.arange(len(distinct))
    ends = np.union1d(positions[:EXTREMES], positions[-EXTREMES:])
    codes = [at for at in ends if _looks_like_code(distinct[at])]
    for at in dict.fromkeys([*codes, 0, len(distinct) - 1]):
        value = float(distinct[at])
        is_telling = value <= -999 and _is_nines(value)  # even once
        if (counts[at] > 1 or is_telling) and _stands_apart(
            value, np.delete(distinct, [*codes, at])
        ):
            return value
    return None


def _stands_apart(value: float, others: np.ndarray) -> bool:
    """`others` are distinct and sorted."""
    if len(others) < 2 or abs(value) < 9:
        return False
    gap = max(others[0] - value, value - others[-1])
    spread = np.ptp(np.quantile(others, [0.1, 0.9]))
    is_price = value % 1 > 0 and np.isclose(others % 1, value % 1).mean() > 0.5  # 99.99 by 9.99
    if not _looks_like_code(value) or (is_price and 0 < value < 10 * others[-1]):
        return len(others) >= 10 and gap > ANY_GAP * spread
    is_only_negative = value <= -99 and others[0] >= 0 and (_is_nines(value) or len(others) >= 10)
    return is_only_negative or gap > CODE_GAP * spread


def code_beyond(values: np.ndarray, low: float, high: float) -> float | None:
    """A value that looks like a code, far outside the range that a model was trained on."""
    reach = CODE_GAP * (high - low)
    is_far = (values < low - reach) | (values > high + reach) | ((values <= -99) & (low >= 0))
    return next(filter(_looks_like_code, np.unique(values[is_far]).tolist()), None)
