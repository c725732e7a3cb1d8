"""Support vector classification: one problem (1) for each pair of classes."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

import numpy as np

from rayscreen.compiled.tiles import Precision
from rayscreen.deploy.kernel import Array, Kernel
from rayscreen.deploy.machine import Machine
from rayscreen.models.base import PairwiseClassifier, class_pairs
from rayscreen.models.design import Design, expansion, precision_for
from rayscreen.models.training import Fit, TrainContext, TrainingSet, stacked
from rayscreen.qp.gram import Buffers, Sample
from rayscreen.qp.problem import Problem, Solution


class SVC(PairwiseClassifier):
    """The soft-margin classifier, with the parameters and the predictions of scikit-learn's SVC.

    `random_state` has no effect, as in scikit-learn without `probability`. See docs/models.md.
    """

    def __init__(
        self,
        *,
        kernel: Any = "rbf",
        C: float = 1.0,
        gamma: float | str = "scale",
        degree: int = 3,
        coef0: float = 0.0,
        tol: float = 1e-3,
        class_weight: Mapping[Any, float] | str | None = None,
        decision_function_shape: str = "ovr",
        random_state: Any = None,
        screening: bool | str = True,
        solver: str = "auto",
        max_iter: int = -1,
        shrinking: bool = True,
        cache_size: float | None = None,
        verbose: bool | int = False,
    ) -> None:
        self.kernel = kernel
        self.C = C
        self.gamma = gamma
        self.degree = degree
        self.coef0 = coef0
        self.tol = tol
        self.class_weight = class_weight
        self.decision_function_shape = decision_function_shape
        self.random_state = random_state
        self.screening = screening
        self.solver = solver
        self.max_iter = max_iter
        self.shrinking = shrinking
        self.cache_size = cache_size
        self.verbose = verbose

    def train(self, data: TrainingSet, context: TrainContext) -> Fit:
        kernel = self._kernel(data)
        bound = self.C * data.weights * self._class_weights(data)[data.y]
        precision = precision_for(kernel, data.sample, bound, self._tolerance(1.0))
        solutions, held_out = [], []
        for index, (first, rows, design) in enumerate(_designs(kernel, data, precision, context)):
            p = np.where(data.y[rows] == first, 1.0, -1.0)
            edge = p * bound[rows]
            problem = Problem(design.gram, p, 0.0, np.minimum(edge, 0), np.maximum(edge, 0), True)
            solutions.append(self._solve(problem, context, index))
            if data.held_out is not None:
                held_out.append(design.held_out(solutions[-1]))
        functions = expansion(kernel, data, _duals(data, solutions), solutions)
        machine = Machine(functions, "sign", data.classes)
        return Fit(machine, tuple(solutions), np.column_stack(held_out) if held_out else None)

    def adopt(self, data: TrainingSet, fit: Fit) -> Self:
        super().adopt(data, fit)
        duals, n_classes = _duals(data, fit.solutions), len(self.classes_)
        support = np.flatnonzero(duals.any(axis=1))
        support = support[np.argsort(data.y[support], kind="stable")]
        self._adopt_support(data, support)
        labels = data.y[support]
        self.n_support_ = np.bincount(labels, minlength=n_classes).astype(np.int32)
        # LIBSVM's layout: a vector's column holds its coefficients against each other class.
        pairs = np.array(class_pairs(data))
        pairs_of = np.array([np.flatnonzero((pairs == c).any(axis=1)) for c in range(n_classes)])
        self.dual_coef_ = self._sign * duals[support, pairs_of[labels].T]
        self.intercept_ = self._sign * fit.machine.expansion.intercepts
        self.n_iter_ = np.array([solution.iterations for solution in fit.solutions], np.int32)
        self.shape_fit_ = (data.n_given, data.n_features)
        self.fit_status_ = int(not fit.converged)
        return self

    @property
    def coef_(self) -> Array:
        """The features' weights, shape (pairs, n_features); for the linear kernel only."""
        return super().coef_ * self._sign

    @property
    def _sign(self) -> int:
        """With two classes, scikit-learn's attributes are positive for the second."""
        return -1 if len(self.classes_) == 2 else 1


def _rows_of(data: TrainingSet, pair: tuple[int, int]) -> Array:
    return np.flatnonzero((data.y == pair[0]) | (data.y == pair[1]))


def _duals(data: TrainingSet, solutions: Iterable[Solution]) -> Array:
    """The solutions as columns over all the training rows."""
    pairs = class_pairs(data)
    duals = np.zeros((len(data.y), len(pairs)))
    for column, pair, solution in zip(duals.T, pairs, solutions, strict=True):
        column[_rows_of(data, pair)] = solution.a
    return duals


def _designs(
    kernel: Kernel, data: TrainingSet, precision: Precision, context: TrainContext
) -> Iterable[tuple[int, Array, Design]]:
    """Each pair's first class, rows and kernel matrix; kept for the next C if they all fit."""
    pairs, workspace = class_pairs(data), context.workspace
    counts, key = np.bincount(data.y), ("pairs", data, kernel, precision)
    sizes = np.array([counts[i] + counts[j] for i, j in pairs])
    columns = sizes + data.sample.points.shape[0] - data.sample.size
    entries = sizes @ columns + sizes @ sizes + 2 * columns.sum() * data.X.shape[1]
    separate = len(pairs) > 1 and 8 * entries <= workspace.buffers.budget

    def build() -> Iterator[tuple[int, Array, Design]]:
        for pair in pairs:
            rows = _rows_of(data, pair)
            buffers = Buffers(workspace.buffers.budget) if separate else workspace.buffers
            sample = data.sample if len(pairs) == 1 else _subsample(kernel, data, rows)
            yield pair[0], rows, Design(kernel, sample, precision, buffers, context.threads)

    # Even an empty entry replaces the last matrix, whose buffers are about to be overwritten.
    kept = workspace.get(key, lambda: list(build()) if separate or len(pairs) == 1 else [])
    return kept or build()


def _subsample(kernel: Kernel, data: TrainingSet, rows: Array) -> Sample:
    if kernel.name != "precomputed":
        return stacked(data.X[rows], data.held_out)
    held_out = None if data.held_out is None else data.held_out[:, rows]
    return stacked(data.X[rows].take(rows, axis=1), held_out)
