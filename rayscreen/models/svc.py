"""Support vector classification: one problem (1) for each pair of classes."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, Self

import numpy as np

from rayscreen.compiled.tiles import Precision
from rayscreen.deploy.kernel import Array, Kernel
from rayscreen.deploy.machine import Expansion
from rayscreen.models.base import PairwiseClassifier
from rayscreen.models.design import Design, precision_for, worth_storing
from rayscreen.models.training import Fit, LazyMachine, TrainContext, TrainingSet, stacked
from rayscreen.qp.gram import Buffers, Sample, stored_gram
from rayscreen.qp.problem import Problem, Solution, Start, Terms
from rayscreen.qp.solve import is_compiled_whole
from rayscreen.qp.submatrices import Joined, Submatrices
from rayscreen.qp.thresholds import LARGEST_SUBMATRIX, TINY
from rayscreen.system.lazy import cached_property


class _Pairs:
    """The rows of every pair of classes, end to end in LIBSVM's order of pairs."""

    def __init__(self, data: TrainingSet) -> None:
        counts, self.y = np.bincount(data.y), data.y
        self.by_class = np.argsort(data.y, kind="stable")
        self.first, self.second = np.triu_indices(len(counts), 1)
        self.sizes = counts[self.first] + counts[self.second]
        self.edges = np.append(0, self.sizes.cumsum())
        classes = np.column_stack([self.first, self.second]).ravel()
        shifts = counts.cumsum()[classes] - counts[classes].cumsum()
        self.places = np.arange(self.edges[-1]) + shifts.repeat(counts[classes])  # in `by_class`
        self.rows = self.by_class[self.places] if len(counts) > 2 else self.places
        self.p = np.where(data.y[self.rows] == self.first.repeat(self.sizes), 1.0, -1.0)

    @cached_property
    def spans(self) -> list[slice]:
        return [slice(*ends) for ends in pairwise(self.edges.tolist())]

    def heaviest(self, bound: Array) -> Array:
        """The norms of the two classes' bounds whose pair magnifies rounding errors the most."""
        return np.sqrt(np.sort(np.bincount(self.y, bound * bound))[-2:])

    def support(self, a: Array) -> tuple[Array, Array, Array]:
        """For each non-zero entry of `a`: its row, its pair and its value."""
        found = a.nonzero()[0]
        return self.rows[found], np.searchsorted(self.edges, found, "right") - 1, a[found]


@dataclass(frozen=True, eq=False, kw_only=True)
class _PairsFit(Fit):
    """Its one solution holds those of all pairs."""

    pairs: _Pairs
    steps: Array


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
        pairs = context.workspace.get(data, lambda: _Pairs(data), "pairs")
        length = float(np.linalg.norm(pairs.heaviest(bound)))
        precision = precision_for(kernel, data.sample, length, self._tolerance(1.0))
        edge = pairs.p * bound[pairs.rows]
        terms = Terms(pairs.p, np.minimum(edge, 0), np.maximum(edge, 0), 0.0, True)
        start = next((each for each in context.starts if each.a.shape == edge.shape), None)
        options, workspace = self._options(context, 1.0), context.workspace
        apart: list[Solution] = []
        if is_compiled_whole(options) and _share_a_matrix(kernel, data, pairs, precision, context):
            solved = workspace.get(
                ("submatrices", data, kernel, precision),
                lambda: _submatrices(kernel, data, pairs, precision, context),
            ).solve(terms, options, start)
        else:
            worth = worth_storing(self.C, np.abs(edge), context)
            designs = _designs(kernel, data, pairs, precision, worth, context)
            apart, held_out = self._solve_apart(terms, pairs, designs, start, context)
            solved = Joined.of(apart, held_out)

        def expansion() -> Expansion:
            if kernel.name == "linear":
                return Expansion(kernel, None, np.array([s.w for s in apart]).T, solved.intercepts)
            rows, pair, values = pairs.support(solved.solution.a)
            support, place = _found(rows, np.arange(len(data.y)))
            weights = np.zeros((len(support), len(pairs.sizes)))
            weights[place, pair] = values
            return Expansion(kernel, data.vectors(kernel, support), weights, solved.intercepts)

        machine = LazyMachine(expansion, "sign", data.classes)
        outputs = None if data.held_out is None else solved.held_out.T
        return _PairsFit(machine, (solved.solution,), outputs, pairs=pairs, steps=solved.steps)

    def _solve_apart(
        self,
        terms: Terms,
        pairs: _Pairs,
        designs: Iterable[Design],
        start: Start | None,
        context: TrainContext,
    ) -> tuple[list[Solution], Array]:
        """Each pair's solution on a matrix of its own, and its held-out outputs."""
        starts, solutions, held_out = [], [], []
        if start is not None and start.residual is not None:
            widths = np.add.reduceat(terms.hi - terms.lo, pairs.edges[:-1])
            for span, width in zip(pairs.spans, widths * start.width / widths.sum(), strict=True):
                starts.append(Start(start.a[span], width, start.residual[span]))
        context = replace(context, starts=tuple(starts))
        for index, (span, design) in enumerate(zip(pairs.spans, designs, strict=True)):
            problem = Problem(design.gram, terms.p[span], 0.0, terms.lo[span], terms.hi[span], True)
            solutions.append(self._solve(problem, context, index))
            held_out.append(design.held_out(solutions[-1]))
        return solutions, np.array(held_out)

    def adopt(self, data: TrainingSet, fit: Fit) -> Self:
        assert isinstance(fit, _PairsFit)
        super().adopt(data, fit)
        pairs, n_classes = fit.pairs, len(self.classes_)
        rows, pair, values = pairs.support(fit.solutions[0].a)
        labels = data.y[rows]
        support, column = _found(rows, pairs.by_class)
        self._adopt_support(data, support)
        self.n_support_ = np.bincount(data.y[support], minlength=n_classes).astype(np.int32)
        # LIBSVM's layout: a vector's column holds its coefficients against each other class.
        other = pairs.first[pair] + pairs.second[pair] - labels
        duals = np.zeros((n_classes - 1, len(support)))
        duals[other - (other > labels), column] = self._sign * values
        self._adopt_duals(data, duals)
        self.intercept_ = self._sign * fit.machine.expansion.intercepts
        self.n_iter_ = fit.steps.astype(np.int32)
        self.shape_fit_ = (data.n_given, data.n_features)
        self.fit_status_ = int(not fit.converged)
        return self

    @property
    def _sign(self) -> int:
        """With two classes, scikit-learn's attributes are positive for the second."""
        return -1 if len(self.classes_) == 2 else 1


def _found(rows: Array, order: Array) -> tuple[Array, Array]:
    """The distinct `rows` in the given order of all rows, and each one's place among them."""
    distinct = order[np.bincount(rows, minlength=len(order))[order] > 0]
    places = np.empty(len(order), np.intp)
    places[distinct] = np.arange(len(distinct))
    return distinct, places[rows]


def _share_a_matrix(
    kernel: Kernel, data: TrainingSet, pairs: _Pairs, precision: Precision, context: TrainContext
) -> bool:
    """Whether the pairs are better cut from one kernel matrix, and solved in one call."""
    return (
        kernel.name != "linear"
        and len(data.y) > TINY
        and len(pairs.sizes) > 1
        and pairs.sizes.max() <= LARGEST_SUBMATRIX
        and data.sample.nbytes(precision) <= context.workspace.buffers.budget
    )


def _submatrices(
    kernel: Kernel, data: TrainingSet, pairs: _Pairs, precision: Precision, context: TrainContext
) -> Submatrices:
    sample = _subsample(kernel, data, pairs.by_class)  # so that a pair's entries lie together
    gram = stored_gram(kernel, sample, precision, context.workspace.buffers, context.threads)
    return Submatrices(gram, pairs.places, pairs.edges)


def _designs(
    kernel: Kernel,
    data: TrainingSet,
    pairs: _Pairs,
    precision: Precision,
    worth: float,
    context: TrainContext,
) -> Iterable[Design]:
    """Each pair's kernel matrix; kept for the next C if they all fit."""
    sizes, workspace, key = pairs.sizes, context.workspace, ("pairs", data, kernel, precision)
    columns = sizes + data.sample.points.shape[0] - data.sample.size
    entries = sizes @ columns + sizes @ sizes + 2 * columns.sum() * data.X.shape[1]
    separate = len(sizes) > 1 and 8 * entries <= workspace.buffers.budget
    kept_all = separate or len(sizes) == 1

    def build() -> Iterator[Design]:
        for span in pairs.spans:
            rows = pairs.rows[span]
            buffers = Buffers(workspace.buffers.budget) if separate else workspace.buffers
            sample = data.sample if len(sizes) == 1 else _subsample(kernel, data, rows)
            yield Design(
                kernel, sample, precision, buffers, context.threads, worth if kept_all else 0.0
            )

    # Even an empty entry replaces the last matrix, whose buffers are about to be overwritten.
    kept = workspace.get(key, lambda: list(build()) if kept_all else [])
    return kept or build()


def _subsample(kernel: Kernel, data: TrainingSet, rows: Array) -> Sample:
    if kernel.name != "precomputed":
        return stacked(data.X[rows], data.held_out)
    held_out = None if data.held_out is None else data.held_out[:, rows]
    return stacked(data.X[rows].take(rows, axis=1), held_out)
