"""Outliers and far-apart clusters, on every path to a kernel entry, against direct distances."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn.base import clone, is_classifier
from sklearn.gaussian_process.kernels import Matern
from sklearn.model_selection import GridSearchCV

import rayscreen
from rayscreen import SVR, SearchCV
from rayscreen.compiled.tiles import expand
from rayscreen.deploy.kernel import Kernel, dense
from rayscreen.deploy.machine import Expansion
from rayscreen.deploy.region import nearest_distance
from rayscreen.models.registry import MODELS
from rayscreen.models.training import TrainContext
from rayscreen.runs.export.write import export_onnx, open_session

METRICS = {"rbf": "sqeuclidean", "laplacian": "cityblock"}
MATERN = {"matern12": 0.5, "matern32": 1.5}
NAMES = [*METRICS, *MATERN]
GAMMA = 0.3
SHAPES = ["one cell", "few rows", "two clusters", "many clusters", "all rows"]


def table(shape, distance, rows=200, seed=0):
    """Normal rows, some of them moved by `distance`, and a target of where they were before."""
    random = np.random.default_rng(seed)
    X = random.normal(size=(rows, 3))
    y = np.sin(X[:, 0]) + X[:, 1] + 0.1 * random.normal(size=rows)
    steps = {
        "one cell": np.arange(rows) == 7,
        "few rows": np.arange(rows) % 30 == 7,
        "two clusters": np.arange(rows) % 2,
        "many clusters": random.integers(-3, 4, rows),
        "all rows": 1,
    }
    X[:, 2] += distance * steps[shape]
    return X, y


def direct(name, A, B):
    if name in MATERN:  # of the distances, as scaling far points first would round them
        distances = np.minimum(cdist(A, B), 1e9)
        values = Matern(GAMMA**-0.5, nu=MATERN[name])(distances.reshape(-1, 1), [[0.0]])
        return values.reshape(distances.shape)
    return np.exp(-GAMMA * cdist(A, B, METRICS[name]))


def padded(X):
    """With so many zeros that a fit keeps it sparse."""
    return sparse.csr_array(np.pad(X, [(0, 0), (0, 40)]))


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("layout", [np.asarray, padded])
def test_every_prediction_path(name, shape, layout):
    for seed, distance in enumerate([30, 500, 1e4, 1e6, 1e9, 1e15, 1e90]):
        vectors, weights = table(shape, distance, 60, seed)
        X = np.vstack([table(shape, distance, 30, seed + 9)[0], vectors[5:9], [[1e200, 0, 0]]])
        expected = direct(name, X, vectors) @ weights[:, None]
        parts = Kernel(name, GAMMA), layout(vectors), weights[:, None]
        expansion, X = Expansion(*parts, np.zeros(1)), layout(X)
        assert_allclose(expansion(X), expected, rtol=0, atol=1e-9)
        assert_allclose(expand(*parts, X), expected, rtol=0, atol=1e-9)
        assert_allclose(expansion(dense(X)), expected, rtol=0, atol=1e-9)
        for i in (0, 7, 32, 34):
            assert_allclose(expansion(X[i : i + 1]), expected[i : i + 1], rtol=0, atol=1e-9)


@pytest.mark.parametrize("family", MODELS)
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("shape", SHAPES)
def test_fits_and_held_out_rows_equal_those_of_a_precomputed_kernel(family, name, shape):
    for distance, layout in [
        (300, np.asarray),
        (1e9, np.asarray),
        (1e18, np.asarray),
        (1e9, padded),
    ]:
        (X, y), (new, _) = table(shape, distance, 120), table(shape, distance, 40, seed=1)
        model = MODELS[family](kernel=name, gamma=GAMMA, C=3, tol=1e-4)
        y = y > 0 if is_classifier(model) else y
        exact = clone(model).set_params(kernel="precomputed", tol=1e-8).fit(direct(name, X, X), y)
        expected = exact.machine_.expansion(direct(name, new, X))
        fit = model.train(model.prepare(layout(X), y, held_out=layout(new)), TrainContext())
        assert fit.converged
        assert_allclose(fit.held_out, expected, atol=2e-3)
        assert_allclose(fit.machine.expansion(layout(new)), expected, atol=2e-3)


@pytest.mark.parametrize("distance", [10, 100, 1e3, 1e4, 1e9])
@pytest.mark.parametrize("shape", SHAPES[:3])
def test_rows_computed_on_demand_in_any_precision(shape, distance):
    X, y = table(shape, distance, 1700)
    model = SVR(gamma=GAMMA, cache_size=1).fit(X, y)
    a = np.zeros(len(y))
    a[model.support_] = model.dual_coef_[0]
    residual = y - direct("rbf", X, model.support_vectors_) @ model.dual_coef_[0] - model.intercept_
    free = (a != 0) & (np.abs(a) < 1)
    assert_allclose(residual[free], 0.1 * np.sign(a[free]), atol=2e-3)
    assert np.abs(residual[a == 0]).max() < 0.1 + 2e-3


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("shape", SHAPES)
def test_saved_pickled_converted_and_exported_models(name, shape, tmp_path):
    (X, y), (new, _) = table(shape, 1e9), table(shape, 1e9, 40, seed=1)
    model = SVR(kernel=name, gamma=GAMMA, C=10).fit(X, y)
    expected = direct(name, new, model.support_vectors_) @ model.dual_coef_[0] + model.intercept_
    rayscreen.save(model, tmp_path / "model.rayscreen")
    loaded = rayscreen.load(tmp_path / "model.rayscreen")
    for each in (model, loaded, pickle.loads(pickle.dumps(model))):
        assert_allclose([each.predict(row[None])[0] for row in new], expected, atol=1e-9)
    assert_allclose(model.to_sklearn().predict(new), expected, atol=1e-4)
    export_onnx(loaded, tmp_path / "model.onnx")
    session = open_session(tmp_path / "model.onnx")
    inputs = {each.name: new[:, [i]] for i, each in enumerate(session.get_inputs())}
    assert_allclose(session.run(None, inputs)[0], expected, atol=1e-9)


@pytest.mark.parametrize("shape", ["one cell", "two clusters"])
@pytest.mark.parametrize("family", ["svr", "twsvr"])
def test_a_search_scores_as_on_direct_distances(shape, family):
    X, y = table(shape, 1e9)
    grid, model = {"C": [0.1, 1, 10]}, MODELS[family]
    ours = SearchCV(model(gamma=GAMMA), grid, cv=3, return_train_score=True).fit(X, y)
    exact = GridSearchCV(model(kernel="precomputed"), grid, cv=3, return_train_score=True)
    exact.fit(direct("rbf", X, X), y)
    for column in ("mean_test_score", "mean_train_score"):
        assert_allclose(ours.cv_results_[column], exact.cv_results_[column], atol=1e-3)


@pytest.mark.parametrize("shape", SHAPES)
def test_the_distance_to_the_training_region(shape):
    (centres, _), (rows, _) = table(shape, 1e9, 50), table(shape, 1e9, seed=1)
    assert_allclose(nearest_distance(rows, centres), cdist(rows, centres).min(axis=1), rtol=1e-5)
