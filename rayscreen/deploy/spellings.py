"""Every way to read a column of text as numbers or as dates, and which one a model takes.

A reading is NaN or NaT wherever the text does not follow that spelling. This module needs
pandas, so the rest of its layer imports it only on meeting a value that is not plain.
"""

import numpy as np
import pandas as pd

_EXPONENT = "(?:[eE][-+]?[0-9]+)?"
_WITH_COMMAS = "[1-9][0-9]{0,2}(?:(?:,[0-9]{2})*,[0-9]{3})+"  # lakhs too
_WITH_POINTS = r"[1-9][0-9]{0,2}(?:\.[0-9]{3})+"
NUMBER = {
    "point": rf"[-+]?(?:(?:{_WITH_COMMAS}|[0-9]+)(?:\.[0-9]*)?|\.[0-9]+){_EXPONENT}",
    "comma": rf"[-+]?(?:(?:{_WITH_POINTS}|[0-9]+)(?:,[0-9]+)?|,[0-9]+){_EXPONENT}",
}
CURRENCY = "[$€£¥₹₩₽]"
WITH_UNIT = r"[-+]?\d[\d.,]*\s*[^\d\s.,\-/:]\S{0,7}"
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


def number_readings(text: pd.Series) -> dict[str, np.ndarray]:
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


def in_full(text: pd.Series, numbered: bool = False) -> pd.Series:
    """The text with its compact and month-year dates written out."""
    rules = _SHORT_DATES | (_NUMBERED_DATES if numbered else {})
    if text.str.fullmatch(f"(?i)(?:{'|'.join(rules)})").any():
        for pattern, full in rules.items():
            text = text.str.replace(f"(?i)^{pattern}$", full, regex=True)
    return text


def date_readings(text: pd.Series, numbered: bool = False) -> dict[str, np.ndarray]:
    """The moments, in UTC where a zone is given, with the day, the month and the year first.

    If the dates are `numbered`, a number is one too: a year, a month, or Excel's count of days.
    """
    counts = text.where(text.str.fullmatch(_EXCEL_DAY) & numbered).str.replace(",", ".")
    counted = _EXCEL_EPOCH + np.round(_floats(counts) * 86_400).astype("timedelta64[s]")
    text = in_full(text, numbered).astype("large_string[pyarrow]")
    parts = text.str.extract(DATE).astype("str")
    codes, distinct = parts["day"].factorize()
    days = pd.Series(distinct, dtype="str")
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


def read_text(kind: str, text: pd.Series, numbered: bool = False) -> dict[str, np.ndarray]:
    return number_readings(text) if kind == "number" else date_readings(text, numbered)


def sole_reading(readings: dict[str, np.ndarray]) -> np.ndarray:
    """Each cell's value, if no two spellings read it differently."""
    values = np.array([*readings.values()])
    sole = np.fmin.reduce(values)
    sole[sole != np.fmax.reduce(values)] = None
    return sole


def model_reading(readings: dict[str, np.ndarray], spelling: str | None) -> np.ndarray:
    """What each cell means to a model that was trained on `spelling`, whatever its neighbours are.

    Where training settled nothing, a point is a decimal point and 1,234 has no meaning.
    """
    if spelling in readings:
        return readings[spelling]
    if "comma" in readings:
        point = readings["point"]
        return np.where(np.abs(point) > np.abs(readings["comma"]), np.nan, point)
    return sole_reading(readings)
