import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from rayscreen.errors import RayscreenError
from rayscreen.runs import encoder
from rayscreen.runs.encoder import TableEncoder
from tests.deploy.samples import shop_table


def features(train, test=None, **options):
    fitted = TableEncoder(**options).fit(pd.DataFrame(train))
    rows = fitted.transform(pd.DataFrame(train if test is None else test))
    return pd.DataFrame(rows, columns=fitted.get_feature_names_out())


@pytest.mark.parametrize("wrap", [np.asarray, pd.DataFrame])
@pytest.mark.parametrize("n_rows", [1, 2, 50])
def test_a_clean_numeric_table_is_standardised_as_by_scikit_learn(wrap, n_rows, monkeypatch):
    monkeypatch.setattr(encoder, "BLOCK_CELLS", 100)
    rows = np.random.default_rng(0).normal(3, 1, (60, 5)) * [1, 1e-100, 1e100, 0, 7] + 0.1
    encoded = TableEncoder().fit(wrap(rows[:n_rows])).transform(wrap(rows))
    assert_allclose(encoded, StandardScaler().fit(rows[:n_rows]).transform(rows), atol=1e-13)
    assert encoded.flags.c_contiguous


def test_blanks_get_the_training_median():
    train = pd.DataFrame({"a": [1, np.nan, 2, 90], "b": [np.nan, 5, -4, 6]})
    test = pd.DataFrame({"a": [np.nan, 1000], "b": [7, np.nan]})
    oracle = make_pipeline(SimpleImputer(strategy="median"), StandardScaler()).fit(train)
    assert_allclose(features(train, test), oracle.transform(test))


def test_a_column_that_was_empty_in_training_has_no_effect():
    train = {"a": [np.nan, np.nan], "b": [1, 2]}
    assert features(train, {"a": [1e6], "b": [2]}).to_numpy().tolist() == [[0, 1]]


def test_text_is_one_hot_with_nothing_set_for_an_unseen_category():
    train, test = pd.DataFrame({"c": list("abacca")}), pd.DataFrame({"c": list("cza")})
    oracle = make_pipeline(
        OneHotEncoder(handle_unknown="ignore", sparse_output=False), StandardScaler(with_std=False)
    )
    assert_allclose(features(train, test), oracle.fit(train).transform(test))


def test_spellings_of_a_category_are_one_category():
    typed = features({"c": ["New York", " new  york", "New York", "Aix", None, " "]})
    clean = features({"c": ["New York"] * 3 + ["Aix", "", ""]})
    pd.testing.assert_frame_equal(typed, clean)
    assert list(clean) == ["c=", "c=Aix", "c=New York"]


def test_numbers_find_their_categories_unless_two_have_the_value():
    train = {"c": ["007", "1.1", "1.10", "4"]}
    found = features(train, {"c": [7, 4.0, "4.0", "1.10", "1.100"]}, scale=False)
    assert found.sum(axis=1).tolist() == [1, 1, 1, 1, 0]
    assert found.idxmax(axis=1)[:4].tolist() == ["c=007", "c=4", "c=4", "c=1.10"]


@pytest.mark.parametrize(
    ("step", "count", "cycles"),
    [
        ("h", 12, ()),
        ("h", 72, ("day",)),
        ("D", 100, ("week",)),
        ("B", 300, ("year", "week")),
        ("MS", 12, ("year",)),
        ("YS", 12, ()),
        ("D", 1, ()),
    ],
)
def test_only_cycles_that_training_has_seen_are_used(step, count, cycles):
    frame = pd.DataFrame({"t": pd.date_range("2020-01-01", periods=count, freq=step)})
    assert TableEncoder().fit(frame).encoding_.columns[0].cycles == cycles


def test_dates_follow_the_calendar_and_stay_in_range_outside_training():
    train = {"t": pd.date_range("2020-01-01", "2021-06-01", freq="5h")}
    dates = pd.date_range("1950-01-01", "2090-01-01", freq="1001h")
    seen, new = features(train), features(train, {"t": dates})
    assert (new.min() >= seen.min() - 1e-3).all() and (new.max() <= seen.max() + 1e-3).all()
    raw = features(train, {"t": dates}, scale=False)
    assert_array_equal(raw["t weekend"], dates.day_of_week >= 5)
    assert_allclose(raw["t day sin"], np.sin(2 * np.pi * dates.hour / 24), atol=1e-9)
    assert_allclose(raw["t year cos"], np.cos(2 * np.pi * dates.day_of_year / 365.25), atol=0.05)


def test_unscaled_bits_stay_bits():
    train = {"a": [0, 1, np.nan], "b": [True, False, True]}
    assert features(train, scale=False).to_numpy().tolist() == [[0, 1], [1, 0], [0, 1]]


def test_the_dimension_is_close_to_the_total_variance():
    frame, _ = shop_table()
    fitted = clone(TableEncoder()).fit(frame)
    assert fitted.transform(frame).var(axis=0).sum() == pytest.approx(
        fitted.encoding_.dimension, rel=0.1
    )


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (pd.DataFrame({"a": [1, 2], "b": [1, -np.inf]}), "'b', row 1 .* infinite"),
        (pd.DataFrame({"a": [1e300, -1e300]}), "'a' holds numbers too large"),
        (pd.DataFrame({"a": [1e-200, -1e-200]}), "'a' holds numbers too small"),
        (pd.DataFrame({"a": map(str, range(10_001))}), "'a' has 10,001 categories"),
        (pd.DataFrame([[1, 2]], columns=["a", "a"]), "2 columns are named 'a'"),
        (pd.DataFrame({"a": []}), "0 rows"),
    ],
)
def test_a_bad_table_is_refused_with_its_cause(frame, message):
    with pytest.raises(RayscreenError, match=message):
        TableEncoder().fit(frame)
