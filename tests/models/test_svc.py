"""SVC against LIBSVM."""

import numpy as np
import pytest
import sklearn.svm
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import make_classification

from rayscreen import SVC
from rayscreen.errors import RayscreenError
from rayscreen.models.registry import from_sklearn
from rayscreen.models.training import TrainContext, Workspace


def sample(classes):
    X, y = make_classification(
        200, 5, n_informative=4, n_redundant=0, n_classes=classes, random_state=1
    )
    return X[:140], np.array(list("dbca"))[y[:140]], X[140:]


@pytest.mark.parametrize("classes", [2, 4])
@pytest.mark.parametrize("kernel", ["linear", "poly", "rbf"])
@pytest.mark.parametrize("class_weight", [None, "balanced", {"b": 3.0}], ids=str)
def test_predictions_and_attributes_are_those_of_libsvm(classes, kernel, class_weight):
    X, y, new = sample(classes)
    weights = np.random.default_rng(0).uniform(0.5, 2, len(y))
    theirs = sklearn.svm.SVC(kernel=kernel, gamma=0.2, C=2, class_weight=class_weight, tol=1e-7)
    ours = from_sklearn(theirs).fit(X, y, weights)
    theirs.fit(X, y, weights)
    assert_array_equal(ours.predict(new), theirs.predict(new))
    for name in ("classes_", "support_", "support_vectors_", "n_support_", "class_weight_"):
        assert_array_equal(getattr(ours, name), getattr(theirs, name))
    for name in ("dual_coef_", "intercept_", *(["coef_"] if kernel == "linear" else [])):
        assert_allclose(getattr(ours, name), getattr(theirs, name), atol=2e-3)
    assert ours.n_iter_.shape == theirs.n_iter_.shape
    for shape in ("ovr", "ovo"):
        ours.decision_function_shape = theirs.decision_function_shape = shape
        assert_allclose(ours.decision_function(new), theirs.decision_function(new), atol=1e-3)


def test_the_defaults_are_those_of_scikit_learn():
    X, y, new = sample(3)
    theirs = sklearn.svm.SVC().fit(X, y)
    assert_array_equal(SVC().fit(X, y).predict(new), theirs.predict(new))


@pytest.mark.parametrize("budget", [20_000, 1 << 28])
@pytest.mark.parametrize("classes", [2, 3])
def test_a_warm_path_gives_the_held_out_margins_of_libsvm(classes, budget):
    X, y, new = sample(classes)
    data, workspace, starts = SVC().prepare(X, y, held_out=new), Workspace(budget), ()
    for C in (0.5, 0.6, 20):
        fit = SVC(C=C, tol=1e-6).train(data, TrainContext(starts=starts, workspace=workspace))
        starts = fit.starts
        theirs = sklearn.svm.SVC(C=C, tol=1e-6, decision_function_shape="ovo").fit(X, y)
        expected = theirs.decision_function(new).reshape(len(new), -1)
        assert_allclose(fit.held_out, -expected if classes == 2 else expected, atol=1e-3)


@pytest.mark.parametrize(
    ("name", "value"), [("probability", True), ("break_ties", True), ("kernel", "sigmoid")]
)
def test_what_cannot_be_honoured_is_refused_by_name(name, value):
    with pytest.raises(RayscreenError, match=name):
        from_sklearn(sklearn.svm.SVC(**{name: value}))


@pytest.mark.parametrize("weight", [-1.0, 0.0, np.nan, "heavy"])
def test_a_bad_class_weight_is_refused(weight):
    X, y, _ = sample(2)
    with pytest.raises(RayscreenError, match="class_weight"):
        SVC(class_weight={"b": weight}).fit(X, y)


@pytest.mark.parametrize("kernel", ["linear", "rbf"])
def test_with_no_free_vector_the_intercept_is_that_of_libsvm_from_any_start(kernel):
    X, y = np.random.default_rng(0).normal(size=(120, 5)), np.arange(120) % 3
    model = SVC(kernel=kernel, C=1e-3)
    expected = sklearn.svm.SVC(kernel=kernel, C=1e-3).fit(X, y).intercept_
    data = model.prepare(X, y)
    for C in (1e-4, 0.3, 7.0, 50.0):
        starts = SVC(C=C).train(data, TrainContext()).starts
        fit = model.train(data, TrainContext(starts=starts))
        assert_allclose(fit.machine.expansion.intercepts, expected, atol=1e-3)
