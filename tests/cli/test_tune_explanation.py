"""What a run stores to explain its model agrees with the table and with scikit-learn."""

import numpy as np
import pandas as pd
import pytest
from sklearn.inspection import partial_dependence

from tests.cli.commands import tune, wave


def test_curves_worst_rows_and_the_roles_of_a_row():
    frame = wave(100).assign(
        site=["north", "=south"] * 50,
        early=[1.0] * 30 + [0.0] * 70,
        day=pd.date_range("2024-01-01", periods=100),
        trust=[1.0, 3.0] * 50,
    )
    frame.loc[90, ["y", "c"]] = 500, np.nan
    run = tune(frame, "--target", "y", "--time", "day", "--weight", "trust", "--metric", "mae")
    summary, test = run.summary, run.predictions("test")
    assert list(pd.to_datetime(test.time)) == list(frame.day[test.index])
    assert list(test.weight) == pytest.approx(list(frame.trust[test.index] / 2))
    assert summary["constant_columns"] == ["early"]
    assert "early" not in [entry["column"] for entry in summary["importance"]]

    worst = summary["worst"][0]
    assert (worst["row"], worst["part"], worst["actual"]) == (92, "test", 500)
    assert worst["cells"]["a"] == pytest.approx(frame.a[90]) and worst["cells"]["c"] is None

    curves = {each["column"]: each for each in summary["responses"]}
    assert curves["site"]["values"] == ["=south", "north"] and "day" not in curves
    values = {"a": curves["a"]["values"]}
    expected = partial_dependence(run.model, frame, ["a"], custom_values=values)["average"][0]
    np.testing.assert_allclose(curves["a"]["curves"]["mean"], expected, rtol=1e-6)
    assert not (run.folder / "progress.json").exists()


def test_a_classifier_with_groups():
    frame = wave(90)
    frame = frame.assign(y=np.where(frame.a + frame.c / 4 > 0, "+", "-"))
    frame = frame.assign(batch=[f"=lot {n % 15}" for n in range(90)])
    frame.loc[frame.a.idxmax(), "y"] = "-"
    run = tune(frame, "--target", "y", "--model", "svc", "--group", "batch")
    test = run.predictions("test")
    assert list(test.group) == list("'" + frame.batch[test.index])
    assert frame.a.idxmax() + 2 in [each["row"] for each in run.summary["worst"]]
    assert all(each["actual"] != each["predicted"] for each in run.summary["worst"])
    leading = run.summary["responses"][0]
    assert leading["column"] == "a" and leading["curves"]["+"][0] < 0.2 < leading["curves"]["+"][-1]
