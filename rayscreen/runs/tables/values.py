"""Give each column its type, and say where a cell does not fit it."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from rayscreen.deploy.cells import (
    MISSING_WORDS,
    as_seen,
    as_text,
    fold,
    in_hours,
    is_rival,
    listing,
    loosen,
    numbers_among,
)
from rayscreen.deploy.conventions import SPELT, Conventions
from rayscreen.deploy.spellings import (
    ABOVE,
    BELOW,
    CENSORED,
    CLOCK,
    DATE,
    NUMBER,
    WITH_UNIT,
    in_full,
    read_text,
)
from rayscreen.runs.tables.codes import code_advice, find_code
from rayscreen.runs.tables.table import MAX_CATEGORIES, ReadOptions
from rayscreen.runs.tables.usefulness import ID_NAME

# Among words, "None" and "-" may well be categories.
MISSING_TEXT = ("", "?", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "<NA>")
SPELLINGS = {"number": {"point", "comma"}, "date": {"dmy", "mdy", "ymd"}}
OPTIONS = {"number": "--decimal", "date": "--date-order"}
BELOW_LIMIT = re.compile(rf"(?i){BELOW}|(n\.?d\.?|b[dq]l|b?lo[dq]|trace)$")
EXACT_INTEGERS = 2**53
# Of the distinct whole numbers. With fewer dates among them, they are dates by chance.
COMPACT_SHARE = 0.9


class CellError(Exception):
    """A cell that cannot be read with certainty: its position, and what to tell the user."""


@dataclass(frozen=True)
class Column:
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

    def doubt(self, at: int, spellings: list[str]) -> str:
        """What to tell the user of a cell that these spellings read differently."""
        spellings = [key for key in spellings if np.isfinite(self.readings[key][at])]
        meanings = " or ".join(_show(self.readings[key][at]) for key in spellings)
        choices = " or ".join(f"{OPTIONS[self.kind]} {key}" for key in spellings)
        return f"could be {meanings}; give {choices}"


@dataclass
class Typist:
    """Types the columns of a training file. In `options`, columns have the file's own names."""

    options: ReadOptions
    delimiter: str | None
    kinds: Mapping[str, str]  # where they are known beforehand
    declared: frozenset[str] = frozenset()  # text by the file's format, in which NA is a word
    spellings: dict[str, str] = field(default_factory=dict)
    numbered: list[str] = field(default_factory=list)  # the columns where a number is a date
    durations: list[str] = field(default_factory=list)
    faults: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    _censored: Counter[str] = field(default_factory=Counter)
    _rows: np.ndarray = field(init=False)

    def frame(self, cells: Mapping[str, pa.Array], rows: np.ndarray) -> pd.DataFrame:
        """The typed columns. One that cannot be read stays text, and is listed in `faults`."""
        self._rows = rows
        columns = {name: self._parse(name, column) for name, column in cells.items()}
        shown = {
            column.best[0]
            for column in columns.values()
            if len(column.best) == 1 and not len(column.unread[column.best[0]])
        }
        typed = {}
        for name, column in columns.items():
            try:
                typed[name] = self._values(name, column, shown)
            except CellError as error:
                self.faults[name] = self._fault(name, column, *error.args)
                typed[name] = pd.array(column.cells.cast(pa.large_string()), dtype="str")
        return pd.DataFrame(typed, index=rows)

    @property
    def conventions(self) -> Conventions:
        dates, durations = tuple(dict.fromkeys(self.numbered)), tuple(self.durations)
        return Conventions(self.spellings, self.options.missing, dates, durations)

    def describe(self) -> list[str]:
        """How the cells were read, where that is not plain to see."""
        ways = {
            meaning: [name for name, found in self.spellings.items() if found == spelling]
            for spelling, meaning in SPELT.items()
            if spelling != "point"
        }
        ways["in hours"] = list(dict.fromkeys(self.durations))
        notes = [f"Read {listing(map(repr, names))} {way}." for way, names in ways.items() if names]
        if counts := [f"{name!r} ({count:,})" for name, count in (+self._censored).items()]:
            notes.append(f"Read <x as half of x, and >x as x: {listing(counts)}.")
        return self.notes + notes

    def _fault(self, name: str, column: Column, at: int, advice: str) -> str:
        cell = as_text(column.cells[int(at)].as_py())[:60]
        return f"column {name!r}, row {self._rows[at]}: {cell!r} {advice}"

    def _blanks(self, name: str) -> Sequence[str]:
        return [""] if name in self.declared else MISSING_TEXT

    def _given(self, kind: str) -> str | None:
        return self.options.decimal if kind == "number" else self.options.date_order

    def _expected(self, name: str, kind: str) -> str | None:
        """The spelling of a column, if that is known before its cells are."""
        return None

    def _duration(self, name: str, cells: pa.Array) -> pa.Array:
        self.durations.append(name)
        return pa.array(in_hours(cells.to_numpy(zero_copy_only=False)), from_pandas=True)

    def _parse(self, name: str, cells: pa.Array) -> Column:
        kind = self.kinds.get(name)
        if name in self.options.dates:
            self.numbered.append(name)
        if pa.types.is_duration(cells.type):
            cells = self._duration(name, cells)
        if stored := _stored(cells, kind):
            return stored
        blanks = pa.array([*self._blanks(name), *self.options.missing], pa.large_string())
        cells = _without(pc.utf8_trim(_as_text(cells), " \t\n\r\0\xa0\u3000"), blanks)
        if kind == "text":
            return Column("text", cells, {})
        may_be_plain = kind != "date" and self._expected(name, "number") != "comma"
        if may_be_plain and (plain := _plain(cells)):
            return plain if kind else self._compact_dates(name, plain) or _unless_ids(plain, cells)
        words = [*MISSING_WORDS, *map(fold, self.options.missing)]
        values = _without(cells, pa.array(words, pa.large_string()), pc.utf8_lower(cells))
        if kind:
            return _read_as(kind, values, name in self.numbered)
        return self._guess(name, values) or Column("text", cells, {})

    def _guess(self, name: str, cells: pa.Array) -> Column | None:
        """The column as numbers or dates, if it mostly is."""
        column = _one_notation(_read_as("number", cells))
        if column.is_mostly_read():
            if len(column.starting(f"{CLOCK}$")):
                self.durations.append(name)
            return self._compact_dates(name, column) or column
        distinct = pd.Series(cells.drop_null().unique(), dtype="str")
        if not in_full(distinct.head(100)).str.match(DATE).any() or _mimics_months(distinct):
            return None
        column = _read_as("date", cells)
        return column if column.is_mostly_read() else None

    def _compact_dates(self, name: str, numbers: Column) -> Column | None:
        """Whole numbers such as 20240131 or 202401 as dates, if nearly all of them are."""
        values = numbers.readings[numbers.best[0]]
        first = values[~np.isnan(values)][:20]
        digits = [str(int(value)) for value in first[first >= 190001] if value.is_integer()]
        leads = sum(text.startswith(("19", "20")) for text in digits)
        if 2 * leads <= len(first) or ID_NAME.fullmatch(name):
            return None
        dates = _read_as("date", _as_text(numbers.cells), numbered=True)
        distinct = np.unique(values[np.isfinite(dates.readings["ymd"]) & (values >= 190001)])
        # Within a year, months are as good as numbers, and a few may well be numbers.
        if len(distinct) < COMPACT_SHARE * pc.count_distinct(numbers.cells).as_py() or (
            distinct[-1] < 1e6 and len(distinct) <= 12
        ):
            return None
        self.numbered.append(name)
        return dates

    def _values(self, name: str, column: Column, shown: set[str]) -> object:
        if column.kind == "text":
            return self._categories(name, column.cells)
        values = self._settle(name, column, shown)
        if len(unread := column.lacking(values)):
            raise CellError(unread[0], self._advice(name, column, unread))
        if column.kind == "date":
            return values
        self._censored[name] += len(column.starting(CENSORED))
        if self.options.missing:
            values = np.where(np.isin(values, numbers_among(self.options.missing)), np.nan, values)
        if name not in self.options.numbers and (code := self._code(name, values)) is not None:
            rows = np.flatnonzero(values == code)
            self.faults[name] = self._fault(
                name, column, rows[0], code_advice(name, code, len(rows))
            )
        return values

    def _code(self, name: str, values: np.ndarray) -> float | None:
        return find_code(values)

    def _advice(self, name: str, column: Column, unread: np.ndarray) -> str:
        if name in self.kinds:
            return self._misfit(column, unread, "")
        misfit = self._misfit(column, unread, " like the rest of the column")
        return f"{misfit}; for the whole column, give --categorical or --drop"

    def _misfit(self, column: Column, unread: np.ndarray, why: str) -> str:
        what = "a finite number" if column.kind == "number" else "a date"
        more = f" (nor are {len(unread) - 1:,} more)" if len(unread) > 1 else ""
        is_low = column.kind == "number" and BELOW_LIMIT.match(str(column.cells[int(unread[0])]))
        fix = "write the limit that it is below, as in <0.01" if is_low else "correct it"
        return (
            f"is not {what}{why}{more}; {fix}, or give --missing with that text if it means "
            f"no value, or --skip {self._rows[unread[0]]} if the row is not a sample"
        )

    def _settle(self, name: str, column: Column, shown: set[str]) -> np.ndarray:
        return column.readings[self._choose(name, column, shown)]

    def _choose(self, name: str, column: Column, shown: set[str]) -> str:
        """The spelling of a column, from its own cells or else from what surrounds it."""
        first, *others = column.best
        readings = column.readings
        differs = np.zeros(len(column.cells), bool)
        for other in others:
            differs |= np.isfinite(readings[first]) & (readings[first] != readings[other])
        is_number = column.kind == "number"
        # A workbook's true numbers say nothing about how its text was typed.
        neighbours = shown & SPELLINGS[column.kind] if self.delimiter or not is_number else set()
        clues = [self._given(column.kind), min(neighbours) if len(neighbours) == 1 else None]
        if len(column.unread[first]) or (others and not differs.any()) or not first:
            # These cells need no spelling, but those that the model meets later may.
            if is_number and (clues[0] or clues[1]) == "comma":
                self.spellings[name] = "comma"
            return first
        clues += [
            "point" if others and is_number and self._points_are_decimal(column.cells) else None,
            None if others else first,
        ]
        for spelling in clues:
            if spelling in column.best:
                self.spellings[name] = spelling
                return spelling
        at = int(differs.argmax())
        raise CellError(at, column.doubt(at, column.best))

    def _points_are_decimal(self, cells: pa.Array) -> bool:
        """Whether 1.234 can be taken at face value, as nothing suggests a decimal comma."""
        if self.delimiter == ";" or pc.any(pc.match_substring(cells, ",")).as_py():
            return False
        return self.delimiter in (",", " ") or pc.all(pc.match_substring(cells, ".")).as_py()

    def _categories(self, name: str, cells: pa.Array) -> object:
        text = pd.Series(cells, dtype="str")
        counts = text.value_counts()
        if name not in self.kinds and len(counts) > 10:
            has_unit = text.str.fullmatch(WITH_UNIT)
            if has_unit.sum() > 0.8 * counts.sum():
                advice = "has a unit; remove the units, or give --categorical or --drop"
                raise CellError(has_unit.argmax(), advice)
        if len(counts) > 2 * MAX_CATEGORIES:
            return text.array
        text = text.map({word: as_seen(word) for word in counts.index}).astype("str")
        counts = text.value_counts()
        usual = _usual_spellings(counts)
        variants = [word for word in counts.index if word != usual[word]]
        if not variants:
            return text.array
        if self.options.variants == "keep":  # The type tells each fold's encoder.
            return text.astype("category").array
        for word in () if self.options.variants else variants:
            if is_rival(word, counts[word], counts[usual[word]]):
                advice = f"and {usual[word]!r} are both common, and differ only in case or form; "
                advice += "give --variants keep if they are two categories, or --variants merge"
                raise CellError((text == word).argmax(), advice)
        merged = listing((f"{word!r} as {usual[word]!r}" for word in variants), 5)
        self.notes.append(f"Column {name!r}: read {merged}; --variants keep keeps them apart.")
        return text.map(usual).astype("str").array


def _usual_spellings(counts: pd.Series) -> dict[str, str]:
    """For each word, the commonest of those that differ from it only in how they were typed."""
    first: dict[str, str] = {}
    words = sorted(counts.items(), key=lambda item: (-item[1], len(item[0].encode())))
    return {word: first.setdefault(loosen(word), word) for word, _ in words}


def _read_as(kind: str, cells: pa.Array, numbered: bool = False) -> Column:
    encoded = cells.dictionary_encode()
    readings = read_text(kind, pd.Series(encoded.dictionary, dtype="str"), numbered)
    codes = encoded.indices.fill_null(-1).to_numpy()
    blank = np.nan if kind == "number" else np.datetime64("NaT", "us")
    return Column(kind, cells, {key: np.append(v, blank)[codes] for key, v in readings.items()})


def _one_notation(column: Column) -> Column:
    """Times such as 8:30 and other numbers do not share a column: the fewer are left unread."""
    is_clock = _flags(pc.match_substring_regex(column.cells, f"^{CLOCK}$").fill_null(False))
    is_odd = is_clock != (2 * is_clock.sum() > len(column.cells) - column.cells.null_count)
    readings = {key: np.where(is_odd, np.nan, values) for key, values in column.readings.items()}
    return Column(column.kind, column.cells, readings)


def _mimics_months(distinct: pd.Series) -> bool:
    """Whether these are seasons (2010/11), dilutions (1/2000) or days of no year (Mar-01)."""
    if distinct.str.fullmatch(r"\d{4}[-/]\d\d").all():
        return all((int(text[:4]) + 1) % 100 == int(text[5:]) for text in distinct)
    if distinct.str.fullmatch("[A-Za-z]+-[0-3][0-9]").all():
        months = distinct.str[:3]
        return months.nunique() < distinct.str[-2:].nunique()
    return bool(distinct.str.fullmatch(r"1/\d+0").all())


def _stored(cells: pa.Array, kind: str | None) -> Column | None:
    """A column that the file itself stores as numbers or dates."""
    is_number = pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal
    if kind in (None, "number") and any(test(cells.type) for test in is_number):
        values = cells.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
        column = Column("number", cells, {"": values})
        return None if not kind and _loses_digits(column) else column
    if kind in (None, "date") and (
        pa.types.is_timestamp(cells.type) or pa.types.is_date(cells.type)
    ):
        moments = cells.cast(pa.timestamp("us"), safe=False).to_numpy(zero_copy_only=False)
        return Column("date", cells, {"": moments})
    return None


def _plain(cells: pa.Array) -> Column | None:
    """The quick way through a column of ordinary numbers."""
    try:
        cells[:20].cast(pa.float64())  # a cast that fails is slow on a long column
        numbers = cells.cast(pa.float64())
    except pa.ArrowInvalid:
        return None
    values = numbers.to_numpy(zero_copy_only=False)
    if not pc.any(pc.match_substring(cells, ".")).as_py():
        return Column("number", cells if np.isfinite(values).all() else numbers, {"": values})
    for part in (cells[:20], cells):
        if pc.all(pc.match_substring_regex(part, f"^{NUMBER['comma']}$")).as_py() is False:
            return Column("number", numbers, {"point": values})
    return None


def _unless_ids(numbers: Column, cells: pa.Array) -> Column:
    return Column("text", cells, {}) if _loses_digits(numbers) else numbers


def _loses_digits(column: Column) -> bool:
    """Whether long identifiers would become equal as floating-point numbers."""
    (values,) = column.readings.values()
    if not (np.abs(values) >= EXACT_INTEGERS).any() or np.isinf(values).any():
        return False
    return len(np.unique(values[~np.isnan(values)])) < pc.count_distinct(column.cells).as_py()


def _as_text(cells: pa.Array) -> pa.Array:
    try:
        return cells.cast(pa.large_string())
    except (pa.ArrowNotImplementedError, pa.ArrowInvalid):  # Parquet's lists and raw bytes
        spelt = [None if cell is None else str(cell) for cell in cells.to_pylist()]
        return pa.array(spelt, pa.large_string())


def _without(cells: pa.Array, words: pa.Array, keys: pa.Array | None = None) -> pa.Array:
    found = pc.is_in(cells if keys is None else keys, words)
    return pc.if_else(found, None, cells) if found.true_count else cells


def _flags(mask: pa.Array) -> np.ndarray:
    return mask.to_numpy(zero_copy_only=False)


def _show(value: np.generic) -> str:
    return (
        f"{pd.Timestamp(value):%d %B %Y}" if isinstance(value, np.datetime64) else f"{value:.12g}"
    )
