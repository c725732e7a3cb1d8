"""The predictions of a model, or of a run's model for each target, for a file's rows, as CSV."""

import csv
import io
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import reduce
from operator import or_
from pathlib import Path
from typing import BinaryIO

import numpy as np
import pandas as pd

from rayscreen.deploy.cells import as_text, listing
from rayscreen.deploy.columns import UNSEEN, TextColumn
from rayscreen.deploy.modelfile import load, model_files
from rayscreen.deploy.predictor import Predictor
from rayscreen.errors import RayscreenError
from rayscreen.runs.tables.read import Chunk, Request, read_chunks
from rayscreen.runs.tables.table import ReadOptions
from rayscreen.system.files import replacing, safe_cell

Results = dict[str, np.ndarray]  # one model's columns for a chunk


@dataclass(frozen=True)
class PredictJob:
    model: Path
    data: Path
    out: Path
    coverage: float | None = None  # adds the columns `lower` and `upper`
    flag_far: bool = False  # adds the column `far`
    keep: tuple[str, ...] = ()  # columns of the data to copy
    reading: ReadOptions = field(default_factory=ReadOptions)


@dataclass
class _Tally:
    """Sums over the rows that hold a true value, from which the scores follow."""

    predictor: Predictor
    sums: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    origin: float | None = None  # near the true values, so that their squares do not cancel

    def add(self, truths: pd.Series, results: Results) -> None:
        known = truths.notna().to_numpy()
        if not known.any():
            return
        truths, predicted = truths[known], results["prediction"][known]
        terms = {"rows": known}
        if (classes := self.predictor.classes) is not None:
            labels = TextColumn("", tuple(map(as_text, classes)), exact=True)
            found = labels.read(truths)
            found[found == UNSEEN] = replace(labels, exact=False).read(truths[found == UNSEEN])
            terms["right"] = found == labels.read(pd.Series(predicted))
        else:
            actual = truths.to_numpy(np.float64)
            self.origin = actual[0] if self.origin is None else self.origin
            terms |= {"error": abs(actual - predicted), "error²": (actual - predicted) ** 2}
            terms |= {"value": actual - self.origin, "value²": (actual - self.origin) ** 2}
            if "lower" in results:
                lower, upper = results["lower"][known], results["upper"][known]
                terms["inside"] = (lower <= actual) & (actual <= upper)
        for name, values in terms.items():
            self.sums[name] += float(values.sum())

    def __str__(self) -> str:
        rows = self.sums["rows"]
        mean = {name: total / rows for name, total in self.sums.items()}
        if "right" in mean:
            scores = f"accuracy {mean['right']:.4g}"
        else:
            scores = f"RMSE {_figure(mean['error²'] ** 0.5)}, MAE {_figure(mean['error'])}"
            if (variance := mean["value²"] - mean["value"] ** 2) > 0:
                scores += f", R² {1 - mean['error²'] / variance:.4g}"
        if "inside" in mean:
            scores += f"; {mean['inside']:.1%} lie in their intervals"
        values = f"{rows:,.0f} true value{'s' * (rows != 1)}"
        return f"Against the file's {values} of {self.predictor.target!r}: {scores}."


def _figure(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= value < 1e15 else f"{value:.4g}"


def predict_file(job: PredictJob, announce: Callable[[str], None] = print) -> int:
    """Write one row for each data row, in order, and return how many there were."""
    paths = model_files(job.model)
    predictors = list(map(load, paths))
    if job.coverage is not None:
        for predictor in predictors:
            predictor.half_width(job.coverage)  # refuses what it must before the data is read
    request = _request(predictors, job.keep)
    empty = _empty_columns(job, request) if job.flag_far else set()
    tallies = [_Tally(predictor) for predictor in predictors]
    n_rows, unseen, blanks = 0, Counter[str](), Counter[str]()
    with _output(job, paths) as file:
        for chunk in read_chunks(job.data, request, job.reading, announce):
            found = [_results(predictor, chunk, job, empty) for predictor in predictors]
            for tally, own in zip(tallies, found, strict=True):
                if (
                    target := tally.predictor.target
                ) in chunk.truths and target not in chunk.faults:
                    tally.add(chunk.truths[target], own)
            results = _columns(predictors, found, chunk)
            text = io.StringIO()
            writer = csv.writer(text)
            if n_rows == 0:
                writer.writerow(map(safe_cell, results))
            writer.writerows(zip(*results.values(), strict=True))
            file.write(text.getvalue().encode())
            n_rows += len(chunk.frame)
            unseen += reduce(or_, (_count_unseen(predictor, chunk) for predictor in predictors))
            blanks += Counter(chunk.frame.isna().sum().to_dict())
    if imputed := {name: count for name, count in blanks.items() if request.kinds[name] != "text"}:
        fill = "the training median" if request.layout else "the model's value for them"
        announce(f"Missing values, filled in with {fill}: {_counts(imputed)}.")
    if lacking := [repr(name) for name, count in blanks.items() if count == n_rows]:
        announce(f"No row has a value for {listing(lacking)}, so --far marks every row.")
    if unseen:
        announce(
            f"Rows with a category that training never saw, which --far marks: {_counts(unseen)}."
        )
    for tally in tallies:
        if fault := chunk.faults.get(tally.predictor.target):
            announce(f"No score, as the true values cannot be read: {fault.partition(';')[0]}.")
        elif tally.sums:
            announce(str(tally))
    return n_rows


def _request(predictors: list[Predictor], keep: tuple[str, ...]) -> Request:
    """The models of one run share a training file, but may have kept different columns of it."""
    kinds: dict[str, str] = {}
    truths: dict[str, str] = {}
    ranges: dict[str, list[float]] = {}
    categories = defaultdict[str, tuple[str, ...]](tuple)
    for predictor in predictors:
        kinds |= predictor.kinds
        layout = predictor.metadata.get("layout", {})
        for name, (low, high) in layout.get("ranges", {}).items():
            ends = [low, high, *ranges.get(name, ())]
            ranges[name] = [min(ends), max(ends)]
        for column in predictor.encoding.columns:
            if isinstance(column, TextColumn):
                categories[column.name] += column.categories
        if predictor.target and predictor.target not in predictor.columns:
            truths[predictor.target] = "number" if predictor.classes is None else "text"
    layout = layout and layout | {"ranges": ranges}
    return Request(kinds, predictors[0].encoding.conventions, layout, keep, categories, truths)


def _empty_columns(job: PredictJob, request: Request) -> set[str]:
    """Looks ahead until every column has shown a value, nearly always in the first block."""
    empty = set(request.kinds)
    for chunk in read_chunks(job.data, request, job.reading, lambda note: None):
        empty &= set(chunk.frame.columns[chunk.frame.isna().all()])
        if not empty:
            break
    return empty


def _counts(counts: Mapping[str, int]) -> str:
    return listing(f"{name!r} ({count:,})" for name, count in counts.items())


def _count_unseen(predictor: Predictor, chunk: Chunk) -> Counter[str]:
    text = [column for column in predictor.encoding.columns if column.kind == "text"]
    return Counter({c.name: int((c.read(chunk.frame[c.name]) == UNSEEN).sum()) for c in text})


def _output(job: PredictJob, models: list[Path]) -> AbstractContextManager[BinaryIO]:
    if job.out.exists():
        for role, path in [("data", job.data), *(("model", path) for path in models)]:
            if path.exists() and job.out.samefile(path):
                raise RayscreenError(f"--out {job.out} is the {role} file; choose another name")
    if job.out.suffix.lower() in (".xlsx", ".xls", ".ods", ".parquet", ".gz", ".rayscreen"):
        raise RayscreenError(f"predictions are written as CSV, so --out cannot be {job.out.name}")
    job.out.parent.mkdir(parents=True, exist_ok=True)
    return replacing(job.out)


def _results(predictor: Predictor, chunk: Chunk, job: PredictJob, empty: set[str]) -> Results:
    rows = chunk.frame[list(predictor.columns)]
    results = {"prediction": predictor.predict(rows)}
    if job.coverage is not None:
        results["lower"], results["upper"] = predictor.bounds(results["prediction"], job.coverage)
    if job.flag_far:
        results["far"] = predictor.is_far(rows) | bool(empty.intersection(predictor.columns))
    return results


def _columns(predictors: list[Predictor], found: list[Results], chunk: Chunk) -> dict[str, list]:
    """The file's columns. With several targets, each name ends in that of its target."""
    columns = {}
    for predictor, results in zip(predictors, found, strict=True):
        ending = f"_{predictor.target}" if len(predictors) > 1 else ""
        for name, values in results.items():
            cells = values.tolist()
            columns[name + ending] = (
                cells if predictor.classes is None else list(map(safe_cell, cells))
            )
    kept = {
        f"{name}_input" if name in columns else name: list(map(safe_cell, cells))
        for name, cells in chunk.kept.items()
    }
    return kept | columns
