"""SearchCV against GridSearchCV on LIBSVM, with nothing changed but the name."""

import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import sklearn
from scipy.stats import loguniform
from sklearn import svm
from sklearn.base import clone, is_classifier
from sklearn.compose import ColumnTransformer, TransformedTargetRegressor
from sklearn.decomposition import PCA
from sklearn.exceptions import FitFailedWarning, NotFittedError
from sklearn.gaussian_process.kernels import RBF, Matern
from sklearn.linear_model import Ridge
from sklearn.metrics import make_scorer, mean_pinball_loss, r2_score
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import (
    GridSearchCV,
    GroupKFold,
    LeaveOneOut,
    cross_val_predict,
    cross_val_score,
)
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import MinMaxScaler, OneHotEncoder, StandardScaler

import rayscreen
from rayscreen import RayscreenError, SearchCV
from rayscreen.models.registry import MODELS
from rayscreen.search.pipeline import parameter_prefix
from tests.search.problems import FOLDS, classification, regression

X, y = regression()
WEIGHTS = np.random.default_rng(0).uniform(0.2, 3, len(y))
C = [0.3, 3.0, 10.0]
ADDED_KEYS = ["status", "route", "source_trial", "screened_proved", "screened_set_aside"]


def svr(**params):
    return svm.SVR(tol=1e-6, **params)


def scaled(final=None):
    return Pipeline([("scale", StandardScaler()), ("svr", final or svr())])


def agree(estimator, grid, X=X, y=y, fit=None, **options):
    """Fit both searches, compare all that they report, and return ours."""
    options = {"cv": FOLDS, **options}
    ours = SearchCV(estimator, grid, **options).fit(X, y, **(fit or {}))
    theirs = GridSearchCV(estimator, grid, **options).fit(X, y, **(fit or {}))
    assert list(ours.cv_results_) == [*theirs.cv_results_, *ADDED_KEYS]
    assert ours.cv_results_["params"] == theirs.cv_results_["params"]
    for key, expected in theirs.cv_results_.items():
        found = ours.cv_results_[key]
        if key.startswith("param_"):
            assert found.dtype == expected.dtype
            assert found.tolist() == expected.tolist()
        elif key.startswith("rank_"):
            np.testing.assert_array_equal(found, expected, strict=True)
        elif key != "params" and not key.endswith("_time"):
            np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-4, err_msg=key)
    public = {name for name in vars(theirs) if name.endswith("_") and name[0] != "_"}
    assert public == {name for name in vars(ours) if name.endswith("_")} - {
        "trials_",
        "stopped_by_",
    }
    for name in public & {"best_index_", "best_params_", "n_splits_", "multimetric_"}:
        assert getattr(ours, name) == getattr(theirs, name)
    if theirs.refit and is_classifier(estimator):
        np.testing.assert_array_equal(ours.predict(X), theirs.predict(X))
    elif theirs.refit:
        np.testing.assert_allclose(ours.predict(X), theirs.predict(X), rtol=1e-3, atol=1e-3)
    return ours


def test_a_list_of_grids_with_train_scores():
    grid = [{"kernel": ["linear"], "C": [0.01, 1]}, {"C": C, "gamma": ["scale", 0.02]}]
    search = agree(svr(), grid, return_train_score=True)
    assert type(search.best_estimator_) is rayscreen.SVR
    assert search.score(X, y) == r2_score(y, search.predict(X))
    assert search.n_features_in_ == 5
    assert search.cv_results_["source_trial"].count() >= 5


def test_earlier_steps_and_replaced_steps():
    pipeline = Pipeline([("scale", StandardScaler()), ("pca", PCA()), ("svr", svr())])
    grid = [
        {"scale": [MinMaxScaler(), "passthrough"], "pca__n_components": [2, 4], "svr__C": [1, 5]},
        {"pca": [None], "svr": [svr(kernel="linear"), svr(epsilon=0.3)], "svr__C": [0.02, 2]},
    ]
    search = agree(pipeline, grid)
    assert type(search.best_estimator_[-1]) is rayscreen.SVR
    assert not hasattr(pipeline["scale"], "mean_")


def test_the_final_step_may_be_a_placeholder():
    agree(scaled("passthrough"), {"svr": [svr()], "svr__C": C}, scoring="r2")


@pytest.mark.parametrize(
    "target",
    [
        {"transformer": StandardScaler()},
        {"transformer": StandardScaler(with_mean=False)},
        {"func": np.log, "inverse_func": np.exp},
    ],
)
def test_nested_wrappers(target):
    estimator = make_pipeline(MinMaxScaler(), TransformedTargetRegressor(scaled(), **target))
    grid = {"transformedtargetregressor__regressor__svr__C": [0.01, 0.1]}
    scoring = ["r2", "neg_median_absolute_error"]
    search = agree(
        estimator, grid, y=50 + 10 * y, scoring=scoring, refit="r2", return_train_score=True
    )
    inner = search.best_estimator_[-1]
    assert not hasattr(inner.regressor[-1], "machine_")
    refitted = clone(search.best_estimator_).fit(X, 50 + 10 * y)
    np.testing.assert_allclose(refitted.predict(X), search.predict(X), rtol=1e-5)


def test_a_data_frame_with_groups():
    frame = pd.DataFrame(X, columns=list("abcde"), index=np.arange(len(y))[::-1])
    frame["kind"] = np.where(y > 0.5, "high", "low")
    columns = ColumnTransformer([("kind", OneHotEncoder(), ["kind"])], remainder=StandardScaler())
    search = agree(
        make_pipeline(columns, svr()),
        {"svr__C": C},
        frame,
        pd.Series(y, frame.index),
        {"groups": np.arange(len(y)) % 7},
        cv=GroupKFold(3),
    )
    assert list(search.feature_names_in_) == list(frame)


@pytest.mark.parametrize("convert", [scipy.sparse.coo_matrix, np.ndarray.tolist, np.float32])
def test_other_containers(convert):
    agree(svr(), {"C": C}, convert(X), y.tolist())


def test_a_precomputed_kernel():
    agree(svr(kernel="precomputed"), {"C": C}, rbf_kernel(X, gamma=0.1), return_train_score=True)


def test_a_step_that_overwrites_its_input():
    estimator = make_pipeline(StandardScaler(copy=False), svr())
    options = {"cv": FOLDS, "refit": False, "return_train_score": True}
    ours = SearchCV(estimator, {"svr__C": C}, **options).fit(X, y).cv_results_
    theirs = GridSearchCV(scaled(), {"svr__C": C}, **options).fit(X, y).cv_results_
    for key in ("mean_test_score", "mean_train_score"):
        np.testing.assert_allclose(ours[key], theirs[key], atol=1e-4)


def support_vectors(estimator, X, y):
    return {"few": -len(estimator[-1].support_), "r2": estimator.score(X, y)}


@pytest.mark.parametrize(
    "options",
    [
        {"scoring": make_scorer(mean_pinball_loss, alpha=0.9, greater_is_better=False)},
        {"scoring": lambda estimator, X, y: -np.abs(estimator.predict(X) - y).max()},
        {"scoring": support_vectors, "refit": "r2"},
        {"scoring": {"a": "neg_max_error", "b": "r2"}, "refit": "b"},
        {"scoring": ("r2", "explained_variance"), "refit": False},
        {"refit": False},
        {"refit": lambda results: int(results["mean_test_score"].argmin())},
    ],
)
def test_scorers_and_refits(options):
    agree(scaled(), {"svr__epsilon": [0.01, 0.3, 0.8]}, **options)


@pytest.mark.parametrize("scoring", [None, "neg_mean_squared_error", "neg_median_absolute_error"])
def test_weights_count_in_fitting_and_scoring(scoring):
    agree(svr(gamma=0.1), {"C": C}, fit={"sample_weight": WEIGHTS}, scoring=scoring)


def test_a_scorer_without_weights_is_pointed_out():
    with pytest.warns(UserWarning, match="does not support sample_weight"):
        fit = {"sample_weight": WEIGHTS}
        agree(svr(gamma=0.1), {"C": C}, fit=fit, scoring="neg_max_error")


def test_fit_parameters_of_steps():
    fit = {"svr__sample_weight": WEIGHTS, "scale__sample_weight": WEIGHTS.tolist()}
    agree(scaled(svr(gamma=0.1)), {"svr__C": C}, fit=fit)


def test_bare_weights_reach_the_end_of_a_pipeline():
    estimator = make_pipeline("passthrough", svr(gamma=0.1))
    ours = SearchCV(estimator, {"svr__C": C}, cv=FOLDS).fit(X, y, sample_weight=WEIGHTS)
    theirs = GridSearchCV(svr(gamma=0.1), {"C": C}, cv=FOLDS).fit(X, y, sample_weight=WEIGHTS)
    assert ours.best_score_ == pytest.approx(theirs.best_score_, abs=1e-4)


def test_metadata_routing():
    with sklearn.config_context(enable_metadata_routing=True):
        final = svr(gamma=0.1).set_fit_request(sample_weight=True)
        estimator = make_pipeline(StandardScaler().set_fit_request(sample_weight=False), final)
        scoring = make_scorer(r2_score).set_score_request(sample_weight=True)
        fit = {"sample_weight": WEIGHTS, "groups": np.arange(len(y)) % 7}
        agree(estimator, {"svr__C": C}, fit=fit, scoring=scoring, cv=GroupKFold(3))


@pytest.mark.parametrize("wrap", ["bare", "pipeline", "nested"])
@pytest.mark.parametrize("scorers", ["own", "one", "several"])
def test_metadata_under_other_names(wrap, scorers):
    def weighted(metric, alias):
        return make_scorer(metric).set_score_request(sample_weight=alias)

    with sklearn.config_context(enable_metadata_routing=True):
        estimator = svr(gamma=0.1).set_fit_request(sample_weight="fitting")
        estimator.set_score_request(sample_weight="w")
        if wrap != "bare":
            scaler = StandardScaler().set_fit_request(sample_weight="w")
            estimator = make_pipeline(
                scaler, make_pipeline(estimator) if wrap == "nested" else estimator
            )
        fit = {"fitting": WEIGHTS, "w": WEIGHTS[::-1] ** 4, "lab": np.arange(len(y)) % 7}
        options = {"cv": GroupKFold(3).set_split_request(groups="lab")}
        if scorers == "several":
            fit["sample_weight"] = WEIGHTS**3
            aliases = {"a": "w", "b": True, "c": False, "d": "fitting"}
            scoring = {name: weighted(r2_score, alias) for name, alias in aliases.items()}
            options |= {"scoring": scoring, "refit": "a"}
        elif scorers != "own":
            options["scoring"] = weighted(r2_score, "w")
        grid = {parameter_prefix(estimator) + "C": C[:2]}
        if scorers != "own" or wrap == "bare":
            agree(estimator, grid, fit=fit, return_train_score=True, **options)
            return
        # scikit-learn cannot score a Pipeline by its own `score` with an alias.
        theirs = GridSearchCV(estimator, grid, scoring=weighted(r2_score, "w"), **options)
        ours = SearchCV(estimator, grid, **options).fit(X, y, **fit)
        assert ours.best_score_ == pytest.approx(theirs.fit(X, y, **fit).best_score_, rel=1e-4)


@pytest.mark.parametrize(
    "grid",
    [
        {"svr__C": [0.03, 0.3]},
        {"svr__kernel": [Matern(nu=0.5), 2 * RBF([1, 2, 3, 4, 5]), RBF(2), "rbf"]},
        {"svr__kernel__length_scale": [1.0, 4.0]},
        {"svr__kernel": [RBF(), Matern(nu=0.5)], "svr__kernel__length_scale": [2.0, 4.0]},
    ],
)
def test_kernel_objects(grid):
    agree(scaled(svr(kernel=Matern(2.0))), grid)
    bare = {name.removeprefix("svr__"): values for name, values in grid.items()}
    agree(rayscreen.TSVR(kernel=Matern(2.0)), bare)


@pytest.mark.parametrize("in_grid", [False, True])
def test_libsvms_limit_on_iterations_costs_no_candidate_its_score(in_grid):
    grid = {"svr__C": C, **({"svr__max_iter": [5]} if in_grid else {})}
    search = SearchCV(scaled(svr(max_iter=-1 if in_grid else 5)), grid).fit(X, y)
    exact = GridSearchCV(scaled(), {"svr__C": C}).fit(X, y)
    scores = search.cv_results_["mean_test_score"]
    np.testing.assert_allclose(scores, exact.cv_results_["mean_test_score"], rtol=1e-3)
    np.testing.assert_allclose(search.predict(X), exact.predict(X), atol=1e-3)


@pytest.mark.parametrize("refit", [True, lambda results: np.nanargmax(results["mean_test_score"])])
def test_an_unconverged_candidate_shows_its_score_and_cannot_win(refit):
    grid = [{"svr__C": [10.0], "svr__max_iter": [40]}, {"svr__C": [1e-3]}]
    with pytest.warns(FitFailedWarning, match="converged"):
        search = SearchCV(scaled(rayscreen.SVR()), grid, refit=refit).fit(X, y)
    inexact, exact = search.cv_results_["mean_test_score"]
    assert inexact > exact
    assert (search.best_index_, list(search.cv_results_["rank_test_score"])) == (1, [2, 1])


@pytest.mark.parametrize("kernel", ["rbf", "linear"])
@pytest.mark.parametrize(("unit", "offset"), [(1e-3, 0), (1e-4, 5), (1e-9, 0)])
def test_scores_do_not_depend_on_the_targets_unit(kernel, unit, offset):
    def grid(unit):
        return {"svr__C": [unit * value for value in C], "svr__epsilon": [0.05 * unit, unit]}

    X, y = regression(150)
    small = SearchCV(scaled(svm.SVR(kernel=kernel)), grid(unit), cv=FOLDS).fit(X, offset + unit * y)
    usual = GridSearchCV(scaled(svr(kernel=kernel)), grid(1), cv=FOLDS).fit(X, y)
    scores = small.cv_results_["mean_test_score"]
    np.testing.assert_allclose(scores, usual.cv_results_["mean_test_score"], atol=2e-3)
    np.testing.assert_allclose((small.predict(X) - offset) / unit, usual.predict(X), atol=0.02)


@pytest.mark.parametrize("name", MODELS)
def test_a_loose_tolerance_gives_every_family_its_own_score(name):
    X, y = regression(150)
    family, grid = MODELS[name], {"svr__C": C}
    y, scoring = (y > 0, "roc_auc") if is_classifier(family()) else (y, "r2")
    loose = SearchCV(scaled(family(tol=10.0)), grid, cv=FOLDS, scoring=scoring).fit(X, y)
    exact = GridSearchCV(scaled(family(tol=1e-7)), grid, cv=FOLDS, scoring=scoring).fit(X, y)
    scores = loose.cv_results_["mean_test_score"]
    np.testing.assert_allclose(scores, exact.cv_results_["mean_test_score"], atol=5e-3)


@pytest.mark.parametrize(("n_classes", "scoring"), [(2, "roc_auc"), (3, None), (3, "f1_macro")])
def test_classifiers(n_classes, scoring):
    X, labels = classification(n_classes)
    search = agree(svm.SVC(tol=1e-6), {"C": C}, X, labels, scoring=scoring, cv=3)
    assert is_classifier(search)
    assert set(search.classes_) == set(labels)
    assert len(search.decision_function(X)) == len(X)
    assert not hasattr(search, "predict_proba")


@pytest.mark.filterwarnings("ignore:One or more of the test scores")
@pytest.mark.parametrize("error_score", [np.nan, -7])
def test_error_score(error_score):
    with pytest.warns(FitFailedWarning):
        search = agree(svr(), {"C": [-1.0, 1.0]}, error_score=error_score)
    assert list(search.cv_results_["status"]) == ["failed", "ok"]


def test_a_failed_candidate_never_wins_by_its_error_score():
    search = SearchCV(svr(), {"C": [-1, 1]}, scoring="neg_mean_squared_error", error_score=0)
    with pytest.warns(FitFailedWarning, match="C"):
        search.fit(X, y)
    assert search.best_params_ == {"C": 1}
    assert list(search.cv_results_["rank_test_score"]) == [2, 1]


@pytest.mark.filterwarnings("ignore:Scoring failed")
def test_a_scorer_that_fails_beside_others_gets_the_error_score():
    scoring = {"log": "neg_mean_squared_log_error", "r2": "r2"}
    with pytest.warns(FitFailedWarning, match="Logarithmic"):
        agree(svr(), {"C": C}, y=y - 9, scoring=scoring, refit="r2", error_score=-7)


def test_error_score_raise_gives_the_original_error():
    def broken(estimator, X, y):
        raise ZeroDivisionError("mine")

    with pytest.raises(ZeroDivisionError, match="mine"):
        SearchCV(svr(), {"C": C}, scoring=broken, error_score="raise").fit(X, y)


def test_clone_pickle_and_cross_validation_around_it():
    grid = {"svr__C": [0.1, 1]}
    search = SearchCV(scaled(), param_grid=grid, cv=2, n_jobs=1, pre_dispatch="n_jobs")
    with pytest.raises(NotFittedError):
        search.predict(X)
    restored = pickle.loads(pickle.dumps(clone(search).fit(X, y)))
    np.testing.assert_array_equal(restored.predict(X), search.fit(X, y).predict(X))
    expected = cross_val_score(GridSearchCV(scaled(), grid, cv=2), X, y, cv=2)
    np.testing.assert_allclose(cross_val_score(search, X, y, cv=2), expected, atol=1e-4)
    assert not hasattr(search.set_params(refit=False).fit(X, y), "best_estimator_")


def test_leave_one_out_pools_r2():
    search = SearchCV(scaled(), {"svr__C": [3.0]}, cv=LeaveOneOut()).fit(X[:20], y[:20])
    predicted = cross_val_predict(scaled(svr(C=3)), X[:20], y[:20], cv=LeaveOneOut())
    assert search.best_score_ == pytest.approx(r2_score(y[:20], predicted), abs=1e-4)
    assert search.cv_results_["mean_test_score"][0] == search.best_score_


def test_the_arguments_of_randomized_search(capsys):
    space = {"C": loguniform(0.1, 10)}
    state = np.random.RandomState(0)
    search = SearchCV(svr(), param_distributions=space, n_iter=4, random_state=state, verbose=2)
    assert len(search.fit(X, y).to_study().trials) == 4
    lines = capsys.readouterr().out.splitlines()
    assert lines[0] == "Fitting 5 folds for each of 4 candidates, totalling 20 fits"
    assert lines[-1].startswith("[4/4] C=")


@pytest.mark.parametrize(("final", "space"), [(svr(), "quick"), (rayscreen.TWSVR(), None)])
def test_a_packaged_space_in_a_pipeline(final, space):
    search = SearchCV(scaled(final), space, "random", 4, cv=2, random_state=0).fit(X, y)
    winner = search.best_estimator_[-1]
    assert type(winner).__name__ == type(final).__name__
    again = clone(search.estimator).set_params(**search.best_params_).fit(X, y)
    np.testing.assert_allclose(again.predict(X), search.predict(X), atol=1e-3)


def test_the_winner_among_a_files_families_can_be_set_on_the_estimator(tmp_path):
    (tmp_path / "two.yaml").write_text("- {model: svr, C: 1e-3}\n- {model: twsvr, ridge: 0.1}")
    estimator = TransformedTargetRegressor(scaled())
    search = SearchCV(estimator, tmp_path / "two.yaml", cv=2).fit(X, y)
    assert search.best_params_ == search.cv_results_["params"][1]
    again = estimator.set_params(**search.best_params_).fit(X, y)
    np.testing.assert_allclose(again.predict(X), search.predict(X), atol=1e-6)


def test_a_candidate_that_is_listed_twice_has_two_rows_and_one_trial():
    search = agree(svr(), [{"C": [0.3, 3]}, {"C": [3, 1]}])
    assert [trial.number for trial in search.trials_] == [0, 1, 1, 2]


def test_families_are_ranked_together():
    search = SearchCV(scaled(), {"model": ["svr", "twsvr"], "C": [1.0]}, cv=FOLDS).fit(X, y)
    expected = [
        cross_val_score(scaled(final), X, y, cv=FOLDS).mean()
        for final in (svr(), rayscreen.TWSVR(tol=1e-6))
    ]
    np.testing.assert_allclose(search.cv_results_["mean_test_score"], expected, atol=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"space": {"c": [1]}}, "Invalid parameter 'c'"),
        ({"estimator": scaled(), "space": {"svm__C": [1]}}, "'svm'"),
        ({"estimator": Ridge(), "space": None}, "Ridge.*as a dict"),
        ({"param_grid": {"C": [1]}}, "only one of space and param_grid"),
        ({"scoring": "mse"}, "Unknown scoring 'mse'"),
        ({"scoring": ["r2", "neg_max_error"]}, "refit must be"),
        ({"scoring": support_vectors, "estimator": scaled()}, "refit must be"),
        ({"scoring": lambda estimator, X, y: "good"}, "must return a number"),
        ({"scoring": lambda estimator, X, y: np.inf}, "the score is inf"),
        ({"error_score": "ignore"}, "error_score"),
        ({"engine": "spark"}, "local or ray"),
        ({"n_jobs": 0}, "n_jobs"),
        ({"time_budget": -1}, "time budget"),
        ({"resume": True}, "folder"),
        ({"cv": []}, "no folds"),
        ({"cv": [([0, 1], [1000])]}, "does not fit"),
        ({"space": {"C": [-1, -2]}}, "(?s)All the 4 fits failed.*C"),
        ({"estimator": svr(kernel="precomputed")}, "square"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(RayscreenError, match=message):
        SearchCV(**{"estimator": svr(), "space": {"C": [1]}, "cv": 2, **options}).fit(X, y)


def test_bad_data_is_named():
    search = SearchCV(svr(), {"C": C}, cv=2)
    with pytest.raises(RayscreenError, match="NaN"):
        search.fit(np.where(X > 4.5, np.nan, X), y)
    with pytest.raises(RayscreenError, match="each target"):
        search.fit(X, X)
    with pytest.raises(RayscreenError, match="no argument 'weight'"):
        search.fit(X, y, weight=WEIGHTS)
