"""A model's predictions for the rows of a file, written as CSV."""

import csv
import io
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

from rayscreen.deploy.cells import listing
from rayscreen.deploy.columns import UNSEEN, TextColumn
from rayscreen.deploy.modelfile import FILE_NAME, load
from rayscreen.deploy.predictor import Predictor
from rayscreen.errors import RayscreenError
from rayscreen.runs.tables.read import Chunk, Request, read_chunks
from rayscreen.runs.tables.table import ReadOptions
from rayscreen.system.files import replacing, safe_cell


@dataclass(frozen=True)
class PredictJob:
    model: Path
    data: Path
    out: Path
    coverage: float | None = None  # adds the columns `lower` and `upper`
    flag_far: bool = False  # adds the column `far`
    keep: tuple[str, ...] = ()  # columns of the data to copy
    reading: ReadOptions = field(default_factory=ReadOptions)


def predict_file(job: PredictJob, announce: Callable[[str], None] = print) -> int:
    """Write one row for each data row, in order, and return how many there were."""
    predictor = load(job.model)
    half_width = None if job.coverage is None else predictor.half_width(job.coverage)
    request = _request(predictor, job.keep)
    lacks_a_column = job.flag_far and _has_empty_column(job, request)
    n_rows, unseen, blanks = 0, Counter[str](), Counter[str]()
    with _output(job) as file:
        for chunk in read_chunks(job.data, request, job.reading, announce):
            results = _results(predictor, chunk, half_width, job.flag_far)
            if lacks_a_column:
                results["far"] = [True] * len(chunk.frame)
            text = io.StringIO()
            writer = csv.writer(text)
            if n_rows == 0:
                writer.writerow(map(safe_cell, results))
            writer.writerows(zip(*results.values(), strict=True))
            file.write(text.getvalue().encode())
            n_rows += len(chunk.frame)
            unseen += _count_unseen(predictor, chunk)
            blanks += Counter(chunk.frame.isna().sum().to_dict())
    imputed = {name: count for name, count in blanks.items() if predictor.kinds[name] != "text"}
    if imputed:
        announce(f"Missing values, filled in with the training median: {_counts(imputed)}.")
    if empty := [repr(name) for name, count in blanks.items() if count == n_rows]:
        announce(f"No row has a value for {listing(empty)}, so --far marks every row.")
    if unseen:
        announce(
            f"Rows with a category that training never saw, which --far marks: {_counts(unseen)}."
        )
    return n_rows


def _request(predictor: Predictor, keep: tuple[str, ...]) -> Request:
    encoding = predictor.encoding
    categories = {c.name: c.categories for c in encoding.columns if isinstance(c, TextColumn)}
    layout = predictor.metadata.get("layout", {})
    return Request(predictor.kinds, encoding.conventions, layout, keep, categories)


def _has_empty_column(job: PredictJob, request: Request) -> bool:
    """Looks ahead until every column has shown a value, nearly always in the first block."""
    empty = set(request.kinds)
    for chunk in read_chunks(job.data, request, job.reading, lambda note: None):
        empty &= set(chunk.frame.columns[chunk.frame.isna().all()])
        if not empty:
            return False
    return True


def _counts(counts: Mapping[str, int]) -> str:
    return listing(f"{name!r} ({count:,})" for name, count in counts.items())


def _count_unseen(predictor: Predictor, chunk: Chunk) -> Counter[str]:
    text = [column for column in predictor.encoding.columns if column.kind == "text"]
    return Counter({c.name: int((c.read(chunk.frame[c.name]) == UNSEEN).sum()) for c in text})


def _output(job: PredictJob) -> AbstractContextManager[BinaryIO]:
    if job.out.exists():
        for role, path in (
            ("data", job.data),
            ("model", job.model),
            ("model", job.model / FILE_NAME),
        ):
            if path.exists() and job.out.samefile(path):
                raise RayscreenError(f"--out {job.out} is the {role} file; choose another name")
    if job.out.suffix.lower() in (".xlsx", ".xls", ".ods", ".parquet", ".gz", ".rayscreen"):
        raise RayscreenError(f"predictions are written as CSV, so --out cannot be {job.out.name}")
    job.out.parent.mkdir(parents=True, exist_ok=True)
    return replacing(job.out)


def _results(
    predictor: Predictor, chunk: Chunk, half_width: float | None, flag_far: bool
) -> dict[str, list]:
    predictions = predictor.predict(chunk.frame)
    results = {"prediction": predictions.tolist()}
    if predictor.classes is not None:
        results["prediction"] = list(map(safe_cell, results["prediction"]))
    if half_width is not None:
        results["lower"] = (predictions - half_width).tolist()
        results["upper"] = (predictions + half_width).tolist()
    if flag_far:
        results["far"] = predictor.is_far(chunk.frame).tolist()
    kept = {
        f"{name}_input" if name in results else name: list(map(safe_cell, cells))
        for name, cells in chunk.kept.items()
    }
    return kept | results
