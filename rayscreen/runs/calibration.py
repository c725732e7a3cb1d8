"""How far to trust a model: the widths of its intervals, and the region of its training rows."""

from typing import Any

import numpy as np
from sklearn.cluster import KMeans
from sklearn.linear_model import GammaRegressor

from rayscreen.deploy.encoding import Encoding
from rayscreen.deploy.kernel import dense
from rayscreen.deploy.predictor import Widths
from rayscreen.deploy.region import Region, nearest_distance
from rayscreen.deploy.steps import Warp

# The size of an error, as a function of the prediction
_KNOTS = (0.005, 0.05, 0.2, 0.4, 0.6, 0.8, 0.95, 0.995)  # quantiles of the predictions
_RISE_PRIOR = 0.25  # deviation of the log size from knot to knot; more follows noise more closely
_FEWEST_RESIDUALS = 50
_FOLDS = 5
_LEAST_ERROR = 1e-3  # of the mean error, as the likelihood has no room for 0

# The region that the training rows occupy
_MOST_ROWS = 6_000
_MOST_CELLS = 2**23
_MOST_CENTRES = 200
_ROWS_PER_CENTRE = 8
_INSIDE_SHARE = 0.99
_SLACK = 1.2
_LEAST_MARGIN = 0.2


def fit_widths(predictions: np.ndarray, errors: np.ndarray) -> Widths | None:
    """None where one width for all rows describes the absolute `errors` as well.

    Each error is scored by a curve that was fitted without it, as a new row's will be.
    """
    knots = np.unique(np.quantile(predictions, _KNOTS))
    if len(errors) < _FEWEST_RESIDUALS or len(knots) < 2 or not 0 < errors.mean() < np.inf:
        return None
    low, high = knots[:-1], knots[1:]
    ramps = (np.clip(predictions[:, None], low, high) - low) / (high - low)
    relative = np.maximum(errors / errors.mean(), _LEAST_ERROR)

    def fit(rows: np.ndarray) -> GammaRegressor:
        alpha = 1 / (_RISE_PRIOR**2 * rows.sum())
        return GammaRegressor(alpha=alpha, solver="newton-cholesky").fit(
            ramps[rows], relative[rows]
        )

    folds, sizes = np.random.default_rng(0).permutation(len(errors)) % _FOLDS, np.empty(len(errors))
    for fold in range(_FOLDS):
        sizes[folds == fold] = fit(folds != fold).predict(ramps[folds == fold])
    # The negative log likelihood of Laplace errors, which is 1 for a constant size.
    if np.mean(relative / sizes + np.log(sizes)) >= 1:
        return None
    whole = fit(folds >= 0)
    slopes = whole.coef_ / (high - low)
    offset = np.array([whole.intercept_ - slopes @ low])
    curve = Warp(low[:, None], high[:, None], slopes[:, None], offset)
    return Widths(curve, np.sort(errors / sizes))


def fit_region(encoding: Encoding, data: Any) -> Region:
    """Describe half of a sample, and see how far the other half strays, as new rows would."""
    values = encoding.read(data)
    size = max(min(_MOST_ROWS, _MOST_CELLS // encoding.width), 100)
    rows = np.random.default_rng(0).permutation(values.shape[0])[:size]
    sample = encoding.encode(dense(values[rows]))
    known, new = sample[::2], sample[1::2] if len(sample) > 1 else sample
    centres = _cluster(known)
    radius = _reach(nearest_distance(new, centres))
    low, high = _extremes(encoding, values)
    ranges = np.where(high > low, high - low, 1.0)
    overshoots = np.maximum(known.min(axis=0) - new, new - known.max(axis=0)) / ranges
    margins = max(_reach(overshoots.max(axis=1)), _LEAST_MARGIN) * ranges
    return Region(centres, radius, low - margins, high + margins)


def _reach(strays: np.ndarray) -> float:
    return _SLACK * float(np.quantile(strays, _INSIDE_SHARE, method="higher"))


def _cluster(rows: np.ndarray) -> np.ndarray:
    distinct = np.unique(rows, axis=0)
    count = min(_MOST_CENTRES, len(distinct) // _ROWS_PER_CENTRE or 1)
    clusters = KMeans(count, init="random", n_init=1, max_iter=10, random_state=0)
    return clusters.fit(distinct).cluster_centers_


def _extremes(encoding: Encoding, values: Any) -> tuple[np.ndarray, np.ndarray]:
    low, high = np.full(encoding.width, np.inf), np.full(encoding.width, -np.inf)
    for start, block in encoding.blocks(values):
        features = encoding.encode(block, start)
        low, high = np.minimum(low, features.min(axis=0)), np.maximum(high, features.max(axis=0))
    return low, high
