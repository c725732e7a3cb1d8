"""Weka's ARFF, in which the file declares each column's type."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import pandas as pd
import pyarrow as pa

from rayscreen.errors import RayscreenError
from rayscreen.runs.tables.layout import to_blocks
from rayscreen.runs.tables.table import Block, Source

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


@dataclass(frozen=True)
class Attribute:
    name: str
    is_text: bool
    zero: str  # what a sparse row leaves out
    date_format: str  # empty unless one is declared


def open_arff(text: Iterable[str], weighted: bool) -> Source:
    """Read the file. If it is `weighted`, the rows' weights follow as one more column."""
    lines = ((number, line) for number, raw in enumerate(text, 1) if (line := _uncommented(raw)))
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
    rows = ((number, _row(number, line, zeros, weighted)) for number, line in lines)
    blocks = (_typed(block, attributes) for block in to_blocks(rows, names + ["{}"] * weighted))
    categorical = frozenset(attribute.name for attribute in attributes if attribute.is_text)
    return Source("ARFF", names, blocks, delimiter=",", categorical=categorical, weighted=weighted)


def has_weights(text: Iterable[str]) -> bool:
    lines = (_uncommented(line) for line in text if "{" in line)
    return any(WEIGHT.search(line) for line in lines if not line.startswith("@"))


def _uncommented(line: str) -> str:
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
        zero=_cells(kind.strip("{} "))[0] if is_nominal else "0",
        date_format=_unquoted(rest[0]) if word.lower() == "date" and rest else "",
    )


def _unquoted(cell: str) -> str:
    cell = cell.strip()
    if len(cell) > 1 and cell[0] == cell[-1] and cell[0] in "'\"":
        return re.sub(r"\\(.)", lambda found: ESCAPES.get(found[1], found[1]), cell[1:-1])
    return "" if cell == "?" else cell


def _cells(line: str) -> list[str]:
    if "'" in line or '"' in line or "?" in line:
        return list(map(_unquoted, CELL.findall(f",{line}")))
    return line.split(",")


def _row(number: int, line: str, zeros: list[str], weighted: bool) -> list[str]:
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
        cells = _cells(line)
        if len(cells) == 1 < len(zeros):  # Weka also takes tabs and spaces
            cells = list(map(_unquoted, re.findall(rf"{QUOTED}|\S+", line)))
    return [*cells, weight[1] if weight else "1"] if weighted else cells


def _typed(block: Block, attributes: list[Attribute]) -> Block:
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
    return Block(block.rows, columns)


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
