"""Rows that stand among the samples but are none: totals, statistics and limits."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal
from functools import cache, partial
from itertools import islice

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from rayscreen.deploy.cells import fold, listing
from rayscreen.errors import RayscreenError
from rayscreen.runs.tables.table import MIN_ROWS, RowBlock, RowSet, Samples
from rayscreen.runs.tables.values import as_floats, as_strings, read_as

TOTAL = "(?:grand |sub[- ]?)?totals?|totale|totaal|sum|summe|somme|suma|gesamt|итого|合计|合計"
MEAN = "mean|average|avg|mittelwert|moyenne|promedio|среднее|平均值?"
LIMIT = (
    "(?:method |instrument |lower |upper )?(?:detection|reporting|quanti[a-z]+|spec[a-z]*) limits?"
    "|(?:upper|lower|legal) limits?"
    "|limits? of [a-z]+|limits?|l?lo[dqr]|mdl|[lu]sl|nachweisgrenze|bestimmungsgrenze"
)
# The words for each kind of row, and the statistics that they may stand for.
KINDS: dict[str, list[Callable]] = {
    TOTAL: [np.sum, np.mean],  # a row of totals often averages its rates
    MEAN: [np.mean],
    "median": [np.median],
    r"s\.?d|std|st(?:d|andard)?\.? ?dev(?:iation)?|stabw": [np.std, partial(np.std, ddof=1)],
    "variance": [np.var, partial(np.var, ddof=1)],
    r"sem?|st(?:d|andard)\.? ?err(?:or)?": [lambda x: np.std(x, ddof=1) / len(x) ** 0.5],
    "%? ?(?:rsd|cv) ?%?": [lambda x: 100 * np.std(x, ddof=1) / (np.mean(x) or np.nan)],
    "min|minimum": [np.min],
    "max|maximum": [np.max],
    "range": [np.ptp],
    "n|count": [len],
    LIMIT: [],
}
WITHOUT_LABEL: list[Callable] = [np.sum, np.mean, partial(np.std, ddof=1)]
_WORD = "|".join(KINDS)
LABEL = rf"^\s*(?:(?:{_WORD})(?:[\s:.(].*)?|.*\s(?:{_WORD})[\s:.]*)$"
REMARK = re.compile(r"\s*\(.*\)|[:.]+$")
# These are also grades, names, states and compass points.
EVERYDAY = re.compile(r"average|m(in|ax)(imum)?|range|count|limit|std|sem|.?.")
CERTAIN = re.compile(r"sub[- ]?total.*|grand total|.*limit .*|.* limits?")

LABEL_COLUMNS = 4  # a label stands in one of the first few columns, or in the last
LAST_ROWS = 4  # that are checked whatever their labels
# Comparing more rows and columns costs time and rarely changes the answer.
COMPARED_ROWS = 12
COMPARED_COLUMNS = 12
SPREAD_SHARE = 0.01  # of error, as a summary may come from the values before they were rounded
# How unlikely it must be that a sample's numbers add up by chance, as small whole numbers do.
CHANCE_AT_EDGE = 0.1
CHANCE_AMID = 0.01
CHANCE_WITHOUT_LABEL = 1e-4


def without_summaries(block: RowBlock, samples: Samples, notes: list[str]) -> RowBlock:
    """Leave out the rows that are surely no samples, and refuse those that may not be."""
    width = len(block.columns)
    skipped: dict[int, str] = {}
    doubtful: dict[int, str] = {}
    readings = cache(lambda at: _readings(block.columns[at]))
    for at in sorted({*range(min(width, LABEL_COLUMNS)), width - 1}):
        column = block.columns[at]
        if width > 1 and _is_text(column) and not _has_only_numbers(column):
            labels = Labels(block, at, samples, readings)
            sure, unsure = labels.judge(notes)
            skipped = {row: labels.text[row] for row in sure} | skipped
            doubtful = {row: labels.text[row] for row in unsure} | doubtful
    if rows := sorted(doubtful.keys() - skipped.keys()):
        raise _doubt(block.rows[rows], repr(doubtful[rows[0]][:40]))
    if not skipped:
        return block
    shown = (f"{block.rows[row]} ({skipped[row][:40] or 'no label'!r})" for row in sorted(skipped))
    notes.append(f"Skipped as summaries or limits, not samples: row {listing(shown)}.")
    return block.where(~np.isin(np.arange(len(block.rows)), list(skipped)))


def without_last_summary(frame: pd.DataFrame, kept: RowSet, notes: list[str]) -> pd.DataFrame:
    """Check the last rows of a training table, whose labels may be lacking or in any language."""
    if _ends_with_sums(frame) and frame.index[-1] not in kept:
        notes.append(f"Skipped row {frame.index[-1]}, which holds the sums of the rows above it.")
        frame = frame.iloc[:-1]
    values = frame.select_dtypes("float64").iloc[:, -COMPARED_COLUMNS:].to_numpy()
    for row in range(max(MIN_ROWS, len(frame) - LAST_ROWS), len(frame)):
        above = np.arange(row)
        each = (_chance(c, row, above, KINDS[TOTAL]) for c in _with_ranges([*values.T], above))
        chances = list(filter(None, each))
        # All must match: the centre point of a design has the mean of every factor.
        is_match = len(chances) > 1 and 1 not in chances
        if is_match and math.prod(chances) < CHANCE_WITHOUT_LABEL and frame.index[row] not in kept:
            raise _doubt(frame.index[row:], "the sums or means of the rows above")
    return frame


def _ends_with_sums(frame: pd.DataFrame) -> bool:
    """Whether the last row is a row of totals without a label."""
    last = frame.tail(1).dropna(axis=1)
    if len(frame) < 5 or last.empty or any(dtype != np.float64 for dtype in last.dtypes):
        return False
    values = frame[last.columns].to_numpy()
    is_sum = np.allclose(np.nansum(values[:-1], axis=0), values[-1], rtol=1e-4, atol=0)
    return is_sum and bool((np.count_nonzero(np.nan_to_num(values), axis=0) > 4).any())


def _doubt(rows: Sequence[int] | np.ndarray, sign: str) -> RayscreenError:
    typed = ",".join(map(str, rows[:40]))
    return RayscreenError(
        f"row {rows[0]} ({sign}) may be a summary or a limit; "
        f"give --skip {typed} if so, or --keep-rows {typed} if it is a sample"
    )


class Labels:
    """The cells of one column that may mark their rows as summaries, by position in the block."""

    def __init__(
        self,
        block: RowBlock,
        at: int,
        samples: Samples,
        readings: Callable[[int], list[np.ndarray]],
    ) -> None:
        self.block, self.at = block, at
        cells = block.columns[at].cast(pa.large_string()).fill_null("")
        distinct = cells.unique()
        found = distinct.filter(pc.match_substring_regex(distinct, LABEL, ignore_case=True))
        words = [word for word in found.to_pylist() if fold(word) not in samples.labels]
        words += [""] if at == 0 and len(distinct) > 1 else []
        rows = pc.indices_nonzero(pc.is_in(cells, pa.array(words, cells.type)))
        self.text: dict[int, str] = {
            row: cell.strip()
            for row, cell in zip(rows.to_pylist(), cells.take(rows).to_pylist(), strict=True)
            if block.rows[row] not in samples.rows
        }
        self.plain = np.delete(np.arange(len(cells)), list(self.text))
        self.holds_names = 2 * (len(distinct) - len(found)) > len(self.plain) > 4
        self.cells = cells
        self._runs = self.plain - np.arange(len(self.plain))  # constant between two labels
        self._numbers = cache(lambda at: list(_with_ranges(readings(at), self.plain)))

    def judge(self, notes: list[str]) -> tuple[set[int], set[int]]:
        """The rows that are no samples, and those that could be either."""
        by_label: dict[str, list[int]] = defaultdict(list)
        by_kind: dict[str, list[int]] = defaultdict(list)
        for row, text in self.text.items():
            by_label[REMARK.sub("", fold(text))].append(row)
        for label, rows in by_label.items():
            by_kind[_kind(label)] += rows
        sure = set()
        for kind, rows in by_kind.items():
            tried = sorted(rows)[:COMPARED_ROWS]
            statistics = KINDS.get(kind, WITHOUT_LABEL)
            if 2 * sum(self._adds_up(row, statistics) for row in tried) > len(tried):
                # "Total nitrogen" may stand beside true totals, and a sample may lack its name.
                for row in rows:
                    if self._is_bare(row) or self._adds_up(row, statistics):
                        sure.add(row)
        unsure: set[int] = set()
        for label, rows in by_label.items():
            rows = [row for row in rows if row not in sure and self._is_bare(row)]
            is_edge = all(map(self._is_at_edge, rows))
            is_everyday = EVERYDAY.fullmatch(label)
            if not rows or (is_everyday and not self.holds_names and len(rows) > 2):
                continue
            is_limit = is_edge and not self.at and re.fullmatch(LIMIT, label)
            is_certain = is_limit or CERTAIN.fullmatch(label)
            if not self._leads(rows[0]):
                sure |= {row for row in rows if is_everyday and self._is_beside(row, sure)}
            elif is_certain and not self._is_category(rows):
                (sure if self.holds_names or is_edge else unsure).update(rows)
            elif is_everyday:
                beside = {row for row in rows if self._is_beside(row, sure)}
                sure |= beside
                if self.holds_names and (is_edge or len(label) > 3):
                    unsure.update(set(rows) - beside)
            elif self.holds_names and is_edge:
                sure.update(rows)
            elif self.holds_names or len(rows) <= 2:
                unsure.update(rows)
            else:
                notes.append(
                    f"Kept as samples the rows with {self.text[rows[0]]!r}, as they do not sum up "
                    f"the others: {listing(self.block.rows[rows], 5)}; --skip leaves rows out."
                )
        return sure, unsure

    def _is_category(self, rows: list[int]) -> bool:
        """Whether a label recurs as no summary does, like Subtotal among kinds of surgery."""
        is_dense = 1 in np.diff(rows) or 3 * len(rows) > len(self.cells)
        return not self.holds_names and len(rows) > LAST_ROWS and is_dense

    def _is_bare(self, row: int) -> bool:
        """Whether the label is just the word, or adds the name of the group above to it."""
        label = REMARK.sub("", fold(self.text[row]))
        if re.fullmatch(_WORD, label) or label.startswith(("subtotal", "sub-total")):
            return True
        group = re.escape(fold(self.cells[row - 1].as_py())) if row else ""
        return bool(group and re.fullmatch(f"{group} ({TOTAL}|{MEAN})|({TOTAL}) {group}", label))

    def _leads(self, row: int) -> bool:
        """Whether the cell stands where labels do, and is not a remark beside or for a number."""
        cells = [column[row] for column in self.block.columns[: self.at]]
        if any(cell.as_py() for cell in cells) and len(self.plain):
            cells.append(self.cells[self.plain[0]])
        return not any(re.fullmatch(r"[-+<>]?[\d.,]+", str(cell).strip()) for cell in cells)

    def _is_at_edge(self, row: int) -> bool:
        return not len(self.plain) or not self.plain[0] < row < self.plain[-1]

    def _is_beside(self, row: int, others: set[int]) -> bool:
        """Whether no sample stands between the row and one of the others."""
        at = int(np.searchsorted(self.plain, row))
        first = self.plain[at - 1] if at else 0
        last = self.plain[at] if at < len(self.plain) else len(self.cells)
        return not others.isdisjoint(range(first, last))

    def _adds_up(self, row: int, statistics: list[Callable]) -> bool:
        """Whether most of the row's numbers are such a statistic of the rows next to it."""
        most = CHANCE_AT_EDGE if self._is_at_edge(row) else CHANCE_AMID
        most = most if self.text[row] else CHANCE_WITHOUT_LABEL
        columns = list(map(self._numbers, islice(self._numeric(row), COMPARED_COLUMNS)))
        for group in self._groups(row) if statistics else ():
            chances = []
            for readings in columns:
                each = (_chance(numbers, row, group, statistics) for numbers in readings)
                chances += sorted(filter(None, each))[:1]
            if 2 * chances.count(1) < len(chances) and math.prod(chances) < most:
                return True
        return False

    def _groups(self, row: int) -> list[np.ndarray]:
        """The runs of samples just above and below the row, and all of them at the table's edge."""
        at = int(np.searchsorted(self.plain, row))
        near = self._runs[max(0, at - 1) : at + 1]
        starts, ends = self._runs.searchsorted(near), self._runs.searchsorted(near, "right")
        groups = [self.plain[start:end] for start, end in zip(starts, ends, strict=True)]
        groups += [self.plain] if self._is_at_edge(row) else []
        return [group for group in groups if len(group) > 1]

    def _numeric(self, row: int) -> Iterator[int]:
        for at, column in enumerate(self.block.columns):
            if at != self.at and re.fullmatch(r"\W*\d[\W\deE]*", str(column[row])):
                yield at


@dataclass(frozen=True)
class Numbers:
    """A column in one spelling."""

    values: np.ndarray
    low: float
    high: float


def _with_ranges(readings: list[np.ndarray], samples: np.ndarray) -> Iterator[Numbers]:
    for values in readings:
        if len(finite := values[samples][np.isfinite(values[samples])]):
            yield Numbers(values, finite.min(), finite.max())


def _chance(
    column: Numbers, row: int, group: np.ndarray, statistics: list[Callable]
) -> float | None:
    """How often a sample would come as close to a statistic: 1 if it is not close at all."""
    value, above = float(column.values[row]), column.values[group]
    above = above[np.isfinite(above)]
    if not math.isfinite(value) or len(above) < 2 or np.ptp(above) == 0:
        return None
    digit = 10.0 ** min(0, int(Decimal(repr(value)).normalize().as_tuple().exponent))
    error = 0.51 * digit + SPREAD_SHARE * above.std()
    if not any(abs(statistic(above) - value) <= error for statistic in statistics):
        return 1
    # Beyond the samples' range, the distance to it adds to the surprise.
    beyond = max(0.0, column.low - value, value - column.high)
    return min(0.99, 2 * error / (column.high - column.low + 10 * beyond))


def _kind(label: str) -> str:
    patterns = ("{0}", "(?:{0})[ :.].*|.* (?:{0})")
    found = (kind for form in patterns for kind in KINDS if re.fullmatch(form.format(kind), label))
    return next(found, "")


def _is_text(column: pa.Array) -> bool:
    kind = column.type.value_type if pa.types.is_dictionary(column.type) else column.type
    return pa.types.is_string(kind) or pa.types.is_large_string(kind)


def _has_only_numbers(column: pa.Array) -> bool:
    return not column.null_count and as_floats(column) is not None


def _readings(cells: pa.Array) -> list[np.ndarray]:
    """The cells as numbers, in each spelling that they could have."""
    if _is_text(cells) and not _has_only_numbers(cells):
        trimmed = pc.utf8_trim_whitespace(as_strings(cells))
        return list(read_as("number", trimmed).readings.values())
    numbers = as_floats(cells)
    return [] if numbers is None else [numbers.to_numpy(zero_copy_only=False)]
