"""A learnt scale for each column, and for each stretch of its values. See docs/maths.md."""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import scipy.sparse
from scipy.optimize import minimize
from sklearn.base import BaseEstimator, OneToOneFeatureMixin, TransformerMixin
from sklearn.utils import Tags, check_array
from sklearn.utils.validation import check_is_fitted, validate_data

from rayscreen.deploy.kernel import Array
from rayscreen.deploy.steps import Linear, Step, Warp, apply_steps
from rayscreen.errors import RayscreenError
from rayscreen.models.likelihood import likelihood
from rayscreen.models.parameters import check_parameter
from rayscreen.models.training import check_sample_weight
from rayscreen.system.threads import blas_threads

# Scales are learnt for these kernels as they are, and for all others with a smooth one.
_OWN_LIKELIHOOD, _SMOOTH = ("laplacian", "matern12"), "matern32"

# Where a column's scale may change. The outer two set its outliers apart.
_QUANTILES = (0.0, 0.01, 0.125, 0.25, 0.375, 0.5, 0.625, 0.75, 0.875, 0.99, 1.0)
_SKEWED = 1.0
_KNEE = 0.75  # a skewed column turns logarithmic this many central 75% ranges from its median
# Prior deviations: of a column's log scale, of a stretch's within it, of an entry of the rotation.
# Larger ones follow the training rows more closely.
_COLUMN_PRIOR, _STRETCH_PRIOR, _ROTATION_PRIOR = 1.5, 0.25, 0.14
_MANY_COLUMNS = 20  # beyond so many, the first shrinks, as each is a chance to fit noise
_STEP = 0.7  # L-BFGS's unit for stretches and rotation, in their prior deviations
_LEAST_NOISE = 3e-5  # what float32 can factorise
_LEAST_WEIGHT = 1e-12  # of the mean; a row's noise is divided by it, and must fit in float32
_MOST_ROTATED = 64  # features; the rotation has the square of that to learn
_MOST_CLASSES = 20  # whole numbers with more values are taken for amounts
# These bound the time of a fit, which grows with rows × block rows × (block rows + features).
_FIRST_ROWS, _BLOCK_ROWS, _MOST_ROWS, _MOST_CELLS = 350, 680, 2700, 400_000
_FIRST_EVALUATIONS, _EVALUATIONS = 15, 20


class LearntScaler(OneToOneFeatureMixin, TransformerMixin, BaseEstimator):
    """Scales each column by how much it tells of the target, in place of a StandardScaler.

    The scale may differ between stretches of a column, and starts out logarithmic in the tails of
    a skewed one. Neighbouring one-hot columns share theirs. `kernel` names the kernel that will use
    the result, and `rotate` also learns small mixtures of the columns. `classes` says whether the
    target holds labels. By default text does, and so do integers with up to 20 values.
    """

    def __init__(
        self, kernel: str = "rbf", rotate: bool = False, classes: bool | None = None
    ) -> None:
        self.kernel = kernel
        self.rotate = rotate
        self.classes = classes

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        check_parameter("kernel", self.kernel)
        X, y = validate_data(self, X, y, dtype=np.float64, multi_output=True)
        weights = check_sample_weight(sample_weight, len(X))
        X, y, weights = X[weights > 0], y[weights > 0], weights[weights > 0]
        X, targets, weights = _sample(X, self._targets(y), weights)
        pieces = _Pieces(X)
        kernel = learnt_with(self.kernel)
        rotate = self.rotate and X.shape[1] <= _MOST_ROTATED
        with blas_threads(1):
            slopes, rotation = _Learner(kernel, pieces, targets, weights, rotate).learn()
        self.steps_, self.shares_ = _normalised(pieces, slopes, rotation)
        return self

    def transform(self, X: Any) -> Array:
        check_is_fitted(self)
        return apply_steps(self.steps_, validate_data(self, X, dtype=np.float64, reset=False))

    def _targets(self, y: Array) -> Array:
        """Shape (n, outputs)."""
        classes = self.classes
        if classes is None and y.dtype.kind in "iu":
            classes = y.ndim == 1 and len(np.unique(y)) <= _MOST_CLASSES
        elif classes is None:
            classes = y.dtype.kind != "f" and not isinstance(y.flat[0], int | float)
        if not classes:
            return check_array(y.reshape(len(y), -1), dtype=np.float64, input_name="y")
        return np.hstack([_one_hot(labels) for labels in y.reshape(len(y), -1).T])

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        return tags


def learnt_with(kernel: object) -> str:
    """The kernel whose likelihood gives the scales for `kernel`."""
    return str(kernel) if kernel in _OWN_LIKELIHOOD else _SMOOTH


def is_skewed(values: Array, limit: float = _SKEWED) -> Array:
    """For each column, whether the size of its skewness is over `limit`."""
    centred = values - values.mean(axis=0)
    unit = centred / np.maximum(np.abs(centred).max(axis=0), np.finfo(float).tiny)
    squares = unit * unit
    return np.abs((squares * unit).mean(axis=0)) > limit * squares.mean(axis=0) ** 1.5


def _one_hot(labels: Array) -> Array:
    """Two classes need only one column."""
    classes, codes = np.unique(labels, return_inverse=True)
    return np.eye(len(classes))[codes, : 1 if len(classes) == 2 else None]


def _sample(X: Array, targets: Array, weights: Array) -> tuple[Array, Array, Array]:
    """Distinct rows in a random order, with standardised targets.

    Copies of a row would pass for proof that the target has no noise.
    """
    rows = np.hstack([X, targets])
    _, first, place = np.unique(rows, axis=0, return_index=True, return_inverse=True)
    most = min(_MOST_ROWS, max(_MOST_CELLS // X.shape[1], _BLOCK_ROWS))
    chosen = np.random.default_rng(0).permutation(len(first))[:most]
    weights, targets = np.bincount(place, weights)[chosen], targets[first[chosen]]
    targets = targets - np.average(targets, axis=0, weights=weights)
    targets /= np.abs(targets).max() or 1.0
    targets /= math.sqrt(np.average(targets**2, axis=0, weights=weights).mean()) or 1.0
    weights = np.maximum(weights / weights.mean(), _LEAST_WEIGHT)
    # Rounded as the likelihood takes them, so that the target's units leave no trace.
    return X[first[chosen]], targets.astype(np.float32), weights


class _Pieces:
    """The stretches of each column, with the slopes that standardise it and tame its skew."""

    def __init__(self, X: Array) -> None:
        self.knots = np.quantile(X, _QUANTILES, axis=0, method="nearest")
        self._widths = np.diff(self.knots, axis=0)
        if not np.isfinite(self._widths).all():
            raise RayscreenError("X holds numbers too large to scale")
        self.used = self._widths > 0
        self.groups = _one_hot_groups(X)
        piece = sum(knot < X for knot in self.knots[1:-1])
        self._index = piece * X.shape[1] + np.arange(X.shape[1])
        self._within = X - self.knots[:-1].ravel()[self._index]
        self.slopes = self._tamed(X)
        spreads = self.place(self.slopes).std(axis=0)
        # A rare category is not stretched, as that would put its rows far from every other.
        in_group = np.bincount(self.groups)[self.groups] > 1
        spreads[in_group] = (self.slopes * self._widths).sum(axis=0)[in_group]
        self.slopes /= np.where(spreads > 0, spreads, np.inf)

    def place(self, slopes: Array) -> Array:
        """The training rows under a warp with these slopes, with each column's median at 0."""
        rises = slopes * self._widths
        bases = np.cumsum(rises, axis=0) - rises
        bases -= bases[len(bases) // 2].copy()
        return bases.ravel()[self._index] + slopes.ravel()[self._index] * self._within

    def gradient(self, by_points: Array) -> Array:
        """By the slopes, given that by the result of `place`, whose columns each sum to 0."""
        index, shape = self._index.ravel(), self._widths.shape
        sums, within = (
            np.bincount(index, each.ravel(), self._widths.size).reshape(shape)
            for each in (by_points, by_points * self._within)
        )
        return within - np.cumsum(sums, axis=0) * self._widths

    def warp(self, slopes: Array) -> Warp:
        """Beyond the training values, a column goes on with the slope of its outermost stretch."""
        knots = self.knots.copy()
        knots[knots == self.knots[0]], knots[knots == self.knots[-1]] = -np.inf, np.inf
        low, high = np.where(self.used, knots[:-1], 0), np.where(self.used, knots[1:], 0)
        median = self.knots[len(knots) // 2]
        offset = -(slopes * np.clip(median, low, high)).sum(axis=0)
        return Warp(low, high, slopes, offset)

    def _tamed(self, X: Array) -> Array:
        """Slopes that follow asinh about the median of a skewed column, and are level elsewhere."""
        knots, ranges = self.knots, self._widths.sum(axis=0)
        # A column that is mostly one value has no central range.
        central, wider = knots[-3] - knots[2], knots[-2] - knots[1]
        knee = _KNEE * np.where(central > 0, central, np.where(wider > 0, wider / 2, ranges))
        moved = (knots - knots[len(knots) // 2]) / np.where(knee > 0, knee, 1.0)
        rises = np.diff(np.where(is_skewed(X), np.arcsinh(moved), moved), axis=0)
        return rises / np.where(self.used, self._widths, 1.0)


def _one_hot_groups(X: Array) -> Array:
    """A number for each column, shared by neighbours of two values that are never high together."""
    low, high = X.min(axis=0), X.max(axis=0)
    is_high = low < X
    is_flag = (~is_high | (high == X)).all(axis=0)
    groups, taken = np.zeros(X.shape[1], np.intp), is_high[:, 0].copy()
    for k in range(1, X.shape[1]):
        joins = is_flag[k - 1] and is_flag[k] and not (taken & is_high[:, k]).any()
        groups[k] = groups[k - 1] + (not joins)
        taken = is_high[:, k] | (taken & joins)
    # Flags that merely exclude each other, as rare bits of a fingerprint do, are columns apart.
    covered = (is_high @ _indicators(groups)).mean(axis=0) >= 0.5
    return np.cumsum(np.diff(groups, prepend=-1).astype(bool) | ~covered[groups]) - 1


def _indicators(groups: Array) -> Any:
    return scipy.sparse.csr_array((np.ones(len(groups)), (np.arange(len(groups)), groups)))


@dataclass(frozen=True)
class _Learner:
    """Maximises the posterior of one vector: log scales, stretches, rotation, amplitude, noise."""

    kernel: str
    pieces: _Pieces
    targets: Array
    weights: Array
    rotate: bool

    def learn(self) -> tuple[Array, Array | None]:
        """The slopes, and the rotation."""
        rows = np.arange(len(self.targets))
        unknowns = np.zeros(self._ends[-1] + 2)
        unknowns[-1] = math.log(0.1)
        unknowns = self._minimise(unknowns, [rows[:_FIRST_ROWS]], _FIRST_EVALUATIONS)
        # Blocks of near rows show the detail that all rows together would, at a linear cost.
        blocks = _near_rows(self.pieces.place(self._unpack(unknowns)[0]), rows)
        return self._unpack(self._minimise(unknowns, blocks, _EVALUATIONS))

    @property
    def _ends(self) -> Array:
        slopes, groups = self.pieces.slopes, self.pieces.groups
        return np.cumsum([groups[-1] + 1, slopes.size, self.rotate * len(groups) ** 2])

    @property
    def _stretch_unit(self) -> Array:
        used = self.pieces.used
        return _STEP * _STRETCH_PRIOR * (used & (used.sum(axis=0) > 1))

    def _unpack(self, unknowns: Array) -> tuple[Array, Array | None]:
        columns, stretches, rotation, _ = np.split(unknowns, self._ends)
        pieces = self.pieces
        # To begin with, two random rows lie about one length scale apart.
        first = 0.5 / len(columns) if self.kernel == "laplacian" else len(columns) ** -0.5
        logs = columns[pieces.groups] + self._stretch_unit * stretches.reshape(pieces.slopes.shape)
        slopes = first * pieces.slopes * np.exp(logs.clip(-15, 15))
        if not self.rotate:
            return slopes, None
        identity = np.eye(len(pieces.groups))
        return slopes, identity + _STEP * _ROTATION_PRIOR * rotation.reshape(identity.shape)

    def _minimise(self, unknowns: Array, blocks: list[Array], evaluations: int) -> Array:
        options = {"maxfun": evaluations, "maxiter": evaluations}
        return minimize(self._loss, unknowns, (blocks,), "L-BFGS-B", True, options=options).x

    def _loss(self, unknowns: Array, blocks: list[Array]) -> tuple[float, Array]:
        slopes, rotation = self._unpack(unknowns)
        warped = self.pieces.place(slopes)
        points = warped if rotation is None else warped @ rotation
        amplitude, noise = np.exp(unknowns[-2:].clip(-15, 15))
        by_points, loss, by_amplitude, by_noise = np.zeros_like(points), 0.0, 0.0, 0.0
        for rows in blocks:
            data = points[rows], self.targets[rows], self.weights[rows]
            if (part := likelihood(self.kernel, *data, amplitude, noise + _LEAST_NOISE)) is None:
                # Worse than any model, so that the line search steps back.
                return 100.0 * self.targets.size, np.zeros_like(unknowns)
            by_points[rows] = part.by_points
            loss, by_amplitude = loss + part.loss, by_amplitude + part.by_amplitude
            by_noise += part.by_noise * noise / (noise + _LEAST_NOISE)
        by_rotation = np.empty(0)
        if rotation is not None:
            by_rotation = _STEP * _ROTATION_PRIOR * (warped.T @ by_points).ravel()
            by_points = by_points @ rotation.T
        by_logs = slopes * self.pieces.gradient(by_points)
        columns, others = np.split(unknowns[:-2], self._ends[:1])
        prior = _COLUMN_PRIOR * min(1.0, math.sqrt(_MANY_COLUMNS / len(columns)))
        apart = (columns - columns.mean()) / prior
        gradient = [
            np.bincount(self.pieces.groups, by_logs.sum(axis=0)) + apart / prior,
            np.append(self._stretch_unit * by_logs, by_rotation) + _STEP**2 * others,
            [by_amplitude, by_noise],
        ]
        return loss + (apart @ apart + _STEP**2 * others @ others) / 2, np.concatenate(gradient)


def _near_rows(points: Array, rows: Array) -> list[Array]:
    """Blocks of equal size, cut across the direction in which the points spread most."""
    count = -(-len(rows) // _BLOCK_ROWS)
    if count == 1:
        return [rows]
    centred = points[rows] - points[rows].mean(axis=0)
    along = centred[:, centred.var(axis=0).argmax()]
    for _ in range(10):  # power iteration
        along = centred @ (along @ centred)
        along /= np.abs(along).max() or 1.0
    halves = np.split(rows[np.argsort(along, kind="stable")], [len(rows) * (count // 2) // count])
    return [block for half in halves for block in _near_rows(points, half)]


def _normalised(
    pieces: _Pieces, slopes: Array, rotation: Array | None
) -> tuple[tuple[Step, ...], Array]:
    """Steps whose output varies as much as standardised columns, and each column's share of it."""
    warped = pieces.place(slopes)
    variances, total = warped.var(axis=0), warped.var(axis=0).sum()
    if rotation is not None:
        variances, total = variances * (rotation**2).sum(axis=1), (warped @ rotation).var(0).sum()
    warp = pieces.warp(slopes * math.sqrt((pieces.groups[-1] + 1) / (total or 1.0)))
    steps = (warp,) if rotation is None else (warp, Linear(rotation))
    return steps, variances / (variances.sum() or 1.0)
