"""The paths that only sizeable problems take, against LIBSVM and against (2) in float64."""

import numpy as np
import pytest
import sklearn.svm
from sklearn.metrics.pairwise import rbf_kernel

from rayscreen import SVC, SVR
from rayscreen.models.training import TrainContext


def table(seed, rows, features):
    random = np.random.default_rng(seed)
    X = random.standard_t(5, size=(rows, features))
    return X, np.sin(X[:, 0]) + 0.3 * X[:, 1] + 0.4 * random.normal(size=rows)


def violation(X, y, a, model):
    """LIBSVM's stopping measure, from a kernel matrix that is not ours."""
    r = y - rbf_kernel(X, gamma=model.gamma) @ a
    rise = np.where(a < 0, r + model.epsilon, r - model.epsilon)[a < model.C]
    fall = np.where(a > 0, r - model.epsilon, r + model.epsilon)[a > -model.C]
    return rise.max() - fall.min()


@pytest.mark.parametrize("rows", [500, 1800])
@pytest.mark.parametrize("seed", range(3))
def test_each_solve_of_a_random_walk_is_optimal(rows, seed):
    X, y = table(seed, rows, 4)
    random, data, context = np.random.default_rng(seed), SVR().prepare(X, y), TrainContext()
    for _ in range(8):
        C, gamma, epsilon = np.exp(random.uniform(np.log([1, 0.02, 0.01]), np.log([300, 2, 0.5])))
        model = SVR(C=C, gamma=gamma, epsilon=epsilon)
        fit = model.train(data, context)
        a = fit.solutions[0].a
        assert fit.converged and np.abs(a).max() <= C and abs(a.sum()) < 1e-8 * C
        assert violation(X, y, a, model) < 3e-3  # tol, and the rounding of float32 entries
        context = TrainContext(fit.starts, workspace=context.workspace)


def test_a_stiff_classifier_matches_libsvm():
    X, y = table(0, 700, 3)
    ours, theirs = (family(C=300, gamma=0.3).fit(X, y > 0) for family in (SVC, sklearn.svm.SVC))
    np.testing.assert_allclose(ours.decision_function(X), theirs.decision_function(X), atol=0.02)


def test_more_free_samples_than_a_block_holds():
    X, y = table(0, 3500, 12)
    model = SVR(C=3, gamma=0.1, epsilon=0.02, cache_size=1).fit(X, y)
    a = np.zeros(len(y))
    a[model.support_] = model.dual_coef_[0]
    assert np.count_nonzero(np.abs(model.dual_coef_) < 3) > 2500
    assert model.converged_ and violation(X, y, a, model) < 1.1e-3
