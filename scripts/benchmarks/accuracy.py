"""The default command's test scores beside CatBoost's, and beside the plain space's."""

import io
import json
import tempfile
from collections.abc import Iterator
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import gmean
from sklearn import datasets
from sklearn.cross_decomposition import PLSRegression
from sklearn.metrics import root_mean_squared_error
from sklearn.model_selection import GridSearchCV

import rayscreen
from benchmarks.common import FOLDS, MSE, Row, find
from rayscreen.cli.main import main

SEEDS = (0, 1, 2)
TUNED_ON = (
    *("bike_hour", "cpu_act", "deliveries", "california", "power_plant"),
    *("protein", "qsar_fish", "ames", "chicago"),
)
KEPT_ASIDE = ("airfoil", "concrete", "wine_white", "abalone", "kin8nm")
LARGE = ("bike_hour", "california", "protein", "deliveries")
TARGETS = {"ames": "Sale_Price", "deliveries": "time_to_delivery", "chicago": "ridership"}
CONTENTS = ("water", "fat", "protein")


def accuracy(folder: Path) -> Iterator[Row]:
    """Test RMSE beside CatBoost's, on at most 2,000 rows of 14 tables; draws accuracy.png."""
    groups: dict[str, list[Row]] = {"tuned on": [], "kept aside": []}
    for rows, names in zip(groups.values(), (TUNED_ON, KEPT_ASIDE), strict=True):
        for name in names:
            runs = [_compare(_table(folder, name, 2000, seed), seed, True) for seed in SEEDS]
            rows.append(_mean(name, runs))
            yield rows[-1]
    groups["all"] = [row for rows in groups.values() for row in rows]
    yield from (_mean(f"**{label}**", rows) for label, rows in groups.items())
    draw(groups["all"])


def draw(rows: list[Row]) -> None:
    from matplotlib.figure import Figure

    rows = sorted(rows, key=lambda row: row["default"])
    names = [row["table"] + "*" * (row["table"] in KEPT_ASIDE) for row in rows]
    figure = Figure((8, 2.8), layout="constrained")
    axes = figure.subplots()
    axes.bar(names, [100 * (row["default"] - 1) for row in rows], color="#2063c9")
    axes.axhline(0, color="black", linewidth=0.8)
    axes.set_title("Test RMSE beside CatBoost's: below zero is better (* kept aside)", size=10)
    axes.set_ylabel("difference, %")
    axes.set_xticks(range(len(names)), names, rotation=35, ha="right")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig("accuracy.png", dpi=110)


def accuracy_large(folder: Path) -> Iterator[Row]:
    """The same on four whole tables, with the least and greatest coverage of the 90% interval."""
    rows = []
    for name in (*LARGE, "ames"):
        runs = [_compare(_table(folder, name), seed, False) for seed in SEEDS]
        fifths = np.mean([run.pop("fifths") for run in runs], axis=0)
        rows.append(_mean(name, runs))
        yield rows[-1] | {"coverage by fifth, %": " ".join(f"{100 * f:.0f}" for f in fifths)}
    yield _mean("**the first four**", rows[: len(LARGE)])


def spectra(folder: Path) -> Iterator[Row]:
    """Test RMSE on meats beside PLS with a tuned number of components, over three seeds."""
    meats = pd.read_csv(find(folder, "meats")).copy()  # in one block
    for content in CONTENTS:
        table = meats.drop(columns=list(CONTENTS)).assign(target=meats[content])
        runs = []
        for seed in SEEDS:
            summary, test, _ = _tune(table, seed)
            pls = GridSearchCV(
                PLSRegression(), {"n_components": range(1, 31)}, scoring=MSE, cv=FOLDS
            )
            runs.append({"default": summary["test_score"], "PLS": _rmse(pls, table, test)})
        yield _mean(content, runs, "target")


def classes(folder: Path) -> Iterator[Row]:
    """Test accuracy of `--model svc` in both spaces, in percent, as the mean of three seeds."""
    tables = {
        name: getattr(datasets, f"load_{name}")(as_frame=True).frame
        for name in ("wine", "breast_cancer", "digits")
    }
    for name in ("wine_white", "deliveries"):
        table = _table(folder, name, 1500)
        thirds = pd.qcut(table["target"], 3, labels=False, duplicates="drop")
        tables[f"{name}, cut at its thirds"] = table.assign(target=thirds)
    for name, table in tables.items():
        row: Row = {"table": name}
        for space in ("default", "plain"):
            runs = (_tune(table, seed, "--model", "svc", "--space", space)[0] for seed in SEEDS)
            row[space] = 100 * np.mean([summary["test_score"] for summary in runs])
        yield row


def shuffled_target(folder: Path) -> Iterator[Row]:
    """R² with the target shuffled, on 500 rows, as the mean of three seeds."""
    for name in ("deliveries", "concrete"):
        table, row = _table(folder, name, 500), {"table": name}
        table["target"] = np.random.default_rng(0).permutation(table["target"])
        for space in ("default", "plain"):
            runs = [_tune(table, seed, "--metric", "r2", "--space", space)[0] for seed in SEEDS]
            for part, key in (("tuning", "cv_score"), ("test", "test_score")):
                row[f"{space}, {part}"] = np.mean([summary[key] for summary in runs])
        yield row


def _table(folder: Path, name: str, rows: int | None = None, seed: int = 0) -> pd.DataFrame:
    table = pd.read_csv(find(folder, name), keep_default_na=False)
    table["target"] = table.pop(TARGETS.get(name, "target"))
    if "date" in table:
        table["date"] = pd.to_datetime(table["date"])
    if rows is not None and rows < len(table):
        table = table.sample(rows, random_state=seed)
    return table.reset_index(drop=True)


def _tune(table: pd.DataFrame, seed: int, *options: str) -> tuple[dict[str, Any], Any, Any]:
    """The run's summary, the positions of the test rows, and predictions."""
    with tempfile.TemporaryDirectory() as scratch, redirect_stdout(io.StringIO()):
        data, out = Path(scratch, "data.csv"), Path(scratch, "run")
        table.to_csv(data, index=False)
        command = ["tune", str(data), "--out", str(out), "--seed", str(seed), "--engine", "local"]
        if status := main([*command, *options]):
            raise RuntimeError(f"the command ended with status {status}")
        summary = json.loads((out / "summary.json").read_text())
        predictions = pd.read_csv(out / "predictions.csv")
    # The file counts its rows from 1, and the first holds the names.
    return summary, predictions["row"][predictions["part"] == "test"].to_numpy() - 2, predictions


def _compare(table: pd.DataFrame, seed: int, with_plain: bool) -> Row:
    summary, test, predictions = _tune(table, seed)
    theirs, ours = _catboost(table, test), summary["test_score"]
    row = {"default": ours / theirs, "`--single`": (summary["single_test_score"] or ours) / theirs}
    if not with_plain:
        return row | {"fifths": _coverage(predictions)}
    plain = _tune(table, seed, "--space", "plain")[0]
    return row | {
        "plain": plain["test_score"] / theirs,
        "test ÷ tuning": ours / summary["cv_score"],
        "test ÷ tuning, plain": plain["test_score"] / plain["cv_score"],
    }


def _catboost(table: pd.DataFrame, test: Any) -> float:
    """With its defaults. It gets text as categories, and dates as the features that we derive."""
    from catboost import CatBoostRegressor

    if "date" in table:
        encoder = rayscreen.TableEncoder().fit(table[["date"]].drop(test))
        derived = encoder.transform(table[["date"]])
        table = table.drop(columns="date").join(pd.DataFrame(derived).add_prefix("date"))
    text = list(table.select_dtypes(exclude="number").columns)
    model = CatBoostRegressor(cat_features=text, silent=True, allow_writing_files=False)
    return _rmse(model, table, test)


def _rmse(model: Any, table: pd.DataFrame, test: Any) -> float:
    X, y = table.drop(columns="target"), table["target"]
    model.fit(X.drop(test), y.drop(test))
    return root_mean_squared_error(y[test], model.predict(X.loc[test]))


def _coverage(predictions: pd.DataFrame) -> Any:
    test = predictions[predictions["part"] == "test"]
    is_covered = test["actual"].between(test["lower"], test["upper"])
    return is_covered.groupby(pd.qcut(test["predicted"], 5, labels=False)).mean().to_numpy()


def _mean(name: str, rows: list[Row], heading: str = "table") -> Row:
    keys = [key for key in rows[0] if key != heading]
    return {heading: name} | {key: float(gmean([row[key] for row in rows])) for key in keys}
