"""Find the table in a sheet of rows: its header, the titles above it and the units below."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, dropwhile, islice, pairwise, repeat

import numpy as np

from rayscreen.deploy.cells import fold
from rayscreen.errors import RayscreenError
from rayscreen.runs.tables.rows import (
    VALUE,
    Gaps,
    Shape,
    fit_row,
    is_comment,
    name_rows,
    non_blank,
    to_blocks,
    values_and_words,
    without_footer,
)
from rayscreen.runs.tables.table import (
    ReadOptions,
    Row,
    RowSet,
    Samples,
    Source,
    distinct_names,
)

HEAD_ROWS = 400
NAMED_CELLS = 20_000  # how far to look for a model's names
UNIT = re.compile(r"|-+|units?|[(\[].*[)\]]")


@dataclass(frozen=True)
class Top:
    """The first rows, divided into titles, names and what follows them."""

    shape: Shape
    titles: list[Row]
    header: list[Row]  # none, one, or a row of groups and a row of names
    names: list[str]
    body: list[Row]


def find_table(
    form: str,
    rows: Iterator[Row],
    options: ReadOptions,
    wanted: Sequence[str] | None,
    samples: Samples,
) -> Source:
    """The table in the rows of a text file or a worksheet. `wanted` are a model's columns."""
    if options.header:
        rows = dropwhile(lambda row: row[0] < (options.header or 0), rows)
    if skip := RowSet(options.skip):
        rows = (row for row in rows if row[0] not in skip)
    gaps = Gaps(are_data=wanted is not None and len(wanted) == 1)
    rows = gaps.take_out(rows)
    head = list(islice(rows, HEAD_ROWS))
    if not head:
        raise RayscreenError(f"there is no row {options.header}" if options.header else "no data")
    top = _top_for_model(head, options, wanted) if wanted else _top(head, options)
    shape, body = top.shape, top.body
    notes = [f"Skipped {name_rows(top.titles)} above the table."] if top.titles else []
    if len(top.header) > 1:
        notes.append(f"Joined the names of rows {top.header[0][0]} and {top.header[1][0]}.")
    if top.header:
        body = _below_units(top, samples, notes)
        _check_width(top, body)
    data = without_footer(chain(body, rows), shape, body, samples, notes)
    last = max((number for number, _ in head[: len(head) - len(body)]), default=0)
    data = gaps.settle(data, last, shape.width, notes)
    repeated = [cells for _, cells in head[len(top.titles) : len(head) - len(body)]]
    return Source(form, top.names, to_blocks(data, top.names, repeated), notes)


def _top(head: list[Row], options: ReadOptions) -> Top:
    shape = Shape.of(head, options)
    at = _find_header(head, shape) if options.header is None else 0 if options.header else None
    if at is None:
        count = _count_titles(head, shape)
        return Top(shape, head[:count], [], [""] * shape.width, head[count:])
    return _two_rows(head, at, shape) or _one_row(head, at, shape)


def _top_for_model(head: list[Row], options: ReadOptions, wanted: Sequence[str]) -> Top:
    """As `_top`, but a row that holds the model's names is the header, whatever it looks like."""
    spelt = {_name_key(name): name for name in wanted}

    def found(top: Top) -> int:
        return len(spelt.keys() & map(_name_key, distinct_names(top.names))) if top.header else 0

    at = _row_with_names(head[:1] if options.header else head, set(spelt))
    if at is None or options.header == 0:
        tops = [_top(head, options)]
    else:
        tops = [_one_row(head, at, Shape.of(head[at + 1 :] or head, options))]
        # A saved model may know a merged name by its first column only.
        once = ["" if name == left else name for left, name in pairwise(["", *tops[0].names])]
        tops.append(replace(tops[0], names=once))
        with suppress(RayscreenError):
            usual = _top(head, options)
            if usual.header != tops[0].header:
                tops.insert(0, usual)
    top = max(tops, key=found)
    # A spreadsheet saves the name 900.0 as 900.
    taken = set(top.names)
    names = [
        spelt.get(_name_key(name), name) if VALUE.fullmatch(name) else name for name in top.names
    ]
    return replace(
        top, names=[a if b in taken else b for a, b in zip(top.names, names, strict=True)]
    )


def _name_key(name: str) -> str:
    name = fold(name)
    return repr(float(name.replace(",", "."))) if re.fullmatch(r"\d+([.,]\d+)?", name) else name


def _row_with_names(head: list[Row], keys: set[str]) -> int | None:
    """The row with the most of these names, if they are too many to be values."""
    keys = {key for key in keys if not re.fullmatch(r"\d\d?\.0", key)}  # as likely to be data
    best, most = None, 0
    for at, (_, cells) in enumerate(head[: max(5, NAMED_CELLS // len(head[-1][1]))]):
        found = keys.intersection(map(_name_key, cells))
        has_word = not all(map(VALUE.fullmatch, found))
        is_enough = len(found) > 1 or (has_word and len(keys) == 1)
        if len(found) > most and is_enough and (has_word or 2 * len(found) > len(keys)):
            best, most = at, len(found)
        if sum(bool(VALUE.fullmatch(cell.strip())) for cell in cells) >= len(keys):
            keys = {key for key in keys if not VALUE.fullmatch(key)}  # the data has begun
    return best


def _one_row(head: list[Row], at: int, shape: Shape) -> Top:
    names = _names(head[at][1], head[at + 1 :], shape)
    _complete_names(names, head[:at])
    return Top(shape, head[:at], [head[at]], names, head[at + 1 :])


def _two_rows(head: list[Row], at: int, shape: Shape) -> Top | None:
    """Names such as "Inlet COD", where the header's row alone does not tell the columns apart."""
    own = [" ".join(cell.split()) for cell in head[at][1]]
    for first in (at - 1, at):
        is_title = first < at and head[at][0] > head[first][0] + 1
        if first < 0 or first + 2 >= len(head) or is_title:
            continue
        upper, lower = ([" ".join(c.split()) for c in row] for _, row in head[first : first + 2])
        values, words = shape.split(lower)
        if len(upper) != len(lower) or not any(upper[1:]) or is_comment(upper):
            continue
        counts = Counter(filter(None, lower))
        if first == at and (values or len(words) < 2):
            continue
        if first < at and max(counts.values(), default=0) < 2:
            continue
        groups = _groups(upper, lower)
        grouped = {lower[j] for j in groups}
        names = []
        for j, (above, below) in enumerate(zip(upper, lower, strict=True)):
            # Without merged cells, nothing shows where the last group ends.
            is_outside = first < at and not above and counts[below] < 2
            if (j in groups or (above and below in grouped)) and not is_outside:
                names.append(" ".join(dict.fromkeys([groups.get(j, above), below])))
            else:
                names.append(own[j] or above or below)
        if groups and len(set(names)) > len(set(own) - {""}):
            return Top(shape, head[:first], head[first : first + 2], names, head[first + 2 :])
    return None


def _groups(upper: list[str], lower: list[str]) -> dict[int, str]:
    """The name above each column that shares one with a neighbour: repeated, or written once."""
    if not any(name and name == following for name, following in pairwise(upper)):
        upper = upper.copy()
        for at in range(1, len(upper)):
            upper[at] = upper[at] or upper[at - 1]
    shared = [
        at
        for at in range(1, len(upper))
        if upper[at] and upper[at] == upper[at - 1] and lower[at] and lower[at - 1]
    ]
    return {j: upper[j] for at in shared for j in (at - 1, at)}


def _below_units(top: Top, samples: Samples, notes: list[str]) -> list[Row]:
    """The body without the rows under the names that describe the columns."""
    body, shape = list(top.body), top.shape
    while len(body) > 1 and body[0][0] not in samples.rows:
        number, cells = body[0]
        values, words = shape.split(cells)
        if _is_units(body, top, after_units=len(body) < len(top.body)):
            notes.append(f"Skipped row {body.pop(0)[0]}, which holds units and no numbers.")
        elif not values and len(words) == len(shape.valued) > 2 and cells != top.header[-1][1]:
            raise RayscreenError(
                f"row {number} has words such as {words[0][:40]!r} and no numbers; give --skip "
                f"{number} if it is no sample, --header {number} if it names the columns, or "
                "--missing with that text if it means no value"
            )
        else:
            break
    return body


def _check_width(top: Top, body: list[Row]) -> None:
    """Where the rows agree with each other and not with the names, the names are at fault."""
    number, cells = top.header[-1]
    if len(body) > 1 and all(len(row) == top.shape.width for _, row in body[:10]):
        try:
            fit_row(number, body[0][1], top.names)
        except RayscreenError:
            raise RayscreenError(
                f"row {number} was taken for the names, but has {len(cells)} fields where the rows "
                f"below have {top.shape.width}; give --header with the row of the names, or "
                f"--skip {number} if it is a title, or --delimiter"
            ) from None


def _find_header(head: list[Row], shape: Shape) -> int | None:
    rows = [cells for _, cells in head]
    start = next((at for at, cells in enumerate(rows) if shape.is_data(cells)), len(rows))
    if start < len(rows) - 1 and _is_axis(rows[start], rows[start + 1], shape):
        return start
    full = [at for at in range(start) if shape.is_full(rows[at])]
    plain = [at for at in full if not is_comment(rows[at]) or rows[at][0].strip() == "#"]
    plain = [at for at in plain if len(rows[at]) <= shape.width or not is_comment(rows[at])]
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
            f"give --header {number} if it names the columns, --header none if it is data, "
            f"or --skip {','.join(str(row[0]) for row in head[: worded[0] + 1])} if it is a title"
        )

    def merit(at: int) -> tuple[int, bool, bool]:
        touches_next = at + 1 < len(head) and head[at + 1][0] == head[at][0] + 1
        is_wordy = not values_and_words(rows[at], shape.missing)[
            0
        ]  # unlike a logger's line about itself
        return len(set(non_blank(rows[at][: shape.width]))), is_wordy, touches_next

    if not named and start < len(rows) and _may_be_axis(rows[start], rows[start + 1 :], shape):
        number = head[start][0]
        raise RayscreenError(
            f"row {number} is a series far from the numbers below it; give --header {number} if "
            "it names the columns, as wavelengths do, or --header none if it is data"
        )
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


def _may_be_axis(cells: list[str], below: list[list[str]], shape: Shape) -> bool:
    """Whether a row is in order, though in uneven steps, and unlike all the rows below it."""
    values = shape.split(cells)[0]
    steps = _steps(values)
    if len(steps) < 3 or not (np.all(steps > 0) or np.all(steps < 0)) or len(below) < 3:
        return False
    others = [_numbers(shape.split(row)[0]) for row in below[:25]]
    largest = max(np.abs(numbers).max(initial=0) for numbers in others)
    return bool(0 < 2 * largest < np.abs(_numbers(values)).min())


def _steps(values: list[str]) -> np.ndarray:
    return np.diff(_numbers(values))


def _numbers(values: list[str]) -> np.ndarray:
    try:
        return np.array([float(value.replace(",", ".")) for value in values])
    except ValueError:
        return np.empty(0)


def _count_titles(head: list[Row], shape: Shape) -> int:
    for at, (_, cells) in enumerate(head):
        is_title = not shape.is_full(cells) and not shape.split(cells)[0]
        if not is_title and (not is_comment(cells) or shape.is_data(["0", *cells[1:]])):
            return at
    return 0


def _names(cells: list[str], body: list[Row], shape: Shape) -> list[str]:
    if is_comment(cells) and len(cells) > shape.width:
        cells = _uncommented(cells)
    names = [" ".join(cell.split()) for cell in cells]
    # R's write.table gives no name to the first column, which holds the row names.
    is_short = len(names) == shape.width - 1 > 1 and all(row[-1] for _, row in body)
    if is_short and len({row[0] for _, row in body}) == len(body):
        return ["", *names]
    return names


def _complete_names(names: list[str], titles: list[Row]) -> None:
    """Take a lacking name from the row above, where a merged cell leaves it."""
    if titles and len(non_blank(titles[-1][1])) > 1 and len(titles[-1][1]) == len(names):
        names[:] = [name or above.strip() for name, above in zip(names, titles[-1][1], strict=True)]


def _is_units(body: list[Row], top: Top, after_units: bool) -> bool:
    # A name that is merged over both rows has no unit.
    pairs = zip(body[0][1], chain(top.header[-1][1], repeat("")), strict=False)
    cells, shape = ["" if cell == name else cell for cell, name in pairs], top.shape
    values, words = shape.split(cells)
    valued = set(shape.valued)
    others = [fold(cell) for at, cell in enumerate(cells) if at not in valued]
    # One word, even repeated, is more likely a remark in place of a value.
    is_varied = len(set(words)) > 1 or any(UNIT.fullmatch(word) or len(word) == 1 for word in words)
    is_varied |= after_units and len(words) > 1 and not cells[0].strip()  # a logger's Avg, Avg
    if values or not is_varied or not all(map(UNIT.fullmatch, others)):
        return False
    below = (later for _, later in body[1:] if later != body[0][1])
    return set(words).isdisjoint(cell.strip() for later in below for cell in later)


def _uncommented(cells: list[str]) -> list[str]:
    first = cells[0].lstrip("# ")
    return [first, *cells[1:]] if first else cells[1:]
