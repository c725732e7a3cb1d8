import numpy as np
import pytest
from scipy.optimize import approx_fprime
from scipy.signal import savgol_filter
from scipy.spatial.distance import cdist
from scipy.stats import multivariate_normal, skew
from sklearn.gaussian_process.kernels import Matern
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC, SVR
from sklearn.utils.estimator_checks import parametrize_with_checks

from rayscreen import LearntScaler, RayscreenError, SpectraTransformer
from rayscreen.models import scaling
from rayscreen.models.likelihood import likelihood
from rayscreen.models.spectra import find_spectrum

COVARIANCES = {
    "laplacian": lambda X: np.exp(-cdist(X, X, "cityblock")),
    "matern12": Matern(nu=0.5),
    "matern32": Matern(np.sqrt(3), nu=1.5),
}


def two_of_twelve(rows, seed=0):
    random = np.random.default_rng(seed)
    X = random.normal(size=(rows, 12))
    return X, np.sin(2 * X[:, 3]) + X[:, 7] ** 2 / 2 + 0.1 * random.normal(size=rows)


@parametrize_with_checks([LearntScaler(rotate=True), SpectraTransformer(derivative=0)])
def test_they_are_scikit_learn_transformers(estimator, check):
    check(estimator)


@pytest.mark.parametrize("kernel", COVARIANCES)
def test_the_likelihood_and_its_gradients_are_a_normal_distributions(kernel):
    random = np.random.default_rng(0)
    points, targets = random.normal(size=(15, 3)), random.normal(size=(15, 2))
    weights = random.uniform(0.5, 2, 15)
    points[:, 2] = 0.7 * (points[:, 2] > 0)

    def loss(unknowns):
        amplitude, noise = np.exp(unknowns[-2:])
        matrix = COVARIANCES[kernel](unknowns[:-2].reshape(15, 3)) + np.diag(noise / weights)
        logarithms = multivariate_normal(cov=amplitude * matrix).logpdf(targets.T)
        return -logarithms.sum() - targets.size * np.log(2 * np.pi) / 2

    unknowns = np.append(points, np.log([1.7, 0.2]))
    found = likelihood(kernel, points, targets, weights, 1.7, 0.2)
    assert found.loss == pytest.approx(loss(unknowns), rel=1e-5)
    gradient = np.append(found.by_points, [found.by_amplitude, found.by_noise])
    central = (approx_fprime(unknowns, loss, 1e-6) + approx_fprime(unknowns, loss, -1e-6)) / 2
    np.testing.assert_allclose(gradient, central, atol=1e-3)


def test_the_gradient_reaches_scales_stretches_and_rotation():
    X, y = two_of_twelve(40)
    X = np.exp(X[:, 2:5])
    learner = scaling._Learner("matern32", scaling._Pieces(X), y[:, None], np.ones(40), True)
    random, blocks = np.random.default_rng(0), np.split(np.arange(40), 2)
    unknowns = 0.3 * random.normal(size=3 + 30 + 9 + 2)
    gradient = learner._loss(unknowns, blocks)[1]
    for step in 0.01 * np.eye(len(unknowns)):
        rise = learner._loss(unknowns + step, blocks)[0] - learner._loss(unknowns - step, blocks)[0]
        assert rise / 2 == pytest.approx(gradient @ step, abs=2e-4)


@pytest.mark.parametrize("kernel", ["rbf", "laplacian", "matern12"])
def test_the_columns_that_matter_get_the_scale(kernel):
    X, y = two_of_twelve(300)
    scaler = LearntScaler(kernel).fit(X * 10.0 ** np.arange(-6, 6) + 5, y)
    assert scaler.shares_[[3, 7]].sum() > 0.9
    variances = scaler.transform(X * 10.0 ** np.arange(-6, 6) + 5).var(axis=0)
    np.testing.assert_allclose(variances, 12 * scaler.shares_, rtol=1e-6)


def test_it_beats_standardising_among_useless_columns():
    (X, y), (new, truth) = two_of_twelve(800), two_of_twelve(500, seed=1)
    for model, target, expected in ((SVR(C=10), y, truth), (SVC(C=10), y > 0.5, truth > 0.5)):
        plain, learnt = (
            1 - make_pipeline(scaler, model).fit(X, target).score(new, expected)
            for scaler in (StandardScaler(), LearntScaler())
        )
        assert learnt < plain / 3


def test_a_skewed_column_is_tamed_in_order_and_one_wild_cell_does_no_harm():
    X, y = two_of_twelve(300)
    X[:, 3], X[0, 7] = np.exp(2 * X[:, 3]), 1e9
    scaler = LearntScaler().fit(X, y)
    assert skew(scaler.transform(X)[:, 3]) < skew(X[:, 3]) / 3
    assert scaler.shares_[[3, 7]].sum() > 0.9
    rising = np.linspace(-50, 500, 200)[:, None] * np.ones(12)
    assert (np.diff(scaler.transform(rising), axis=0) > 0).all()


def test_rows_count_by_their_weights():
    X, y = two_of_twelve(400)
    first = np.arange(400) < 200
    y = np.where(first, y, np.sin(2 * X[:, 0]))
    heavy_first = LearntScaler().fit(X, y, np.where(first, 1, 1e-3)).shares_
    heavy_last = LearntScaler().fit(X, y, np.where(first, 1e-3, 1)).shares_
    assert heavy_first[[3, 7]].sum() > 0.8 and heavy_last[0] > 0.8


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_weights_that_fade_to_nothing_still_give_scales():
    X, y = two_of_twelve(200)
    weights = np.r_[np.ones(190), 10.0 ** -np.arange(30, 130, 10)]
    assert LearntScaler().fit(X, y, weights).shares_[[3, 7]].sum() > 0.8


def test_several_columns_of_labels_all_count():
    X, _ = two_of_twelve(200)
    shares = LearntScaler().fit(X, X[:, [1, 5]] > 0).shares_
    assert set(np.argsort(shares)[-2:]) == {1, 5}


def test_a_misspelt_kernel_is_refused():
    with pytest.raises(RayscreenError, match="laplace"):
        LearntScaler("laplace").fit(*two_of_twelve(20))


def test_one_hot_columns_share_a_scale_and_other_flags_do_not():
    random = np.random.default_rng(0)
    codes, flags = random.integers(4, size=(2, 200)), random.random((200, 2)) < 0.5
    X = np.hstack([np.eye(4)[codes[0]], np.eye(4)[codes[1]], flags])
    y = (codes[0] == 1) + flags[:, 0] + 0.1 * random.normal(size=200)
    scales = np.ptp(LearntScaler().fit_transform(X, y), axis=0)
    np.testing.assert_allclose(scales[:8], np.repeat(scales[[0, 4]], 4))
    assert scales[0] > 3 * scales[4] and scales[8] > 3 * scales[9]


def spectra(rows=40, channels=60):
    random, place = np.random.default_rng(0), np.linspace(0, 1, channels)
    peaks = np.exp(-(((place - np.array([[0.2], [0.5], [0.8]])) / 0.15) ** 2))
    return random.uniform(0.5, 2, (rows, 3)) @ peaks + random.normal(size=(rows, 1))


@pytest.mark.parametrize("derivative", [1, 2])
def test_spectra_get_scipys_derivative_of_their_standardised_rows(derivative):
    X = spectra()
    standard = (X - X.mean(axis=1, keepdims=True)) / X.std(axis=1, keepdims=True)
    expected = savgol_filter(standard, 9, 2, derivative)[:, 4:-4]
    found = SpectraTransformer(derivative=derivative, window=9).fit_transform(X)
    np.testing.assert_allclose(found, expected, atol=1e-12)
    with pytest.raises(RayscreenError, match="odd number from 3 to the 60"):
        SpectraTransformer(window=61).fit(X)


def test_a_spectrum_is_found_among_other_columns_but_not_in_columns_with_one_cause():
    random = np.random.default_rng(1)
    others = random.normal(size=(40, 3))
    assert find_spectrum(np.hstack([others, spectra(), others])) == range(3, 63)
    assert find_spectrum(spectra(channels=20)) is None
    assert find_spectrum(others[:, :1] + 0.05 * random.normal(size=(40, 60))) is None
    assert find_spectrum(others[:, :1]) is None
