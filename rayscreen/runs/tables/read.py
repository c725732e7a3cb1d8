"""Read a file of any format: whole for a search, or block by block for predictions."""

import gzip
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import IO, Any, cast

import numpy as np
import pandas as pd
import pyarrow as pa
from python_calamine import CalamineError

from rayscreen.deploy.cells import fold, listing
from rayscreen.deploy.conventions import Conventions
from rayscreen.deploy.encoding import match_columns
from rayscreen.errors import RayscreenError
from rayscreen.runs.tables.binary import open_parquet, open_workbook
from rayscreen.runs.tables.summaries import without_last_summary, without_summaries
from rayscreen.runs.tables.table import (
    ReadOptions,
    RowBlock,
    RowSet,
    Samples,
    Source,
    Table,
    check_size,
    distinct_names,
    find_columns,
)
from rayscreen.runs.tables.text import decode, open_text
from rayscreen.runs.tables.typist import TrainedTypist, Typist

WORKBOOK_STARTS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
DEFAULTS = ReadOptions()


@dataclass(frozen=True)
class Request:
    """The columns that a model needs, and those that the user wants copied."""

    kinds: Mapping[str, str]
    conventions: Conventions = field(default_factory=Conventions)
    layout: Mapping[str, Any] = field(default_factory=dict)  # of the training file
    keep: Sequence[str] = ()
    categories: Mapping[str, Sequence[str]] = field(default_factory=dict)  # by column
    truths: Mapping[str, str] = field(default_factory=dict)  # kinds of targets, which may be absent


@dataclass(frozen=True)
class Chunk:
    """Consecutive rows: the model's columns typed, and the copied ones as they were."""

    frame: pd.DataFrame
    kept: Mapping[str, list]
    truths: pd.DataFrame = field(default_factory=pd.DataFrame)  # those that the file has
    faults: Mapping[str, str] = field(default_factory=dict)  # of the truths, so far


def read_table(path: str | Path, options: ReadOptions = DEFAULTS) -> Table:
    """Read and type a whole file."""
    with _opened(Path(path), options, None) as source:
        whole = without_summaries(_gather(source), _samples(options, None), source.notes)
        rows, columns = whole.rows, list(whole.columns)
        weights = pd.Series(columns.pop().cast(pa.float64()), rows) if source.weighted else None
        names = distinct_names(source.names)
        unnamed = {name for name, given in zip(names, source.names, strict=True) if not given}
        cells = {
            name: column
            for name, column in zip(names, columns, strict=True)
            if name not in unnamed or not _is_blank(column)
        }
        options = _by_name(options, list(cells))
    kinds = dict.fromkeys(source.categorical, "text") | _given_kinds(options)
    typist = Typist(options, source.delimiter, kinds, source.categorical)
    frame = typist.frame(cells, rows)
    notes = [*source.notes, *typist.describe()]
    frame = without_last_summary(frame, RowSet(options.keep_rows), notes)
    form = source.form if any(source.names) else f"{source.form}, no header"
    description = f"{Path(path).name}: {len(frame):,} rows, {frame.shape[1]:,} columns ({form})"
    return Table(
        frame,
        description,
        tuple(notes),
        typist.faults,
        typist.conventions,
        frozenset(unnamed),
        options.encoding,
        source.target,
        None if weights is None else weights[frame.index],
    )


def read_chunks(
    path: str | Path,
    request: Request,
    options: ReadOptions = DEFAULTS,
    announce: Callable[[str], None] = print,
) -> Iterator[Chunk]:
    """Read the requested columns of a file of any length, in bounded memory."""
    options = replace(options, missing=(*options.missing, *request.conventions.missing))
    with _opened(Path(path), options, request) as source:
        samples = _samples(options, request)
        blocks = (without_summaries(block, samples, source.notes) for block in source.blocks)
        blocks = (block for block in blocks if len(block.rows))
        first = next(blocks, None)
        if first is None:
            raise RayscreenError("no data below the column names")
        names = distinct_names(source.names) if any(source.names) else _by_position(first, request)
        if not any(source.names) and options.header is None:
            _check_no_names(first, names)
        at = dict(zip(request.kinds, match_columns(list(request.kinds), names), strict=True))
        kept = {name: names.index(name) for name in find_columns(names, request.keep)}
        typist = _typist_for(request, _by_name(options, names), source, names, at)
        truths = _present(request.truths, names)
        # A typist of their own, so that they never change how the features are read.
        known = replace(request, kinds=request.truths)
        scorer = _typist_for(
            known, replace(options, categorical=(), dates=(), numbers=()), source, names, {}
        )
        for block in chain([first], blocks):
            frame = typist.frame({name: block.columns[j] for name, j in at.items()}, block.rows)
            for fault in typist.faults.values():
                raise RayscreenError(fault)
            copied = {name: block.columns[j].to_pylist() for name, j in kept.items()}
            cells = {name: block.columns[j] for name, j in truths.items()}
            yield Chunk(frame, copied, scorer.frame(cells, block.rows), scorer.faults)
        if not any(source.names):
            announce(f"The file has no header; its columns were taken as {listing(names)}.")
        for note in [*source.notes, *typist.describe()]:
            announce(note)


def _present(wanted: Iterable[str], names: list[str]) -> dict[str, int]:
    """The position of each wanted column that is there."""
    found = {}
    for name in wanted:
        with suppress(RayscreenError):
            (found[name],) = match_columns([name], names)
    return found


@contextmanager
def _opened(path: Path, options: ReadOptions, request: Request | None) -> Iterator[Source]:
    """Open a file by its content, whatever its name, and name it in every error."""
    wanted = list(request.kinds) if request else None
    usual_encoding = request.layout.get("encoding") if request else None
    skip, samples = RowSet(options.skip), _samples(options, request)
    try:
        if options.header and options.header in skip:
            raise RayscreenError(f"--skip leaves out row {options.header}, which --header names")
        if not path.is_file():
            raise RayscreenError("not a regular file" if path.exists() else "no such file")
        with path.open("rb") as file, ExitStack() as stack:
            is_gzip = file.peek(2).startswith(b"\x1f\x8b")
            binary = cast(IO[bytes], gzip.GzipFile(fileobj=file) if is_gzip else file)
            start = binary.read(4)
            binary.seek(0)
            if start in WORKBOOK_STARTS:
                source = open_workbook(binary, options, wanted, samples)
            elif start == b"PAR1":
                source = open_parquet(binary, skip, whole=wanted is None)
            else:
                text = stack.enter_context(decode(binary, options.encoding, usual_encoding))
                source = open_text(text, options, wanted, samples)
            if skip:
                source.notes.insert(0, f"Skipped on request: row {skip}.")
            yield replace(source, form=f"{source.form}, gzip") if is_gzip else source
    except RayscreenError as error:
        raise RayscreenError(f"{path}: {error}") from None
    except UnicodeError as error:
        raise RayscreenError(f"{path}: {error}; give the file's --encoding") from None
    except CalamineError as error:
        raise RayscreenError(f"{path}: not a readable workbook ({error}); unpack a zip") from None
    except (EOFError, zlib.error, gzip.BadGzipFile, pa.ArrowException) as error:
        raise RayscreenError(f"{path}: the file is damaged or cut short ({error})") from None


def _samples(options: ReadOptions, request: Request | None) -> Samples:
    labels = [*options.missing, *chain(*request.categories.values() if request else ())]
    return Samples(RowSet(options.keep_rows), frozenset(map(fold, labels)))


def _gather(source: Source) -> RowBlock:
    blocks, n_rows = [], 0
    for block in source.blocks:
        n_rows += len(block.rows)
        check_size(n_rows, len(source.names))
        blocks.append(block)
    if not blocks:
        raise RayscreenError("no data below the column names")
    pieces = zip(*(block.columns for block in blocks), strict=True)
    rows = np.concatenate([block.rows for block in blocks])
    return RowBlock(rows, list(map(pa.concat_arrays, pieces)))


def _by_position(block: RowBlock, request: Request) -> list[str]:
    """Name the columns of a file without a header after those of the training file."""
    columns = list(request.layout.get("columns", request.kinds))
    targets = request.layout.get("targets", [])
    choices = [
        columns,
        [name for name in columns if name not in targets],
        [name for name in columns if name in request.kinds],
    ]
    for names in choices:
        surplus = block.columns[len(names) :]
        if len(block.columns) >= len(names) and all(map(_is_blank, surplus)):
            return names
    raise RayscreenError(
        f"found no header, and {len(block.columns)} columns where the model needs "
        f"{len(choices[-1])} ({listing(choices[-1])}); add a row of column names"
    )


def _check_no_names(block: RowBlock, names: list[str]) -> None:
    """A header of other wavelengths than the model's must not be predicted as a sample."""
    for name, column in zip(names, block.columns, strict=False):
        if fold(str(column[0])) == fold(name) and any(map(str.isalpha, name)):
            raise RayscreenError(
                f"row {block.rows[0]} holds the name {name!r} but not the model's other columns; "
                "correct the names, or give --header none if the row is data"
            )


def _is_blank(column: pa.Array) -> bool:
    distinct = column.unique()
    return len(distinct) < 5 and not any(fold(str(cell)) for cell in distinct.to_pylist())


def _by_name(options: ReadOptions, names: list[str]) -> ReadOptions:
    """The options, with the columns that they mean under the file's own names."""
    categorical, dates, numbers = (
        tuple(find_columns(names, typed))
        for typed in (options.categorical, options.dates, options.numbers)
    )
    return replace(options, categorical=categorical, dates=dates, numbers=numbers)


def _given_kinds(options: ReadOptions) -> dict[str, str]:
    kinds: dict[str, str] = {}
    given = {"text": options.categorical, "date": options.dates, "number": options.numbers}
    for kind, names in given.items():
        for name in names:
            if kinds.setdefault(name, kind) != kind:
                raise RayscreenError(f"{name!r} is in two of --categorical, --dates and --numbers")
    return kinds


def _typist_for(
    request: Request, options: ReadOptions, source: Source, names: list[str], at: dict[str, int]
) -> TrainedTypist:
    given = _given_kinds(options)
    kinds = {name: given[names[j]] for name, j in at.items() if names[j] in given}
    for name, kind in kinds.items():
        if kind != request.kinds[name]:
            raise RayscreenError(f"{name!r} is a {request.kinds[name]} column in this model")
    dates, numbers = (tuple(n for n in kinds if kinds[n] == kind) for kind in ("date", "number"))
    return TrainedTypist(
        replace(options, dates=dates, numbers=numbers),
        source.delimiter,
        request.kinds,
        trained=request.conventions,
        categories=request.categories,
        ranges=request.layout.get("ranges", {}),
    )
