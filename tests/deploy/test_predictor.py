from dataclasses import replace
from datetime import date, datetime, timedelta, timezone

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.preprocessing import StandardScaler

from rayscreen.deploy import encoding
from rayscreen.deploy.conventions import Conventions
from rayscreen.deploy.encoding import match_columns
from rayscreen.errors import RayscreenError
from tests.deploy.samples import random_predictor, shop_table

FRAME, _ = shop_table()
MODEL = random_predictor(FRAME)
NUMBERS = pd.DataFrame(np.random.default_rng(0).normal(50, 9, (60, 3)), columns=["a", "b", "c"])
NUMERIC_MODEL = random_predictor(NUMBERS)
ROW = {"area": 70, "town": "Aix", "sold": "2020-05-01", "age": 3.5}


def test_predictions_are_the_kernel_expansion_of_the_standardised_rows():
    expansion = NUMERIC_MODEL.machine.expansion
    kernel = rbf_kernel(StandardScaler().fit_transform(NUMBERS), expansion.vectors, gamma=0.1)
    expected = (kernel @ expansion.weights + expansion.intercepts).mean(axis=1)
    assert_allclose(NUMERIC_MODEL.predict(NUMBERS), expected, atol=1e-12)


@pytest.mark.parametrize(
    "convert",
    [
        lambda f: f[f.columns[::-1]].assign(extra="ignored"),
        lambda f: f.rename(columns=lambda name: f" {name.upper()}"),
        lambda f: f.set_axis(range(len(f), 0, -1)),
        lambda f: f.convert_dtypes(),
        lambda f: f.astype({"town": "category"}),
        lambda f: f.astype(object),
        lambda f: f.astype(str),
        lambda f: f.assign(town=" " + f.town.str.upper().str.replace(" ", "  ")),
        lambda f: f.assign(sold=f.sold.dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo")),
        lambda f: f.to_dict(),
        lambda f: f.to_dict("list"),
        lambda f: f.to_dict("series"),
        lambda f: f.to_dict("records"),
        lambda f: f.to_records(),
        lambda f: f.to_numpy(),
        lambda f: f.to_numpy().tolist(),
        pa.Table.from_pandas,
    ],
)
def test_every_form_of_a_table_gives_the_same_predictions(convert):
    assert_allclose(MODEL.predict(convert(FRAME)), MODEL.predict(FRAME), atol=1e-12)


@pytest.mark.parametrize(
    "convert",
    [
        np.asfortranarray,
        lambda a: a.astype(np.float32),
        lambda a: a.astype(np.uint8),
        lambda a: np.repeat(a, 2, axis=1)[:, ::2],
        lambda a: np.broadcast_to(a, a.shape),
        lambda a: pd.DataFrame(a, columns=["a", "b", "c"]).astype("Int64"),
        sparse.csc_matrix,
        sparse.csr_array,
    ],
)
def test_every_form_of_an_array_gives_the_same_predictions(convert):
    whole = NUMBERS.round().to_numpy()
    before = whole.copy()
    assert_allclose(NUMERIC_MODEL.predict(convert(whole)), NUMERIC_MODEL.predict(before))
    assert_array_equal(whole, before)


def test_every_way_to_leave_a_number_out_is_imputed_alike():
    expected = NUMERIC_MODEL.predict(np.array([[np.nan, 50, 51]]))
    rows = [[blank, 50, 51] for blank in (None, "", " N/A ", "?", pd.NA)]
    rows.append(np.ma.masked_equal([0, 50, 51], 0))
    rows.append(pd.DataFrame({"a": [None], "b": [50], "c": [51]}, dtype="Int64"))
    for row in rows:
        assert_array_equal(NUMERIC_MODEL.predict(row), expected)


def test_a_cell_keeps_the_training_files_meaning_or_is_refused():
    column, commas = NUMERIC_MODEL.encoding.columns[0], Conventions({"a": "comma"})
    assert commas.read(column, ["1.234", "0,5", 1.234]).tolist() == [1234, 0.5, 1.234]
    for cells in (["1.5"], ["1.234", "1.5"]):
        with pytest.raises(RayscreenError, match=r"'1\.5' is not written with a decimal comma"):
            commas.read(column, cells)


def test_one_row_and_no_rows():
    expected = MODEL.predict(FRAME)[[7]]
    for row in (FRAME.iloc[7], FRAME.iloc[7].to_dict(), FRAME.to_numpy()[7]):
        assert_allclose(MODEL.predict(row), expected)
    assert MODEL.predict(FRAME[:0]).shape == MODEL.is_far(FRAME[:0]).shape == (0,)


def test_every_way_to_write_a_date_agrees():
    tokyo = datetime(2020, 5, 1, 9, tzinfo=timezone(timedelta(hours=9)))
    for sold in (date(2020, 5, 1), np.datetime64("2020-05-01"), tokyo, " 2020-05-01T00:00Z"):
        assert_allclose(MODEL.predict(ROW | {"sold": sold}), MODEL.predict(ROW))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (FRAME.drop(columns="age"), "lacks the column 'age'"),
        ([ROW, {"area": 1}], "lacks the columns 'town', 'sold', 'age'"),
        (pd.concat([FRAME, FRAME.age], axis=1), "more than one column could be 'age'"),
        (ROW | {"age": [1, 2]}, "'age' has 2 values, but 'area' has 1"),
        (pd.DataFrame([ROW, ROW, ROW | {"age": "old"}]), "'age', row 2 .* 'old' is not a number"),
        (ROW | {"age": np.inf}, "'age', row 0 .* infinite"),
        (ROW | {"age": 1j}, "is not a number"),
        (FRAME.assign(age=FRAME.sold), "'age', row 0 .* is not a number"),
        (ROW | {"sold": "01/02/2020"}, "'01/02/2020' is not a date"),
        (ROW | {"sold": 20200501}, "'20200501' is not a date"),
        (np.zeros((2, 3)), "takes 4 columns, not 3"),
        (np.zeros((2, 2, 4)), "3 dimensions"),
        ([[1, 2, 3, 4], [1]], "same length"),
        ("houses.csv", "not a str"),
    ],
)
def test_bad_data_is_refused_with_its_cause(data, message):
    with pytest.raises(RayscreenError, match=message):
        MODEL.predict(data)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_an_overflow_is_an_error_and_not_a_prediction():
    with pytest.raises(RayscreenError, match=r"row 1 .* too large"):
        random_predictor(NUMBERS, "poly").predict([[1, 2, 3], [1e300, 2, 3]])


def test_blocks_change_neither_results_nor_row_numbers(monkeypatch):
    expected, far = MODEL.predict(FRAME), MODEL.is_far(FRAME)
    monkeypatch.setattr(encoding, "BLOCK_CELLS", 7 * MODEL.encoding.width)
    assert_allclose(MODEL.predict(FRAME), expected, atol=1e-12)
    assert_array_equal(MODEL.is_far(FRAME), far)
    with pytest.raises(RayscreenError, match="row 150"):
        MODEL.predict(FRAME.assign(age=FRAME.age.mask(FRAME.index == 150, np.inf)))


def test_a_column_is_never_matched_to_two_names():
    assert match_columns(["t", "T"], ["T", "x", "t"]) == [2, 0]
    with pytest.raises(RayscreenError, match="lacks the column 'T'"):
        match_columns(["t", "T"], ["t"])


def test_the_half_width_is_the_conformal_order_statistic():
    assert [MODEL.half_width(share) for share in (0.07, 0.9, 0.905, 0.99)] == [7, 90, 91, 99]
    lower, upper = MODEL.predict_interval(FRAME)
    assert_allclose([lower + 90, upper - 90], [MODEL.predict(FRAME)] * 2)


@pytest.mark.parametrize(
    ("model", "coverage", "message"),
    [
        (MODEL, 0.995, "99 residuals support a coverage of at most 0.99"),
        (MODEL, 90, "between 0 and 1"),
        (replace(MODEL, errors=None), 0.9, "without residuals"),
        (random_predictor(FRAME, rule="sign", classes=[0, 1]), 0.9, "classifier"),
    ],
)
def test_an_interval_that_cannot_be_given_is_refused(model, coverage, message):
    with pytest.raises(RayscreenError, match=message):
        model.predict_interval(FRAME, coverage)


def test_far_rows_are_flagged_and_ordinary_new_ones_are_not():
    fresh, _ = shop_table(1000, seed=5)
    assert MODEL.is_far(fresh).mean() < 0.02
    changes = [{}, {"area": 400}, {"town": "Atlantis"}]
    assert MODEL.is_far([ROW | change for change in changes]).tolist() == [False, True, True]


def test_an_unusual_combination_of_usual_values_is_far():
    x = np.random.default_rng(0).uniform(-1, 1, 300)
    model = random_predictor(pd.DataFrame({"a": x, "b": x}))
    assert model.is_far([[0.5, 0.5], [0.5, -0.5]]).tolist() == [False, True]


def test_one_wild_value_among_many_columns_is_far():
    rows = np.random.default_rng(0).normal(size=(200, 400))
    wild = rows[0].copy()
    wild[5] = 8
    assert random_predictor(rows).is_far([rows[0], wild]).tolist() == [False, True]


def test_a_rare_bit_is_not_far_where_rare_bits_are_usual():
    bits = np.random.default_rng(0).random((400, 500)) < np.geomspace(1e-4, 0.5, 500)
    assert random_predictor(bits[:150]).is_far(bits[150:]).mean() < 0.05


def test_a_word_for_missing_is_the_missing_category_unless_it_was_a_category():
    assert_array_equal(MODEL.predict(ROW | {"town": "?"}), MODEL.predict(ROW | {"town": None}))
    model = random_predictor(pd.DataFrame({"region": ["NA", "EU", None]}))
    assert model.predict({"region": "NA"}) != model.predict({"region": None})
