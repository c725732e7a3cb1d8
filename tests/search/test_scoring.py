import numpy as np
import pytest
from sklearn import svm
from sklearn.metrics import get_scorer, median_absolute_error, roc_auc_score
from sklearn.model_selection import KFold, LeaveOneOut, RepeatedKFold, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from rayscreen import SVC, SVR
from rayscreen.search.evaluation import refit
from rayscreen.search.objective import Objective
from rayscreen.search.out_of_fold import out_of_fold
from rayscreen.search.scoring import CLASSIFICATION, REGRESSION, Answers
from rayscreen.system.files import safe_cell
from tests.search.problems import classification, objective, search


@pytest.mark.parametrize("name", [*REGRESSION, *CLASSIFICATION])
@pytest.mark.parametrize("weighted", [False, True])
def test_formulas_equal_scikit_learns_scorers(name, weighted):
    rng = np.random.default_rng(0)
    y, noise, constant = rng.normal(size=30), rng.normal(size=30), np.zeros(30)
    weights = rng.integers(0, 4, 30).astype(float) if weighted else None
    cases = [(y, y + noise), (1e9 + y, 1e9 + noise), (constant, noise), (constant, constant)]
    if name in CLASSIFICATION:
        cases = [(np.where(y > 0, "a", "b"), np.where(y + noise > 0, "a", "b"))]
    formula = {**REGRESSION, **CLASSIFICATION}[name]
    for truth, predicted in cases:
        answers = Answers(SVR(), predicted, None, None)
        expected = get_scorer(name)(answers, None, truth, sample_weight=weights)
        assert formula(truth, predicted, weights) == pytest.approx(expected, rel=1e-9)


def test_any_regression_scorer_can_be_pooled():
    problem = objective(20, "neg_median_absolute_error", cv=LeaveOneOut(), pooled=True)
    reference = make_pipeline(StandardScaler(), svm.SVR())
    predicted = cross_val_predict(reference, problem.data.X, problem.data.y, cv=LeaveOneOut())
    expected = -median_absolute_error(problem.data.y, predicted)
    assert search(problem, {"C": [1.0]}).best.score == pytest.approx(expected, abs=2e-3)


def test_decision_values_can_be_pooled():
    X, y = classification()
    problem = Objective(SVC(tol=1e-6), X, y, KFold(3).split(X), "roc_auc", pooled=True)
    values = cross_val_predict(svm.SVC(tol=1e-6), X, y, cv=KFold(3), method="decision_function")
    assert search(problem, {"C": [1.0]}).best.score == pytest.approx(roc_auc_score(y, values))


def test_out_of_fold_predictions_follow_repeated_folds():
    problem = objective(cv=RepeatedKFold(n_splits=2, n_repeats=2, random_state=0))
    (folds,) = out_of_fold(problem, [{"C": 3.0}])
    predicted = np.concatenate([values[:, 0] for _, values in folds])
    X, y, reference = problem.data.X, problem.data.y, make_pipeline(StandardScaler(), svm.SVR(C=3))
    expected = [
        reference.fit(X[train], y[train]).predict(X[test]) for train, test in problem.data.folds
    ]
    np.testing.assert_allclose(predicted, np.concatenate(expected), atol=5e-3)


def test_a_refit_takes_translated_parameters():
    problem = objective(
        translate=lambda params: params | {"standardscaler__with_std": params["C"] < 2}
    )
    X, y = problem.data.X, problem.data.y
    reference = make_pipeline(StandardScaler(with_std=False), svm.SVR(C=3)).fit(X, y)
    fitted = refit(problem, {"C": 3.0})
    np.testing.assert_allclose(fitted.predict(X), reference.predict(X), atol=5e-3)


@pytest.mark.parametrize("text", ["=1+1", "+cmd", "-2+3", "@SUM(A1)", "\tx", " =1"])
def test_a_formula_stays_text(text):
    assert safe_cell(text) == "'" + text


@pytest.mark.parametrize("value", ["rbf", "-1", "+2.5e-3", "a=b", "", -1.5, None])
def test_other_cells_are_unchanged(value):
    assert safe_cell(value) == value
