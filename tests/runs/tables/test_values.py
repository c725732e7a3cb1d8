"""What cells mean: in a training file, to `predict`, and to the loaded model."""

from datetime import timedelta
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.pipeline import make_pipeline

import rayscreen
from rayscreen.cli.main import main
from rayscreen.deploy.conventions import Conventions
from rayscreen.deploy.modelfile import save
from rayscreen.errors import RayscreenError
from rayscreen.runs.encoder import TableEncoder
from rayscreen.runs.package import build_predictor
from rayscreen.runs.tables.read import Request, read_chunks, read_table
from rayscreen.runs.tables.selection import Roles, select
from rayscreen.runs.tables.table import ReadOptions
from rayscreen.runs.tables.values import find_code

N = 24
X = np.random.default_rng(0).uniform(15, 50, N).round(2)
Y = np.random.default_rng(1).normal(size=N).round(4)


class Bench:
    """Trains on a column `x`, and predicts from one."""

    def __init__(self, folder):
        self.data, self.model, self.out = (folder / name for name in ("data", "model", "out.csv"))

    def write(self, cells, **others):
        """A list as a CSV file, and anything typed as Parquet."""
        frame = pd.DataFrame({"x": cells, **others, "y": np.resize(Y, len(cells))})
        if isinstance(cells, list):
            frame.to_csv(self.data, index=False)
        else:
            frame.to_parquet(self.data)
        return self.data

    def read(self, cells, **options):
        return read_table(self.write(cells), ReadOptions(**options))

    def train(self, cells, **options):
        dataset = select(self.read(cells, **options), Roles("y", features=("x",)))
        features = dataset.features
        fitted = make_pipeline(TableEncoder(), rayscreen.SVR()).fit(features, dataset.target)
        known = {"conventions": dataset.conventions, "metadata": {"layout": dataset.layout}}
        save(build_predictor(fitted, features=features, **known), self.model)
        return rayscreen.load(self.model)

    def predict(self, cells, *options):
        paths = map(str, (self.model, self.write(cells), "--out", self.out))
        return None if main(["predict", *paths, *options]) else pd.read_csv(self.out)

    def for_model(self, cells, kind, spelling, **options):
        request = Request({"x": kind}, Conventions({"x": spelling} if spelling else {}))
        (chunk,) = read_chunks(self.write(cells), request, ReadOptions(**options))
        return chunk.frame.x.tolist()


@pytest.fixture
def bench(tmp_path):
    return Bench(tmp_path)


CELLS = {
    "number": ["1.234", "1,234", "1.5", "0,5", "8:30", "<0.010"],
    "date": ["01/02/2024", "25/02/2024", "02/25/2024", "2024-02-01"],
}


@pytest.mark.parametrize(
    ("kind", "spelling"),
    [("number", "comma"), ("number", "point"), ("number", None), ("date", "mdy"), ("date", None)],
)
def test_no_cell_changes_its_value_with_its_neighbour(bench, kind, spelling):
    def values(cells):
        try:
            return bench.for_model(cells, kind, spelling)
        except RayscreenError:
            return None

    alone = {cell: values([cell]) for cell in CELLS[kind]}
    pairs = {(a, b): values([a, b]) for a in alone for b in alone if a < b}
    assert 0 < list(pairs.values()).count(None) < len(pairs)
    assert all(both is None or both == alone[a] + alone[b] for (a, b), both in pairs.items())


def test_the_training_spelling_holds_and_the_cell_in_conflict_is_refused(bench):
    assert bench.for_model(["1.234"], "number", "comma") == [1234]
    with pytest.raises(RayscreenError, match=r"row 3: '1\.5' .* --decimal point"):
        bench.for_model(["1.234", "1.5"], "number", "comma")
    assert bench.for_model(["1.234", "1.5"], "number", "comma", decimal="point") == [1.234, 1.5]
    with pytest.raises(RayscreenError, match=r"row 3: '25/02/2024' .* --date-order dmy"):
        bench.for_model(["01/02/2024", "25/02/2024"], "date", "mdy")


def test_another_column_can_show_that_the_file_is_spelt_otherwise(bench):
    request = Request({"x": "number", "z": "number"}, Conventions({"x": "point", "z": "point"}))
    with pytest.raises(RayscreenError, match=r"'z', row 2: '0,5' .* --decimal comma"):
        list(read_chunks(bench.write(["1,234"], z=["0,5"]), request))


def test_whole_numbers_take_the_files_decimal_comma(bench):
    bench.data.write_text("count;size\n12;0,5\n")
    assert read_table(bench.data).conventions.spellings == {"count": "comma", "size": "comma"}


def test_censored_numbers(bench):
    table = bench.read(["<0.01"] * 20 + ["0.3", "< 0.02", "≤4", ">=100", "<-2", "<5%"])
    assert table.frame.x.tolist() == [0.005] * 20 + [0.3, 0.01, 2, 100, -2, 0.025]
    assert "Read <x as half of x, and >x as x: 'x' (25)." in table.notes
    assert bench.read(["<18", "18-65", ">65"]).frame.x.tolist() == ["<18", "18-65", ">65"]
    assert "write the limit" in bench.read(["<0.01", "ND", "0.3", "0.4"]).faults["x"]
    model = bench.train(list(X))
    assert_allclose(bench.predict(["<40"]).prediction, model.predict([20]))
    assert_allclose(model.predict({"x": ["<40", ">30"]}), model.predict([20, 30]))


@pytest.mark.parametrize("code", [-9999, -200, 999, -999.9, -32768, 1e30])
def test_a_far_off_code_is_refused_until_the_user_says_what_it_is(bench, code):
    cells = [*X, code, code]
    with pytest.raises(RayscreenError, match=f"row {N + 2}.* --missing.* --numbers 'x'") as caught:
        bench.train(cells)
    mark = str(caught.value).split("--missing")[1].split()[0].lstrip("=")
    assert bench.read(cells, missing=(mark,)).frame.x.isna().sum() == 2
    kept = bench.read(cells, numbers=("X",))
    assert not kept.faults and kept.frame.x.iloc[-1] == code


@pytest.mark.parametrize(
    "values",
    [
        [0.01, 0.1, 1, 10, 100, 1000],
        [-196, -80, -20, 4, 25, 37],
        [0, *range(1900, 2000)],
        [*range(-200, 201, 50)],
        [*range(60), 99],
        [0, 999],
        np.random.default_rng(0).lognormal(0, 2, 500).round(),
    ],
)
def test_designs_and_heavy_tails_hold_no_code(values):
    assert find_code(np.repeat(np.array(values, float), 3)) is None


def test_a_code_that_training_never_met_is_refused_too(bench, capsys):
    model = bench.train(list(X * 1e4))
    assert bench.predict([20, -9999]) is None
    assert "--missing -9999" in capsys.readouterr().err
    for options, value in ((["--missing", "-9999"], np.nan), (["--numbers", "x"], -9999)):
        assert_allclose(bench.predict([-9999], *options).prediction, model.predict([value]))


def test_two_common_spellings_are_kept_or_merged_only_on_request(bench):
    cells = ["C1CCCCC1", "c1ccccc1", "CCO"] * 8
    with pytest.raises(RayscreenError, match="--variants keep"):
        bench.train(cells)
    assert bench.read(cells, variants="merge").frame.x.nunique() == 2
    model = bench.train(cells, variants="keep")
    assert bench.predict(cells[:3]).prediction.nunique() == 3
    assert model.is_far({"x": ["c1ccccc1", "cco"]}).tolist() == [False, True]
    assert TableEncoder().fit(pd.DataFrame({"x": cells})).encoding_.width == 3


def test_declared_text_stays_text(bench):
    words = ["01234", "1234", "NA", None]
    model = bench.train(pd.array(words * 6, dtype="str"))
    assert model.encoding.columns[0].categories == ("", "01234", "1234", "NA")
    expected = model.predict({"x": words})
    assert len(set(expected)) == 4
    for cells in (words, pd.array(words, dtype="str")):
        assert_allclose(bench.predict(cells).prediction, expected)


def test_durations_are_hours_in_any_unit(bench, capsys):
    waits = pd.to_timedelta(X.round(), unit="h")
    model = bench.train(waits.as_unit("ns"))
    expected = model.predict(X.round())
    for cells in (waits.as_unit("ms"), [str(wait) for wait in waits]):
        assert_allclose(bench.predict(cells).prediction, expected)
        assert_allclose(model.predict({"x": cells}), expected)
    assert_allclose(model.predict({"x": timedelta(hours=20)}), model.predict([20]))
    encoder = TableEncoder(scale=False).fit(pd.DataFrame({"x": waits.as_unit("s")}))
    assert_array_equal(encoder.transform(pd.DataFrame({"x": waits}))[:, 0], X.round())
    bench.train(list(X))
    assert bench.predict(waits) is None
    assert "holds durations" in capsys.readouterr().err


def test_a_model_of_format_1_still_counts_ticks(bench):
    old = rayscreen.load(Path(__file__).parents[2] / "cli" / "format1").encoding.conventions
    path = bench.write(pd.to_timedelta([2], unit="s").as_unit("ms"))
    (chunk,) = read_chunks(path, Request({"x": "number"}, old))
    assert chunk.frame.x.tolist() == [2000]


@pytest.mark.parametrize(
    ("pattern", "step"),
    [
        *((pattern, "7h") for pattern in ("%Y%m%d:%H%M", "%Y%m%dT%H%M%SZ", "%Y%m%d%H")),
        ("%Y%m%d%H%M%S", "7777s"),
        ("%Y%m%d%H%MZ", "7h"),
        ("%Y%m%d", "9D"),
        *((pattern, "MS") for pattern in ("%m/%Y", "%Y/%m", "%b-%y", "%Y %b", "%YM%m", "%Y%m")),
    ],
)
def test_compact_and_month_year_dates(bench, pattern, step):
    dates = pd.date_range("2023-03-01", periods=N, freq=step)
    cells = list(dates.strftime(pattern))
    assert bench.read(cells).frame.x.tolist() == list(dates)
    model = bench.train(cells)
    assert_allclose(model.predict({"x": cells[5]}), model.predict({"x": dates[5]}))


@pytest.mark.parametrize(
    "cells",
    [
        ["2010/11", "2011/12", "2012/13"],
        ["Mar-01", "Mar-02", "Mar-03"],
        ["1/1000", "1/2000"],
        ["20240301-0001", "20240301-0002"],
        [19990000, 20000000, 20240301],
        [200101, 200102],
    ],
)
def test_what_only_resembles_a_date_is_left_as_it_is(bench, cells):
    table = bench.read(cells)
    assert table.frame.x.tolist() == cells and not table.faults


def test_declared_dates_are_kept_in_the_model_file(bench):
    days = [45292 + 2.25 * n for n in range(N)]
    dates = pd.date_range("2024-01-01", periods=N, freq="54h")
    assert bench.read(days, dates=("x",)).frame.x.tolist() == list(dates)
    model = bench.train(days, dates=("1",))
    expected = model.predict({"x": dates})
    for cells in (days, np.array(days), [str(date) for date in dates]):
        assert_allclose(bench.predict(cells).prediction, expected)
        assert_allclose(model.predict({"x": cells}), expected)


def test_imputed_cells_are_counted_and_an_empty_column_is_far(bench, capsys):
    bench.train(list(X))
    assert not bench.predict([30, "NA", "?"], "--far").far.any()
    said = capsys.readouterr().err
    assert "training median: 'x' (2)" in said and "No row" not in said
    assert bench.predict(["NA", "?"], "--far").far.all()
    assert "No row has a value for 'x'" in capsys.readouterr().err


@pytest.mark.parametrize(
    "cells",
    [
        [f"{row}{letter}" for row in range(1, 5) for letter in "ABC"],
        ["1st", "2nd", "3rd", *(f"{rank}th" for rank in range(4, 13))],
        ["50:50", "70:30", "80:20", "30:70"] * 3,
    ],
)
def test_labels_that_look_like_units_or_durations_are_categories(bench, cells):
    table = bench.read(cells * 2)
    assert not table.faults
    assert table.frame.x.tolist() == cells * 2


def test_thousands_and_millions_are_not_taken_for_labels(bench):
    assert "has a unit" in bench.read([f"{n}{end}" for n in range(5) for end in "KMB"]).faults["x"]


def test_a_price_of_nines_among_such_prices_is_no_code():
    prices = [9.99, 14.99, 19.99, 29.99]
    assert find_code(np.array([*prices, 99.99] * 3)) is None
    assert find_code(np.array([*prices, 9999.99] * 3)) == 9999.99
