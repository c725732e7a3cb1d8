"""What every family promises: the kinds of input, weights, solvers, edge cases."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.base import clone, is_classifier
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.estimator_checks import check_estimator

from rayscreen import SVR, TSVR, TWSVR
from rayscreen.deploy.kernel import Kernel
from rayscreen.errors import RayscreenError
from rayscreen.models.design import precision_for
from rayscreen.models.registry import MODELS
from rayscreen.models.training import TrainContext
from tests.models.twin_primals import KERNEL_PARAMETERS, kernel_matrix

pytestmark = pytest.mark.filterwarnings("error::sklearn.exceptions.ConvergenceWarning")
linear_and_rbf = pytest.mark.parametrize("kernel", ["linear", "rbf"])


TIGHT = 1e-7


@pytest.fixture(params=MODELS)
def family(request):
    return MODELS[request.param]


@pytest.fixture(params=[{"tol": TIGHT}, {}], ids=["60 rows", "300 rows at the default tol"])
def model(family, request):
    """Up to 64 rows are solved to full precision in float64, unlike most users' tables."""
    return family(**request.param)


def assert_agree(model, found, expected, atol):
    assert_allclose(found, expected, atol=max(atol, 5 * model.tol))


def sample(model, columns=4, rows=None):
    rows = rows or (60 if model.tol == TIGHT else 300)
    rng = np.random.default_rng(0)
    X = rng.normal(size=(rows + 15, columns))
    y = (X[:, 0] + np.sin(2 * X[:, 1]) + 0.5 * rng.normal(size=len(X)))[:rows]
    return X[:rows], y.argsort().argsort() * 3 // rows if is_classifier(model) else y, X[rows:]


def outputs(model, X, y, new, weights=None, **parameters):
    """Predictions, or a classifier's margins for each pair of classes."""
    model = clone(model).set_params(**parameters).fit(X, y, weights)
    if is_classifier(model):
        return model.set_params(decision_function_shape="ovo").decision_function(new)
    return model.predict(new)


def test_the_larger_sample_meets_float32():
    X, y, _ = sample(SVR())
    data = SVR().prepare(X, y)
    precision = precision_for(Kernel("rbf", 0.25), data.sample, data.weight_norm, SVR().tol)
    assert precision.dtype == np.float32


def test_passes_the_checks_of_scikit_learn(family):
    results = check_estimator(family(), on_skip=None, on_fail=None)
    assert {r["check_name"]: r["exception"] for r in results if r["status"] == "failed"} == {}


def test_precomputed_and_callable_kernels_equal_the_named_one(model):
    X, y, new = sample(model)
    weights = np.arange(len(y)) % 3
    expected = outputs(model, X, y, new, weights, **KERNEL_PARAMETERS)
    K, K_new = kernel_matrix("rbf", X, X), kernel_matrix("rbf", new, X)
    assert_agree(
        model, outputs(model, K, y, K_new, weights, kernel="precomputed"), expected, atol=1e-5
    )
    called = outputs(model, X, y, new, weights, kernel=lambda A, B: kernel_matrix("rbf", A, B))
    assert_agree(model, called, expected, atol=1e-5)
    model.set_params(kernel="precomputed")
    fit = model.train(model.prepare(K, y, weights, K_new), TrainContext())
    assert_allclose(fit.held_out, fit.machine.expansion(K_new), atol=model.tol / 10)


@pytest.mark.parametrize("kernel", ["linear", "poly", "rbf", "laplacian", "tanimoto"])
def test_sparse_input_equals_dense(model, kernel):
    X, y, new = sample(model, columns=80)
    X, new = X * (X > 1.5), new * (new > 1.5)
    expected = outputs(model, X, y, new, kernel=kernel)
    found = outputs(model, sparse.csc_matrix(X), y, sparse.coo_array(new), kernel=kernel)
    assert_agree(model, found, expected, atol=1e-4)


@linear_and_rbf
def test_whole_weights_equal_repeated_and_removed_rows(model, kernel):
    X, y, new = sample(model)
    counts = np.random.default_rng(1).integers(0, 4, len(y))
    expected = outputs(model, X.repeat(counts, axis=0), y.repeat(counts), new, kernel=kernel)
    assert_agree(model, outputs(model, X, y, new, counts, kernel=kernel), expected, atol=1e-4)
    assert np.abs(outputs(model, X, y, new, kernel=kernel) - expected).max() > 0.01


@linear_and_rbf
@pytest.mark.parametrize("solver", ["auto", "cvxopt"])
def test_solver_screening_and_start_leave_the_model_the_same(model, kernel, solver):
    X, y, new = sample(model)
    data = model.set_params(kernel=kernel).prepare(X, y, held_out=new)
    cold = clone(model).set_params(C=0.105, screening=False).train(data, TrainContext())
    near = model.set_params(C=0.1, solver=solver).train(data, TrainContext())
    warm = model.set_params(C=0.105).train(data, TrainContext(starts=near.starts))
    assert warm.converged
    assert_agree(model, warm.held_out, cold.machine.expansion(new), atol=1e-4)


@linear_and_rbf
@pytest.mark.parametrize("C", [1e-8, 1e-4, 1e4, 1e8])
def test_converges_for_any_C(model, kernel, C):
    X, y, new = sample(model)
    assert np.isfinite(outputs(type(model)(), X, y, new, kernel=kernel, C=C)).all()


@linear_and_rbf
def test_one_and_two_rows(model, kernel):
    X = np.array([[1.0, 2.0], [3.0, -1.0]])
    model.set_params(kernel=kernel)
    if not is_classifier(model):
        model.set_params(epsilon=0.01)
    assert_allclose(model.fit(X, [0, 1]).predict(X), [0, 1], atol=0.05)
    if is_classifier(model):
        with pytest.raises(RayscreenError, match="1 class"):
            model.fit(X[:1], [4])
    else:
        assert_allclose(model.fit(X[:1], [4]).predict(X), 4)


@linear_and_rbf
@pytest.mark.parametrize("value", [0.0, 0.1, 1e6])
def test_identical_rows_give_one_prediction(model, kernel, value):
    X, y = np.full((9, 2), value), np.array([0, 0, 1, 1, 1, 1, 1, 1, 1])
    if is_classifier(model):
        assert len(set(model.set_params(kernel=kernel).fit(X, y).predict(X))) == 1
    else:
        predictions = model.set_params(kernel=kernel).fit(X, y).predict(X)
        assert np.ptp(predictions) == 0 and 0 < predictions[0] < 1


@pytest.mark.parametrize("scale", [1e-60, 1e60])
def test_the_scale_of_the_features_does_not_matter_to_gamma_scale(model, scale):
    X, y, new = sample(model)
    assert_agree(
        model, outputs(model, scale * X, y, scale * new), outputs(model, X, y, new), atol=1e-5
    )


@pytest.mark.parametrize("family", [TSVR, TWSVR])
@pytest.mark.parametrize("scale", [1e-60, 1e60])
def test_a_regressor_follows_the_units_of_its_target(family, scale):
    X, y, new = sample(family(), rows=60)
    scaled = outputs(family(C=scale, epsilon=0.1 * scale), X, scale * y, new)
    assert_allclose(scaled / scale, outputs(family(), X, y, new), atol=1e-5)


def test_an_epsilon_wider_than_the_target_leaves_twsvr_a_ridge_fit():
    X, y, new = sample(TWSVR(), rows=60)
    wide = outputs(TWSVR(epsilon=100), X, y, new)
    assert_allclose(wide, outputs(TWSVR(C=1e-12), X, y, new), atol=1e-8)


@linear_and_rbf
def test_the_layout_of_an_array_does_not_matter(model, kernel):
    X, y, new = sample(model)
    X = np.round(3 * X)
    frozen = X.copy()
    frozen.flags.writeable = False
    expected = outputs(model, X, y, new, kernel=kernel)
    for same in (X.astype(int), X.astype("f4"), frozen, X.repeat(2, axis=1)[:, ::2], X.T.copy().T):
        assert_allclose(outputs(model, same, y, new, kernel=kernel), expected, atol=1e-9)


def test_values_that_are_not_finite_are_refused(model):
    X, y, _ = sample(model)
    with pytest.raises(RayscreenError, match="not finite"):
        clone(model).set_params(kernel="poly", degree=40, gamma=1e9).fit(X, y)
    for value, cause in [(np.nan, "NaN"), (np.inf, "infinity"), (1e200, "rescale")]:
        X[3, 1] = value
        with pytest.raises(ValueError, match=cause):
            model.fit(X, y)


def test_running_out_of_iterations_is_reported(model):
    X, y, _ = sample(model)
    with pytest.warns(ConvergenceWarning):
        model.set_params(max_iter=1).fit(X, y)
    assert not model.converged_
