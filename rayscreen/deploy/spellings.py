"""Every way to read a column of text as numbers or as dates.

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
CLOCK = r"\d{1,3}:[0-5]\d(?::[0-5]\d(?:\.\d+)?)?"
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
_ONE_ORDER = ["%Y-%m-%d", "%Y-%m", "%d-%b-%Y", "%b-%d-%Y", "%d-%b-%y", "%b-%d-%y", "%b-%Y"]
_ORDERS = {"dmy": ["%d-%m-%Y", "%d-%m-%y"], "mdy": ["%m-%d-%Y", "%m-%d-%y"], "ymd": ["%y-%m-%d"]}
_NO_DATE = np.datetime64("NaT", "us")


def number_readings(text: pd.Series) -> dict[str, np.ndarray]:
    """The numbers with a decimal point, and with a decimal comma."""
    divisor = np.ones(len(text))
    if text.str.contains(r"[^-+\d.,eE]|\d-$").any():
        if text.str.fullmatch(CLOCK).mean() > 0.5:
            return {"point": _hours(text.where(text.str.fullmatch(CLOCK)))}
        divisor[text.str.endswith("%")] = 100
        text = _undecorated(text)
    readings = {}
    for spelling, thousands in (("point", ","), ("comma", ".")):
        valid = text.where(text.str.fullmatch(NUMBER[spelling]))
        plain = valid.str.replace(thousands, "").str.replace(",", ".")
        readings[spelling] = _floats(plain) / divisor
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


def _hours(clock: pd.Series) -> np.ndarray:
    codes, distinct = clock.factorize()
    hours = [
        sum(float(part) / 60**at for at, part in enumerate(time.replace(",", ".").split(":")))
        for time in distinct
    ]
    return np.array([*hours, np.nan])[codes]


def date_readings(text: pd.Series) -> dict[str, np.ndarray]:
    """The moments, in UTC where a zone is given, with the day, the month and the year first."""
    text = text.astype("large_string[pyarrow]")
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
        readings[order] = np.append(found, _NO_DATE)[codes] + clock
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


READINGS = {"number": number_readings, "date": date_readings}
