"""SVC against LIBSVM."""

from unittest.mock import Mock

import numpy as np
import pytest
import sklearn.svm
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import make_blobs, make_classification

from rayscreen import SVC
from rayscreen.errors import RayscreenError
from rayscreen.models.registry import from_sklearn
from rayscreen.models.training import TrainContext, Workspace
from rayscreen.qp.submatrices import Submatrices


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


@pytest.mark.parametrize("budget", [20_000, 300_000, 1 << 28])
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


@pytest.mark.parametrize("kernel", ["rbf", "poly", "precomputed"])
def test_many_unequal_classes_are_solved_in_one_call_as_by_libsvm(kernel, monkeypatch):
    X, y = make_blobs([3, 6, 12, 25] * 4, 4, cluster_std=3, random_state=0)
    X, new, calls, solve = (
        X / 5,
        np.random.default_rng(0).normal(size=(200, 4)),
        [],
        Submatrices.solve,
    )
    if kernel == "precomputed":
        X, new = (X @ X.T + 1) ** 2, (new @ X.T + 1) ** 2
    monkeypatch.setattr(Submatrices, "solve", lambda *given: calls.append(1) or solve(*given))
    options = {"kernel": kernel, "C": 3, "tol": 1e-7, "decision_function_shape": "ovo"}
    ours, theirs = (family(**options).fit(X, y) for family in (SVC, sklearn.svm.SVC))
    assert calls == [1]
    assert_array_equal(ours.support_, theirs.support_)
    assert_allclose(ours.dual_coef_, theirs.dual_coef_, atol=2e-3)
    for rows in (new, new[:1]):
        assert_allclose(ours.decision_function(rows), theirs.decision_function(rows), atol=1e-3)
        assert_array_equal(ours.predict(rows), theirs.predict(rows))


def test_a_cancellation_reaches_inside_the_call_for_all_pairs():
    X, y = make_blobs(800, 4, centers=80, random_state=0)
    cancel = Mock(**{"is_set.side_effect": [False, True]})
    fit = SVC().train(SVC().prepare(X, y), TrainContext(cancel=cancel))
    assert fit.timed_out and not fit.converged and fit.steps[0] > 0 == fit.steps[-1]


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
