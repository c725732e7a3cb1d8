import numpy as np
import pandas as pd
import pytest

from rayscreen.errors import RayscreenError
from rayscreen.runs.tables.read import read_table
from rayscreen.runs.tables.selection import Roles, select
from rayscreen.runs.tables.table import Table, find_columns

N = 80
COUNT = np.arange(1.0, N + 1)
SHUFFLED = np.random.default_rng(1).permutation(COUNT)


@pytest.fixture
def frame():
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(N, 4)), columns=[*"abc", "Price"])
    return frame.set_axis(range(2, N + 2))


def features(frame, **roles):
    return list(select(Table(frame), Roles(**roles)).features)


@pytest.mark.parametrize("typed", [None, "Price", " PRICE ", "4", "-1", "last"])
def test_the_target_by_name_or_position(frame, typed):
    dataset = select(Table(frame), Roles(typed))
    np.testing.assert_array_equal(dataset.target, frame.Price)
    assert any("last column" in note for note in dataset.notes) == (typed is None)


@pytest.mark.parametrize(
    ("name", "values", "is_kept"),
    [
        ("line", COUNT, False),
        ("customer_id", SHUFFLED * 7, False),
        ("same", np.ones(N), False),
        ("blank", np.full(N, np.nan), False),
        ("name", [f"person {n}" for n in range(N)], False),
        ("day", COUNT, True),
        ("built", COUNT + 1900, True),
        ("income", SHUFFLED * 7, True),
        ("rooms", SHUFFLED, True),
        ("acid", SHUFFLED, True),
        ("refractive index", SHUFFLED, True),
        ("NO", SHUFFLED, True),
        ("site_id", COUNT % 4, True),
        ("ticked", ["yes", None] * (N // 2), True),
    ],
)
def test_only_useless_columns_are_left_out(frame, name, values, is_kept):
    frame.insert(0, name, values)
    dataset = select(Table(frame), Roles())
    assert (name in dataset.features) == is_kept
    assert any(note.startswith(f"Left out {name!r}") for note in dataset.notes) != is_kept
    assert features(frame, features=(name,)) == [name]


def test_the_index_that_pandas_writes_is_left_out(frame, tmp_path):
    frame.sample(50, random_state=0).to_csv(path := tmp_path / "data.csv")
    assert list(select(read_table(path), Roles()).features) == ["a", "b", "c"]


def test_a_stray_word_stops_only_a_run_that_uses_its_column(frame, tmp_path):
    frame.astype(object).replace({frame.b[9]: "broken"}).to_csv(path := tmp_path / "data.csv")
    with pytest.raises(RayscreenError, match="column 'b', row 9: 'broken'"):
        select(read_table(path), Roles())
    assert list(select(read_table(path), Roles(drop=("B",))).features) == ["a", "c"]


def test_roles(frame):
    frame = frame.assign(site=["p", "q"] * (N // 2), w=COUNT - 1, t=SHUFFLED)
    frame.loc[5, "Price"] = np.nan
    roles = Roles("price", group="site", weight="w", time="t", other_targets=("c",))
    dataset = select(Table(frame), roles)
    used = frame.drop([2, 5])
    assert list(dataset.features) == ["a", "b"]
    assert (dataset.rows_used, dataset.rows_dropped) == (N - 2, 2)
    np.testing.assert_array_equal(dataset.rows, used.index)
    np.testing.assert_array_equal(dataset.groups, used.site == "p")
    np.testing.assert_array_equal(np.c_[dataset.weights, dataset.times], used[["w", "t"]])
    assert features(frame, target="price", drop=("A,site", "w", "7")) == ["b", "c"]


def test_copies_share_a_number(frame):
    assert select(Table(frame), Roles()).duplicates is None
    frame.loc[2, "a"] = np.nan
    frame.loc[9] = frame.loc[2]
    frame.loc[10, ["a", "b", "c"]] = frame.loc[2]
    frame.insert(0, "id", COUNT)
    ids = select(Table(frame), Roles()).duplicates
    assert ids[0] == ids[7]
    assert len(set(ids)) == N - 1


def test_leaks_are_named_and_kept(frame):
    def warning(target, **roles):
        dataset = select(Table(frame.assign(Price=target)), Roles(**roles))
        assert list(dataset.features) == ["a", "b", "c"]
        return "".join(dataset.warnings)

    assert "--drop 'a,c'" in warning(frame.a + 1e-3 * frame.Price - 2 * frame.c)
    assert "--drop 'b'" in warning(np.exp(3 * frame.b))
    assert not warning(frame.a + 0.2 * frame.Price)
    frame["c"] = np.sign(frame.c)
    assert "--drop 'c'" in warning(np.where(frame.c > 0, "up", "down"), classification=True)


def test_many_columns_are_not_a_leak():
    wide = pd.DataFrame(np.random.default_rng(0).normal(size=(12, 300))).add_prefix("v")
    assert not select(Table(wide), Roles()).warnings


@pytest.mark.parametrize(
    ("change", "roles", "message"),
    [
        ({}, Roles("prise"), "did you mean 'Price'"),
        ({}, Roles("5"), "positions are 1 to 4"),
        ({"Price": 3.0}, Roles(), "constant"),
        ({"Price": np.where(COUNT < 4, COUNT, np.nan)}, Roles(), "too few rows: 3"),
        ({"Price": ["x", "y"] * (N // 2)}, Roles(), "not numeric"),
        ({}, Roles(classification=True), "too many for classes"),
        ({}, Roles(features=("a", "price")), "is a target"),
        ({}, Roles(drop=("a,b,c",)), "no feature is left"),
        ({}, Roles(weight="a"), "not a weight"),
        ({"a": np.where(COUNT == 3, np.nan, 1)}, Roles(group="a"), "row 4: no value"),
        ({"a": "soon"}, Roles(time="a"), "dates or numbers"),
    ],
)
def test_refusals(frame, change, roles, message):
    with pytest.raises(RayscreenError, match=message):
        select(Table(frame.assign(**change)), roles)


def test_too_many_categories_are_refused():
    frame = pd.DataFrame({"shop": [f"s{n % 1001}" for n in range(4000)], "y": np.arange(4000.0)})
    with pytest.raises(RayscreenError, match="1,001 categories"):
        select(Table(frame), Roles())


NAMES = ["id", "x_1", "x_2", "x_3", "850", "852", "C:N", "C", "N", "8:00", "9:00"]


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("X_1:x_3", ["x_1", "x_2", "x_3"]),
        ("id, x_3 : x_2", ["id", "x_2", "x_3"]),
        ("2:3", ["x_1", "x_2"]),
        ("850:852", ["850", "852"]),
        ("C:N", ["C:N"]),
        ("8:00:last", ["8:00", "9:00"]),
    ],
)
def test_columns_may_be_given_as_a_range(typed, expected):
    assert find_columns(NAMES, [typed]) == expected


def test_a_range_names_the_end_that_is_not_there():
    with pytest.raises(RayscreenError, match="no column 'x_9'"):
        find_columns(NAMES, ["x_1:x_9"])
