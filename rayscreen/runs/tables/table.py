"""What a reading is asked to do, what it gives, and its limits."""

import re
import unicodedata
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from itertools import accumulate

import numpy as np
import pandas as pd
import pyarrow as pa

from rayscreen.deploy.cells import fold, listing
from rayscreen.deploy.conventions import Conventions
from rayscreen.errors import RayscreenError

MIN_ROWS = 10
MAX_ROWS = 1_000_000
MAX_COLUMNS = 20_000
MAX_CELLS = 50_000_000
MAX_CATEGORIES = 1_000

# "Index" and "number" end the names of many real quantities, so they count only on their own.
ID_NAME = re.compile(
    r"(?i:(.*[\W_])?(id|uuid|guid)|id[\W_].*|(row|record|serial|sample|case|obs)[\W_]*(no|nr|num"
    r"|number|index|id)?\.?|#|nr\.?|idx|index|instant|unnamed: \d+|\.\.\.1)|[Nn]o\.?|.*[a-z](Id|ID)"
)

Row = tuple[int, list[str]]  # its number in the file, and its cells


@dataclass(frozen=True)
class ReadOptions:
    """What the user says about a file that does not show it clearly."""

    sheet: str | None = None
    header: int | None = None  # the row of the column names; 0 if there is none
    delimiter: str | None = None
    encoding: str | None = None
    decimal: str | None = None  # "point" or "comma"
    date_order: str | None = None  # "dmy", "mdy" or "ymd"
    missing: tuple[str, ...] = ()
    categorical: tuple[str, ...] = ()
    dates: tuple[str, ...] = ()
    numbers: tuple[str, ...] = ()
    variants: str | None = None  # "keep" or "merge": categories that differ only in case or form
    skip: Sequence[int | str] = ()  # row numbers, or lists such as "1,2,40-45"
    keep_rows: Sequence[int | str] = ()  # likewise: samples that look like summaries


class RowSet:
    """Row numbers as a user lists them."""

    def __init__(self, typed: Sequence[int | str] | int) -> None:
        items = [typed] if isinstance(typed, str | int) else typed
        self._parts = [part for item in items for part in str(item).split(",")]
        spans = sorted(map(_span, self._parts))
        self._firsts = [first for first, _ in spans]
        self._lasts = list(accumulate((last for _, last in spans), max))

    def __str__(self) -> str:
        spans = zip(self._firsts, self._lasts, strict=True)
        return listing(first if first == last else f"{first} to {last}" for first, last in spans)

    def __or__(self, other: "RowSet") -> "RowSet":
        return RowSet(self._parts + other._parts)

    def __bool__(self) -> bool:
        return bool(self._firsts)

    def __contains__(self, number: int) -> bool:
        at = bisect_right(self._firsts, number)
        return at > 0 and number <= self._lasts[at - 1]


@dataclass(frozen=True)
class Samples:
    """What is known to be a sample, whatever it looks like."""

    rows: RowSet
    labels: frozenset[str]  # folded: a model's categories, and marks for no value


def _span(typed: str) -> tuple[int, int]:
    found = re.fullmatch(r"\s*(\d{1,18})\s*(?:[-–]\s*(\d{1,18})\s*)?", typed)
    first, last = (int(found[1]), int(found[2] or found[1])) if found else (0, 0)
    if not 1 <= first <= last:
        raise RayscreenError(f"{typed!r} is not a row from 1 on; list rows as in 1,2,40-45")
    return first, last


@dataclass(frozen=True)
class RowBlock:
    """Consecutive data rows, column by column, before their types are known."""

    rows: np.ndarray  # row numbers in the file
    columns: Sequence[pa.Array]

    def where(self, kept: np.ndarray) -> "RowBlock":
        return RowBlock(self.rows[kept], [column.filter(kept) for column in self.columns])


@dataclass(frozen=True)
class Source:
    """An open file of any format."""

    form: str
    names: Sequence[str]  # "" where the file gives none
    blocks: Iterator[RowBlock]
    notes: list[str] = field(default_factory=list)  # grows while the blocks are read
    delimiter: str | None = None
    categorical: frozenset[str] = frozenset()  # text by the file's own declaration
    target: str | None = None
    weighted: bool = False  # the blocks end with one more column, of the rows' weights


@dataclass(frozen=True)
class Table:
    """Columns of float64, text or datetime64, indexed by the row numbers of the file."""

    frame: pd.DataFrame
    description: str = ""
    notes: tuple[str, ...] = ()
    # A column that could not be read is an error only for whoever uses it.
    faults: Mapping[str, str] = field(default_factory=dict)
    conventions: Conventions = field(default_factory=Conventions)
    unnamed: frozenset[str] = frozenset()
    encoding: str | None = None  # if the user gave one
    target: str | None = None  # set where the format says which column it is
    weights: pd.Series | None = None  # set where the format gives the rows weights


def block_rows(n_columns: int) -> int:
    """How many rows to take at once, so that a block's memory does not depend on the file."""
    return max(1, min(50_000, 2_000_000 // max(1, n_columns)))


def check_size(n_rows: int, n_columns: int) -> None:
    """Refuse a table that is beyond the limits."""
    if n_columns > MAX_COLUMNS:
        raise RayscreenError(f"the table has {n_columns:,} columns; the limit is {MAX_COLUMNS:,}")
    if n_rows > MAX_ROWS:
        raise RayscreenError(f"the table has more than the limit of {MAX_ROWS:,} rows")
    if n_rows * n_columns > MAX_CELLS:
        raise RayscreenError(
            f"the table has more than the limit of {MAX_CELLS:,} cells "
            f"({MAX_CELLS // n_columns:,} rows of its {n_columns:,} columns)"
        )


def distinct_names(given: Sequence[str]) -> list[str]:
    """A name for every column, no two the same."""
    names: dict[str, None] = {}
    taken = set(given)
    for position, name in enumerate(given, start=1):
        name = unicodedata.normalize("NFC", name) or f"column{position}"
        while name in names or (name != given[position - 1] and name in taken):
            name = f"{name}_{position}"
        names[name] = None
    return list(names)


def find_column(names: Sequence[str], typed: str) -> str:
    """The column that a user means by a name in any letter case, a position, first or last."""
    if typed in names:
        return typed
    key = fold(typed)
    matches = [name for name in names if fold(name) == key]
    if len(matches) > 1:
        raise RayscreenError(f"{typed!r} could be {listing(map(repr, matches))}; type it exactly")
    if matches:
        return matches[0]
    position = {"first": "1", "last": "-1"}.get(key, key)
    if position.removeprefix("-").isdecimal():
        if not 1 <= abs(int(position)) <= len(names):
            raise RayscreenError(f"there is no column {typed}: positions are 1 to {len(names)}")
        return names[int(position) - 1 if int(position) > 0 else int(position)]
    by_key = {fold(name): name for name in names}
    close = get_close_matches(key, by_key, n=1)
    hint = f" (did you mean {by_key[close[0]]!r}?)" if close else ""
    raise RayscreenError(
        f"there is no column {typed!r}{hint}; the columns are {listing(map(repr, names), 30)}"
    )


def find_columns(names: Sequence[str], typed: Iterable[str]) -> list[str]:
    """As `find_column`, where an item may also be a list with commas, or a range as in a:z."""
    keys = {fold(name) for name in names}
    parts = [part for item in typed for part in ([item] if fold(item) in keys else item.split(","))]
    found = (name for part in parts if part.strip() for name in _find_range(names, part.strip()))
    return list(dict.fromkeys(found))


def _find_range(names: Sequence[str], typed: str) -> Sequence[str]:
    """One column, or those from one to another in the file's order. Names may hold colons too."""
    try:
        return [find_column(names, typed)]
    except RayscreenError as error:
        fault = error
    spans = set()
    for colon in re.finditer(":", typed):
        ends = typed[: colon.start()].strip(), typed[colon.end() :].strip()
        try:
            spans.add(tuple(sorted(names.index(find_column(names, end)) for end in ends)))
        except RayscreenError as error:
            fault = error if all(ends) and typed.count(":") == 1 else fault
    if len(spans) > 1:
        raise RayscreenError(f"{typed!r} could be several ranges; give the columns' positions")
    if not spans:
        raise fault
    first, last = spans.pop()
    return names[first : last + 1]
