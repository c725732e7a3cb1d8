import numpy as np
import pandas as pd
import pytest

from rayscreen.errors import RayscreenError
from rayscreen.runs.options import TuneOptions
from rayscreen.runs.splits import Splitter, make_plan
from rayscreen.runs.tables.selection import Roles, select
from rayscreen.runs.tables.table import Table

SEEDS = range(12)


def all_splits(splitter, count=4):
    """The held-out split, and the folds of the rows that it leaves."""
    tuning, test = splitter.hold_out(np.arange(len(splitter.units)), 0.2)
    return [(tuning, test), *splitter.folds(tuning, count)]


@pytest.mark.parametrize("seed", SEEDS)
def test_folds_partition_the_tuning_rows_and_never_touch_the_test_rows(seed):
    n = int(np.random.default_rng(seed).integers(10, 300))
    (tuning, test), *folds = all_splits(Splitter(np.arange(n), seed=seed))
    assert sorted([*tuning, *test]) == list(range(n))
    assert len(test) == round(0.2 * n)
    assert sorted(np.concatenate([scored for _, scored in folds])) == list(tuning)
    assert all(sorted([*fitted, *scored]) == list(tuning) for fitted, scored in folds)
    assert np.ptp([len(scored) for _, scored in folds]) <= 1


def test_the_seed_decides_the_splits():
    first, again, other = (all_splits(Splitter(np.arange(100), seed=seed)) for seed in (1, 1, 2))
    for (_, a), (_, b), (_, c) in zip(first, again, other, strict=True):
        assert np.array_equal(a, b)
        assert not np.array_equal(a, c)


def test_repeats_are_different_shuffles():
    folds = Splitter(np.arange(60)).folds(np.arange(60), 3, repeats=2)
    assert len({tuple(scored) for _, scored in folds}) == 6
    assert set(np.bincount(np.concatenate([scored for _, scored in folds]))) == {2}


@pytest.mark.parametrize("seed", SEEDS)
def test_no_unit_is_on_both_sides(seed):
    random = np.random.default_rng(seed)
    units = random.integers(0, 25, 400)
    classes = random.integers(0, 3, 400) if seed % 2 else None
    for fitted, scored in all_splits(Splitter(units, classes=classes, seed=seed)):
        assert not set(units[fitted]) & set(units[scored])


@pytest.mark.parametrize("seed", SEEDS)
def test_every_class_is_spread_evenly(seed):
    classes = np.random.default_rng(seed).permutation(np.repeat([0, 1, 2], [170, 10, 20]))
    (_, test), *folds = all_splits(Splitter(np.arange(200), classes=classes, seed=seed))
    assert np.bincount(classes[test]).tolist() == [34, 2, 4]
    assert all(np.bincount(classes[scored]).tolist() == [34, 2, 4] for _, scored in folds)


@pytest.mark.parametrize("seed", SEEDS)
def test_scored_rows_are_later_than_fitted_ones_by_more_than_the_gap(seed):
    random = np.random.default_rng(seed)
    steps, gap = random.permutation(np.repeat(np.arange(100), random.integers(1, 6, 100))), seed % 4
    splits = all_splits(Splitter(np.arange(len(steps)), steps=steps, gap=gap))
    for fitted, scored in splits:
        assert steps[scored].min() - steps[fitted].max() == gap + 1
    assert len(splits[0][1]) / len(steps) == pytest.approx(0.2, abs=0.02)
    assert steps[splits[0][1]].max() == 99


@pytest.mark.parametrize("crowded", [0, 2, 4])
def test_a_crowded_time_leaves_no_period_empty(crowded):
    steps = np.repeat(np.arange(5), np.where(np.arange(5) == crowded, 500, 3))
    folds = Splitter(np.arange(len(steps)), steps=steps).folds(np.arange(len(steps)), 4)
    assert [set(steps[scored]) for _, scored in folds] == [{1}, {2}, {3}, {4}]


@pytest.mark.parametrize("panel", [True, False])
def test_groups_and_time_hold_together(panel):
    steps = np.repeat(np.arange(60), 12)
    units = np.tile(np.arange(12), 60) if panel else steps // 4
    for fitted, scored in all_splits(Splitter(units, steps=steps, gap=1)):
        assert steps[scored].min() > steps[fitted].max() + 1
        assert not set(units[fitted]) & set(units[scored])


def test_leave_one_out_leaves_out_whole_units():
    units = np.repeat(np.arange(7), 2)
    folds = Splitter(units).leave_one_out(np.arange(14))
    assert sorted(scored.tolist() for _, scored in folds) == np.arange(14).reshape(7, 2).tolist()


@pytest.mark.parametrize(
    ("splitter", "cause"),
    [
        (Splitter(np.arange(40) % 4, "groups"), "too few groups: 3"),
        (Splitter(np.zeros(40, int), "groups"), "too few groups: 1"),
        (Splitter(np.arange(40), steps=np.arange(40) % 4), "too few distinct times"),
        (Splitter(np.arange(40), steps=np.arange(40), gap=10), "--gap"),
        (Splitter(np.arange(40), classes=(np.arange(40) == 0).astype(int)), "only one class"),
    ],
)
def test_an_impossible_split_names_its_cause(splitter, cause):
    with pytest.raises(RayscreenError, match=cause):
        all_splits(splitter)


def test_leave_one_out_has_a_limit():
    with pytest.raises(RayscreenError, match="1,001 folds"):
        Splitter(np.arange(1001)).leave_one_out(np.arange(1001))


@pytest.mark.parametrize(
    ("groups", "rare", "folds"), [(0, 0, 1), (2000, 0, 1), (10, 0, 5), (0, 5000, 1), (0, 200, 4)]
)
def test_a_large_table_skips_folds_only_if_enough_groups_and_classes_remain(groups, rare, folds):
    rows = np.arange(20_000)
    frame = pd.DataFrame({"x": np.sin(rows), "y": rows < rare if rare else np.cos(rows)})
    if groups:
        frame["g"] = rows % groups
    roles = Roles(target="y", group="g" if groups else None, classification=bool(rare))
    plan = make_plan(select(Table(frame, ""), roles), TuneOptions(), bool(rare), may_skip=True)
    assert len(plan.main.folds) == folds
