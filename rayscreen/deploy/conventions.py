"""How numbers and dates are spelt: every way to read a text, and which of them is taken.

A reading is NaN or NaT wherever the text does not follow that spelling. pandas is imported only
on meeting a value that is not plain.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from rayscreen.deploy.cells import as_text, cell_error, fold, in_hours, numbers_among
from rayscreen.deploy.columns import Column, dtype_kind
from rayscreen.errors import RayscreenError
from rayscreen.system.lazy import cached_property

if TYPE_CHECKING:
    import pandas as pd

SPELLINGS = {"number": {"point", "comma"}, "date": {"dmy", "mdy", "ymd"}}
SPELT = {
    "point": "with a decimal point",
    "comma": "with a decimal comma",
    "dmy": "as day, month, year",
    "mdy": "as month, day, year",
    "ymd": "as year, month, day",
}

_EXPONENT = "(?:[eE][-+]?[0-9]+)?"
_WITH_COMMAS = "[1-9][0-9]{0,2}(?:(?:,[0-9]{2})*,[0-9]{3})+"  # lakhs too
_WITH_POINTS = r"[1-9][0-9]{0,2}(?:\.[0-9]{3})+"
NUMBER = {
    "point": rf"[-+]?(?:(?:{_WITH_COMMAS}|[0-9]+)(?:\.[0-9]*)?|\.[0-9]+){_EXPONENT}",
    "comma": rf"[-+]?(?:(?:{_WITH_POINTS}|[0-9]+)(?:,[0-9]+)?|,[0-9]+){_EXPONENT}",
}
CURRENCY = "[$€£¥₹₩₽]"
_WITH_UNIT = r"[-+]?\d[\d.,]*\s*[^\d\s.,\-/:]\S{0,7}"
CLOCK = r"(?:\d+ days?,? )?\d{1,3}:[0-5]\d(?::[0-5]\d(?:\.\d+)?)?"
BELOW, ABOVE = "[<≤≦＜]", "[>≥≧＞]"
CENSORED = f"(?:{BELOW}|{ABOVE})=? ?"
_TIME = r"\d{1,2}:\d\d(?::\d\d(?:[.,]\d+)?)?"
_MONTH = (
    "(?:jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?"
    "|sep(?:t|tember)?|oct(?:ober)?|nov(?:ember)?|dec(?:ember)?)"
)
DATE = (
    r"(?i)^(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
    r"(?P<day>\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/]\d\d?[-/]\d\d(?:\d\d)?|\d\d?\. ?\d\d?\. ?\d{4}"
    r"|\d\d\.\d\d\.\d\d|(?:19|20)\d\d-(?:0[1-9]|1[0-2])"
    rf"|(?:\d\d?\.?[- ]?)?{_MONTH}\.?[- ]?(?:\d\d?,?[- ])?\d\d(?:\d\d)?)"
    rf"(?:(?:T|,? +)(?P<time>{_TIME}) ?(?P<half>[ap]m)? ?"
    r"(?P<zone>Z|UTC|GMT|[-+]\d\d:?(?:\d\d)?)?)?$"
)
_YEAR, _MM, _SIXTY = r"((?:19|20)\d\d)", "(0[1-9]|1[0-2])", r"([0-5]\d)"
_YMD, _HH, _ZONE = rf"{_YEAR}{_MM}([0-3]\d)", r"([01]\d|2[0-4])", r"( ?(?:Z|UTC|[-+]\d\d:?\d\d)|)"
# Compact and month-year dates, each with its rewriting as DATE has it.
_SHORT_DATES = {
    _YMD: r"\1-\2-\3",
    f"{_YMD}T?{_HH}": r"\1-\2-\3 \4:00",
    # After a hyphen, four digits are more often a lot's number than a time.
    f"{_YMD}[T:_ ]?{_HH}:?{_SIXTY}{_ZONE}": r"\1-\2-\3 \4:\5\6",
    rf"{_YMD}[-T:_ ]?{_HH}:?{_SIXTY}:?([0-5]\d(?:\.\d+)?){_ZONE}": r"\1-\2-\3 \4:\5:\6\7",
    rf"(\d\d?)[-/]{_YEAR}": r"\2-\1-01",
    rf"{_YEAR}[/M](\d\d?)": r"\1-\2-01",
    rf"{_YEAR}[- ]({_MONTH})": r"1-\2-\1",
    rf"({_MONTH})(?:-| ?')(\d\d)": r"1-\1-\2",
}
# These are dates only in a column that is known to hold dates.
_NUMBERED_DATES = {
    f"{_YEAR}{_MM}": r"\1-\2",
    rf"(\d\d?)\.{_YEAR}": r"\2-\1-01",
    r"((?:1[6-9]|2[01])\d\d)": r"\1-01",
}
_EXCEL_DAY = r"\d{5}(?:[.,]\d+)?"
_EXCEL_EPOCH = np.datetime64("1899-12-30", "us")
_ONE_ORDER = ["%Y-%m-%d", "%Y-%m", "%d-%b-%Y", "%b-%d-%Y", "%d-%b-%y", "%b-%d-%y", "%b-%Y"]
_ORDERS = {"dmy": ["%d-%m-%Y", "%d-%m-%y"], "mdy": ["%m-%d-%Y", "%m-%d-%y"], "ymd": ["%y-%m-%d"]}
_NO_DATE = np.datetime64("NaT", "us")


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
        readings = read_text(column.kind, distinct, column.name in self.dates)
        spelling = self.spellings.get(column.name)
        values = model_reading(readings, spelling)
        is_foreign = np.isnan(values) & ~np.isnan([*readings.values()]).all(axis=0)
        if spelling in SPELT and is_foreign.any():
            cell = distinct[is_foreign.argmax()]
            fault = f"{cell[:60]!r} is not written {SPELT[spelling]}, as the training file was"
            raise cell_error(column.name, text.index(cell), fault)
        return blanks | {distinct[at]: values[at] for at in np.flatnonzero(~np.isnan(values))}


def suggested_spellings(
    kind: str, given: str | None, shown: set[str], delimiter: str | None
) -> list[str]:
    """The spelling that the user gave, then the one that the file's other columns have `shown`."""
    # A workbook's true numbers say nothing about how its text was typed.
    neighbours = shown & SPELLINGS[kind] if delimiter or kind == "date" else set()
    return [*filter(None, [given]), *(neighbours if len(neighbours) == 1 else ())]


def training_spelling(
    fitting: list[str], suggested: list[str], texts: Iterable[str], delimiter: str | None
) -> str | None:
    """Which of the spellings that fit a training column's texts it has; None if nothing tells."""
    for spelling in [*suggested, *(fitting if len(fitting) == 1 else ())]:
        if spelling in fitting:
            return spelling
    if "point" not in fitting or delimiter == ";":
        return None
    # 1.234 is taken at face value where nothing suggests a decimal comma.
    texts = list(texts)
    has_points = delimiter in (",", " ") or all("." in text for text in texts)
    return "point" if has_points and not any("," in text for text in texts) else None


def sole_reading(readings: dict[str, np.ndarray]) -> np.ndarray:
    """Each cell's value, if no two spellings read it differently."""
    values = np.array([*readings.values()])
    sole = np.fmin.reduce(values)
    sole[sole != np.fmax.reduce(values)] = None
    return sole


def model_reading(
    readings: dict[str, np.ndarray], spelling: str | None, delimiter: str | None = None
) -> np.ndarray:
    """What each cell means to a model that was trained on `spelling`, whatever its neighbours are.

    Where training settled nothing, a point is a decimal point and 1,234 has no meaning.
    Between semicolons 1.234 has none either, as it is often a thousand and more.
    """
    if spelling in readings:
        return readings[spelling]
    if "comma" in readings:
        point = readings["point"]
        is_doubtful = np.abs(point) > np.abs(readings["comma"])
        if delimiter == ";":
            is_doubtful |= np.isnan(sole_reading(readings))
        return np.where(is_doubtful, np.nan, point)
    return sole_reading(readings)


def read_text(kind: str, cells: Any, numbered: bool = False) -> dict[str, np.ndarray]:
    """The cells as numbers or as dates, by spelling."""
    import pandas as pd

    text = pd.Series(cells, dtype="str")
    return _number_readings(text) if kind == "number" else _date_readings(text, numbered)


def _number_readings(text: pd.Series) -> dict[str, np.ndarray]:
    """The numbers with a decimal point, and with a decimal comma.

    A result below a positive limit, such as <0.01, is half of it. Any other limit is itself.
    """
    divisor, hours = np.ones(len(text)), np.full(len(text), np.nan)
    is_below = np.zeros(len(text), bool)
    if text.str.contains(r"[^-+\d.,eE]|\d-$").any():
        hours = _durations(text.where(text.str.fullmatch(CLOCK)))
        divisor[text.str.endswith("%")] = 100
        is_below = text.str.match(BELOW).to_numpy(bool)
        text = _undecorated(text.str.replace(f"^{CENSORED}", "", regex=True))
    readings = {}
    for spelling, thousands in (("point", ","), ("comma", ".")):
        valid = text.where(text.str.fullmatch(NUMBER[spelling]))
        values = _floats(valid.str.replace(thousands, "").str.replace(",", ".")) / divisor
        readings[spelling] = np.fmax(hours, np.where(is_below & (values > 0), values / 2, values))
    return readings


def _undecorated(text: pd.Series) -> pd.Series:
    """Remove what spreadsheets put around a number. Only one currency counts as decoration."""
    text = text.str.normalize("NFKC") if not text.str.isascii().all() else text
    text = text.str.replace("[−–]", "-", regex=True)
    currencies = text[text.str.contains(CURRENCY)].head(100).str.extract(f"({CURRENCY})")[0]
    signs = "".join(currencies.mode().head(1))
    text = text.str.replace(rf" ?[{signs}%] ?", "", regex=True)
    text = text.str.replace(r"^\((.+)\)$|^(.*\d)-$", r"-\1\2", regex=True)
    is_grouped = text.str.fullmatch(r"[-+]?\d{1,3}(?:[ '’]\d{3})+(?:[.,]\d+)?")
    return text.mask(is_grouped, text.str.replace("[ '’]", "", regex=True))


def _floats(text: pd.Series) -> np.ndarray:
    return text.astype("float64[pyarrow]").to_numpy(np.float64, na_value=np.nan)


def _durations(text: pd.Series) -> np.ndarray:
    days = _floats(text.where(text.str.contains("day")).str.replace(" .*", "", regex=True))
    return 24 * np.nan_to_num(days) + _hours(text.str.replace(".* ", "", regex=True))


def _hours(clock: pd.Series) -> np.ndarray:
    codes, distinct = clock.factorize()
    hours = [
        sum(float(part) / 60**at for at, part in enumerate(time.replace(",", ".").split(":")))
        for time in distinct
    ]
    return np.array([*hours, np.nan])[codes]


def with_units(text: pd.Series) -> pd.Series:
    """Which texts are a number and a unit. Plots such as 3A, and ranks such as 2nd, are not."""
    is_label = text.str.fullmatch(r"\d+(?:[A-Z]|st|nd|rd|th)")
    endings = set(text[is_label].str.lstrip("0123456789").unique())
    are_labels = len(endings) > 2 and not endings <= set("KMBGT")  # as in 5K, 2M and 1B
    return text.str.fullmatch(_WITH_UNIT) & ~(is_label & are_labels)


def are_mixtures(distinct: Iterable[str]) -> bool:
    """Whether texts that look like durations are shares of a hundred, such as 70:30."""
    shares = (text.split(":") for text in distinct)
    return all(all(map(str.isdecimal, parts)) and sum(map(int, parts)) == 100 for parts in shares)


def may_be_dates(distinct: pd.Series) -> bool:
    """A quick look at a column's distinct texts, as reading them all as dates is slow."""
    return _in_full(distinct.head(100)).str.match(DATE).any() and not _mimics_months(distinct)


def _mimics_months(distinct: pd.Series) -> bool:
    """Whether these are seasons (2010/11), dilutions (1/2000) or days of no year (Mar-01)."""
    if distinct.str.fullmatch(r"\d{4}[-/]\d\d").all():
        return all((int(text[:4]) + 1) % 100 == int(text[5:]) for text in distinct)
    if distinct.str.fullmatch("[A-Za-z]+-[0-3][0-9]").all():
        months = distinct.str[:3]
        return months.nunique() < distinct.str[-2:].nunique()
    return bool(distinct.str.fullmatch(r"1/\d+0").all())


def _in_full(text: pd.Series, numbered: bool = False) -> pd.Series:
    """The text with its compact and month-year dates written out."""
    rules = _SHORT_DATES | (_NUMBERED_DATES if numbered else {})
    if text.str.fullmatch(f"(?i)(?:{'|'.join(rules)})").any():
        for pattern, full in rules.items():
            text = text.str.replace(f"(?i)^{pattern}$", full, regex=True)
    return text


def _date_readings(text: pd.Series, numbered: bool = False) -> dict[str, np.ndarray]:
    """The moments, in UTC where a zone is given, with the day, the month and the year first.

    If the dates are `numbered`, a number is one too: a year, a month, or Excel's count of days.
    """
    counts = text.where(text.str.fullmatch(_EXCEL_DAY) & numbered).str.replace(",", ".")
    counted = _EXCEL_EPOCH + np.round(_floats(counts) * 86_400).astype("timedelta64[s]")
    text = _in_full(text, numbered).astype("large_string[pyarrow]")
    parts = text.str.extract(DATE).astype("str")
    codes, distinct = parts["day"].factorize()
    days = distinct.to_series(index=range(len(distinct)))
    plain = days.str.replace(r"([A-Za-z]{3})[A-Za-z]*", r"-\1-", regex=True)
    plain = plain.str.replace(r"[-/., ]+", "-", regex=True).str.strip("-")
    clock = _since_midnight(parts)
    certain = _parse_days(plain, _ONE_ORDER)
    unsettled = plain.where(np.isnat(certain))
    readings = {}
    for order, patterns in _ORDERS.items():
        # Nobody who writes dots puts the month first.
        usable = unsettled.mask(days.str.contains(".", regex=False) & (order == "mdy"))
        found = np.fmax(certain, _parse_days(usable, patterns))
        readings[order] = np.fmax(counted, np.append(found, _NO_DATE)[codes] + clock)
    return readings


def _parse_days(days: pd.Series, patterns: list[str]) -> np.ndarray:
    import pandas as pd

    found = np.full(len(days), _NO_DATE)
    for pattern in patterns:
        unread = np.isnat(found) & days.notna().to_numpy()
        if unread.any():
            dates = pd.to_datetime(days[unread], format=pattern, errors="coerce")
            found[unread] = dates.to_numpy("datetime64[us]")
    return found


def _since_midnight(parts: pd.DataFrame) -> np.ndarray:
    hours = np.nan_to_num(_hours(parts["time"].replace("", None)))
    half = parts["half"].str.lower()
    hours = np.where(half.isin(["am", "pm"]), hours % 12 + 12 * (half == "pm"), hours)
    zone = parts["zone"].where(parts["zone"].str.contains(r"\d"))
    offset = _hours(zone.str.replace(r"^.(\d\d):?(\d*)$", r"\1:0\2", regex=True))
    hours -= np.nan_to_num(offset) * np.where(zone.str.startswith("-"), -1, 1)
    return np.round(hours * 3.6e9).astype("timedelta64[us]")
