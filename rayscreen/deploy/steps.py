"""The few kinds of fitted step that stand between encoded features and a kernel.

Each maps (n, d) float64 rows to (n, d') rows, one row at a time, and never writes to its input.
"""

from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view


@dataclass(frozen=True, eq=False)
class Affine:
    """x · scale + offset, with an entry of each for every feature."""

    scale: np.ndarray
    offset: np.ndarray

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        return rows * self.scale + self.offset


@dataclass(frozen=True, eq=False)
class Linear:
    """x @ matrix."""

    matrix: np.ndarray

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        return rows @ self.matrix


@dataclass(frozen=True, eq=False)
class Warp:
    """A piecewise linear function of each feature: offset + Σₖ slopesₖ · clip(x, lowₖ, highₖ).

    `low`, `high` and `slopes` have shape (pieces, d). An outer piece ends at an infinity.
    """

    low: np.ndarray
    high: np.ndarray
    slopes: np.ndarray
    offset: np.ndarray

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        warped = np.empty(rows.shape)
        step = 2**16 // self.slopes.size or 1  # keeps the pieces of a block in the cache
        for start in range(0, len(rows), step):
            pieces = np.maximum(rows[start : start + step, None], self.low)
            np.minimum(pieces, self.high, out=pieces)
            np.einsum("ikj,kj->ij", pieces, self.slopes, out=warped[start : start + step])
        return warped + self.offset


@dataclass(frozen=True, eq=False)
class Normalise:
    """Divides each row, less its mean if `centred`, by its norm: "l1", "l2" or "max"."""

    norm: str
    centred: bool = False

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        if self.centred:
            rows = rows - rows[:, :1]  # a constant row must become exactly zero
            rows -= rows.mean(axis=1, keepdims=True)
        norms = np.linalg.norm(rows, NORMS[self.norm], axis=1, keepdims=True)
        return rows / np.where(norms > 0, norms, 1.0)


NORMS = {"l1": 1, "l2": 2, "max": np.inf}


@dataclass(frozen=True, eq=False)
class Filter:
    """Slides `coefficients` along each row, wherever all of them fit."""

    coefficients: np.ndarray

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        return sliding_window_view(rows, len(self.coefficients), axis=1) @ self.coefficients


@dataclass(frozen=True, eq=False)
class Split:
    """Passes each part's features, given by position, through its steps, and joins the results."""

    parts: tuple[tuple[np.ndarray, tuple["Step", ...]], ...]

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        return np.hstack([apply_steps(steps, rows[:, chosen]) for chosen, steps in self.parts])


Step = Affine | Linear | Warp | Normalise | Filter | Split


def apply_steps(steps: tuple[Step, ...], rows: np.ndarray) -> np.ndarray:
    for step in steps:
        rows = step(rows)
    return rows
