"""The twin models' primal problems in cvxopt, on scikit-learn's kernels."""

import cvxopt
import numpy as np
from sklearn.metrics.pairwise import pairwise_kernels

from rayscreen.models import twin_features

KERNEL_PARAMETERS = {"gamma": 0.3, "degree": 2, "coef0": 1.0}


def compress_small_fits(monkeypatch):
    """Lets a fit that cvxopt can check take few columns. Returns the counts that fits take."""
    ranks, training = [], twin_features.Features.training

    def counted(*arguments):
        columns = training(*arguments)
        ranks.append(columns.values.shape[1])
        return columns

    monkeypatch.setattr(twin_features, "_FEWEST_COMPRESSED", 0)
    monkeypatch.setattr(twin_features, "_CANDIDATES", 32)
    monkeypatch.setattr(twin_features.Features, "training", counted)
    return ranks


def kernel_matrix(kernel, A, B):
    if kernel == "tanimoto":
        dots = A @ B.T
        return dots / ((A * A).sum(axis=1)[:, None] + (B * B).sum(axis=1) - dots)
    return pairwise_kernels(A, B, kernel, filter_params=True, **KERNEL_PARAMETERS)


def with_ones(kernel, X, basis):
    """[G 1]."""
    G = X if kernel == "linear" else kernel_matrix(kernel, X, basis)
    return np.column_stack([G, np.ones(len(X))])


def hinge_least_squares(fitted, target, ridges, pushed, limit, C):
    """The v that minimises ½‖target − fitted v‖² + ½Σ ridges v² + C Σ max(0, limit − pushed v)."""
    n, k = pushed.shape
    # In the variables Rv the quadratic term is the identity, which cvxopt needs for accuracy.
    orthogonal, R = np.linalg.qr(np.vstack([fitted, np.diag(np.sqrt(ridges))]))
    fitted, pushed = orthogonal[: len(fitted)], np.linalg.solve(R.T, pushed.T).T
    terms = (
        np.diag(np.r_[np.ones(k), np.zeros(n)]),
        np.r_[-fitted.T @ target, np.full(n, C)],
        np.block([[-pushed, -np.eye(n)], [0 * pushed, -np.eye(n)]]),
        np.r_[-limit, np.zeros(n)],
    )
    options = {"show_progress": False, "abstol": 1e-11, "reltol": 1e-13, "feastol": 1e-10}
    answer = cvxopt.solvers.qp(*map(cvxopt.matrix, terms), options=options)
    return np.linalg.solve(R, np.ravel(answer["x"])[:k])


def bound_functions(model, H, y):
    """Columns (w, b) of the lower and the upper bound, with the model's C1, C2, ε₁ and ε₂."""
    ridges = np.r_[np.full(H.shape[1] - 1, model.ridge), 0.0]
    C1, C2, e1, e2 = model.C1, model.C2, model.epsilon1, model.epsilon2
    if type(model).__name__ == "TSVR":
        lower = hinge_least_squares(H, y - e1, ridges, -H, -(y - e1), C1)
        upper = hinge_least_squares(H, y + e2, ridges, H, y + e2, C2)
    else:
        upper = hinge_least_squares(H, y + e1, ridges, H, y - e2, C1)
        lower = hinge_least_squares(H, y - e2, ridges, -H, -(y + e1), C2)
    return np.column_stack([lower, upper])


def unit_plane(own, other, ridge, C):
    """(w, b)/‖w‖ of the plane near the rows `own` and at least 1 below zero at `other`."""
    ridges = np.full(own.shape[1], ridge)
    plane = hinge_least_squares(own, np.zeros(len(own)), ridges, -other, np.ones(len(other)), C)
    return plane / np.linalg.norm(plane[:-1])
