"""Find the table in a sheet of rows: its header, and the titles and footers around it."""

import re
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, dropwhile, islice
from statistics import median

import numpy as np
import pyarrow as pa

from rayscreen.deploy.cells import MISSING_WORDS, fold
from rayscreen.errors import RayscreenError
from rayscreen.runs.tables.gaps import Gaps
from rayscreen.runs.tables.table import Block, ReadOptions, Row, Source, block_rows, check_size

HEAD_ROWS = 400
FOOTER_ROWS = 50
VALUE = re.compile(r"[-+−($€£¥\s]*[.,]?\d(?:[-+\d.,:/'%)$€£\sTZ]|[eE][-+]?\d)*")
UNIT = re.compile(r"|-+|units?|[(\[].*[)\]]")
TOTAL = re.compile(
    r"(grand |sub)?totals?|totale|totaal|sum|summe|somme|suma|gesamt|итого|合计|合計|mean|average"
)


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
        sample = [cells for cells in sample if len(_filled(cells)) > 1] or sample
        widths = Counter(map(len, sample))
        width = max(widths, key=lambda width: (widths[width], width))
        check_size(0, width)
        sample = [cells for cells in sample if len(cells) == width]
        missing = frozenset({"", *MISSING_WORDS, *map(fold, options.missing)})
        valued = []
        for position, cells in enumerate(zip(*sample, strict=True)):
            values, words = _split(cells, missing)
            if values and len(values) >= len(words):
                valued.append(position)
        return cls(width, median(len(_filled(cells)) for cells in sample), valued, missing)

    def split(self, cells: list[str]) -> tuple[list[str], list[str]]:
        """A row's values and its words, in the columns where values belong."""
        return _split([cells[at] for at in self.valued if at < len(cells)], self.missing)

    def is_full(self, cells: list[str]) -> bool:
        return 2 * len(cells) > self.width and 2 * len(_filled(cells)) > self.filled

    def is_data(self, cells: list[str]) -> bool:
        values, words = self.split(cells)
        return self.is_full(cells) and bool(values) and not words and not _is_comment(cells)


def find_table(form: str, rows: Iterator[Row], options: ReadOptions, keep_empty: bool) -> Source:
    """The table in the rows of a text file or a worksheet."""
    if options.header:
        rows = dropwhile(lambda row: row[0] < (options.header or 0), rows)
    gaps = Gaps(keep_empty)
    rows = gaps.take_out(rows)
    head = list(islice(rows, HEAD_ROWS))
    if not head:
        raise RayscreenError(f"there is no row {options.header}" if options.header else "no data")
    shape = Shape.of(head, options)
    at = _find_header(head, shape) if options.header is None else 0 if options.header else None
    if at is None:
        titles = head[: _count_titles(head, shape)]
        body, names = head[len(titles) :], [""] * shape.width
    else:
        titles, body = head[:at], head[at + 1 :]
        names = _names(head[at][1], body, shape)
        _complete_names(names, titles)
    notes = [f"Skipped {_span(titles)} above the table."] if titles else []
    while at is not None and len(body) > 1 and _is_units(body, shape):
        notes.append(f"Skipped row {body.pop(0)[0]}, which holds units and no numbers.")
    data = _without_footer(chain(body, rows), shape, body, notes)
    top = max((number for number, _ in head[: len(head) - len(body)]), default=0)
    data = gaps.settle(data, top, shape.width, notes)
    return Source(form, names, to_blocks(data, names), notes)


def to_blocks(rows: Iterator[Row], names: Sequence[str]) -> Iterator[Block]:
    """Turn rows into columns, a block at a time, refusing a row that does not fit the names."""
    width, header, most = len(names), list(names), block_rows(len(names))
    while True:
        numbers: list[int] = []
        flat: list[str] = []
        for number, cells in rows:
            if len(cells) != width:
                if _is_comment(cells):
                    continue
                cells = _fit(number, cells, names)
            if cells != header or not any(header):  # joined files repeat their header
                numbers.append(number)
                flat += cells
                if len(numbers) == most:
                    break
        if not numbers:
            return
        height = len(numbers)
        order = np.arange(height * width).reshape(height, width).T.ravel()
        by_column = pa.array(flat, pa.large_string()).take(order)
        yield Block(np.array(numbers), [by_column.slice(j * height, height) for j in range(width)])


def _fit(number: int, cells: list[str], names: Sequence[str]) -> list[str]:
    """Add or remove empty fields at the end of a row, if no named column is affected."""
    lacking = names[len(cells) :]
    if _filled(cells[len(names) :]) or any(lacking) or (lacking and not any(names)):
        raise RayscreenError(
            f"row {number} has {len(cells)} fields where the table has {len(names)}: "
            f"{' | '.join(cells)[:60]!r}; correct or remove it, or give --delimiter or --header"
        )
    return cells[: len(names)] + [""] * len(lacking)


def _find_header(head: list[Row], shape: Shape) -> int | None:
    rows = [cells for _, cells in head]
    start = next((at for at, cells in enumerate(rows) if shape.is_data(cells)), len(rows))
    if start < len(rows) - 1 and _is_axis(rows[start], rows[start + 1], shape):
        return start
    full = [at for at in range(start) if shape.is_full(rows[at])]
    plain = [at for at in full if not _is_comment(rows[at]) or rows[at][0].strip() == "#"]
    plain = [at for at in plain if len(rows[at]) <= shape.width or not _is_comment(rows[at])]
    # numpy.savetxt writes the names as the last comment.
    full = plain or [at for at in full[-1:] if len(_uncommented(rows[at])) == shape.width]
    if not shape.valued:
        return full[0] if full else None
    worded = [at for at in full if shape.split(rows[at])[1]]
    named = [at for at in worded if _could_be_names(*shape.split(rows[at]))]
    if worded and not named:
        number, cells = head[worded[0]]
        raise RayscreenError(
            f"row {number} has both numbers and words such as {shape.split(cells)[1][0]!r}; "
            f"give --header {number} if it names the columns, or --header none if it is data"
        )

    def merit(at: int) -> tuple[int, bool]:
        touches_next = at + 1 < len(head) and head[at + 1][0] == head[at][0] + 1
        return len(set(_filled(rows[at][: shape.width]))), touches_next

    return max(named, key=merit, default=None)


def _could_be_names(values: list[str], words: list[str]) -> bool:
    steps = _steps(values)
    is_ordered = len(steps) >= 3 and bool(np.all(steps > 0) or np.all(steps < 0))
    return len(words) > len(values) or is_ordered or values in (["0", "1"], ["0", "1", "2"])


def _is_axis(cells: list[str], following: list[str], shape: Shape) -> bool:
    """Whether numbers name the columns: years, wavelengths, or pandas' 0, 1, 2."""
    values = shape.split(cells)[0]
    steps, next_steps = _steps(values), _steps(shape.split(following)[0])
    if len(steps) < 2 or steps[0] == 0 or not np.allclose(steps, steps[0], rtol=0.05):
        return False
    if len(next_steps) and np.allclose(next_steps, steps[0], rtol=0.05):
        return False
    return len(steps) >= 7 or (steps[0] == 1 and bool(re.fullmatch(r"0|[12]\d{3}", values[0])))


def _steps(values: list[str]) -> np.ndarray:
    try:
        return np.diff([float(value.replace(",", ".")) for value in values])
    except ValueError:
        return np.empty(0)


def _count_titles(head: list[Row], shape: Shape) -> int:
    for at, (_, cells) in enumerate(head):
        is_title = not shape.is_full(cells) and not shape.split(cells)[0]
        if not is_title and (not _is_comment(cells) or shape.is_data(["0", *cells[1:]])):
            return at
    return 0


def _names(cells: list[str], body: list[Row], shape: Shape) -> list[str]:
    if _is_comment(cells) and len(cells) > shape.width:
        cells = _uncommented(cells)
    names = [" ".join(cell.split()) for cell in cells]
    # R's write.table gives no name to the first column, which holds the row names.
    is_short = len(names) == shape.width - 1 > 1 and all(row[-1] for _, row in body)
    if is_short and len({row[0] for _, row in body}) == len(body):
        return ["", *names]
    return names


def _complete_names(names: list[str], titles: list[Row]) -> None:
    """Take a lacking name from the row above, where a merged cell leaves it."""
    if titles and len(_filled(titles[-1][1])) > 1 and len(titles[-1][1]) == len(names):
        names[:] = [name or above.strip() for name, above in zip(names, titles[-1][1], strict=True)]


def _is_units(body: list[Row], shape: Shape) -> bool:
    cells = body[0][1]
    values, words = shape.split(cells)
    valued = set(shape.valued)
    others = [fold(cell) for at, cell in enumerate(cells) if at not in valued]
    # One word, even repeated, is more likely a remark in place of a value.
    is_varied = len(set(words)) > 1 or any(UNIT.fullmatch(word) or len(word) == 1 for word in words)
    if values or not is_varied or not all(map(UNIT.fullmatch, others)):
        return False
    return set(words).isdisjoint(cell.strip() for _, later in body[1:] for cell in later)


def _without_footer(
    rows: Iterator[Row], shape: Shape, head: list[Row], notes: list[str]
) -> Iterator[Row]:
    tail = deque(islice(rows, FOOTER_ROWS))
    for row in rows:
        yield tail.popleft()
        tail.append(row)
    footer: list[Row] = []
    while len(tail) > 1:
        last = tail.pop()
        above = [row for row in head if row[0] < tail[0][0]] + list(tail)
        if not _is_footer(last, above, shape):
            tail.append(last)
            break
        footer.insert(0, last)
    if footer:
        notes.append(f"Skipped {_span(footer)} below the table.")
    yield from tail


def _is_footer(row: Row, above: list[Row], shape: Shape) -> bool:
    number, cells = row
    label, *rest = _filled(cells)
    at = [cell.strip() for cell in cells].index(label)
    labels = {earlier[at].strip() for _, earlier in above if at < len(earlier)}
    if not _split([label], shape.missing)[1] or label in labels:
        return False
    is_apart = number > above[-1][0] + 1
    if TOTAL.fullmatch(fold(label).rstrip(":")):
        # "Average" may be a rare category, unless the column holds names.
        is_plain = fold(label) not in ("mean", "average") or 2 * len(labels) > len(above) > 20
        return is_plain or is_apart or at in shape.valued
    if rest or at > 0:
        return not shape.split(cells)[0] and (len(cells) < shape.width or label.endswith(":"))
    is_remark = is_apart or ":" in label or len(label.split()) > 3
    return shape.width > 1 and (is_remark or at in shape.valued or len(cells) < shape.width)


def _split(cells: Sequence[str], missing: frozenset[str]) -> tuple[list[str], list[str]]:
    values, words = [], []
    for cell in _filled(cells):
        if VALUE.fullmatch(cell):
            values.append(cell)
        elif fold(cell) not in missing:
            words.append(cell)
    return values, words


def _filled(cells: Sequence[str]) -> list[str]:
    return list(filter(None, map(str.strip, cells)))


def _is_comment(cells: list[str]) -> bool:
    return cells[0].startswith("#") and fold(cells[0]) not in MISSING_WORDS


def _uncommented(cells: list[str]) -> list[str]:
    first = cells[0].lstrip("# ")
    return [first, *cells[1:]] if first else cells[1:]


def _span(rows: list[Row]) -> str:
    first, last = rows[0][0], rows[-1][0]
    where = f"row {first}" if first == last else f"rows {first} to {last}"
    return f"{where} ({_filled(rows[0][1])[0][:40]!r})"
