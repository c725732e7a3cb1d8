"""The scores are honest: they agree with scikit-learn, and nothing leaks into them."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics, svm
from sklearn.compose import TransformedTargetRegressor
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import LeaveOneOut, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from rayscreen.cli.main import main
from tests.cli.commands import Run, space, tune, wave

FEATURES = ["a", "b", "c"]
rmse = metrics.root_mean_squared_error


def libsvm(params):
    pipeline = make_pipeline(StandardScaler(), svm.SVR(**params, tol=1e-6))
    return TransformedTargetRegressor(pipeline, transformer=StandardScaler())


def advice(run):
    return " ".join(run.summary["advice"])


def test_the_scores_and_the_model_agree_with_libsvm():
    frame = wave()
    run = tune(frame, *space())
    summary, held_out = run.summary, run.predictions("test").index
    test, tuning = frame.loc[held_out], frame.drop(held_out)
    assert (len(test), summary["rows_used"], summary["rows_dropped"]) == (30, 150, 0)
    assert (summary["target"], summary["features"]) == ("y", FEATURES)
    assert sorted(run.predictions("tuning").index) == list(tuning.index)

    oracle = libsvm(summary["best_params"])
    predicted = oracle.fit(tuning[FEATURES], tuning.y).predict(test[FEATURES])
    assert summary["test_score"] == pytest.approx(rmse(test.y, predicted), rel=0.02)
    assert summary["baselines"]["mean"] == pytest.approx(rmse(test.y, [tuning.y.mean()] * 30))
    linear = LinearRegression().fit(tuning[FEATURES], tuning.y).predict(test[FEATURES])
    assert summary["baselines"]["ridge"] == pytest.approx(rmse(test.y, linear), rel=0.05)

    on_all_rows = oracle.fit(frame[FEATURES], frame.y).predict(frame[FEATURES])
    np.testing.assert_allclose(run.model.predict(frame), on_all_rows, atol=0.05)

    out_of_fold = run.predictions("tuning")
    assert 0 < summary["cv_score"] == pytest.approx(run.trials.score.min())
    assert summary["cv_score"] == pytest.approx(
        rmse(out_of_fold.actual, out_of_fold.predicted), rel=0.1
    )
    assert [entry["column"] for entry in summary["importance"]] == FEATURES


def test_the_test_rows_have_no_say_in_the_search():
    frame = wave()
    first = tune(frame, out="first")
    frame.loc[first.predictions("test").index] *= 7
    second = tune(frame, out="second")
    np.testing.assert_allclose(second.trials.score, first.trials.score, rtol=1e-3)
    assert second.summary["test_score"] > 10 * first.summary["test_score"]


def test_a_shuffled_target_shows_no_skill():
    frame = wave(400)
    frame["y"] = np.random.default_rng(0).permutation(frame.y)
    summary = tune(frame, "--trials", "20").summary
    assert summary["test_scores"]["R²"] < 0.03
    assert summary["test_score"] > 0.98 * summary["baselines"]["mean"]


@pytest.mark.parametrize("model", ["svr", "twsvr"])
@pytest.mark.parametrize("factor", [1000, 0.001])
def test_the_units_of_the_target_do_not_matter(factor, model):
    frame = wave(100)
    plain = tune(frame, "--model", model, out="plain")
    scaled = tune(frame.assign(y=frame.y * factor), "--model", model, out="scaled")
    assert scaled.summary["best_params"] == plain.summary["best_params"]
    for score in ("cv_score", "test_score"):
        assert scaled.summary[score] / factor == pytest.approx(plain.summary[score], rel=0.01)
    np.testing.assert_allclose(
        scaled.model.predict(frame) / factor, plain.model.predict(frame), atol=0.03
    )


def test_subjects_that_can_be_recognised_score_much_worse_when_grouped():
    random = np.random.default_rng(0)
    subject = np.repeat(np.arange(30), 8)
    traits = random.normal(size=(30, 5))[subject] + random.normal(0, 0.05, (240, 5))
    frame = pd.DataFrame(traits, columns=[*"abcd", "y"]).assign(who=[f"p{n}" for n in subject])
    ignored = tune(frame, *space(), "--target", "y", "--drop", "who", out="ignored")
    grouped = tune(frame, *space(), "--target", "y", "--group", "who", out="grouped")
    for score in ("cv_score", "test_score"):
        assert grouped.summary[score] > 3 * ignored.summary[score]
    tested, tuned = (set(subject[grouped.predictions(part).index]) for part in ("test", "tuning"))
    assert not tested & tuned


def test_copies_of_a_row_cannot_vouch_for_each_other():
    noise = pd.DataFrame(np.random.default_rng(0).normal(size=(60, 4)), columns=[*FEATURES, "y"])
    frame, memoriser = pd.concat([noise] * 4), space("C: 10\ngamma: 30\nepsilon: 0.01")
    assert tune(frame, *memoriser, out="together").summary["cv_score"] > 0.8
    assert tune(frame, *memoriser, "--split-duplicates", out="apart").summary["cv_score"] < 0.3


def test_time_holds_out_the_latest_rows_after_a_gap():
    days = np.random.default_rng(0).permutation(150)
    frame = wave().assign(day=pd.Timestamp("2024-01-01") + pd.to_timedelta(days, "D"))
    run = tune(frame, "--target", "y", "--time", "day", "--gap", "7")
    assert sorted(days[run.predictions("test").index]) == list(range(120, 150))
    assert days[run.predictions("tuning").index].max() == 112


def test_weights_count_in_fitting_and_in_scoring():
    frame = wave(200).assign(w=np.tile([1000.0, 0.01], 100))
    frame.loc[frame.w < 1, "y"] += 30
    run = tune(frame, *space(), "--target", "y", "--weight", "w")
    test = run.predictions("test")
    weighted = rmse(test.actual, test.predicted, sample_weight=frame.w[test.index])
    assert run.summary["test_score"] == pytest.approx(weighted)
    assert max(weighted, run.summary["cv_score"]) < 3 < 15 < rmse(test.actual, test.predicted)
    assert run.summary["features"] == FEATURES


@pytest.mark.parametrize(
    ("name", "function", "best"),
    [("mae", metrics.mean_absolute_error, np.min), ("R2", metrics.r2_score, np.max)],
)
def test_the_metric_picks_the_winner_and_keeps_its_usual_sign(name, function, best):
    run = tune(wave(), "--metric", name)
    test = run.predictions("test")
    assert run.summary["test_score"] == pytest.approx(function(test.actual, test.predicted))
    assert 0 < run.summary["cv_score"] == pytest.approx(best(run.trials.score))


def test_leave_one_out_pools_its_predictions():
    frame, only = wave(30), space("C: 10\ngamma: 1")
    summary = tune(frame, *only, "--cv", "loo", "--metric", "r2", "--test-size", "0").summary
    oracle = libsvm(summary["best_params"])
    predicted = cross_val_predict(oracle, frame[FEATURES], frame.y, cv=LeaveOneOut())
    assert summary["cv_score"] == pytest.approx(metrics.r2_score(frame.y, predicted), abs=0.005)
    assert summary["test_score"] is None


def test_repeats_change_the_score_but_count_each_residual_once():
    once = tune(wave(), *space(), out="once")
    thrice = tune(wave(), *space(), "--repeats", "3", out="thrice")
    assert 0.001 < abs(thrice.summary["cv_score"] / once.summary["cv_score"] - 1) < 0.2
    assert len(thrice.predictions("tuning")) == 120


def test_nested_cross_validation_tests_every_row_with_a_search_of_its_own():
    frame = wave(60)
    run = tune(frame, *space(), "--nested", "3")
    test = run.predictions("test")
    assert sorted(test.index) == list(frame.index)
    assert run.summary["test_score"] == pytest.approx(rmse(test.actual, test.predicted))
    assert run.summary["test_score"] > 1.5 * rmse(frame.y, run.model.predict(frame))
    searches = [Run(Path("run/nested", name)).trials for name in "123"]
    assert len({trials.score.min() for trials in [run.trials, *searches]}) == 4


def test_several_targets_are_tuned_apart_and_never_predict_each_other():
    frame = wave().assign(**{"z/1": lambda table: 100 * table.c})
    tune(frame, "--target", "Y,z/1")
    y, z = Run(Path("run/target-1-y")), Run(Path("run/target-2-z_1"))
    assert y.summary["features"] == z.summary["features"] == FEATURES
    assert [run.summary["importance"][0]["column"] for run in (y, z)] == ["a", "c"]
    assert z.model.target == "z/1"


@pytest.mark.parametrize("model", ["svc", "twsvm"])
def test_classes_are_stratified_and_scored_as_classes(model):
    frame = wave(200).assign(y=lambda t: np.where(t.y.rank() > 160, "=high", "low"))
    run = tune(frame, "--model", model, "--metric", "roc_auc")
    assert run.predictions("test").actual.value_counts().to_dict() == {"low": 32, "'=high": 8}
    assert run.summary["baselines"]["majority"] == 0.5
    assert min(run.summary["test_score"], run.summary["cv_score"]) > 0.9
    assert set(run.model.predict(frame)) == {"=high", "low"}


def test_intervals_cover_new_rows():
    new = wave(2000, seed=1, noise=3)
    lower, upper = tune(wave(600, noise=3), *space()).model.predict_interval(new, coverage=0.9)
    assert np.mean((lower <= new.y) & (new.y <= upper)) == pytest.approx(0.9, abs=0.05)


def test_the_model_reads_a_frame_of_the_training_file_as_the_command_reads_the_file():
    clean = wave(40).assign(
        a=np.arange(1001.0, 1041),
        b=lambda frame: frame.b.round(2).mask(frame.index == 1),
        c=lambda frame: frame.c.mask(frame.index == 2),
        day=pd.date_range("2024-01-01", periods=40),
        maker=["Acme", "None"] * 20,
    )
    spelt = clean.assign(
        a=[f"{a:,.2f} €".translate(str.maketrans(",.", ".,")) for a in clean.a],
        b=clean.b.astype(object).fillna("ND"),
        c=clean.c.fillna(-999),
        day=clean.day.dt.strftime("%m/%d/%Y"),
        maker=clean.maker.mask(clean.index == 0, "ACME."),
    )
    model = tune(spelt, "--target", "y", "--missing", "ND", "--missing=-999").model
    assert main(["predict", "run", "data.csv", "--out", "out.csv"]) == 0
    expected = model.predict(clean)
    np.testing.assert_allclose(pd.read_csv("out.csv").prediction, expected)
    np.testing.assert_allclose(model.predict(pd.read_csv("data.csv")), expected)
    np.testing.assert_allclose(model.predict(spelt.iloc[1].to_dict()), expected[1])
    with pytest.raises(ValueError, match="'25/01/2024' is not written as month, day, year"):
        model.predict(spelt.assign(day="25/01/2024"))


def test_families_are_ranked_together():
    run = tune(wave(), "--model", "svr,twsvr", "--trials", "12")
    assert set(run.trials.param_model) == {"svr", "twsvr"}
    assert run.summary["model"] == run.trials.param_model[run.trials.score.idxmin()]


def test_tanimoto_sees_the_raw_bits_even_beside_another_kernel():
    random = np.random.default_rng(0)
    bits = (random.random((80, 70)) < 0.3).astype(int)
    bits[:, 60] = np.arange(80) % 2
    frame = pd.DataFrame(bits).add_prefix("bit").assign(y=bits[:, 55:65].sum(axis=1))
    run = tune(frame, *space("kernel: [tanimoto, rbf]\nC: 10\ngamma: 1000"))
    assert run.summary["best_params"]["kernel"] == "tanimoto"

    common = bits @ bits.T
    similarity = common / (bits.sum(axis=1)[:, None] + bits.sum(axis=1) - common)
    oracle = TransformedTargetRegressor(
        svm.SVR(kernel="precomputed", C=10), transformer=StandardScaler()
    )
    expected = oracle.fit(similarity, frame.y).predict(similarity)
    np.testing.assert_allclose(run.model.predict(frame), expected, atol=0.01)
    assert len(run.summary["importance"]) == 50


def test_a_winner_at_the_edge_is_pointed_out(capsys):
    run = tune(wave(300), *space("C: [0.03, 0.1, 0.3]\ngamma: [0.001, 1, 1000]"))
    assert "C, 0.3, is at the edge" in advice(run)
    assert "gamma" not in advice(run)
    assert "a higher one may be better" in capsys.readouterr().out


def test_an_edge_of_gamma_is_given_as_the_space_writes_it():
    run = tune(wave(), *space("C: 1\ngamma: [0.003, 0.03, 0.3]"))
    assert "gamma, 0.1, is at the edge of its range (the space's 0.003 to 0.3," in advice(run)


def test_a_constant_winner_is_pointed_out():
    assert "predicts a constant" in advice(tune(wave(), *space("epsilon: 10")))


def test_a_winner_that_a_linear_model_beats_is_pointed_out():
    frame = wave().assign(y=lambda table: table.a - table.b)
    assert "ridge model is at least as good" in advice(tune(frame, *space()))


def test_folds_with_a_constant_target_do_not_inflate_r2():
    run = tune(wave(80).assign(y=[5.0, 7.0] + [0.0] * 78), "--metric", "r2", "--test-size", "0")
    known = run.predictions("tuning")
    pooled = metrics.r2_score(known.actual, known.predicted)
    assert run.summary["cv_score"] == pytest.approx(pooled, abs=0.01)


def test_a_column_that_gives_the_target_away_is_named_last(capsys):
    tune(wave().assign(twice=lambda table: 2 * table.y), "--target", "y")
    assert capsys.readouterr().out.splitlines()[-1].startswith("Warning: 'twice'")
