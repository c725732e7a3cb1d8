"""Files with typed cells: workbooks and Parquet."""

import datetime
import re
from collections.abc import Iterator
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from python_calamine import CalamineSheet, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from rayscreen.deploy.cells import fold, listing
from rayscreen.errors import RayscreenError
from rayscreen.runs.tables.layout import find_table
from rayscreen.runs.tables.table import (
    MIN_ROWS,
    Block,
    ReadOptions,
    Source,
    block_rows,
    check_size,
)

LIKE_THOUSANDS = re.compile(r"-?\d{1,3}\.\d{3}")


def open_workbook(binary: IO[bytes], options: ReadOptions, keep_empty: bool) -> Source:
    """Read one sheet of an Excel or OpenDocument workbook."""
    book = CalamineWorkbook.from_filelike(binary)
    sheet = _first_data_sheet(book) if options.sheet is None else _named_sheet(book, options.sheet)
    top = sheet.start[0] + 1 if sheet.start else 1
    rows = enumerate((list(map(_as_text, cells)) for cells in sheet.to_python()), start=top)
    others = f" of {len(book.sheet_names)} sheets" if len(book.sheet_names) > 1 else ""
    return find_table(f"sheet {sheet.name!r}{others}", rows, options, keep_empty)


def _named_sheet(book: CalamineWorkbook, typed: str) -> CalamineSheet:
    names = book.sheet_names
    known = {str(at): name for at, name in enumerate(names, 1)} | {fold(n): n for n in names}
    if fold(typed) not in known:
        raise RayscreenError(f"there is no sheet {typed!r}, only {listing(map(repr, names))}")
    return book.get_sheet_by_name(known[fold(typed)], load_merged_cells=False)


def _first_data_sheet(book: CalamineWorkbook) -> CalamineSheet:
    """Pass over hidden sheets and those of notes, which hold few numbers."""
    seen = []
    for about in book.sheets_metadata:
        if about.typ == SheetTypeEnum.WorkSheet and about.visible == SheetVisibleEnum.Visible:
            sheet = book.get_sheet_by_name(about.name, load_merged_cells=False)
            rows = sheet.to_python(nrows=200)
            numeric = sum(any(isinstance(cell, int | float) for cell in row) for row in rows)
            if numeric >= MIN_ROWS:
                return sheet
            seen.append(((numeric, sheet.height * sheet.width), sheet))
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


def open_parquet(binary: IO[bytes], whole: bool) -> Source:
    """Read a Parquet file, which must be within the limits if it is wanted whole."""
    file = pq.ParquetFile(binary)
    schema = file.schema_arrow
    check_size(file.metadata.num_rows if whole else 0, len(schema))
    # pandas stores its index last, where it would be taken for the target.
    index = (schema.pandas_metadata or {}).get("index_columns", [])
    order = sorted(range(len(schema)), key=lambda at: schema.field(at).name not in index)
    names = [re.sub(r"__index_level_\d+__", "", schema.field(at).name).strip() for at in order]
    categorical = frozenset(field.name for field in schema if pa.types.is_dictionary(field.type))
    return Source("Parquet", names, _parquet_blocks(file, order), categorical=categorical)


def _parquet_blocks(file: pq.ParquetFile, order: list[int]) -> Iterator[Block]:
    first = 1
    for batch in file.iter_batches(block_rows(len(order))):
        yield Block(np.arange(first, first + len(batch)), [batch.column(at) for at in order])
        first += len(batch)
