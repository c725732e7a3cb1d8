"""Give each column its type, for training or for a model, and say where a cell does not fit."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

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
from rayscreen.deploy.conventions import (
    BELOW,
    CENSORED,
    CLOCK,
    SPELT,
    Conventions,
    are_mixtures,
    may_be_dates,
    model_reading,
    sole_reading,
    suggested_spellings,
    training_spelling,
    with_units,
)
from rayscreen.runs.tables.table import ID_NAME, MAX_CATEGORIES, ReadOptions
from rayscreen.runs.tables.values import (
    OPTIONS,
    ParsedColumn,
    as_compact_dates,
    as_plain_numbers,
    as_stored,
    as_strings,
    code_beyond,
    find_code,
    in_one_notation,
    read_as,
)

# Among words, "None" and "-" may well be categories.
MISSING_TEXT = ("", "?", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "<NA>")
BELOW_LIMIT = re.compile(rf"(?i){BELOW}|(n\.?d\.?|b[dq]l|b?lo[dq]|trace)$")


class CellError(Exception):
    """A cell that cannot be read with certainty: its position, and what to tell the user."""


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

    def _fault(self, name: str, column: ParsedColumn, at: int, advice: str) -> str:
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

    def _parse(self, name: str, cells: pa.Array) -> ParsedColumn:
        kind = self.kinds.get(name)
        if name in self.options.dates:
            self.numbered.append(name)
        if pa.types.is_duration(cells.type):
            cells = self._duration(name, cells)
        if stored := as_stored(cells, kind):
            return stored
        blanks = pa.array([*self._blanks(name), *self.options.missing], pa.large_string())
        cells = _without(pc.utf8_trim(as_strings(cells), " \t\n\r\0\xa0\u3000"), blanks)
        if kind == "text":
            return ParsedColumn("text", cells, {})
        may_be_plain = kind != "date" and self._expected(name, "number") != "comma"
        if may_be_plain and (plain := as_plain_numbers(cells)):
            if kind:
                return plain
            dates = self._compact_dates(name, plain)
            return dates or (ParsedColumn("text", cells, {}) if plain.loses_digits() else plain)
        words = [*MISSING_WORDS, *map(fold, self.options.missing)]
        values = _without(cells, pa.array(words, pa.large_string()), pc.utf8_lower(cells))
        if kind:
            return read_as(kind, values, name in self.numbered)
        return self._guess(name, values) or ParsedColumn("text", cells, {})

    def _guess(self, name: str, cells: pa.Array) -> ParsedColumn | None:
        """The column as numbers or dates, if it mostly is."""
        column = in_one_notation(read_as("number", cells))
        if column.is_mostly_read():
            if len(column.starting(f"{CLOCK}$")):
                if are_mixtures(column.texts()):
                    return None
                self.durations.append(name)
            return self._compact_dates(name, column) or column
        distinct = pd.Series(cells.drop_null().unique(), dtype="str")
        if not may_be_dates(distinct):
            return None
        column = read_as("date", cells)
        return column if column.is_mostly_read() else None

    def _compact_dates(self, name: str, numbers: ParsedColumn) -> ParsedColumn | None:
        dates = None if ID_NAME.fullmatch(name) else as_compact_dates(numbers)
        if dates:
            self.numbered.append(name)
        return dates

    def _values(self, name: str, column: ParsedColumn, shown: set[str]) -> object:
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
                name, column, rows[0], _code_advice(name, code, len(rows))
            )
        return values

    def _code(self, name: str, values: np.ndarray) -> float | None:
        return find_code(values)

    def _advice(self, name: str, column: ParsedColumn, unread: np.ndarray) -> str:
        if name in self.kinds:
            return self._misfit(column, unread, "")
        misfit = self._misfit(column, unread, " like the rest of the column")
        return f"{misfit}; for the whole column, give --categorical or --drop"

    def _misfit(self, column: ParsedColumn, unread: np.ndarray, why: str) -> str:
        what = "a finite number" if column.kind == "number" else "a date"
        more = f" (nor are {len(unread) - 1:,} more)" if len(unread) > 1 else ""
        is_low = column.kind == "number" and BELOW_LIMIT.match(str(column.cells[int(unread[0])]))
        fix = "write the limit that it is below, as in <0.01" if is_low else "correct it"
        return (
            f"is not {what}{why}{more}; {fix}, or give --missing with that text if it means "
            f"no value, or --skip {self._rows[unread[0]]} if the row is not a sample"
        )

    def _settle(self, name: str, column: ParsedColumn, shown: set[str]) -> np.ndarray:
        """The values in the spelling that the column's cells show, or else its surroundings."""
        first, at = column.best[0], column.first_difference()
        suggested = suggested_spellings(
            column.kind, self._given(column.kind), shown, self.delimiter
        )
        if len(column.unread[first]) or (len(column.best) > 1 and at is None) or not first:
            # These cells need no spelling, but those that the model meets later may.
            if suggested[:1] == ["comma"]:
                self.spellings[name] = "comma"
            return column.readings[first]
        if spelling := training_spelling(column.best, suggested, column.texts(), self.delimiter):
            self.spellings[name] = spelling
            return column.readings[spelling]
        raise CellError(at, column.doubt(at or 0, column.best))

    def _categories(self, name: str, cells: pa.Array) -> object:
        text = pd.Series(cells, dtype="str")
        counts = text.value_counts()
        if name not in self.kinds and len(counts) > 10:
            has_unit = with_units(text)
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

    def _advice(self, name: str, column: ParsedColumn, unread: np.ndarray) -> str:
        if any(np.isfinite(values[unread[0]]) for values in column.readings.values()):
            return column.doubt(unread[0], list(column.readings))
        return self._misfit(column, unread, ", which the model needs here")

    def _settle(self, name: str, column: ParsedColumn, shown: set[str]) -> np.ndarray:
        spelling = self._expected(name, column.kind)
        own = model_reading(column.readings, spelling, self.delimiter)
        sole = sole_reading(column.readings)
        if spelling := spelling or ("point" if column.kind == "number" else None):
            self._check_one_spelling(name, column, spelling, own, sole)
        return np.where(np.isnan(own), sole, own)

    def _check_one_spelling(
        self, name: str, column: ParsedColumn, spelling: str, own: np.ndarray, sole: np.ndarray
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


def _usual_spellings(counts: pd.Series) -> dict[str, str]:
    """For each word, the commonest of those that differ from it only in how they were typed."""
    first: dict[str, str] = {}
    words = sorted(counts.items(), key=lambda item: (-item[1], len(item[0].encode())))
    return {word: first.setdefault(loosen(word), word) for word, _ in words}


def _without(cells: pa.Array, words: pa.Array, keys: pa.Array | None = None) -> pa.Array:
    found = pc.is_in(cells if keys is None else keys, words)
    return pc.if_else(found, None, cells) if found.true_count else cells


def _code_advice(name: str, code: float, count: int) -> str:
    typed = repr(code).removesuffix(".0")
    # The parser would take -1e+30 for an option.
    option = f"--missing{'=' if 'e' in typed else ' '}{typed}"
    return (
        f"is far from the other values, in {count:,} row{'s' * (count != 1)}; give {option} if it "
        f"is a code for no value, or --numbers {name!r} to keep it"
    )
