"""Single fits and predictions: their time beside the peers, their memory, and the first run."""

import os
import resource
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

import numpy as np
import sklearn.svm
from sklearn.model_selection import ShuffleSplit
from sklearn.preprocessing import scale

import rayscreen
from benchmarks.common import Array, Row, agreement, load, simulated, timed
from rayscreen import SVR, TWSVR
from rayscreen.compiled.tiles import DOUBLE, QUICK, SINGLE, Precision, Tiles, expand, place
from rayscreen.deploy.kernel import KERNELS, Kernel

TABLES = (
    ("power_plant", 2000),
    ("power_plant", 9000),
    ("cpu_act", 8000),
    ("bike_hour", 17000),
    ("california", 20000),
    ("protein", 45000),
    (100, 10000),
    (1000, 5000),
)
CHECK_ROWS = 500


def cold_fits(folder: Path) -> Iterator[Row]:
    """One RBF fit with γ = 1/d, beside scikit-learn-intelex."""
    ratios = []
    for source, size in TABLES:
        for C in (1, 10):
            models = {"rayscreen": SVR, "intelex": _intelex()}
            row = _fit_times(models, *_table(folder, source, size + CHECK_ROWS), C)
            ratios.append(row["intelex, s"] / row["rayscreen, s"])
            yield {"table": _name(source), **row, "× intelex": ratios[-1]}
    yield {"table": "geometric mean", "× intelex": geometric_mean(ratios)}


def scaling(folder: Path) -> Iterator[Row]:
    """One fit with C = 10 on more and more rows of protein; also writes scaling.png."""
    from matplotlib.figure import Figure

    models = {"rayscreen": SVR, "intelex": _intelex(), "scikit-learn": sklearn.svm.SVR}
    rows = []
    for size in (1000, 2000, 4000, 8000, 16000, 32000):
        rows.append(_fit_times(models, *_table(folder, "protein", size + CHECK_ROWS), 10))
        yield rows[-1]
    figure, sizes = Figure(figsize=(6.4, 3.6), layout="constrained"), [row["rows"] for row in rows]
    axes = figure.subplots()
    for name in reversed(models):
        axes.loglog(sizes, [row[f"{name}, s"] for row in rows], "o-", label=name)
    axes.set(xlabel="rows", ylabel="seconds", title="One RBF fit: protein, 9 features, C = 10")
    axes.set_xticks(sizes, [f"{size:,}" for size in sizes])
    axes.set_xticks([], minor=True)
    axes.yaxis.set_major_formatter("{x:g}")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig("scaling.png", dpi=110)


def prediction(folder: Path) -> Iterator[Row]:
    """Predicting 8,000 rows, and one row, beside scikit-learn-intelex."""
    for source, size in (("power_plant", 1500), ("cpu_act", 3000), ("protein", 8000), (100, 3000)):
        X, y = _table(folder, source, 8000)
        ours, peer = (model(gamma="auto").fit(X[:size], y[:size]) for model in (SVR, _intelex()))
        batch, theirs = (_typical(partial(model.predict, X), 41) for model in (ours, peer))
        with tempfile.TemporaryDirectory() as scratch:
            rayscreen.save(ours, Path(scratch, "model.rayscreen"))
            loaded = rayscreen.load(Path(scratch, "model.rayscreen"))
            start = _python("import rayscreen; rayscreen.load('model.rayscreen')", scratch)
        yield {
            "table": _name(source),
            "features": X.shape[1],
            "vectors": len(ours.support_),
            "batch, ms": 1e3 * batch,
            "intelex, ms": 1e3 * theirs,
            "× intelex": theirs / batch,
            "one row, loaded, µs": 1e6 * _typical(partial(loaded.predict, X[:1]), 2000),
            "one row, estimator, µs": 1e6 * _typical(partial(ours.predict, X[:1]), 2000),
            "start Python and load, s": start,
        }


def kernel_entries(_: Path) -> Iterator[Row]:
    """The CPU time of a kernel entry with γ = 1/d, in a fit's precisions and in predicting."""
    names = [name for name, kind in KERNELS.items() if kind.compiled]
    tasks: dict[str, Callable[..., Any]] = {
        "fit, float32, quick": partial(_product, QUICK),
        "fit, float32": partial(_product, SINGLE),
        "fit, float64": partial(_product, DOUBLE),
        "predict": lambda kernel, X, y: expand(kernel, X, y[:, None], X),
    }
    for features in (4, 8, 16, 40, 100):
        X, y = simulated(2000, features)
        for task, work in tasks.items():
            runs = [partial(work, Kernel(name, 1 / features), scale(X), y) for name in names]
            # In turns, so that a slow moment of the machine falls on all alike.
            turns = [
                [timeit.timeit(run, timer=time.process_time, number=1) for run in runs]
                for _ in range(7)
            ]
            best = dict(zip(names, np.min(turns, axis=0), strict=True))
            rbf = best.pop("rbf")
            ratios = {f"{name} / rbf": seconds / rbf for name, seconds in best.items()}
            yield {"features": features, "task": task, "rbf, ns": 1e9 * rbf / len(X) ** 2, **ratios}


def memory(_: Path) -> Iterator[Row]:
    """The peak memory of a fresh process that makes one fit on simulated rows."""
    for family, size, features in (
        (SVR, 50_000, 10),
        (SVR, 50_000, 100),
        (SVR, 200_000, 10),
        (TWSVR, 45_000, 10),
    ):
        with ProcessPoolExecutor(1, get_context("forkserver")) as process:
            yield process.submit(_measured_fit, family, size, features).result()


def search_memory(_: Path) -> Iterator[Row]:
    """What one worker adds to its process in a search, beside the budget that it asks Ray for."""
    for size, features in ((24_000, 10), (18_000, 40)):
        with ProcessPoolExecutor(1, get_context("forkserver")) as process:
            yield process.submit(_measured_search, size, features).result()


def first_run(_: Path) -> Iterator[Row]:
    """A fresh process that imports the solver and compiles it, or loads it from the cache."""
    code = "from rayscreen.models.warmup import compile_solver; compile_solver()"
    with tempfile.TemporaryDirectory() as cache:
        for run in ("first", "second"):
            yield {"run": run, "seconds": _python(code, cache, NUMBA_CACHE_DIR=cache)}


def _intelex() -> Any:
    from sklearnex.svm import SVR

    SVR().fit(*simulated(200, 3))  # loads its libraries
    return SVR


def _name(source: str | int) -> str:
    return source if isinstance(source, str) else "simulated"


def _table(folder: Path, source: str | int, size: int) -> tuple[Array, Array]:
    """A standardised, shuffled table: a named one, or simulated with that many features."""
    X, y = load(folder, source, size) if isinstance(source, str) else simulated(size, source)
    order = np.random.default_rng(0).permutation(len(y))
    return scale(X)[order], scale(y)[order]


def _fit_times(models: dict[str, Any], X: Array, y: Array, C: float) -> Row:
    row: Row = {"rows": len(X) - CHECK_ROWS, "features": X.shape[1], "C": C}
    errors = []
    for name, family in models.items():
        fit = partial(family(C=C, gamma="auto").fit, X[CHECK_ROWS:], y[CHECK_ROWS:])
        model, row[f"{name}, s"] = timed(fit)
        errors.append(np.mean((model.predict(X[:CHECK_ROWS]) - y[:CHECK_ROWS]) ** 2))
    agreement(f"{len(X):,} rows", errors[0], errors[1:])
    return row


def _product(precision: Precision, kernel: Kernel, X: Array, weights: Array) -> None:
    points = place(kernel, X, None, precision.dtype)
    Tiles(kernel, points, precision, 1).accumulate(points, weights[:, None], np.zeros((1, len(X))))


def _measured_search(size: int, features: int) -> Row:
    X, y = simulated(size, features)
    rayscreen.SearchCV(SVR(), {"C": [1.0]}).fit(X[:100], y[:100])
    space = {"C": [1.0, 200.0], "gamma": [1 / features, 4 / features]}
    split = ShuffleSplit(1, test_size=0.2, random_state=0)
    search, before = rayscreen.SearchCV(SVR(), space, cv=split, n_jobs=1, refit=False), _peak()
    _, seconds = timed(partial(search.fit, X, y))
    return {
        "rows": size,
        "features": features,
        "seconds": seconds,
        "added, GiB": _peak() - before,
        "budget, GiB": SVR().memory_needed(size * 4 // 5, features) / 2**30,
    }


def _typical(work: Callable[[], Any], repeats: int) -> float:
    return median(timeit.repeat(work, repeat=repeats, number=1))


def _python(code: str, folder: str, **variables: str) -> float:
    command, environment = [sys.executable, "-c", code], {**os.environ, **variables}
    run = partial(subprocess.run, cwd=folder, env=environment, check=True, capture_output=True)
    return timed(partial(run, command))[1]


def _measured_fit(family: Any, size: int, features: int) -> Row:
    model, seconds = timed(partial(family().fit, *simulated(size, features)))
    if not model.converged_:
        raise RuntimeError(f"{family.__name__} did not converge on {size:,} rows")
    return {
        "model": family.__name__,
        "rows": size,
        "features": features,
        "seconds": seconds,
        "peak, GiB": _peak(),
    }


def _peak() -> float:
    """The most GiB that this process has held."""
    unit = 2**30 if sys.platform == "darwin" else 2**20  # bytes there, kB elsewhere
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / unit
