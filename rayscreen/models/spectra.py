"""Spectra: recognising them, and removing their offsets, scatter and baselines."""

import math
from numbers import Integral
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils.validation import check_is_fitted, validate_data

from rayscreen.deploy.kernel import Array
from rayscreen.deploy.steps import Affine, Filter, Normalise, Step, apply_steps
from rayscreen.errors import RayscreenError

FEWEST_CHANNELS = 30
# Neighbouring channels correlate at least this much, and nearer ones more than farther ones.
_NEIGHBOURS, _FARTHER, _DECAY = 0.95, 8, 2.0
_GAP = 3  # so many noisy channels in a row do not end a spectrum


class SpectraTransformer(TransformerMixin, BaseEstimator):
    """Treats each row as a spectrum, with its channels in order. Put a scaler after it.

    `snv` standardises each row (standard normal variate). `derivative` is the order of a
    Savitzky–Golay derivative of a parabola over `window` channels, or 0 for none; it drops half a
    window at each end. By default the window is a fifteenth of the channels, from 5 to 25.
    """

    def __init__(self, snv: bool = True, derivative: int = 1, window: int | None = None) -> None:
        self.snv = snv
        self.derivative = derivative
        self.window = window

    def fit(self, X: Any, y: Any = None) -> Self:
        channels = validate_data(self, X, dtype=np.float64).shape[1]
        if self.derivative not in (0, 1, 2):
            raise RayscreenError(f"derivative must be 0, 1 or 2, not {self.derivative!r}")
        steps: list[Step] = []
        if self.snv:
            unit_variance = Affine(np.full(channels, math.sqrt(channels)), np.zeros(channels))
            steps += [Normalise("l2", centred=True), unit_variance]
        if self.derivative:
            steps.append(Filter(self._coefficients(channels)))
        self.steps_ = tuple(steps)
        return self

    def transform(self, X: Any) -> Array:
        check_is_fitted(self)
        return apply_steps(self.steps_, validate_data(self, X, dtype=np.float64, reset=False))

    def get_feature_names_out(self, input_features: Any = None) -> Array:
        width = apply_steps(self.steps_, np.zeros((1, self.n_features_in_))).shape[1]
        return np.array([f"channel{position}" for position in range(width)], dtype=object)

    def _coefficients(self, channels: int) -> Array:
        window = min(max(channels // 15, 5), 25) | 1 if self.window is None else self.window
        if not isinstance(window, Integral) or window % 2 == 0 or not 3 <= int(window) <= channels:
            raise RayscreenError(
                f"the window must be an odd number from 3 to the {channels} feature(s), "
                f"not {window!r}"
            )
        # The least-squares parabola through the window, differentiated at its middle.
        powers = np.vander(np.arange(window) - window // 2, 3, increasing=True)
        return np.linalg.pinv(powers)[self.derivative] * math.factorial(self.derivative)


def find_spectrum(features: Array) -> range | None:
    """The longest run of columns that trace a smooth curve in every row, if it is long enough."""
    centred = features - features.mean(axis=0)
    unit = centred / np.maximum(np.linalg.norm(centred, axis=0), 1e-300)
    alike = np.flatnonzero(_correlations(unit, 1) > _NEIGHBOURS)
    run = max(np.split(alike, np.flatnonzero(np.diff(alike) > _GAP + 1) + 1), key=len)
    if len(run) + 1 < FEWEST_CHANNELS:
        return None
    channels = unit[:, run[0] : run[-1] + 2]
    # Columns that merely share one cause, such as a day's traffic, correlate alike at any distance.
    near, far = (np.mean(1 - _correlations(channels, lag)) for lag in (1, _FARTHER))
    return range(run[0], run[-1] + 2) if far > _DECAY * near else None


def _correlations(unit: Array, lag: int) -> Array:
    return np.einsum("ij,ij->j", unit[:, lag:], unit[:, :-lag])
