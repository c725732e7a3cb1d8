"""Files of text: delimited, LIBSVM and ARFF."""

import csv
import io
import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from typing import IO

import chardet
import clevercsv
import numpy as np
import pandas as pd
import pyarrow as pa

from rayscreen.deploy.cells import fold
from rayscreen.errors import RayscreenError
from rayscreen.runs.tables.layout import find_table
from rayscreen.runs.tables.rows import to_blocks
from rayscreen.runs.tables.table import (
    MAX_ROWS,
    ReadOptions,
    Row,
    RowBlock,
    RowSet,
    Samples,
    Source,
    block_rows,
    check_size,
)

ENCODINGS = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"]
# With more code pages on offer, chardet takes a table's "café" for Cyrillic. They need --encoding.
FOREIGN_WORD = re.compile(rb"([\x80-\xff])(?!\1)[\x80-\xff]{3}")
MARKUP = re.compile(r'\s*(\[?\s*\{\s*("|$)|\[\s*$|<[!?]|<html)')
ENCODING_BYTES = 32_000_000
OTHER_LINES = 1_000  # allowed for titles, names and footers
CELL_LINES = 100
CLOSES_CELL = re.compile(r'[^"]*"(?:[,;\t| ]|$)')
SAMPLE_CHARACTERS = 20_000
SEPARATORS = {",": "commas", ";": "semicolons", "\t": "tabs", "|": "bars", " ": "spaces"}
NO_SEPARATOR = "\x1f"
SPACES_THEN_TAB = " \t"
ALIGNED_NUMBERS = re.compile(r"[-\d.? ]*[\d.]  +[-\d?][-\d.? ]*\t")
LIBSVM = "LIBSVM format"
LIBSVM_LINE = re.compile(r"\s*[-+.\deE]+(\s+qid:\d+)?(\s+\d+:[-+.\deE]+)*\s*(#.*\s*)?")

# Weka's ARFF, in which the file declares each column's type.
QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
BEFORE_COMMENT = re.compile(rf"(?:(?<![^\s,{{])(?:{QUOTED})|[^%])*")
ATTRIBUTE = re.compile(rf"@attribute\s+({QUOTED}|[^\s{{]+)\s*(.+)", re.I)
CELL = re.compile(rf",\s*({QUOTED}|[^,]*)")
SPARSE_CELL = re.compile(rf"(\d+)\s+({QUOTED}|[^,}}]+)")
WEIGHT = re.compile(r"(?<=.)\{\s*(\d*\.?\d+(?:[eE][-+]?\d+)?)\s*\}$")
ESCAPES = {"n": "\n", "r": "\r", "t": "\t"}
# The fields of Java's SimpleDateFormat, as strptime writes them.
DATE_FIELDS = {
    "yy": "%y", "y+": "%Y", "MM?": "%m", "MMM": "%b", "M+": "%B", "d+": "%d", "D+": "%j",
    "H+": "%H", "h+": "%I", "m+": "%M", "s+": "%S", "S+": "%f", "a+": "%p",
    "E{1,3}": "%a", "E+": "%A", "Z+|X+": "%z", "z+": "%Z",
}  # fmt: skip


def decode(binary: IO[bytes], encoding: str | None, usual: str | None) -> io.TextIOWrapper:
    """The file as text. If it is not Unicode, it is in the `usual` code page, or else Western."""
    if encoding is None:
        start = binary.read(ENCODING_BYTES)
        binary.seek(0)
        found = chardet.detect(
            start, max_bytes=ENCODING_BYTES, include_encodings=ENCODINGS, compat_names=False
        )
        encoding = found["encoding"]
        if encoding == "cp1252" and not usual and (word := FOREIGN_WORD.search(start)):
            row = start.count(b"\n", 0, word.start()) + 1
            raise RayscreenError(
                f"row {row} is neither Unicode nor Western text; save the file as UTF-8, or give "
                "--encoding, such as cp1251 (Cyrillic), cp932 (Japanese) or gb18030 (Chinese)"
            )
        # Accents may come after the sample.
        encoding = {"ascii": "utf-8", "cp1252": usual}.get(encoding or "") or encoding
    if encoding is None:
        raise RayscreenError("this is not text, a workbook or Parquet; if it is, give --encoding")
    return io.TextIOWrapper(binary, encoding)


@dataclass(frozen=True)
class Lines:
    """A file's lines from the start. Those to skip are empty, so the others keep their numbers."""

    file: IO[str]
    skip: RowSet

    def __iter__(self) -> Iterator[str]:
        self.file.seek(0)
        return self._skipping() if self.skip else iter(self.file)

    def _skipping(self) -> Iterator[str]:
        lines = enumerate(self.file, start=1)
        ahead = deque(islice(lines, CELL_LINES))
        end = 0  # of a skipped row whose quoted cell runs over several lines
        while ahead:
            number, line = ahead.popleft()
            ahead.extend(islice(lines, 1))
            if number > end and number in self.skip and line.count('"') % 2:
                quoted = ((at, later.replace('""', "")) for at, later in ahead)
                at, later = next((row for row in quoted if '"' in row[1]), (0, ""))
                end = at if later.count('"') % 2 and CLOSES_CELL.match(later) else end
            yield "\n" if number <= end or number in self.skip else line


def open_text(
    file: io.TextIOWrapper, options: ReadOptions, wanted: Sequence[str] | None, samples: Samples
) -> Source:
    """Read a text file. `wanted` is None for a whole table, which must be within the limits."""
    text = Lines(file, RowSet(options.skip))
    n_lines = _fewest_rows(text) if wanted is None else 0
    check_size(n_lines, 1)
    lines = _first_lines(text)
    if not lines:
        raise RayscreenError("--skip leaves no rows" if text.skip else "the file is empty")
    if lines[0].lstrip().lower().startswith("@relation"):
        source = _open_arff(text, weighted=wanted is None and _arff_has_weights(text))
    elif all(map(LIBSVM_LINE.fullmatch, lines[:20])) and any(":" in line for line in lines[:20]):
        source = _open_libsvm(text, wanted)
    else:
        if options.header and options.header > 1:  # titles must not decide the delimiter
            text = Lines(file, text.skip | RowSet(f"1-{options.header - 1}"))
            lines = _first_lines(text) or lines
        # Nothing else shows that "size", "1,5", "2,5" is one column.
        is_single = wanted and len(wanted) == 1 and fold(lines[0]).strip('"') == fold(wanted[0])
        delimiter = options.delimiter or (NO_SEPARATOR if is_single else _delimiter(lines))
        quote = "'" if re.match(r"'[^']*'[,;\t ]", lines[0]) else '"'
        form, rows = _delimited_rows(text, delimiter, quote)
        source = replace(find_table(form, rows, options, wanted, samples), delimiter=delimiter[0])
    check_size(n_lines, len(source.names))
    if not file.encoding.lower().startswith("utf-8"):
        return replace(source, form=f"{source.form}, {file.encoding}")
    return source


def _first_lines(text: Lines) -> list[str]:
    lines = list(islice(filter(str.strip, text), 2_000))
    return [line for line in lines if not line.lstrip().startswith(("#", "%"))] or lines


def _fewest_rows(text: Lines) -> int:
    """A bound from counting lines, which is many times faster than splitting them."""
    filled = (line for line in text if line.strip(",;\t \n"))
    n_lines = sum(1 for _ in islice(filled, MAX_ROWS + OTHER_LINES + 1))
    return max(0, n_lines - OTHER_LINES)


def _delimiter(lines: list[str]) -> str:
    if MARKUP.match(lines[0]):
        raise RayscreenError("this is JSON, XML or HTML; save the table as CSV")
    lengths = np.cumsum([len(line) for line in lines])
    sample = lines[: max(4, min(200, int(np.searchsorted(lengths, SAMPLE_CHARACTERS))))]
    text = re.sub(r"(?m)\0|^ +| +$|(?<= ) +| +(?=[,;])", "", "".join(sample))
    dialect = None
    with suppress(clevercsv.Error):
        dialect = clevercsv.Sniffer().sniff(text, delimiters=list(SEPARATORS))
    if dialect is None:
        raise RayscreenError(
            "cannot tell what separates the fields; give --delimiter, or --skip any titles"
        )
    aligned = sum(bool(ALIGNED_NUMBERS.match(line)) for line in sample)
    if dialect.delimiter == "\t" and 2 * aligned > len(sample):
        return SPACES_THEN_TAB
    return dialect.delimiter or NO_SEPARATOR


def _delimited_rows(text: Iterable[str], delimiter: str, quote: str) -> tuple[str, Iterator[Row]]:
    form = f"separated by {SEPARATORS.get(delimiter[0], repr(delimiter))}"
    if delimiter == NO_SEPARATOR:
        form = "text"
    elif delimiter == " ":
        text = (line.replace("\t", " ").strip() for line in text)
    elif delimiter == SPACES_THEN_TAB:
        parts = (line.partition("\t") for line in text)
        text = ("\t".join(numbers.split()) + tab + rest for numbers, tab, rest in parts)
    return form, _split_lines(text, delimiter[-1], quote)


def _split_lines(lines: Iterable[str], delimiter: str, quote: str) -> Iterator[Row]:
    # Without `strict`, a quote that is never closed would swallow the rows after it.
    reader = csv.reader(
        lines, delimiter=delimiter, quotechar=quote, skipinitialspace=True, strict=True
    )
    number = 1
    try:
        for cells in reader:
            yield number, cells
            number = reader.line_num + 1
    except csv.Error as error:
        raise RayscreenError(
            f"row {number} has a misplaced or unclosed quote ({error}); "
            f"correct it, or give --skip {number}"
        ) from None


def _open_libsvm(text: Lines, wanted: Sequence[str] | None) -> Source:
    # The format leaves zeros out, so a file to predict need not mention the model's last feature.
    indices = {int(name[7:]) for name in wanted or () if re.fullmatch(r"feature\d+", name)}
    if wanted is None:
        for line in text:
            indices.update(map(int, re.findall(r"\s(\d+):", line.partition("#")[0])))
    first, last = min(indices | {1}), max(indices | {0})
    check_size(0, last - first + 2)
    names = ["label", *(f"feature{index}" for index in range(first, last + 1))]
    return Source(LIBSVM, names, _libsvm_blocks(text, first, last), target="label")


def _libsvm_blocks(text: Iterable[str], first: int, last: int) -> Iterator[RowBlock]:
    from sklearn.datasets import load_svmlight_file

    lines = (row for row in enumerate(text, start=1) if row[1].partition("#")[0].strip())
    while batch := list(islice(lines, block_rows(last))):
        try:
            content = io.BytesIO("".join(line for _, line in batch).encode())
            features, labels = load_svmlight_file(content, zero_based=True)
        except (ValueError, OverflowError) as error:
            bad = next((f"row {n}" for n, s in batch if not LIBSVM_LINE.fullmatch(s)), "a row")
            raise RayscreenError(f"{bad} is not in LIBSVM format: {error}") from None
        features.resize(len(batch), last + 1)
        columns = [labels, *features.toarray(order="F").T[first:]]
        yield RowBlock(np.array([number for number, _ in batch]), list(map(pa.array, columns)))


@dataclass(frozen=True)
class Attribute:
    name: str
    is_text: bool
    zero: str  # what a sparse row leaves out
    date_format: str  # empty unless one is declared


def _open_arff(text: Iterable[str], weighted: bool) -> Source:
    """Read the file. If it is `weighted`, the rows' weights follow as one more column."""
    lines = ((number, line) for number, raw in enumerate(text, 1) if (line := _before_comment(raw)))
    attributes = []
    for number, line in lines:
        if line.lower().startswith("@data"):
            break
        if found := ATTRIBUTE.match(line):
            attributes.append(_attribute(number, *found.groups()))
    if not attributes:
        raise RayscreenError("this ARFF file has no @attribute line")
    names = [attribute.name for attribute in attributes]
    zeros = [attribute.zero for attribute in attributes]
    rows = ((number, _arff_row(number, line, zeros, weighted)) for number, line in lines)
    blocks = (
        _with_declared_dates(block, attributes)
        for block in to_blocks(rows, names + ["{}"] * weighted)
    )
    categorical = frozenset(attribute.name for attribute in attributes if attribute.is_text)
    return Source("ARFF", names, blocks, delimiter=",", categorical=categorical, weighted=weighted)


def _arff_has_weights(text: Iterable[str]) -> bool:
    lines = (_before_comment(line) for line in text if "{" in line)
    return any(WEIGHT.search(line) for line in lines if not line.startswith("@"))


def _before_comment(line: str) -> str:
    found = BEFORE_COMMENT.match(line) if "%" in line else None
    return (found[0] if found else line).strip()


def _attribute(number: int, name: str, kind: str) -> Attribute:
    word, *rest = kind.split(maxsplit=1)
    if word.lower() == "relational":
        raise RayscreenError(f"row {number} declares a relational attribute, which is no column")
    is_nominal = kind.startswith("{")
    return Attribute(
        name=_unquoted(name).strip(),
        is_text=is_nominal or word.lower() == "string",
        zero=_arff_cells(kind.strip("{} "))[0] if is_nominal else "0",
        date_format=_unquoted(rest[0]) if word.lower() == "date" and rest else "",
    )


def _unquoted(cell: str) -> str:
    cell = cell.strip()
    if len(cell) > 1 and cell[0] == cell[-1] and cell[0] in "'\"":
        return re.sub(r"\\(.)", lambda found: ESCAPES.get(found[1], found[1]), cell[1:-1])
    return "" if cell == "?" else cell


def _arff_cells(line: str) -> list[str]:
    if "'" in line or '"' in line or "?" in line:
        return list(map(_unquoted, CELL.findall(f",{line}")))
    return line.split(",")


def _arff_row(number: int, line: str, zeros: list[str], weighted: bool) -> list[str]:
    weight = WEIGHT.search(line) if line.endswith("}") else None
    if weight:
        line = line[: weight.start()].rstrip().removesuffix(",")
    if line.startswith("{"):
        cells = zeros.copy()
        for position, value in SPARSE_CELL.findall(line):
            if int(position) >= len(cells):
                raise RayscreenError(
                    f"row {number} uses attribute {position}, which is not declared"
                )
            cells[int(position)] = _unquoted(value)
    else:
        cells = _arff_cells(line)
        if len(cells) == 1 < len(zeros):  # Weka also takes tabs and spaces
            cells = list(map(_unquoted, re.findall(rf"{QUOTED}|\S+", line)))
    return [*cells, weight[1] if weight else "1"] if weighted else cells


def _with_declared_dates(block: RowBlock, attributes: list[Attribute]) -> RowBlock:
    columns = list(block.columns)
    for at, attribute in enumerate(attributes):
        if not attribute.date_format:
            continue
        text = pd.Series(columns[at], dtype="str").str.strip()
        pattern = "".join(_strptime(attribute))
        dates = pd.to_datetime(text, format=pattern, errors="coerce", utc=True)
        if (unread := dates.isna() & (text != "")).any():
            first = int(unread.argmax())
            raise RayscreenError(
                f"column {attribute.name!r}, row {block.rows[first]}: {text[first][:60]!r} is not "
                f"a date in the declared format {attribute.date_format!r}; correct it or --skip it"
            )
        columns[at] = pa.array(dates.dt.tz_localize(None).to_numpy("datetime64[us]"))
    return RowBlock(block.rows, columns)


def _strptime(attribute: Attribute) -> Iterator[str]:
    used = set()
    for part in re.finditer(r"'([^']*)'|([A-Za-z])\2*|.", attribute.date_format):
        if not part[2]:
            yield (part[0] if part[1] is None else part[1] or "'").replace("%", "%%")
            continue
        code = next((code for key, code in DATE_FIELDS.items() if re.fullmatch(key, part[0])), "")
        if not code or code in used:
            raise RayscreenError(
                f"cannot read {part[0]!r} in the date format of {attribute.name!r}; "
                "write the dates as yyyy-MM-dd"
            )
        used.add(code)
        yield code
