"""Pickles written by rayscreen 0.1.0, with format1/make.py, open whole and predict as they did."""

import json
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone

FOLDER = Path(__file__).parent / "format1"
EXPECTED = json.loads((FOLDER / "expected.json").read_text())

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")


def opened(name):
    case = EXPECTED["cases"][name]
    rows = EXPECTED["inputs"][case["rows"]]
    is_table = isinstance(rows, dict)
    rows = pd.DataFrame(rows).astype({"sold": "datetime64[s]"}) if is_table else np.array(rows)
    return pickle.loads((FOLDER / f"{name}.pickle").read_bytes()), rows, case


@pytest.mark.parametrize("name", EXPECTED["cases"])
def test_predictions_are_the_same_also_after_pickling_again(name):
    fitted, rows, case = opened(name)
    for each in (fitted, pickle.loads(pickle.dumps(fitted))):
        assert each.predict(rows).tolist() == pytest.approx(case["predictions"], abs=1e-9)
        assert each.predict(rows[:1]).tolist() == pytest.approx(case["predictions"][:1], abs=1e-9)


@pytest.mark.parametrize("name", [name for name in EXPECTED["cases"] if "search" in name])
def test_a_search_keeps_its_results(name):
    search, rows, case = opened(name)
    assert search.best_params_ == case["best_params"]
    assert search.cv_results_["mean_test_score"].tolist() == case["scores"]
    assert len(search.to_study().trials) == case["trials"]
    assert search.score(rows, case["predictions"]) == pytest.approx(1)


@pytest.mark.parametrize("name", sorted({*EXPECTED["cases"]} - {"loaded_model", "search_yaml"}))
def test_an_estimator_can_be_shown_cloned_and_fitted_again(name):
    fitted, rows, case = opened(name)
    assert repr(clone(fitted)).startswith(type(fitted).__name__)
    assert len(fitted.fit(rows, case["predictions"]).predict(rows)) == len(rows)
