"""A fitted SVR as an estimator made of scikit-learn's parts alone."""

from typing import Any

import numpy as np
from sklearn.gaussian_process.kernels import RBF, Matern
from sklearn.linear_model import LinearRegression
from sklearn.metrics.pairwise import pairwise_kernels
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils.validation import check_is_fitted

from rayscreen.deploy.kernel import dense, is_within_reach
from rayscreen.deploy.machine import Expansion
from rayscreen.errors import RayscreenError


def to_sklearn(fitted: Any) -> Pipeline:
    """A pipeline with the same predictions, which unpickles without rayscreen.

    Its steps are the kernel against the support vectors and a linear model of the dual
    coefficients. scikit-learn's own SVR predicts from private attributes, so it cannot be filled.
    """
    check_is_fitted(fitted)
    if fitted.machine_.classes is not None:
        raise RayscreenError(f"{type(fitted).__name__} is a classifier; only regressors convert")
    expansion, width = fitted.machine_.expansion, fitted.n_features_in_
    kernel = FunctionTransformer(validate=True, accept_sparse=True)
    kernel.n_features_in_ = width
    if hasattr(fitted, "feature_names_in_"):
        kernel.feature_names_in_ = fitted.feature_names_in_.copy()
    weights = expansion.weights.mean(axis=1)
    if len(weights) == 0:
        weights = np.zeros(width)
    elif expansion.kernel.name == "precomputed":
        weights = np.bincount(expansion.vectors, weights, minlength=width)
    elif (by_differences := _kernel_object(expansion)) is not None:
        vectors = dense(expansion.vectors).copy()
        kernel.set_params(func=by_differences, kw_args={"Y": vectors}, accept_sparse=False)
    elif expansion.vectors is not None:
        kernel.set_params(func=pairwise_kernels, kw_args=_kernel_arguments(expansion))
    linear = LinearRegression()
    linear.coef_, linear.intercept_ = weights, float(expansion.intercepts.mean())
    linear.n_features_in_ = len(weights)
    return Pipeline([("kernel", kernel), ("linear", linear)])


def _kernel_object(expansion: Expansion) -> Any:
    """For what `pairwise_kernels` lacks, or would get wrong as its dot products cancel far out."""
    kernel = expansion.kernel
    if kernel.type.nu:
        return Matern(kernel.gamma**-0.5 if kernel.gamma else np.inf, nu=kernel.type.nu)
    if kernel.name == "rbf" and not is_within_reach(kernel, expansion.vectors):
        return RBF((2 * kernel.gamma) ** -0.5)
    return None


def _kernel_arguments(expansion: Expansion) -> dict[str, Any]:
    kernel, vectors = expansion.kernel, expansion.vectors
    if vectors is None or not kernel.type.in_sklearn:
        raise RayscreenError(f"a {kernel.name} kernel cannot be built from scikit-learn's parts")
    parameters = {name: getattr(kernel, name) for name in kernel.type.parameters}
    return {"Y": vectors.copy(), "metric": kernel.name, **parameters}
