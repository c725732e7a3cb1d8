"""Where the training rows lie, summarised so that a row far from them can be flagged."""

from dataclasses import dataclass

import numpy as np

from rayscreen.deploy.kernel import middle, squared_norms


@dataclass(frozen=True, eq=False)
class Region:
    """The part of the box from `low` to `high` that is within `radius` of one of the `centres`.

    The balls catch an unusual combination of usual values. The box catches one wild value,
    which among many features hardly changes a distance.
    """

    centres: np.ndarray
    radius: float
    low: np.ndarray
    high: np.ndarray

    def excludes(self, features: np.ndarray) -> np.ndarray:
        outside_box = ((features < self.low) | (features > self.high)).any(axis=1)
        return outside_box | (nearest_distance(features, self.centres) > self.radius)


def nearest_distance(rows: np.ndarray, centres: np.ndarray, step: int = 4096) -> np.ndarray:
    # Moving the origin to the data keeps the expanded square from cancelling.
    origin = middle(centres)
    shifted = centres - origin
    half_norms = (shifted**2).sum(axis=1) / 2
    distances = np.empty(len(rows))
    for start in range(0, len(rows), step):
        block = rows[start : start + step]
        nearest = (half_norms - (block - origin) @ shifted.T).argmin(axis=1)
        distances[start : start + step] = np.linalg.norm(block - centres[nearest], axis=1)
    # Far from the origin it cancels all the same, and may have picked another centre.
    unsure = (distances > 0) & (distances**2 < 1e-10 * squared_norms(rows - origin))
    for i in np.flatnonzero(unsure):
        distances[i] = np.linalg.norm(centres - rows[i], axis=1).min()
    return distances
