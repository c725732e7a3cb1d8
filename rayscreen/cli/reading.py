"""The options that say how to read a data file, shared by `tune` and `predict`."""

import argparse
import io
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rayscreen.runs.tables.table import ReadOptions


def add_reading_arguments(parser: argparse.ArgumentParser, categorical: bool = True) -> None:
    """Add the options. `categorical` is false where a model already fixes the columns' kinds."""
    group = parser.add_argument_group("reading the file (needed only where a message asks)")
    add = group.add_argument
    add("--sheet", metavar="NAME", help="sheet of a workbook, by name or position")
    add("--header", type=_header, metavar="ROW", help="row of the column names, or none")
    add("--skip", action="append", metavar="ROWS", help="leave out these rows, such as 1,2,40-45")
    add("--keep-rows", action="append", metavar="ROWS", help="samples that look like summaries")
    add("--delimiter", type=_delimiter, metavar="CHAR", help="one character, tab or space")
    add("--encoding", type=_encoding, metavar="NAME", help="such as cp1251 or shift_jis")
    add("--decimal", choices=["point", "comma"], help="the decimal mark in 1.234 or 1,234")
    add("--date-order", choices=["dmy", "mdy", "ymd"], help="the order in 01/02/2024")
    add("--missing", action="append", metavar="TEXT", help="also means no value; repeatable")
    add("--dates", action="append", metavar="COLUMNS", help="dates, even if written as numbers")
    add("--numbers", action="append", metavar="COLUMNS", help="numbers, even -9999 or 20240131")
    if categorical:
        add("--variants", choices=["keep", "merge"], help="categories such as Co and CO")
        add("--categorical", action="append", metavar="COLUMNS", help="read these as categories")


def reading_options(args: argparse.Namespace) -> "ReadOptions":
    """The parsed options, for `read_table` and `read_chunks`."""
    from rayscreen.runs.tables.table import ReadOptions

    return ReadOptions(
        sheet=args.sheet,
        header=args.header,
        skip=tuple(args.skip or ()),
        keep_rows=tuple(args.keep_rows or ()),
        delimiter=args.delimiter,
        encoding=args.encoding,
        decimal=args.decimal,
        date_order=args.date_order,
        dates=tuple(args.dates or ()),
        numbers=tuple(args.numbers or ()),
        variants=getattr(args, "variants", None),
        missing=tuple(args.missing or ()),
        categorical=tuple(getattr(args, "categorical", None) or ()),
    )


def _header(typed: str) -> int:
    if typed.lower() != "none" and not typed.isdecimal():
        raise argparse.ArgumentTypeError("give a row number, or none")
    return int(typed) if typed.isdecimal() else 0


def _delimiter(typed: str) -> str:
    delimiter = {"tab": "\t", "\\t": "\t", "space": " "}.get(typed.lower(), typed)
    if len(delimiter) != 1 or delimiter in '"\r\n':
        raise argparse.ArgumentTypeError("give one character, tab or space")
    return delimiter


def _encoding(typed: str) -> str:
    try:
        io.TextIOWrapper(io.BytesIO(), typed)
    except LookupError:
        raise argparse.ArgumentTypeError(f"{typed!r} is not a text encoding") from None
    return typed
