"""Random instances of (1), solved by cvxopt on the primal, with none of our own code."""

import cvxopt
import numpy as np
from sklearn.metrics.pairwise import rbf_kernel

from rayscreen.qp.gram import StoredGram
from rayscreen.qp.problem import Problem


def points(seed, n=70):
    random = np.random.default_rng(seed)
    X = random.normal(size=(n, 3))
    return X, np.sin(X[:, 0]) + 0.5 * X[:, 1] + 0.4 * random.normal(size=n)


def instance(X, y, *, C, epsilon=0.1, gamma=None, equality=True, one_sided=False, weights=1.0):
    K = X @ X.T if gamma is None else rbf_kernel(X, gamma=gamma)
    bound = C * weights * np.ones(len(y))
    if one_sided:
        labels = np.where(y > 0, 1.0, -1.0)
        lo, hi = np.minimum(labels * bound, 0), np.maximum(labels * bound, 0)
        return Problem(StoredGram(K), labels, 0.0, lo, hi, equality)
    return Problem(StoredGram(K), y, epsilon, -bound, bound, equality)


def primal(problem):
    """The optimal (a, r) from: min ½‖w‖² + Σ lossᵢ(pᵢ − φᵢ·w − b)."""
    values, vectors = np.linalg.eigh(problem.gram.matrix)
    kept = values > 1e-13 * values[-1]
    features = vectors[:, kept] * np.sqrt(values[kept])
    n, rank = features.shape
    model = np.column_stack([features, np.ones(n)]) if problem.equality else features
    k = model.shape[1]
    p, lo, hi, epsilon = problem.p, problem.lo, problem.hi, problem.epsilon
    answer = cvxopt.solvers.qp(
        cvxopt.matrix(np.diag((np.arange(k + n) < rank) * 1.0)),
        cvxopt.matrix((np.arange(k + n) >= k) * 1.0),
        cvxopt.matrix(
            np.block([[-side[:, None] * model, -np.eye(n)] for side in (hi, lo, 0 * hi)])
        ),
        cvxopt.matrix(np.concatenate([hi * (epsilon - p), -lo * (p + epsilon), 0 * p])),
        options={"show_progress": False, "abstol": 1e-11, "reltol": 1e-12, "feastol": 1e-10},
    )
    above, below, _ = np.asarray(answer["z"]).reshape(3, n)
    return hi * above + lo * below, p - model @ np.asarray(answer["x"]).ravel()[:k]


def objective(problem, a):
    return a @ (problem.gram.matrix @ a / 2 - problem.p) + problem.epsilon * np.abs(a).sum()
