"""What the fast route cannot take, against GridSearchCV on the same estimator."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from optuna.samplers import NSGAIISampler
from scipy.stats import expon, randint
from sklearn import svm
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.cross_decomposition import PLSRegression
from sklearn.ensemble import BaggingRegressor
from sklearn.exceptions import FitFailedWarning
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import Ridge
from sklearn.metrics.pairwise import rbf_kernel, sigmoid_kernel
from sklearn.model_selection import GridSearchCV, LeaveOneOut, ParameterSampler, cross_val_predict
from sklearn.multioutput import MultiOutputRegressor
from sklearn.neighbors import KernelDensity
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import StandardScaler

import rayscreen
from rayscreen import RayscreenError, SearchCV
from tests.search.problems import FOLDS, classification, regression

X, y = regression(60)
POINTS, LABELS = classification()
C = {"C": [0.3, 3.0]}
FAST, GENERAL = ["fast"], ["general"]


class Resampling(Pipeline):
    """Treats the rows in its own way, as imbalanced-learn's pipeline does."""

    def fit(self, X, y):
        return super().fit(X[::2], y[::2])


def svr(**params):
    return svm.SVR(tol=1e-6, **params)


def scaled(final, kind=Pipeline):
    return kind([("scale", StandardScaler()), ("model", final)])


def shared_letters(A, B):
    return np.array([[len(set(a) & set(b)) for b in B] for a in A], float)


def agree(estimator, grid, routes, X=X, y=y, fit=None, **options):
    ours = SearchCV(estimator, grid, cv=FOLDS, **options).fit(X, y, **(fit or {}))
    theirs = GridSearchCV(estimator, grid, cv=FOLDS, **options).fit(X, y, **(fit or {}))
    for key in (key for key in theirs.cv_results_ if key.endswith("_score")):
        np.testing.assert_allclose(ours.cv_results_[key], theirs.cv_results_[key], atol=2e-5)
    assert list(ours.cv_results_["route"]) == routes
    if y is not None:
        assert ours.score(X, y) == pytest.approx(theirs.score(X, y), abs=2e-5)
    return ours


@pytest.mark.parametrize(
    ("estimator", "grid", "routes"),
    [
        (svm.NuSVR(), C, GENERAL * 2),
        (svm.LinearSVR(random_state=0, tol=0.1, max_iter=10**5), C, GENERAL * 2),
        (svr(), {"kernel": ["sigmoid", "rbf"]}, GENERAL + FAST),
        (svr(kernel="sigmoid"), {"kernel": ["sigmoid", "rbf"]}, GENERAL + FAST),
        (svr(gamma=2.0), {"C": [1.0, np.inf]}, FAST + GENERAL),
        (scaled(svr(kernel="poly")), {"model__coef0": [-1.0, 1.0]}, GENERAL + FAST),
        (scaled(svr()), {"model": [svr(), PLSRegression(2)]}, FAST + GENERAL),
        (svr(), {"kernel": [rbf_kernel, sigmoid_kernel]}, FAST + GENERAL),
        (BaggingRegressor(svr(), 2, random_state=0), {"estimator__C": [1]}, GENERAL),
    ],
)
def test_regressors(estimator, grid, routes):
    agree(estimator, grid, routes, return_train_score=True)


def test_a_nested_model_becomes_ours():
    grid, targets = {"estimator__kernel": ["rbf"]}, np.c_[y, y**2]
    search = agree(MultiOutputRegressor(svr()), grid, GENERAL, y=targets)
    assert type(search.best_estimator_.estimators_[1]) is rayscreen.SVR
    search = agree(scaled(svr(), Resampling), {"model__C": [2]}, GENERAL)
    assert type(search.best_estimator_[-1]) is rayscreen.SVR


def test_a_model_inside_another_search_stays():
    agree(GridSearchCV(svr(), {"kernel": ["sigmoid"]}, cv=2), {"estimator__C": [1]}, GENERAL)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    ("estimator", "grid"),
    [
        (CalibratedClassifierCV(svm.SVC(tol=1e-6), cv=2), {"estimator__C": [1, 3]}),
        (CalibratedClassifierCV(FrozenEstimator(svm.SVC().fit(POINTS, LABELS))), {"cv": [2, 3]}),
        (svm.SVC(probability=True, random_state=0), C),
    ],
)
def test_probabilities(estimator, grid):
    agree(estimator, grid, GENERAL * 2, POINTS, LABELS, scoring="neg_log_loss", n_jobs=None)


@pytest.mark.parametrize(("kernel", "route"), [(rbf_kernel, FAST), (sigmoid_kernel, GENERAL)])
def test_only_libsvm_gives_its_answer_on_an_indefinite_matrix(kernel, route):
    agree(svr(kernel="precomputed"), C, route * 2, kernel(X - X.mean(axis=0)))


def test_a_kernel_on_strings():
    words = ["".join(np.array(list("abcde"))[row > X.mean(axis=0)]) for row in X]
    agree(svr(kernel=shared_letters), C, GENERAL * 2, words)


@pytest.mark.parametrize(("final", "route"), [(svr(), FAST), (svm.NuSVR(), GENERAL)])
def test_an_arrow_table(final, route):
    table = pa.Table.from_pandas(pd.DataFrame(X, columns=list("abcde")))
    search = agree(scaled(final), {"model__C": [1, 3]}, route * 2, table, pa.chunked_array([y]))
    assert list(search.feature_names_in_) == list("abcde")


def test_no_target():
    agree(KernelDensity(), {"bandwidth": [0.5, 1]}, GENERAL * 2, y=None)


def test_whole_number_weights_leave_gamma_as_scikit_learn_has_it():
    fit = {"sample_weight": np.where(X[:, 4] > 3, 5, np.arange(len(y)) % 2)}
    agree(svr(), C, FAST * 2, fit=fit)
    agree(MultiOutputRegressor(svr()), {"estimator__C": [1]}, GENERAL, y=np.c_[y, -y], fit=fit)


def test_leave_one_out_is_pooled_on_both_routes():
    search = SearchCV(Ridge(), {}, cv=LeaveOneOut()).fit(X[:9], y[:9])
    errors = cross_val_predict(Ridge(), X[:9], y[:9], cv=LeaveOneOut()) - y[:9]
    assert search.best_score_ == pytest.approx(1 - np.mean(errors**2) / y[:9].var())


def test_a_mixed_race_resumes(tmp_path):
    grid = [{"model__C": [1e-3, 1, 10]}, {"model": [Ridge()], "model__alpha": [1, 1e4]}]
    search = SearchCV(scaled(svr()), grid, cv=FOLDS, race=True, folder=tmp_path, resume=True)
    first = clone(search).set_params(n_trials=3, random_state=0).fit(X, y).trials_
    search.fit(X, y)
    assert all(trial.finished_at in [t.finished_at for t in search.trials_] for trial in first)
    general = [trial for trial in search.trials_ if trial.route == "general"]
    assert len(search.trials_) == 5 and [trial.status for trial in general] == ["ok", "ok"]


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_faults_are_counted_and_never_win():
    grid = [{"nu": [7]}, {"max_iter": [25]}, {"C": [1e-4]}]
    with pytest.warns(FitFailedWarning, match="(?s)3 fits failed out of a total of 9.*converged"):
        search = SearchCV(svm.NuSVR(C=10), grid, cv=FOLDS).fit(X, y)
    assert search.best_params_ == {"C": 1e-4}
    with pytest.raises(RayscreenError, match="Invalid parameter 'c'"):
        SearchCV(svm.NuSVR(), {"c": [1]}).fit(X, y)


def test_the_solvers_time_limit_leaves_other_estimators_alone():
    assert SearchCV(Ridge(), {}, trial_time_limit=1e-9).fit(X, y).trials_[0].status == "ok"


def test_a_seed_gives_the_candidates_of_randomized_search():
    space = [{"C": expon(), "kernel": ["rbf", "linear"]}, {"C": expon(), "degree": randint(2, 5)}]
    search = SearchCV(svr(), space, n_iter=6, cv=2, random_state=3).fit(X, y)
    assert search.cv_results_["params"] == list(ParameterSampler(space, 6, random_state=3))


def test_a_sampler_that_holds_a_lock_survives_cloning():
    search = clone(SearchCV(svr(), {"C": expon()}, NSGAIISampler(), 3, cv=2))
    assert len(search.fit(X, y).trials_) == 3


def test_callbacks_hear_of_every_fold_once():
    class Listener:
        def __init__(self):
            self.ended = []

        def setup(self, estimator, context): ...
        def teardown(self, estimator, context): ...
        def on_fit_task_begin(self, estimator, context): ...
        def on_fit_task_end(self, estimator, context, *, y=None):
            self.ended.append(None if y is None else len(y))

    search = SearchCV(svr(), {"kernel": ["rbf", "sigmoid"]}, cv=FOLDS)
    search.set_callbacks(listener := Listener()).fit(X, y)
    assert listener.ended == [40] * 6 + [None, 60, 60]
