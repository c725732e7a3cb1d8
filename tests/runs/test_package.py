import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import svm
from sklearn.compose import TransformedTargetRegressor, make_column_transformer
from sklearn.decomposition import PCA, TruncatedSVD
from sklearn.feature_selection import SelectKBest, f_regression
from sklearn.impute import SimpleImputer
from sklearn.inspection import partial_dependence, permutation_importance
from sklearn.metrics import get_scorer
from sklearn.model_selection import cross_val_predict
from sklearn.pipeline import Pipeline, make_pipeline, make_union
from sklearn.preprocessing import (
    MaxAbsScaler,
    MinMaxScaler,
    Normalizer,
    OneHotEncoder,
    PowerTransformer,
    RobustScaler,
    StandardScaler,
)

from rayscreen import (
    SVC,
    SVR,
    TSVR,
    TWSVM,
    TWSVR,
    LearntScaler,
    RayscreenError,
    SearchCV,
    SpectraTransformer,
    load,
    save,
)
from rayscreen.runs.encoder import TableEncoder
from tests.deploy.samples import shop_table

X = pd.DataFrame(np.random.default_rng(0).normal(2, 1.5, (60, 3)), columns=["a", "b", "c"])
Y = (10 + X.a * X.b + X.c).rename("yield")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.rayscreen"


class Shifted(Pipeline):
    def predict(self, X):
        return super().predict(X) + 0.001


def logged(regressor, func=np.log, inverse_func=np.exp):
    return TransformedTargetRegressor(regressor, func=func, inverse_func=inverse_func)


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
        make_pipeline(RobustScaler(), MinMaxScaler((1, 3)), MaxAbsScaler(), svm.SVR()),
        make_pipeline(MinMaxScaler(clip=True), PCA(2, whiten=True), RobustScaler(), svm.NuSVR()),
        make_pipeline(Normalizer("l1"), SelectKBest(f_regression, k=2), svm.SVR(kernel="poly")),
        make_pipeline(make_union(StandardScaler(), TruncatedSVD(1)), svm.SVR(kernel="linear")),
        make_pipeline(PCA(), make_column_transformer((MinMaxScaler(), [2, 0])), SVR()),
        make_pipeline(SpectraTransformer(derivative=0), LearntScaler(rotate=True), SVR()),
        make_pipeline(TableEncoder(), MinMaxScaler(), SelectKBest(f_regression, k=2), SVR()),
        make_pipeline(SelectKBest(f_regression, k=2), SimpleImputer(), SVR()),
        logged(make_pipeline(StandardScaler(), scaled_target(SVR()))),
        make_pipeline(StandardScaler(), logged(svm.SVR(), np.log1p, np.expm1)),
        TransformedTargetRegressor(SVR(), transformer=MinMaxScaler()),
        svm.SVR(epsilon=1000),
    ],
)
def test_a_saved_regressor_predicts_as_it_did(estimator, path):
    save(estimator.fit(X, Y), path, X, Y)
    model = load(path)
    for rows in (X, 1.5 * X - 1):
        assert_allclose(model.predict(rows[["c", "b", "a"]]), estimator.predict(rows), rtol=1e-9)
    assert (model.target, model.spread) == ("yield", pytest.approx(Y.std(ddof=0)))


def test_a_search_saves_its_winner(path):
    pipeline = make_pipeline(StandardScaler(), svm.SVR())
    search = SearchCV(pipeline, {"svr__C": [1, 10]}, cv=2, engine="local").fit(X, Y)
    save(search, path)
    assert_allclose(load(path).predict(X), search.predict(X))


@pytest.mark.parametrize("family", [SVC, TWSVM, svm.SVC, svm.NuSVC])
def test_a_saved_classifier_gives_its_labels(family, path):
    labels = pd.qcut(Y, 3, labels=["low", "mid", "high"]).astype(str)
    fitted = make_pipeline(StandardScaler(), family()).fit(X, labels)
    save(fitted, path, X, labels)
    assert_array_equal(load(path).predict(X), fitted.predict(X))
    assert set(load(path).predict(X)) == {"low", "mid", "high"}


@pytest.mark.parametrize("kernel", ["linear", "rbf", "precomputed"])
@pytest.mark.parametrize("classes", [2, 4])
def test_scikit_learns_classifier_keeps_its_decision_function(kernel, classes, path):
    rows = X.to_numpy() @ X.to_numpy().T if kernel == "precomputed" else X
    fitted = svm.SVC(kernel=kernel).fit(rows, pd.qcut(Y, classes, labels=False))
    save(fitted, path)
    assert_allclose(load(path).decision_function(rows), fitted.decision_function(rows), atol=1e-9)


def houses(n_rows, seed):
    frame, y = shop_table(n_rows, seed)
    random = np.random.default_rng(seed)
    gene = random.choice(["AA", "aa", "Aa", "x", "y"], n_rows, p=[0.4, 0.3, 0.2, 0.05, 0.05])
    return frame.assign(rooms=random.integers(1, 5, n_rows), gene=gene, empty=np.nan), y / 1000


@pytest.mark.filterwarnings("ignore:Skipping features", "ignore:Found unknown categories")
@pytest.mark.parametrize(
    "options",
    [
        {"handle_unknown": "ignore"},
        {"handle_unknown": "ignore", "drop": "first", "sparse_output": False},
        {"handle_unknown": "ignore", "min_frequency": 10},
        {"handle_unknown": "infrequent_if_exist", "max_categories": 3, "drop": "first"},
    ],
)
@pytest.mark.parametrize("strategy", [None, "most_frequent", "constant"])
def test_a_column_transformer_is_saved_with_its_blanks_and_categories(options, strategy, path):
    (train, y), (new, _) = houses(80, 0), houses(40, 1)
    new.loc[5:6, "gene"] = "unseen"
    imputer = strategy and SimpleImputer(strategy=strategy)
    columns = make_column_transformer(
        (make_pipeline(imputer, OneHotEncoder(**options)), ["gene", "town"]),
        (make_pipeline(SimpleImputer(), StandardScaler()), ["age", "empty"]),
        (make_pipeline(MinMaxScaler(), SimpleImputer(strategy="median"), PCA()), ["area"]),
        (OneHotEncoder(**options), ["rooms"]),
        (StandardScaler(), []),
    )
    fitted = make_pipeline(columns, MaxAbsScaler(), svm.SVR()).fit(train, y)
    save(fitted, path, train, y)
    model = load(path)
    assert model.columns == ("area", "town", "age", "rooms", "gene")
    assert_allclose(model.predict(new), fitted.predict(new), rtol=1e-9)
    assert model.is_far(new)[5:7].all()


@pytest.mark.parametrize("form", [pd.DataFrame.copy, pd.DataFrame.to_numpy])
def test_a_selector_may_drop_whole_columns_of_any_kind(form, path):
    rows = form(X.assign(site=["north", "south"] * 30))
    columns = make_column_transformer((OneHotEncoder(), [3]), remainder=StandardScaler())
    fitted = make_pipeline(columns, SelectKBest(f_regression, k=1), SVR()).fit(rows, Y)
    save(fitted, path, rows)
    assert_allclose(load(path).predict(rows), fitted.predict(rows))


@pytest.mark.parametrize("imputer", [None, SimpleImputer(strategy="most_frequent")])
def test_none_is_a_category_as_scikit_learn_has_it(imputer, path):
    rows = pd.DataFrame({"site": ["north", None, None] * 20}, dtype=object)
    fitted = make_pipeline(imputer, OneHotEncoder(), SVR()).fit(rows, Y)
    save(fitted, path)
    assert_allclose(load(path).predict(rows), fitted.predict(rows))


def test_unused_columns_of_an_array_keep_their_places(path):
    rows = X.to_numpy(np.float32)
    columns = make_column_transformer(("drop", [0]), (PCA(), [2]), remainder="passthrough")
    fitted = make_pipeline(columns, SVR()).fit(rows, Y)
    save(fitted, path, rows)
    assert_allclose(load(path).predict(rows * [np.nan, 1, 1]), fitted.predict(rows), rtol=1e-5)


@pytest.mark.parametrize("classes", [False, True])
def test_a_loaded_model_is_inspected_as_its_pipeline_is(classes, path):
    y = Y.median() < Y if classes else Y
    fitted = make_pipeline(StandardScaler(), SVC() if classes else SVR()).fit(X, y)
    save(fitted, path)
    for inspect in (
        lambda model: partial_dependence(model, X, ["a"], grid_resolution=4).average,
        lambda model: permutation_importance(model, X, y, n_repeats=2, random_state=0).importances,
        lambda model: get_scorer("roc_auc" if classes else "neg_mean_absolute_error")(model, X, y),
    ):
        assert_allclose(inspect(load(path)), inspect(fitted), atol=1e-9)


def test_sparse_and_precomputed_models_are_saved(path):
    rows = sparse.random_array((60, 40), density=0.2, rng=0, format="csr")
    for fitted, data in [
        (make_pipeline(StandardScaler(with_mean=False), SVR()).fit(rows, Y), rows),
        (make_pipeline(MaxAbsScaler(), Normalizer(), svm.SVR()).fit(rows, Y), rows),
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
        (svm.LinearSVR(C=0.01), "sklearn's LinearSVR cannot be saved: end the pipeline"),
        (svm.SVR(kernel="sigmoid"), "other than 'sigmoid'"),
        (make_pipeline(PowerTransformer(), SVR()), "PowerTransformer cannot .* LearntScaler"),
        (make_pipeline(PCA(), SimpleImputer(), SVR()), "SimpleImputer cannot be saved: move it"),
        (make_pipeline(SimpleImputer(add_indicator=True), SVR()), "add_indicator=False"),
        (make_pipeline(StandardScaler(), OneHotEncoder(), SVR()), "OneHotEncoder cannot"),
        (make_pipeline(make_union(SimpleImputer(), PCA()), SVR()), "'a' is imputed .* two ways"),
        (Shifted([("svr", SVR())]), "would predict .* where this Shifted predicts"),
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


def priced(n_rows, seed):
    """Rows whose noise grows twentyfold with the value that `PRICES` predicts for them."""
    random = np.random.default_rng(seed)
    rows = random.uniform(0, 3, (n_rows, 1))
    residuals = PRICES.predict(rows) * random.normal(0, 0.1, n_rows)
    return rows, PRICES.predict(rows) + residuals, residuals


PRICES = logged(svm.SVR(kernel="linear", C=100, epsilon=0)).fit([[0], [3]], [1, 20])


@pytest.mark.parametrize("sign", [1, -1])
def test_intervals_cover_cheap_and_dear_rows_alike(sign, path):
    (rows, y, residuals), (new, truth, _) = priced(1500, 0), priced(10_000, 1)
    save(PRICES, path, rows, y, residuals=sign * residuals)
    model = load(path)
    (lower, upper), predictions = model.predict_interval(new), model.predict(new)
    for fifth in np.split(np.argsort(predictions), 5):
        assert 0.86 < ((lower < truth) & (truth < upper))[fifth].mean() < 0.94
    assert 0.88 < (np.abs(truth - predictions) < model.half_width()).mean() < 0.92


@pytest.mark.parametrize("change", [np.abs, np.flip, lambda residuals: residuals[:-1]])
def test_residuals_that_imply_no_predictions_give_one_width(change, path):
    rows, y, residuals = priced(500, 0)
    save(PRICES, path, rows, y + 6 * residuals, residuals=change(7 * residuals))
    lower, upper = load(path).predict_interval(rows)
    assert_allclose(upper - lower, 2 * load(path).half_width())
