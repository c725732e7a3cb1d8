"""A sheet's data rows: what they look like, the gaps and footers among them, and their blocks."""

import re
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from statistics import median

import numpy as np
import pyarrow as pa

from rayscreen.deploy.cells import MISSING_WORDS, fold
from rayscreen.errors import RayscreenError
from rayscreen.runs.tables.summaries import TOTAL
from rayscreen.runs.tables.table import (
    ReadOptions,
    Row,
    RowBlock,
    Samples,
    block_rows,
    check_size,
)

FOOTER_ROWS = 50
VALUE = re.compile(r"(?:[<>≤≥]=?)?[-+−($€£¥\s]*[.,]?\d(?:[-+\d.,:/'%)$€£\sTZ]|[eE][-+]?\d)*")
SUMMARY = re.compile(f"{TOTAL}|mean|average")


@dataclass(frozen=True)
class Shape:
    """What the data rows look like."""

    width: int
    filled: float
    valued: list[int]  # the columns of numbers or dates
    missing: frozenset[str]

    @classmethod
    def of(cls, head: list[Row], options: ReadOptions) -> "Shape":
        """Judge by the later rows of the head, which are past any titles."""
        sample = [cells for _, cells in head[len(head) // 2 :][:25]]
        sample = [cells for cells in sample if len(non_blank(cells)) > 1] or sample
        widths = Counter(map(len, sample))
        width = max(widths, key=lambda width: (widths[width], width))
        check_size(0, width)
        sample = [cells for cells in sample if len(cells) == width]
        missing = frozenset({"", *MISSING_WORDS, *map(fold, options.missing)})
        valued = []
        for position, cells in enumerate(zip(*sample, strict=True)):
            values, words = values_and_words(cells, missing)
            if values and len(values) >= len(words):
                valued.append(position)
        return cls(width, median(len(non_blank(cells)) for cells in sample), valued, missing)

    def split(self, cells: list[str]) -> tuple[list[str], list[str]]:
        """A row's values and its words, in the columns where values belong."""
        return values_and_words([cells[at] for at in self.valued if at < len(cells)], self.missing)

    def is_full(self, cells: list[str]) -> bool:
        return 2 * len(cells) > self.width and 2 * len(non_blank(cells)) > self.filled

    def is_data(self, cells: list[str]) -> bool:
        values, words = self.split(cells)
        return self.is_full(cells) and bool(values) and not words and not is_comment(cells)


@dataclass
class Gap:
    """Consecutive empty rows of equally many fields."""

    first: int
    last: int
    width: int

    def goes_on(self, number: int, width: int) -> bool:
        return number == self.last + 1 and width == self.width


@dataclass
class Gaps:
    """Empty rows, which are taken out so that the table can be found, and then accounted for.

    With `are_data`, an empty row is a missing value: so it is for a model of one column.
    """

    are_data: bool
    _ahead: deque[Gap] = field(default_factory=deque)

    def take_out(self, rows: Iterator[Row]) -> Iterator[Row]:
        for number, cells in rows:
            if any(map(str.strip, cells)):
                yield number, cells
            elif self._ahead and self._ahead[-1].goes_on(number, len(cells)):
                self._ahead[-1].last = number
            else:
                self._ahead.append(Gap(number, number, len(cells)))

    def settle(self, rows: Iterator[Row], top: int, width: int, notes: list[str]) -> Iterator[Row]:
        """Put back the empty rows below row `top` that are data, and name the first of the rest.

        Predictions pasted beside the file would shift from that row on.
        """
        skipped = previous = 0
        for row in rows:
            while self._ahead and self._ahead[0].first < row[0]:
                gap = self._ahead.popleft()
                if self.are_data and gap.first > top and max(gap.width, 1) == width:
                    yield from _empty_rows(gap, width)
                elif previous:
                    skipped = skipped or gap.first
            previous = row[0]
            yield row
        # At the end, a line must show its one empty field, as "" does, to count.
        if self.are_data and self._ahead and self._ahead[0].width == width == 1:
            yield from _empty_rows(self._ahead[0], width)
        if skipped:
            notes.append(f"Skipped empty rows among the data, the first at row {skipped}.")


def _empty_rows(gap: Gap, width: int) -> Iterator[Row]:
    return ((number, [""] * width) for number in range(gap.first, gap.last + 1))


def without_footer(
    rows: Iterator[Row], shape: Shape, head: list[Row], samples: Samples, notes: list[str]
) -> Iterator[Row]:
    tail = deque(islice(rows, FOOTER_ROWS))
    for row in rows:
        yield tail.popleft()
        tail.append(row)
    footer: list[Row] = []
    while len(tail) > 1:
        last = tail.pop()
        above = [row for row in head if row[0] < tail[0][0]] + list(tail)
        is_sample = last[0] in samples.rows or fold(non_blank(last[1])[0]) in samples.labels
        if is_sample or not _is_footer(last, above, shape):
            tail.append(last)
            break
        footer.insert(0, last)
    if footer:
        notes.append(f"Skipped {name_rows(footer)} below the table.")
    yield from tail


def _is_footer(row: Row, above: list[Row], shape: Shape) -> bool:
    number, cells = row
    label, *rest = non_blank(cells)
    at = [cell.strip() for cell in cells].index(label)
    labels = {earlier[at].strip() for _, earlier in above if at < len(earlier)}
    if not values_and_words([label], shape.missing)[1] or label in labels:
        return False
    is_apart = number > above[-1][0] + 1
    if SUMMARY.fullmatch(fold(label).rstrip(":")):
        # "Average" may be a rare category, unless the column holds names.
        is_plain = fold(label) not in ("mean", "average") or 2 * len(labels) > len(above) > 20
        return is_plain or is_apart or at in shape.valued
    if rest or at > 0:
        return not shape.split(cells)[0] and (len(cells) < shape.width or label.endswith(":"))
    is_remark = is_apart or ":" in label or len(label.split()) > 3
    return shape.width > 1 and (is_remark or at in shape.valued or len(cells) < shape.width)


def to_blocks(
    rows: Iterator[Row], names: Sequence[str], heading: Sequence[list[str]] = ()
) -> Iterator[RowBlock]:
    """Turn rows into columns, a block at a time, refusing a row that does not fit the names."""
    width, most = len(names), block_rows(len(names))
    # Joined files repeat their names and units. But a short row of numbers may recur by chance.
    repeats = [row for row in (list(names), *heading) if any(row)]
    repeats = [row for row in repeats if width > 10 or not all(map(VALUE.fullmatch, row))]
    while True:
        numbers: list[int] = []
        flat: list[str] = []
        for number, cells in rows:
            if len(cells) != width:
                if is_comment(cells):
                    continue
                cells = fit_row(number, cells, names)
            if cells not in repeats:
                numbers.append(number)
                flat += cells
                if len(numbers) == most:
                    break
        if not numbers:
            return
        height = len(numbers)
        order = np.arange(height * width).reshape(height, width).T.ravel()
        by_column = pa.array(flat, pa.large_string()).take(order)
        yield RowBlock(
            np.array(numbers), [by_column.slice(j * height, height) for j in range(width)]
        )


def fit_row(number: int, cells: list[str], names: Sequence[str]) -> list[str]:
    """Add or remove empty fields at the end of a row, if no named column is affected."""
    lacking = names[len(cells) :]
    if non_blank(cells[len(names) :]) or any(lacking) or (lacking and not any(names)):
        raise RayscreenError(
            f"row {number} has {len(cells)} fields where the table has {len(names)}: "
            f"{' | '.join(cells)[:60]!r}; correct it, or give --skip {number}, "
            "--delimiter or --header"
        )
    return cells[: len(names)] + [""] * len(lacking)


def values_and_words(cells: Sequence[str], missing: frozenset[str]) -> tuple[list[str], list[str]]:
    values, words = [], []
    for cell in non_blank(cells):
        if VALUE.fullmatch(cell):
            values.append(cell)
        elif fold(cell) not in missing:
            words.append(cell)
    return values, words


def non_blank(cells: Sequence[str]) -> list[str]:
    return list(filter(None, map(str.strip, cells)))


def is_comment(cells: list[str]) -> bool:
    return cells[0].startswith("#") and fold(cells[0]) not in MISSING_WORDS


def name_rows(rows: list[Row]) -> str:
    first, last = rows[0][0], rows[-1][0]
    where = f"row {first}" if first == last else f"rows {first} to {last}"
    return f"{where} ({non_blank(rows[0][1])[0][:40]!r})"
