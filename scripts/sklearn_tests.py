"""Run scikit-learn's installed tests on our classes, and say why each that fails differs.

It ends with status 1 if a test fails that has no reason here. `-v` prints the failures.
"""

import argparse
import io
import os
import sys
from collections import Counter
from contextlib import ExitStack, redirect_stdout
from importlib import import_module
from pathlib import Path
from unittest.mock import patch

import pytest
import sklearn

import rayscreen

SEARCH_DIFFERENCES = {
    "cv_results_ has five more keys": (
        "grid_search_cv_results random_search_cv_results custom_run_search"
    ),
    "it wants LIBSVM's coefficients bit for bit; ours agree to tol": "grid_search_one_grid_point",
    "the error is a ValueError in other words": "grid_search_bad_param_grid",
    "we also accept a kernel matrix as a list of lists": "grid_search_precomputed_kernel",
    "every scorer call fails, and a candidate without a score never wins": (
        "unsupported_sample_weight_scorer"
    ),
    "it looks for `fit` in the scorer's call stack, but scorers run in other threads": (
        "multi_metric_search_forwards_metadata"
    ),
}
SVM_DIFFERENCES = {
    "it wants more digits than tol gives": "precomputed svc_clone_with_callable_kernel",
    "it reads or sets LIBSVM's private attributes": (
        "tweak_params gamma_scale svc_raises_error_internal_representation"
    ),
    "the error or warning has other words": (
        "svr_errors svc_nonfinite_params libsvm_convergence_warnings "
        "negative_sample_weights_mask_all_samples negative_weights_svc_leave_just_one_label"
    ),
    "we refuse a negative weight, where LIBSVM drops its row": (
        "negative_weights_svc_leave_two_labels negative_weight_equal_coeffs"
    ),
    "we also accept a sparse kernel matrix, and sparse rows after a dense fit": (
        "sparse_precomputed bad_input"
    ),
    "no `probability`, which scikit-learn deprecates: use CalibratedClassifierCV": (
        "probability hasattr_predict_proba probability_raises_futurewarning "
        "svc_nusvc_probA_probB_deprecated"
    ),
    "no `break_ties`; SearchCV leaves it to LIBSVM": (
        "decision_function_shape svc_invalid_break_ties_param svc_ovr_tie_breaking"
    ),
    "rows must be numbers; SearchCV leaves others to LIBSVM": "custom_kernel_not_array_input",
    "C must be finite; SearchCV leaves C=inf to LIBSVM": "svm_with_infinite_C",
}
# For each suite: its package, the classes to replace there, and by reason the tests that differ.
SUITES: dict[str, tuple[str, dict[str, type], dict[str, str]]] = {
    "search": (
        "model_selection",
        {"GridSearchCV": rayscreen.SearchCV, "RandomizedSearchCV": rayscreen.SearchCV},
        SEARCH_DIFFERENCES,
    ),
    "svm": ("svm", {"SVR": rayscreen.SVR, "SVC": rayscreen.SVC}, SVM_DIFFERENCES),
}


class Tally:
    """A pytest plugin that counts outcomes, and the failures of each test function."""

    def __init__(self) -> None:
        self.outcomes: Counter[str] = Counter()
        self.failed: Counter[str] = Counter()

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" or not report.passed:
            self.outcomes[report.outcome] += 1
        if report.failed:
            self.failed[report.location[2].partition("[")[0].removeprefix("test_")] += 1


def run(suite: str, verbose: bool) -> bool:
    """Whether tests ran, and every failure is a known one."""
    package, classes, differences = SUITES[suite]
    path = Path(sklearn.__file__).parent / package / "tests" / f"test_{suite}.py"
    tally, module = Tally(), import_module(f"sklearn.{package}")
    with ExitStack() as stack:
        for name, ours in classes.items():
            stack.enter_context(patch.object(module, name, ours))
        stack.enter_context(redirect_stdout(sys.stdout if verbose else io.StringIO()))
        options = ["-q", "--tb=short", "--disable-warnings", "-p", "no:cacheprovider"]
        options += ["-c", os.devnull]  # Our settings would run them in processes without the patch.
        pytest.main([str(path), *options, "--rootdir", str(path.parent)], [tally])
    passed, failed, skipped = (tally.outcomes[key] for key in ("passed", "failed", "skipped"))
    print(f"{path.name}: {passed} of {passed + failed} pass; scikit-learn skips {skipped} more")
    reasons = {test: reason for reason, tests in differences.items() for test in tests.split()}
    for test, count in tally.failed.items():
        print(f"  {count} × test_{test}: {reasons.get(test, 'UNEXPLAINED')}")
    return passed > 0 and tally.failed.keys() <= reasons.keys()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=SUITES)
    parser.add_argument("-v", "--verbose", action="store_true")
    arguments = parser.parse_args()
    sys.dont_write_bytecode = True  # the installation stays as it is
    results = [run(suite, arguments.verbose) for suite in SUITES if arguments.only in (None, suite)]
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
