"""Give each column its type, and say where a cell does not fit it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from unicodedata import normalize

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from rayscreen.deploy.cells import MISSING_WORDS, fold, loosen, numbers_among
from rayscreen.deploy.conventions import Conventions
from rayscreen.deploy.spellings import DATE, NUMBER, READINGS, WITH_UNIT
from rayscreen.runs.tables.table import MAX_CATEGORIES, ReadOptions

# Among words, "None" and "-" may well be categories.
MISSING_TEXT = ("", "?", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "<NA>")
SPELLINGS = {"number": {"point", "comma"}, "date": {"dmy", "mdy", "ymd"}}
EXACT_INTEGERS = 2**53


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
        present = ~_flags(self.cells.is_null(nan_is_null=True))
        return {
            spelling: np.flatnonzero(present & ~np.isfinite(values))
            for spelling, values in self.readings.items()
        }

    @cached_property
    def best(self) -> list[str]:
        """The spellings that read the most cells."""
        fewest = min(map(len, self.unread.values()), default=0)
        return [spelling for spelling, cells in self.unread.items() if len(cells) == fewest]

    def is_mostly_read(self) -> bool:
        """Whether values outnumber words, counting either all cells or distinct ones."""
        unread = self.unread[self.best[0]]
        words = len(self.cells.take(unread).unique())
        values = pc.count_distinct(self.cells).as_py() - words
        return 2 * len(unread) <= len(self.cells) - self.cells.null_count or values > 2 * words


@dataclass
class Typist:
    """Types the blocks of one file, holding each column to the spelling that it began with."""

    options: ReadOptions
    delimiter: str | None
    kinds: Mapping[str, str]  # where they are known beforehand
    trained: Conventions | None = None  # set when reading for a model
    spellings: dict[str, str] = field(default_factory=dict)
    faults: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def frame(self, cells: Mapping[str, pa.Array], rows: np.ndarray) -> pd.DataFrame:
        """The typed columns. One that cannot be read stays text, and is listed in `faults`."""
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
                at, advice = error.args
                cell = str(column.cells[int(at)].as_py())[:60]
                self.faults[name] = f"column {name!r}, row {rows[at]}: {cell!r} {advice}"
                typed[name] = pd.array(column.cells.cast(pa.large_string()), dtype="str")
        return pd.DataFrame(typed, index=rows)

    @cached_property
    def _missing(self) -> pa.Array:
        return pa.array([*MISSING_TEXT, *self.options.missing], pa.large_string())

    def _parse(self, name: str, cells: pa.Array) -> Column:
        kind = self.kinds.get(name)
        if stored := _stored(cells, kind):
            return stored
        cells = _without(pc.utf8_trim(_as_text(cells), " \t\n\r\0\xa0\u3000"), self._missing)
        if kind == "text":
            return Column("text", cells, {})
        if kind != "date" and self.spellings.get(name) != "comma" and (plain := _plain(cells)):
            return plain if kind or not _loses_digits(plain) else Column("text", cells, {})
        words = [*MISSING_WORDS, *map(fold, self.options.missing)]
        values = _without(cells, pa.array(words, pa.large_string()), pc.utf8_lower(cells))
        for trial in [kind] if kind else ["number", "date"]:
            column = self._read_as(trial, values)
            if column and (kind or column.is_mostly_read()):
                return column
        return Column("text", cells, {})

    def _read_as(self, kind: str, cells: pa.Array) -> Column | None:
        encoded = cells.dictionary_encode()
        distinct = pd.Series(encoded.dictionary, dtype="str")
        if kind == "date" and not self.kinds and not distinct.head(100).str.match(DATE).any():
            return None
        readings = READINGS[kind](distinct)
        codes = encoded.indices.fill_null(-1).to_numpy()
        blank = np.nan if kind == "number" else np.datetime64("NaT", "us")
        return Column(kind, cells, {key: np.append(v, blank)[codes] for key, v in readings.items()})

    def _values(self, name: str, column: Column, shown: set[str]) -> object:
        if column.kind == "text":
            return self._categories(name, column.cells)
        spelling = self.spellings.get(name, "")
        if spelling not in column.readings:
            spelling = self._choose(name, column, shown)
        if len(unread := column.unread[spelling]):
            raise CellError(unread[0], self._advice(name, column.kind, len(unread)))
        values = column.readings[spelling]
        if column.kind == "number" and self.options.missing:
            return np.where(np.isin(values, numbers_among(self.options.missing)), np.nan, values)
        return values

    def _advice(self, name: str, kind: str, count: int) -> str:
        what = "a finite number" if kind == "number" else "a date"
        more = f" (nor are {count - 1:,} more)" if count > 1 else ""
        fixes = "correct it, or give --missing with that text if it means no value"
        if name in self.kinds:
            return f"is not {what}, which the model needs here{more}; {fixes}"
        fixes += ", --categorical if the column holds categories, or --drop"
        return f"is not {what} like the rest of the column{more}; {fixes}"

    def _choose(self, name: str, column: Column, shown: set[str]) -> str:
        """The spelling of a column, from its own cells or else from what surrounds it."""
        first, *others = column.best
        readings = column.readings
        differs = np.zeros(len(column.cells), bool)
        for other in others:
            differs |= np.isfinite(readings[first]) & (readings[first] != readings[other])
        if len(column.unread[first]) or (others and not differs.any()) or not first:
            return first
        is_number = column.kind == "number"
        # A workbook's true numbers say nothing about how its text was typed.
        neighbours = shown & SPELLINGS[column.kind] if self.delimiter or not is_number else set()
        clues = [
            self.options.decimal if is_number else self.options.date_order,
            min(neighbours) if len(neighbours) == 1 else None,
            "point" if others and is_number and self._points_are_decimal(column.cells) else None,
            self.trained.spellings.get(name) if self.trained and not is_number else None,
            None if others else first,
        ]
        for spelling in clues:
            if spelling in column.best:
                self.spellings[name] = spelling
                return spelling
        at = int(differs.argmax())
        meanings = " or ".join(_show(readings[spelling][at]) for spelling in column.best)
        option = "--decimal" if is_number else "--date-order"
        choices = " or ".join(f"{option} {spelling}" for spelling in column.best)
        raise CellError(at, f"could be {meanings}; give {choices}")

    def _points_are_decimal(self, cells: pa.Array) -> bool:
        """Whether 1.234 can be taken at face value, as nothing suggests a decimal comma."""
        if self.delimiter == ";" or pc.any(pc.match_substring(cells, ",")).as_py():
            return False
        return self.delimiter in (",", " ") or pc.all(pc.match_substring(cells, ".")).as_py()

    def _categories(self, name: str, cells: pa.Array) -> object:
        text = pd.Series(cells, dtype="str")
        if self.trained:  # A model finds its own categories.
            return text.array
        counts = text.value_counts()
        if name not in self.kinds and len(counts) > 10:
            has_unit = text.str.fullmatch(WITH_UNIT)
            if has_unit.sum() > 0.8 * counts.sum():
                advice = "has a unit; remove the units, or give --categorical or --drop"
                raise CellError(has_unit.argmax(), advice)
        if len(counts) > 2 * MAX_CATEGORIES:
            return text.array
        words = sorted(counts.items(), key=lambda item: (-item[1], len(item[0].encode())))
        usual = _usual_spellings([word for word, _ in words])
        if changed := [word for word in counts.index if word != usual[word]]:
            for word in changed:
                if _may_be_another_code(word, usual[word], counts):
                    advice = f"and {usual[word]!r} are both common, but case cannot tell "
                    advice += "categories apart; use one spelling, or rename one if they differ"
                    raise CellError((text == word).argmax(), advice)
            self.notes.append(f"Column {name!r}: read {changed[0]!r} as {usual[changed[0]]!r}.")
            text = text.map(usual).astype("str")
        return text.array


def _usual_spellings(words: list[str]) -> dict[str, str]:
    """For each word, the first of those that differ from it only in how they were typed."""
    first: dict[str, str] = {}
    return {word: first.setdefault(loosen(word), normalize("NFC", word)) for word in words}


def _may_be_another_code(word: str, usual: str, counts: pd.Series) -> bool:
    """Whether case may carry meaning, as in the genotypes AA, Aa and aa."""
    is_code = len(word) <= 2 and word.isascii() and word.lower() not in ("no", "ok", "y", "n")
    return is_code and counts[word] >= max(3, counts.get(usual, 0) / 4)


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
