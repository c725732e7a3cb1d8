"""A search's SVR fits on a small fold, which one compiled call takes one after another."""

import math
from dataclasses import replace
from threading import Event

import numpy as np
import pytest
import sklearn.svm
from sklearn.model_selection import GridSearchCV

from rayscreen import SVC, SVR, SearchCV
from rayscreen.deploy.kernel import Kernel
from rayscreen.models.training import Step, TrainContext
from rayscreen.qp import series
from tests.qp.test_large import table


def chained(models, path_end=None):
    """Each starts from the one before it."""
    return [
        Step(model, index - 1 if index else (), path_end, math.inf, math.inf)
        for index, model in enumerate(models)
    ]


def trained(steps, data, pause=math.inf, **context):
    solved = steps[0].model.train_series(data, TrainContext(**context), steps, pause)
    assert min(share for _, share in solved) > 0
    assert sum(share for _, share in solved) == pytest.approx(1)
    return [fit for fit, _ in solved]


def fold(rows=200, weights=None):
    X, y = table(0, rows + 30, 3)
    return SVR().prepare(X[:rows], y[:rows], weights, X[rows:])


def libsvm(model, data):
    kernel = Kernel(model.kernel, model.gamma)
    peer = sklearn.svm.SVR(kernel="precomputed", C=model.C, epsilon=model.epsilon, tol=1e-6)
    peer.fit(kernel.matrix(data.X, data.X), data.y, sample_weight=data.weights)
    return peer.predict(kernel.matrix(data.held_out, data.X))


@pytest.mark.parametrize("seed", range(12))
def test_every_fit_is_libsvms_from_any_source(seed):
    random = np.random.default_rng(seed)
    rows, kernel = random.integers(120, 250), ["rbf", "laplacian", "matern12", "matern32"][seed % 4]
    X, y = table(seed, rows + 30, 3)
    chosen = random.choice(rows, rows, replace=seed % 3 == 0)  # repeats are merged
    X = X * 10.0 ** (power := seed % 5 - 2) + 10.0**power * seed
    data = SVR().prepare(X[chosen], y[chosen], random.uniform(0.2, 2, rows), X[rows:])
    gammas = 10.0 ** (random.uniform(-1.5, 0.5, 3) - power * (1 if kernel == "laplacian" else 2))
    steps, stored = [], SVR().train(data, TrainContext()).starts
    for index in range(8):
        C, epsilon = 10 ** random.uniform(-2, 1.5), random.choice([0, 0.05, 0.3])
        model = SVR(kernel=kernel, gamma=gammas[index // 3], C=C, epsilon=epsilon, tol=2e-4)
        sources = [(), stored, (replace(stored[0], residual=None),), *range(index)]
        steps.append(Step(model, sources[random.integers(len(sources))], 40, math.inf, math.inf))
    for step, fit in zip(steps, trained(steps, data), strict=True):
        assert fit.converged
        assert fit.held_out[:, 0] == pytest.approx(libsvm(step.model, data), abs=5e-3)
        assert fit.machine.predict(data.held_out) == pytest.approx(fit.held_out[:, 0], abs=1e-4)


def test_a_cut_between_two_kernels_changes_no_digit():
    random, data = np.random.default_rng(0), fold(weights=np.linspace(0.3, 1.1, 200))
    models = [SVR(C=C, gamma=gamma) for C, gamma in random.uniform(0.1, 2, (30, 2))]
    starts = ()
    for model, whole in zip(models, trained(chained(models), data), strict=True):
        (alone,) = trained([Step(model, starts, None, math.inf, math.inf)], data)
        assert np.array_equal(alone.held_out, whole.held_out)
        starts = alone.starts


@pytest.mark.parametrize("rows", [60, 200])
def test_c_may_be_any_type_of_number(rows):
    X, y = table(0, rows, 3)
    odd = [np.float16(0.5), 1, np.float32(2), np.int8(3), np.float16(4)]
    ours, plain = (
        SearchCV(SVR(), {"C": values}, cv=2, n_jobs=1).fit(X, y).cv_results_["mean_test_score"]
        for values in (odd, list(map(float, odd)))
    )
    assert ours == pytest.approx(plain, abs=1e-3)


def test_without_an_intercept_it_is_the_lone_fit():
    data, models = fold(), [SVR(C=C, fit_intercept=False) for C in (0.1, 3, 100)]
    for model, fit in zip(models, trained(chained(models), data), strict=True):
        assert fit.solutions[0].b == 0
        assert fit.held_out == pytest.approx(model.train(data, TrainContext()).held_out, abs=5e-3)


def test_the_first_step_fixes_samples_for_a_whole_c_path():
    data, models = fold(), [SVR(C=0.02 * 1.05**step, gamma=0.05) for step in range(4)]
    # From cold starts, no other rule can prove as much.
    with_step, without = (
        trained([step._replace(source=()) for step in chained(models, end)], data)
        for end in (models[-1].C, None)
    )
    for model, fit, plain in zip(models[1:], with_step[1:], without[1:], strict=True):
        assert fit.proved > plain.proved + 0.2
        assert fit.held_out[:, 0] == pytest.approx(libsvm(model, data), abs=2e-3)


@pytest.mark.parametrize(
    "other", [SVR(C=1e7), SVR(gamma=0), SVR(tol=1e-4), SVR(kernel="laplacian"), SVC()], ids=repr
)
def test_it_ends_before_a_fit_that_needs_anything_else(other):
    assert len(trained(chained([SVR(), SVR(C=2), other, SVR(C=3)]), fold())) == 2


def test_after_the_pause_it_ends_with_its_kernel():
    models = [SVR(gamma=gamma, C=C) for gamma in (0.1, 0.2) for C in (1, 2)]
    assert len(trained(chained(models), fold(), pause=-math.inf)) == 2


@pytest.mark.parametrize("limit", [{"seconds": -1.0}, {"deadline": -math.inf}])
def test_a_limit_ends_only_its_own_fit(limit):
    """The second is long enough to look at the clock, whatever the machine."""
    steps = chained([SVR(C=0.1), SVR(C=1000, gamma=2, epsilon=0), SVR()])
    steps[1] = steps[1]._replace(**limit)
    first, second = trained(steps, fold(1400))
    assert first.converged and second.timed_out and not second.converged


def test_a_cancelled_series_ends_at_once():
    cancel = Event()
    cancel.set()
    (only,) = trained(chained([SVR(), SVR(C=2)]), fold(), cancel=cancel)
    assert only.timed_out


def test_a_held_out_row_beyond_float32_gets_the_intercept():
    X, y = table(0, 100, 3)
    data = SVR().prepare(X, y, None, np.array([[1e60, 0, 0], [1e25, -1e25, 1]]))
    for fit in trained(chained([SVR(gamma=0.3), SVR(gamma=1e-6)]), data):
        assert fit.held_out[:, 0] == pytest.approx(fit.solutions[0].b, abs=1e-12)


def test_a_grid_may_pass_between_the_precisions():
    """Both keep their matrix in one buffer."""
    X, y = table(0, 160, 3)
    grid = {"C": [0.1, 1, 2e4], "epsilon": [0.3, 0.5], "gamma": [3]}
    ours, theirs = (
        search(sklearn.svm.SVR(), grid, cv=2, n_jobs=1, refit=False).fit(X, y).cv_results_
        for search in (SearchCV, GridSearchCV)
    )
    assert ours["mean_test_score"] == pytest.approx(theirs["mean_test_score"], abs=1e-3)


def test_gamma_scale_is_that_of_the_rows_before_repeats_are_merged():
    X, y = table(0, 200, 3)
    X[0] *= 6
    rows = np.random.default_rng(0).permutation(np.append(np.arange(200), np.zeros(100, int)))
    weights, grid = np.linspace(0.5, 1.5, 300), {"C": [0.3, 1, 3]}
    ours, theirs = (
        search(sklearn.svm.SVR(), grid, cv=2, n_jobs=1, refit=False)
        .fit(X[rows], y[rows], sample_weight=weights)
        .cv_results_["mean_test_score"]
        for search in (SearchCV, GridSearchCV)
    )
    assert ours == pytest.approx(theirs, abs=1e-3)


def test_a_random_search_shares_its_calls_and_distances(monkeypatch):
    counts, solve = [], series.Series.solve

    def counted(self, instances, options, _):
        counts.append(len(instances))
        return solve(self, instances, options, math.inf)

    monkeypatch.setattr(series.Series, "solve", counted)
    search = SearchCV(SVR(), "svr", "random", 30, cv=2, n_jobs=1, refit=False, random_state=0)
    times = search.fit(*table(0, 200, 3)).cv_results_["mean_fit_time"]
    assert sorted(counts) == [1, 1, 29, 29]  # the search's first kernel goes alone
    assert times.min() > 0
