"""Files of text: delimited, ARFF and LIBSVM."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import IO

import chardet
import clevercsv
import numpy as np
import pyarrow as pa

from rayscreen.errors import RayscreenError
from rayscreen.runs.tables.layout import Row, find_table, to_blocks
from rayscreen.runs.tables.table import MAX_ROWS, Block, ReadOptions, Source, block_rows, check_size

ENCODINGS = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"]
ENCODING_BYTES = 32_000_000
SAMPLE_CHARACTERS = 20_000
SEPARATORS = {",": "commas", ";": "semicolons", "\t": "tabs", "|": "bars", " ": "spaces"}
NO_SEPARATOR = "\x1f"
LIBSVM = "LIBSVM format"
LIBSVM_LINE = re.compile(r"\s*[-+.\deE]+(\s+qid:\d+)?(\s+\d+:[-+.\deE]+)*\s*(#.*\s*)?")
ARFF_ATTRIBUTE = re.compile(r"""@attribute\s+(?:'(.*?)'|"(.*?)"|([^\s{]+))\s*(.+)""", re.I)


def open_text(binary: IO[bytes], options: ReadOptions, wanted: Sequence[str] | None) -> Source:
    """Read a text file. `wanted` is None for a whole table, which must be within the limits."""
    text = io.TextIOWrapper(binary, options.encoding or _encoding(binary))
    lines = list(islice(filter(str.strip, text), 2_000))
    if not lines:
        raise RayscreenError("the file is empty")
    text.seek(0)
    if wanted is None:
        # Counting lines is many times faster than splitting them.
        filled = (line for line in text if line.strip(",;\t \n"))
        n_lines = sum(1 for _ in islice(filled, MAX_ROWS + 1_000)) - 999
        check_size(n_lines, 1)
        text.seek(0)
    else:
        n_lines = 0
    lines = [line for line in lines if not line.lstrip().startswith(("#", "%"))] or lines
    if lines[0].lstrip().lower().startswith("@relation"):
        source = _open_arff(text)
    elif all(map(LIBSVM_LINE.fullmatch, lines[:20])) and any(":" in line for line in lines[:20]):
        source = _open_libsvm(text, wanted)
    else:
        source = _open_delimited(text, options.delimiter or _delimiter(lines), options)
    check_size(n_lines, len(source.names))
    if not text.encoding.lower().startswith("utf-8"):
        return replace(source, form=f"{source.form}, {text.encoding}")
    return source


def _encoding(binary: IO[bytes]) -> str:
    start = binary.read(ENCODING_BYTES)
    binary.seek(0)
    found = chardet.detect(start, max_bytes=ENCODING_BYTES, include_encodings=ENCODINGS)
    if found["encoding"] is None:
        raise RayscreenError("this is not text, a workbook or Parquet; if it is, give --encoding")
    return found["encoding"].replace("ascii", "utf-8")  # accents may come after the sample


def _delimiter(lines: list[str]) -> str:
    if lines[0].lstrip().startswith(("{", "[{", "[\n", "<!", "<?", "<html")):
        raise RayscreenError("this is JSON, XML or HTML; save the table as CSV")
    lengths = np.cumsum([len(line) for line in lines])
    sample = lines[: max(4, min(200, int(np.searchsorted(lengths, SAMPLE_CHARACTERS))))]
    text = re.sub(r"(?m)\0|^ +| +$|(?<= ) +", "", "".join(sample))
    dialect = None
    with suppress(clevercsv.Error):
        dialect = clevercsv.Sniffer().sniff(text, delimiters=list(SEPARATORS))
    if dialect is None:
        raise RayscreenError("cannot tell what separates the fields; give --delimiter")
    # Columns aligned with spaces, among which there is also a tab.
    if dialect.delimiter == "\t" and all(re.search(r"[\d.]  +[-\d?]", s) for s in sample[1:]):
        return " " if len(sample) > 1 else "\t"
    return dialect.delimiter or NO_SEPARATOR


def _open_delimited(text: Iterable[str], delimiter: str, options: ReadOptions) -> Source:
    if delimiter == " ":
        text = (line.replace("\t", " ").strip() for line in text)
    form = f"separated by {SEPARATORS.get(delimiter, repr(delimiter))}"
    form = "text" if delimiter == NO_SEPARATOR else form
    source = find_table(form, _split_lines(text, delimiter), options)
    return replace(source, delimiter=delimiter)


def _split_lines(lines: Iterable[str], delimiter: str) -> Iterator[Row]:
    # Without `strict`, a quote that is never closed would swallow the rows after it.
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    number = 1
    try:
        for cells in reader:
            yield number, cells
            number = reader.line_num + 1
    except csv.Error as error:
        raise RayscreenError(f"row {number} has a misplaced or unclosed quote ({error})") from None


def _open_arff(text: Iterable[str]) -> Source:
    stripped = enumerate(map(str.strip, text), start=1)
    lines = ((number, line) for number, line in stripped if line and not line.startswith("%"))
    names, zeros, categorical = [], [], set()
    for _, line in lines:
        if line.lower().startswith("@data"):
            break
        if attribute := ARFF_ATTRIBUTE.match(line):
            *spellings, kind = attribute.groups(default="")
            names.append("".join(spellings).strip())
            is_nominal = kind.startswith("{")
            zeros.append(_arff_cells(kind.strip("{} "))[0] if is_nominal else "0")
            if is_nominal:
                categorical.add(names[-1])
    if not names:
        raise RayscreenError("this ARFF file has no @attribute line")
    rows = ((number, _arff_row(number, line, zeros)) for number, line in lines)
    blocks = to_blocks(rows, names)
    return Source("ARFF", names, blocks, delimiter=",", categorical=frozenset(categorical))


def _arff_cells(line: str) -> list[str]:
    quote = '"' if re.search(r'(^|,)\s*"', line) else "'"
    return next(csv.reader([line], quotechar=quote, escapechar="\\", skipinitialspace=True), [""])


def _arff_row(number: int, line: str, zeros: list[str]) -> list[str]:
    if not line.startswith("{"):
        return _arff_cells(line)
    cells = zeros.copy()
    for position, value in re.findall(r"""(\d+)\s+('.*?'|".*?"|[^,}]+)""", line):
        if int(position) >= len(cells):
            raise RayscreenError(f"row {number} uses attribute {position}, which is not declared")
        cells[int(position)] = _arff_cells(value)[0]
    return cells


def _open_libsvm(text: IO[str], wanted: Sequence[str] | None) -> Source:
    # The format leaves zeros out, so a file to predict need not mention the model's last feature.
    indices = {int(name[7:]) for name in wanted or () if re.fullmatch(r"feature\d+", name)}
    if wanted is None:
        for line in text:
            indices.update(map(int, re.findall(r"\s(\d+):", line.partition("#")[0])))
        text.seek(0)
    first, last = min(1, *indices, 1), max(0, *indices, 0)
    check_size(0, last - first + 2)
    names = ["label", *(f"feature{index}" for index in range(first, last + 1))]
    return Source(LIBSVM, names, _libsvm_blocks(text, first, last), target="label")


def _libsvm_blocks(text: Iterable[str], first: int, last: int) -> Iterator[Block]:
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
        yield Block(np.array([number for number, _ in batch]), list(map(pa.array, columns)))
