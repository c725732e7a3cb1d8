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
# Slack on the radius and, as a share of each feature's range, on the box.
_MARGIN = 0.2


def fit_region(encoding: Encoding, data: Any) -> Region:
    """Cluster half of a sample, and take the radius from the other half, as if it were new."""
    values = encoding.read(data)
    size = max(min(_MOST_ROWS, _MOST_CELLS // encoding.width), 100)
    rows = np.random.default_rng(0).permutation(values.shape[0])[:size]
    sample = encoding.encode(dense(values[rows]))
    centres = _cluster(sample[::2])
    distances = nearest_distance(sample[1::2] if len(sample) > 1 else sample, centres)
    radius = (1 + _MARGIN) * np.quantile(distances, _INSIDE_SHARE, method="higher")
    low, high = _extremes(encoding, values)
    slack = _MARGIN * (high - low)
    return Region(centres, float(radius), low - slack, high + slack)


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
