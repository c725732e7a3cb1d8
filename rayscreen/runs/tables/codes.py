"""Far-off numbers, such as -9999, that an instrument writes where it has no value."""

import re

import numpy as np

NINES = re.compile(r"-9|-?99+(\.9+)?|-9\.9+")
# What integer types end at, and the other usual fill values.
FILLS = frozenset({-32768, -32767, 32767, 65535, 2**31 - 1, -(2**31), -7777, 7777, -8888, 8888})
HUGE_FILL = re.compile(r"-?(1|9\.9\d*|3\.40282\d)e\+[23]\d")  # of NetCDF, meters and float32
# A gap of this many spreads of the other values: for what looks like a code, and for any number.
# Lower ones would doubt the ends of heavy tails and of designs on a logarithmic scale.
CODE_GAP, ANY_GAP = 3, 100
EXTREMES = 3  # how many of the lowest and of the highest values may be codes


def looks_like_code(value: float) -> bool:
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
    codes = [at for at in ends if looks_like_code(distinct[at])]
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
    if not looks_like_code(value):
        return len(others) >= 10 and gap > ANY_GAP * spread
    is_only_negative = value <= -99 and others[0] >= 0 and (_is_nines(value) or len(others) >= 10)
    return is_only_negative or gap > CODE_GAP * spread


def code_beyond(values: np.ndarray, low: float, high: float) -> float | None:
    """A value that looks like a code, far outside the range that a model was trained on."""
    reach = CODE_GAP * (high - low)
    is_far = (values < low - reach) | (values > high + reach) | ((values <= -99) & (low >= 0))
    return next(filter(looks_like_code, np.unique(values[is_far]).tolist()), None)


def code_advice(name: str, code: float, count: int) -> str:
    typed = repr(code).removesuffix(".0")
    # The parser would take -1e+30 for an option.
    option = f"--missing{'=' if 'e' in typed else ' '}{typed}"
    return (
        f"is far from the other values, in {count:,} row{'s' * (count != 1)}; give {option} if it "
        f"is a code for no value, or --numbers {name!r} to keep it"
    )
