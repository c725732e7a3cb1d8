"""Every feature through every interface, at two sizes, to find what is slow or scales badly."""

import io
from collections.abc import Callable, Iterator
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import is_classifier
from sklearn.datasets import dump_svmlight_file
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.preprocessing import minmax_scale, scale

import rayscreen
from benchmarks.common import Array, Row, load, timed
from rayscreen import read_table
from rayscreen.cli.main import main
from rayscreen.models.registry import MODELS
from rayscreen.runs.export.write import open_session
from rayscreen.search.samplers import SAMPLERS

DATA = "power_plant"
USUAL_ROWS, USUAL_TRIALS, FILE_ROWS = 400, 20, 10_000
FOLDS = 3
C_VALUES = [0.1, 0.3, 1.0, 3.0]
KERNELS: dict[str, Any] = {
    **{name: name for name in ("linear", "poly", "laplacian", "tanimoto", "precomputed")},
    "callable": rbf_kernel,
}

# What is timed, the interface, the size, and the work.
Item = tuple[str, str, str, Callable[[], Any]]


@dataclass(frozen=True)
class Bench:
    """The data at one size, and a folder for the files made from it."""

    X: Array
    y: Array
    factor: int
    scratch: Path

    def table(self, rows: int, classes: bool = False) -> pd.DataFrame:
        """The first rows, repeated if there are too few. The classes are the target's thirds."""
        frame = pd.DataFrame(np.resize(self.X, (rows, self.X.shape[1]))).add_prefix("x")
        y = np.resize(self.y, rows)
        return frame.assign(target=pd.qcut(y, 3, labels=False) if classes else y)

    def written(self, name: str, frame: pd.DataFrame) -> Path:
        frame.to_csv(self.scratch / f"{name}.csv", index=False)
        return self.scratch / f"{name}.csv"

    def tune(self, name: str, frame: pd.DataFrame, *options: object) -> Callable[[], None]:
        common = ("--engine", "local", "--cv", FOLDS, "--out", self.scratch / name)
        return partial(_command, "tune", self.written(name, frame), *common, *options)


def breadth(folder: Path) -> Iterator[Row]:
    """Every model, kernel, sampler and file operation, at a usual size and ten times that."""
    X, y = load(folder, DATA, 10 * USUAL_ROWS)
    with TemporaryDirectory() as usual, TemporaryDirectory() as large:
        benches = [Bench(scale(X), scale(y), n, Path(at)) for n, at in ((1, usual), (10, large))]
        _warm_up(benches[0])
        for items in (_models, _kernels, _samplers, _reading, _deployment):
            for small, big in zip(*map(items, benches), strict=True):
                (_, seconds), (_, longer) = timed(small[-1]), timed(big[-1])
                yield {
                    **dict(zip(("item", "interface", "usual size"), small[:3], strict=True)),
                    "usual, s": seconds,
                    "ten times, s": longer,
                    "growth": longer / seconds,
                }


def _warm_up(bench: Bench) -> None:
    """So that the first item is not charged for imports."""
    bench.tune("warm", bench.table(100), "--model", "svr,twsvr", "--trials", 12)()
    _command("export", bench.scratch / "warm", "--onnx", bench.scratch / "warm.onnx")


def _command(*arguments: object) -> None:
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()) as errors:
        status = main(list(map(str, arguments)))
    if status:
        raise RuntimeError(errors.getvalue())


def _models(bench: Bench) -> Iterator[Item]:
    for model in MODELS:
        yield from _training(bench, model, "rbf")


def _kernels(bench: Bench) -> Iterator[Item]:
    for kernel in KERNELS:
        yield from _training(bench, "svr", kernel)


def _training(bench: Bench, model: str, kernel: str) -> Iterator[Item]:
    """One fit, and a search over C, by each interface that takes this kernel."""
    estimator = MODELS[model](kernel=KERNELS.get(kernel, kernel))
    frame = bench.table(USUAL_ROWS * bench.factor, is_classifier(estimator))
    if kernel == "tanimoto":
        frame.iloc[:, :-1] = minmax_scale(frame.iloc[:, :-1])
    X, y = frame.iloc[:, :-1].to_numpy(), frame["target"].to_numpy()
    X = rbf_kernel(X) if kernel == "precomputed" else X
    item, size, name = f"{model}, {kernel}", f"{len(y):,} rows", f"{model}-{kernel}"
    search = rayscreen.SearchCV(estimator, {"C": C_VALUES}, cv=FOLDS, engine="local")
    yield item, "SearchCV", size, partial(search.fit, X, y)
    yield item, "estimator, fit", size, partial(estimator.fit, X, y)
    yield item, "estimator, predict", size, partial(estimator.predict, X)
    if kernel not in ("precomputed", "callable"):
        space = bench.scratch / f"{name}.yaml"
        space.write_text(f"model: {model}\nkernel: {kernel}\nC: {C_VALUES}\n")
        yield item, "command", size, bench.tune(name, frame, "--space", space)
        yield item, "loaded model", size, partial(rayscreen.load(bench.scratch / name).predict, X)


def _samplers(bench: Bench) -> Iterator[Item]:
    trials, frame = USUAL_TRIALS * bench.factor, bench.table(USUAL_ROWS)
    X, y = frame.iloc[:, :-1].to_numpy(), frame["target"].to_numpy()
    for sampler in SAMPLERS:
        item, size = f"{sampler} sampler", f"{trials} trials"
        search = rayscreen.SearchCV(
            rayscreen.SVR(), "svr", sampler, trials, FOLDS, engine="local", random_state=0
        )
        yield item, "SearchCV", size, partial(search.fit, X, y)
        options = ("--sampler", sampler, "--trials", trials)
        yield item, "command", size, bench.tune(sampler, frame, *options)
    yield "report", "command", size, partial(_command, "report", bench.scratch / sampler)


def _reading(bench: Bench) -> Iterator[Item]:
    frame = bench.table(FILE_ROWS * bench.factor).round(4)
    days = pd.Timestamp("2020-01-01") + pd.to_timedelta(frame.index % 1000, "D")
    mixed = frame.assign(day=days, site=days.month_name())
    writers: dict[str, Callable[[Path], Any]] = {
        "CSV": partial(frame.to_csv, index=False),
        "gzip": partial(frame.to_csv, index=False, compression="gzip"),
        "CSV with dates, text and decimal commas": partial(
            mixed.to_csv, index=False, sep=";", decimal=",", date_format="%d.%m.%Y"
        ),
        "Parquet": mixed.to_parquet,
        "ARFF": partial(_write_arff, frame),
        "LIBSVM": lambda path: dump_svmlight_file(frame.iloc[:, :-1], frame["target"], str(path)),
    }
    for name, write in writers.items():
        write(path := bench.scratch / name)
        yield f"read {name}", "read_table", f"{len(frame):,} rows", partial(read_table, path)
    sheet = mixed[: len(mixed) // 10]
    sheet.to_excel(path := bench.scratch / "book.xlsx", index=False)
    yield "read Excel", "read_table", f"{len(sheet):,} rows", partial(read_table, path)


def _write_arff(frame: pd.DataFrame, path: Path) -> None:
    attributes = "".join(f"@attribute {name} numeric\n" for name in frame.columns)
    path.write_text(f"@relation r\n{attributes}@data\n{frame.to_csv(index=False, header=False)}")


def _deployment(bench: Bench) -> Iterator[Item]:
    """Exports grow with the model. Predictions grow with the rows, from a model of usual size."""
    size = f"{USUAL_ROWS * bench.factor:,} training rows"
    yield "load", "loaded model", size, partial(rayscreen.load, bench.scratch / "svr-rbf")
    for name in MODELS:
        paths = (bench.scratch / f"{name}-rbf", "--onnx", bench.scratch / f"{name}.onnx")
        yield f"export {name}", "command", size, partial(_command, "export", *paths)
    run, frame = bench.scratch / "random", bench.table(FILE_ROWS * bench.factor)
    model, size = rayscreen.load(run), f"{len(frame):,} rows"
    yield "predict a frame", "loaded model", size, partial(model.predict, frame)
    yield "intervals", "loaded model", size, partial(model.predict_interval, frame)
    yield "far flag", "loaded model", size, partial(model.is_far, frame)
    files = (run, bench.written("new", frame), "--out", bench.scratch / "predictions.csv")
    yield "predict a file", "command", size, partial(_command, "predict", *files)
    _command("export", run, "--onnx", run / "model.onnx")
    inputs = {name: frame[[name]].to_numpy() for name in model.columns}
    session = open_session(run / "model.onnx")
    yield "predict", "onnxruntime", size, partial(session.run, None, inputs)
