import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import svm
from sklearn.compose import TransformedTargetRegressor
from sklearn.decomposition import PCA
from sklearn.model_selection import cross_val_predict
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler

from rayscreen import SVC, SVR, TSVR, TWSVM, TWSVR, RayscreenError, SearchCV, load, save
from rayscreen.runs.encoder import TableEncoder
from tests.deploy.samples import shop_table

X = pd.DataFrame(np.random.default_rng(0).normal(2, 1.5, (60, 3)), columns=["a", "b", "c"])
Y = (10 + X.a * X.b + X.c).rename("yield")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.rayscreen"


def scaled_target(regressor, **options):
    return TransformedTargetRegressor(regressor, transformer=StandardScaler(**options))


@pytest.mark.parametrize(
    "estimator",
    [
        SVR(),
        SVR(epsilon=1000),
        TSVR(kernel="linear"),
        make_pipeline(StandardScaler(), TWSVR()),
        make_pipeline("passthrough", StandardScaler(with_mean=False), SVR(kernel="poly")),
        make_pipeline(StandardScaler(with_std=False), scaled_target(SVR(), with_mean=False)),
        scaled_target(make_pipeline(StandardScaler(), TWSVR(kernel="laplacian"))),
        TransformedTargetRegressor(SVR(kernel="tanimoto")),
    ],
)
def test_a_saved_regressor_predicts_as_it_did(estimator, path):
    save(estimator.fit(X, Y), path, X, Y)
    model = load(path)
    assert_allclose(model.predict(X[["c", "b", "a"]]), estimator.predict(X), rtol=1e-9)
    assert (model.target, model.spread) == ("yield", pytest.approx(Y.std(ddof=0)))


def test_a_search_saves_its_winner(path):
    pipeline = make_pipeline(StandardScaler(), svm.SVR())
    search = SearchCV(pipeline, {"svr__C": [1, 10]}, cv=2, engine="local").fit(X, Y)
    save(search, path)
    assert_allclose(load(path).predict(X), search.predict(X))


@pytest.mark.parametrize("family", [SVC, TWSVM])
def test_a_saved_classifier_gives_its_labels(family, path):
    labels = pd.qcut(Y, 3, labels=["low", "mid", "high"]).astype(str)
    fitted = make_pipeline(StandardScaler(), family()).fit(X, labels)
    save(fitted, path, X, labels)
    assert_array_equal(load(path).predict(X), fitted.predict(X))
    assert set(load(path).predict(X)) == {"low", "mid", "high"}


def test_sparse_and_precomputed_models_are_saved(path):
    rows = sparse.random_array((60, 40), density=0.2, rng=0, format="csr")
    for fitted, data in [
        (make_pipeline(StandardScaler(with_mean=False), SVR()).fit(rows, Y), rows),
        (SVR(kernel="precomputed").fit(gram := (rows @ rows.T).toarray(), Y), gram),
    ]:
        save(fitted, path, data)
        assert_allclose(load(path).predict(data), fitted.predict(data))
        assert load(path).is_far(data * 100).mean() > 0.9


def test_a_model_fitted_on_an_array_takes_a_frame_by_position(path):
    fitted = SVR().fit(X.to_numpy(), Y)
    save(fitted, path)
    assert_allclose(load(path).predict(X), fitted.predict(X.to_numpy()))
    with pytest.raises(RayscreenError, match=r"'x1', row 0 .* without imputing"):
        load(path).predict([1, np.nan, 3])


@pytest.mark.parametrize(
    ("estimator", "message"),
    [
        (svm.SVR(), "sklearn's SVR cannot be saved"),
        (make_pipeline(PCA(), SVR()), "PCA cannot be saved"),
        (make_pipeline(StandardScaler(), StandardScaler(), SVR()), "then StandardScaler cannot"),
        (TransformedTargetRegressor(SVR(), func=np.cbrt, inverse_func=lambda y: y**3), "Function"),
        (SVR(kernel=lambda A, B: A @ B.T), "callable kernel"),
        (SearchCV(SVR(), {"C": [1]}, cv=2, engine="local", refit=False), "refit=False"),
    ],
)
def test_anything_else_is_refused_by_name(estimator, message, path):
    with pytest.raises(RayscreenError, match=message):
        save(estimator.fit(X, Y), path)
    assert not path.exists()


def test_a_subclass_of_pipeline_and_a_search_inside_it_are_saved(path):
    class Steps(Pipeline):
        pass

    search = SearchCV(SVR(), {"C": [1]}, cv=2, engine="local")
    fitted = scaled_target(Steps([("scale", StandardScaler()), ("search", search)])).fit(X, Y)
    save(fitted, path)
    assert_allclose(load(path).predict(X), fitted.predict(X))


def test_an_unfitted_estimator_is_refused(path):
    with pytest.raises(RayscreenError, match="SVR is not fitted"):
        save(make_pipeline(StandardScaler(), SVR()), path)


def test_intervals_cover_held_out_rows_as_often_as_they_say(path):
    (train, y), (test, truth) = shop_table(600), shop_table(4000, seed=1)
    # Flexible enough that residuals on the training rows themselves would be far too small.
    estimator = scaled_target(make_pipeline(TableEncoder(), SVR(C=30, epsilon=0.01)))
    residuals = y - cross_val_predict(estimator, train, y, cv=5)
    save(estimator.fit(train, y), path, train, y, residuals=[*residuals, np.nan])
    for coverage in (0.8, 0.9, 0.95):
        lower, upper = load(path).predict_interval(test, coverage)
        assert coverage - 0.02 < truth.between(lower, upper).mean() < coverage + 0.07
