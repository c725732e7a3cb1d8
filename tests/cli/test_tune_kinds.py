"""The default search: its kinds of model, its blend, and what it says of them."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.metrics import root_mean_squared_error

from rayscreen import SVR, RayscreenError, SearchCV
from rayscreen.models.scaling import LearntScaler
from rayscreen.runs.blending import MOST_MEMBERS, blend_weights
from tests.cli.commands import refusal, space, tune, wave, write

DEFAULT = ["--space", "default", "--trials", "15"]


def with_useless_columns(frame, count=10):
    noise = np.random.default_rng(1).normal(size=(len(frame), count))
    return pd.DataFrame(noise).add_prefix("noise").join(frame)


def spectra(rows=90):
    """The target is one peak's height beside another's, under each row's own gain and offset."""
    random, place = np.random.default_rng(0), np.linspace(0, 1, 40)
    peaks = np.exp(-(((place - np.array([[0.3], [0.7]])) / 0.15) ** 2))
    share = random.uniform(0, 1, rows)
    gain, offset = random.uniform(0.3, 3, (rows, 1)), random.normal(0, 5, (rows, 1))
    curves = pd.DataFrame(gain * (peaks[0] + share[:, None] * peaks[1]) + offset).add_prefix("nm")
    return pd.DataFrame({"site": random.choice(["p", "q"], rows)}).join(curves).assign(y=share)


@pytest.mark.parametrize("model", ["svr", "twsvr"])
def test_learnt_scales_beat_the_plain_model_and_are_named(capsys, model):
    frame = with_useless_columns(wave(160))
    plain = tune(frame, "--model", model, "--trials", "15", out="plain").summary
    run = tune(frame, "--model", model, *DEFAULT)
    summary = run.summary
    assert summary["test_score"] < plain["test_score"] / 3
    assert {each["column"] for each in summary["scales"][:2]} == {"a", "b"}
    assert "Its learnt scales lean on " in capsys.readouterr().out
    assert set(run.trials.param_kernel) == {"rbf", "laplacian", "matern12", "matern32"}
    assert run.trials.param_scales.isna().any() and set(run.trials.param_target.dropna()) == {
        "plain"
    }
    new = with_useless_columns(wave(200, seed=5))
    assert root_mean_squared_error(new.y, run.model.predict(new)) < 2 * summary["test_score"]


def test_classes_gain_from_scales_too():
    frame = with_useless_columns(wave(200))
    frame["y"] = pd.qcut(frame.y, 3, labels=["low", "middle", "high"])
    plain = tune(frame, "--model", "svc", out="plain").summary
    summary = tune(frame, "--model", "svc", *DEFAULT).summary
    assert summary["test_score"] > plain["test_score"] + 0.1


def test_scales_are_learnt_in_each_fold_with_its_weights_and_never_on_scored_rows(monkeypatch):
    seen, fit = [], LearntScaler.fit
    monkeypatch.setattr(
        LearntScaler, "fit", lambda self, X, y, w: seen.append((y, w)) or fit(self, X, y, w)
    )
    frame = wave(60).assign(w=np.linspace(1, 3, 60))
    keys = space("kernel: laplacian\nscales: learnt\nC: [1, 10]\n")
    run = tune(frame, "--target", "y", "--weight", "w", *keys)
    rows = [{np.abs(frame.y - value).argmin() for value in y} for y, _ in seen]
    *folds, everything, tuning = rows
    assert len(everything) == 60 and tuning == set(run.predictions("tuning").index)
    unseen = [tuning - fold for fold in folds]
    assert len(folds) == 5 and sorted(row for part in unseen for row in part) == sorted(tuning)
    for own, (_, weights) in zip(rows, seen, strict=True):
        np.testing.assert_allclose(weights, frame.w[sorted(own)] / 2)


def test_the_test_rows_have_no_say_in_the_kinds_or_the_blend():
    frame = wave(80)
    first = tune(frame, *DEFAULT, out="first")
    frame.loc[first.predictions("test").index[:3], "y"] *= 50
    second = tune(frame, *DEFAULT, out="second")
    assert second.summary["members"] == first.summary["members"]
    np.testing.assert_allclose(second.trials.score, first.trials.score)


def test_a_skewed_target_is_transformed_and_scored_in_its_own_units():
    frame = wave(150, noise=0.1)
    frame["y"] = np.exp(frame.y / 6)
    run = tune(frame, "--space", "default", "--trials", "26", "--single")
    assert set(run.trials.param_target.dropna()) == {"plain", "sqrt", "log"}
    assert run.summary["best_params"]["target"] != "plain" and len(run.summary["members"]) == 1
    test, tuning = run.predictions("test"), run.predictions("tuning")
    error = root_mean_squared_error(test.actual, test.predicted)
    assert run.summary["test_score"] == pytest.approx(error) and error < 0.1 * frame.y.std()
    pooled = root_mean_squared_error(tuning.actual, tuning.predicted)
    assert run.summary["cv_score"] == pytest.approx(pooled, rel=0.2)
    X = frame.drop(columns="y")
    trees = HistGradientBoostingRegressor().fit(X.drop(test.index), frame.y.drop(test.index))
    expected = root_mean_squared_error(test.actual, trees.predict(X.loc[test.index]))
    assert run.summary["baselines"]["gradient boosting"] == pytest.approx(expected, rel=0.05)


def test_no_baseline_depends_on_the_units_of_the_target():
    frame = wave(80)
    usual = tune(frame, "--trials", "1").summary["baselines"]
    for unit in (1e-90, 1e90):
        run = tune(frame.assign(y=frame.y * unit), "--trials", "1", out=f"in{unit}")
        found = {name: score / unit for name, score in run.summary["baselines"].items()}
        assert found == pytest.approx(usual, rel=1e-3)


def test_spectra_are_recognised_and_prepared(capsys):
    frame = spectra()
    run = tune(frame, "--space", "default", "--trials", "18")
    assert "'nm0' to 'nm39' look like spectra" in capsys.readouterr().out
    assert run.summary["best_params"]["snv"] is True and run.summary["test_score"] < 0.03
    assert np.abs(run.model.predict(frame) - frame.y).mean() < 0.03


def test_a_large_table_starts_on_a_sample_and_resumes_on_all_rows():
    ranges = "C: {low: 1, high: 10, log: true, widen: true}\nkernel: [rbf, laplacian]\nsample: 100"
    Path("large.yaml").write_text(ranges)
    frame, options = wave(500), ["--space", "large.yaml"]
    trials = tune(frame, *options, "--trials", "16").trials
    assert list(trials.param_sample.notna()) == [True] * 12 + [False] * 4
    assert trials.score[12:].min() < trials.score[:12].min()
    run = tune(frame, *options, "--trials", "20", "--resume")
    assert run.trials.param_sample.notna().sum() == 12 and len(run.trials) == 20
    assert "sample" not in run.summary["best_params"]
    assert "param_sample" not in tune(wave(200), *options, out="small").trials


def test_dates_without_time_get_a_line_and_trees_that_win_get_another(capsys):
    frame = wave(200).assign(day=pd.date_range("2024-01-01", periods=200))
    frame["y"] = 10.0 * (frame.a.round() % 2)
    frame["a"] = frame.a.round()
    tune(frame, "--target", "y")
    said = capsys.readouterr().out
    assert "not how well it forecasts. For that, add --time day" in said
    assert "gradient boosting is at least as good" in said
    tune(frame, "--target", "y", "--time", "day", out="forward")
    assert "how well it forecasts" not in capsys.readouterr().out


def test_intervals_that_fail_on_the_test_rows_get_a_line(capsys):
    frame = wave(300).assign(day=np.arange(300))
    tune(frame, "--target", "y", "--time", "day", out="steady")
    assert "intervals hold only" not in capsys.readouterr().out
    frame.loc[240:, "y"] += 100
    tune(frame, "--target", "y", "--time", "day")
    assert "The 90% intervals hold only 0% of the test rows" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ("target: log", "transforms the target, which holds -"),
        ("derivative: 1", "is for spectra, but no 30"),
        ("kernel: tanimoto\nscales: learnt", "neither scales nor spectra"),
        ("scales: learned", "line 1: scales must be"),
        ("C: {low: 1, high: 9, widen: true}", "only a log range"),
    ],
)
def test_a_preparation_that_cannot_be_made_is_refused(capsys, keys, cause):
    frame = wave(40)
    assert cause in refusal(capsys, write(frame.assign(y=frame.y - 50)), *space(keys))


def test_searchcv_points_to_the_transformers():
    with pytest.raises(RayscreenError, match="put LearntScaler"):
        SearchCV(SVR(), "default").fit(np.eye(10), np.arange(10))


def test_a_blend_takes_models_whose_errors_differ_and_no_others():
    random = np.random.default_rng(0)
    own = random.normal(size=(7, 4000))

    def weights(errors):
        return blend_weights(lambda w: float(np.std(w @ errors)), len(errors))

    np.testing.assert_allclose(weights(np.array([own[0], own[0] * 1.1, own[1]])), [0.5, 0, 0.5])
    np.testing.assert_allclose(weights(np.array([own[0], own[0] + own[1], 30 * own[2]])), [1, 0, 0])
    assert np.count_nonzero(weights(own)) == MOST_MEMBERS and weights(own).sum() == pytest.approx(1)
