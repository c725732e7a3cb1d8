"""Files with typed cells: workbooks and Parquet."""

import datetime
import re
import zipfile
from collections.abc import Iterator, Sequence
from typing import IO, Any
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from python_calamine import (
    CalamineWorkbook,
    MergedCellsNotSupported,
    SheetTypeEnum,
    SheetVisibleEnum,
)

from rayscreen.deploy.cells import fold, listing
from rayscreen.deploy.conventions import DATE
from rayscreen.errors import RayscreenError
from rayscreen.runs.tables.layout import find_table
from rayscreen.runs.tables.table import (
    MIN_ROWS,
    ReadOptions,
    RowBlock,
    RowSet,
    Samples,
    Source,
    block_rows,
    check_size,
    distinct_names,
)

LIKE_THOUSANDS = re.compile(r"-?\d{1,3}\.\d{3}")
ODF = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"
MAX_CODES = 30  # more different decimal fractions than this are measurements

Merge = tuple[tuple[int, int], tuple[int, int]]  # first and last cell, as (row, column) from 0


def open_workbook(
    binary: IO[bytes], options: ReadOptions, wanted: Sequence[str] | None, samples: Samples
) -> Source:
    """Read one sheet of an Excel or OpenDocument workbook."""
    book = CalamineWorkbook.from_filelike(binary)
    name = _first_data_sheet(book) if options.sheet is None else _named_sheet(book, options.sheet)
    try:
        sheet = book.get_sheet_by_name(name, load_merged_cells=True)
        merges = sheet.merged_cell_ranges
    except MergedCellsNotSupported:
        sheet = book.get_sheet_by_name(name, load_merged_cells=False)
        merges = list(_opendocument_merges(binary, name))
    top, left = sheet.start or (0, 0)
    grid = sheet.to_python()
    _spread(grid, [((r0 - top, c0 - left), (r1 - top, c1 - left)) for (r0, c0), (r1, c1) in merges])
    rows = enumerate((list(map(_as_text, cells)) for cells in grid), start=top + 1)
    others = f" of {len(book.sheet_names)} sheets" if len(book.sheet_names) > 1 else ""
    return find_table(f"sheet {name!r}{others}", rows, options, wanted, samples)


def _spread(grid: list[list[Any]], merges: list[Merge]) -> None:
    """Give a merged value to all its cells. A title, alone in its row, stays one cell."""
    filled = [len(cells) - cells.count("") for cells in grid] if merges else []
    for (top, left), (bottom, right) in merges:
        if not (0 <= top < len(grid) and 0 <= left < len(grid[top])) or grid[top][left] == "":
            continue
        end = min(right + 1, len(grid[top])) if filled[top] > 1 else left + 1
        for row in range(top, min(bottom + 1, len(grid))):
            if filled[row]:
                grid[row][left:end] = [grid[top][left]] * (end - left)


def _opendocument_merges(binary: IO[bytes], sheet: str) -> Iterator[Merge]:
    """Calamine reports merged cells for Excel's formats only."""

    def count(element: ElementTree.Element, what: str) -> int:
        return int(element.get(f"{ODF}number-{what}", 1))

    with zipfile.ZipFile(binary) as archive, archive.open("content.xml") as content:
        row, name = 0, None
        for event, element in ElementTree.iterparse(content, ("start", "end")):
            if (event, element.tag) == ("start", f"{ODF}table"):
                row, name = 0, element.get(f"{ODF}name")
            elif (event, element.tag) == ("end", f"{ODF}table-row"):
                column = 0
                for cell in element if name == sheet else ():
                    height, width = count(cell, "rows-spanned"), count(cell, "columns-spanned")
                    repeats = count(cell, "columns-repeated")
                    if height * width > 1:
                        yield (row, column), (row + height - 1, column + width * repeats - 1)
                    column += repeats
                row += count(element, "rows-repeated")
                element.clear()


def _named_sheet(book: CalamineWorkbook, typed: str) -> str:
    names = book.sheet_names
    known = {str(at): name for at, name in enumerate(names, 1)} | {fold(n): n for n in names}
    if fold(typed) not in known:
        raise RayscreenError(f"there is no sheet {typed!r}, only {listing(map(repr, names))}")
    return known[fold(typed)]


def _first_data_sheet(book: CalamineWorkbook) -> str:
    """Pass over hidden sheets and those of notes, which hold few numbers."""
    seen = []
    for about in book.sheets_metadata:
        if about.typ == SheetTypeEnum.WorkSheet and about.visible == SheetVisibleEnum.Visible:
            sheet = book.get_sheet_by_name(about.name, load_merged_cells=False)
            rows = sheet.to_python(nrows=200)
            numeric = sum(any(isinstance(cell, int | float) for cell in row) for row in rows)
            if numeric >= MIN_ROWS:
                return about.name
            seen.append(((numeric, sheet.height * sheet.width), about.name))
    if not seen:
        raise RayscreenError("the workbook has no visible sheet; give --sheet")
    return max(seen, key=lambda entry: entry[0])[1]


def _as_text(cell: Any) -> str:
    """Spell a cell so that it can be read in one way only."""
    if isinstance(cell, datetime.timedelta):
        cell = cell.total_seconds() / 3600
    if not isinstance(cell, float):
        return str(cell)
    text = repr(cell).removesuffix(".0")
    return text + "0" if LIKE_THOUSANDS.fullmatch(text) else text


def open_parquet(binary: IO[bytes], skip: RowSet, whole: bool) -> Source:
    """Read a Parquet file, which must be within the limits if it is wanted whole."""
    file = pq.ParquetFile(binary)
    schema = file.schema_arrow
    check_size(file.metadata.num_rows if whole else 0, len(schema))
    # pandas stores its index last, where it would be taken for the target.
    index = (schema.pandas_metadata or {}).get("index_columns", [])
    order = sorted(range(len(schema)), key=lambda at: schema.field(at).name not in index)
    names = [re.sub(r"__index_level_\d+__", "", schema.field(at).name).strip() for at in order]
    fields = zip(distinct_names(names), map(schema.field, order), strict=True)
    categorical = frozenset(name for name, field in fields if _is_text(file, field))
    return Source("Parquet", names, _parquet_blocks(file, order, skip), categorical=categorical)


def _is_text(file: pq.ParquetFile, field: pa.Field) -> bool:
    """Strings stay text, unless they are dates or measurements that nobody converted."""
    if field.type not in (pa.string(), pa.large_string(), pa.string_view()):
        return pa.types.is_dictionary(field.type)
    for batch in file.iter_batches(2_000, columns=[field.name]):
        cells = batch.column(0).cast(pa.large_string()).unique().drop_null()
        text = pd.Series(cells, dtype="str")
        if len(text):
            fractions = text.str.fullmatch(r"[-+<>]?\d*[.,]\d+(?:[eE][-+]?\d+)?").sum()
            is_measured = fractions > max(MAX_CODES, len(text) / 2)
            return not is_measured and text.str.match(DATE).mean() <= 0.5
    return True


def _parquet_blocks(file: pq.ParquetFile, order: list[int], skip: RowSet) -> Iterator[RowBlock]:
    first = 1
    for batch in file.iter_batches(block_rows(len(order))):
        columns = [batch.column(at) for at in order]
        # Arrow cannot filter views.
        columns = [c.cast(pa.large_string()) if c.type == pa.string_view() else c for c in columns]
        block = RowBlock(np.arange(first, first + len(batch)), columns)
        yield block.where(np.array([row not in skip for row in block.rows])) if skip else block
        first += len(batch)
