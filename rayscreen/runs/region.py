"""Learning the `Region` that the training rows occupy."""

from typing import Any

import numpy as np
from sklearn.cluster import KMeans

from rayscreen.deploy.encoding import Encoding
from rayscreen.deploy.kernel import dense
from rayscreen.deploy.region import Region, nearest_distance

_MOST_ROWS = 6_000
_MOST_CELLS = 2**23
_MOST_CENTRES = 200
_ROWS_PER_CENTRE = 8
_INSIDE_SHARE = 0.99
_SLACK = 1.2
_LEAST_MARGIN = 0.2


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
