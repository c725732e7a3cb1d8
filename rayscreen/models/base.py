"""What the five estimators share, and what the two classifiers add to it.

A family supplies its parameters and `train`.
"""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Mapping
from functools import lru_cache
from itertools import combinations
from typing import Any, ClassVar, Self

import numpy as np
from scipy.sparse import csr_array, csr_matrix
from sklearn import get_config
from sklearn.base import BaseEstimator, ClassifierMixin, is_classifier
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.validation import check_is_fitted, validate_data

from rayscreen.deploy.kernel import Array, Kernel, Points, is_sparse, kernel_type
from rayscreen.deploy.machine import Machine
from rayscreen.errors import RayscreenError
from rayscreen.models.parameters import PARAMETERS, POSITIVE, check_parameter
from rayscreen.models.training import (
    ACCEPTED,
    Fit,
    Step,
    TrainContext,
    TrainingSet,
    Workspace,
    is_ready,
    training_set,
    usable_start,
)
from rayscreen.qp.gram import DEFAULT_BUDGET
from rayscreen.qp.problem import Options, Problem, Solution
from rayscreen.qp.screening import Constants
from rayscreen.qp.solve import polished, solve
from rayscreen.qp.thresholds import TINY
from rayscreen.system.threads import fit_threads

# The loosest tolerance, as a share of the target's spread. Beyond it a solve may accept its start,
# and the model then depends on the neighbour. The default still holds on a standardised target.
_LOOSEST_TOL = 2e-3


@lru_cache(maxsize=256)
def _named_kernel(name: str, gamma: Any, degree: int, coef0: float) -> Kernel:
    given = {"gamma": gamma, "degree": degree, "coef0": coef0}
    used = kernel_type(name).parameters
    return Kernel(name, **{each: PARAMETERS[each].type(given[each]) for each in used})


class ScreenedEstimator(BaseEstimator, ABC):
    """`fit` is `prepare`, `train` and `adopt`; a search calls them apart to share the work."""

    kernel: Any
    gamma: float | str
    degree: int
    coef0: float
    C: float
    tol: float
    screening: bool | str
    solver: str
    max_iter: int
    machine_: Machine
    # Whether a fit factorises the kernel matrix, which then serves every C.
    factorises: ClassVar[bool] = False

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train on rows `X` and targets `y`. A weight multiplies its row's C."""
        self.check_params()
        data = self.prepare(X, y, sample_weight)
        megabytes = getattr(self, "cache_size", None)
        workspace = Workspace(DEFAULT_BUDGET if megabytes is None else int(megabytes * 2**20))
        (rows, features), linear = data.X.shape, self.kernel == "linear"
        factorised = rows if self.factorises and not linear else 0
        with fit_threads(factorised, features if linear else 0) as threads:
            fit = self.train(data, TrainContext(threads=threads, workspace=workspace))
        if getattr(self, "verbose", False):
            for solution in fit.solutions:
                print(f"{solution.iterations} steps, duality gap {solution.gap:.3g}")
        if not fit.converged:
            warnings.warn(
                f"{type(self).__name__} stopped before reaching tol={self.tol}: scale the "
                "features and the target, lower C, or raise max_iter",
                ConvergenceWarning,
                stacklevel=2,
            )
        return self.adopt(data, fit)

    def predict(self, X: Any) -> Array:
        outputs = self._outputs(X)
        return self.machine_.decide(outputs)

    def check_params(self) -> None:
        """Refuse a bad parameter value by name."""
        for name, value in vars(self).items():
            check_parameter(name, value)

    def prepare(
        self, X: Any, y: Any, sample_weight: Any = None, held_out: Any = None
    ) -> TrainingSet:
        """Validate a fold once, for any number of calls to `train`."""
        return training_set(self, X, y, sample_weight, held_out)

    @abstractmethod
    def train(self, data: TrainingSet, context: TrainContext) -> Fit:
        """Reduce the model to (1) and solve it, leaving the estimator as it is."""

    def train_series(
        self, data: TrainingSet, context: TrainContext, steps: Iterable[Step], pause: float
    ) -> list[tuple[Fit, float]]:
        """As many leading steps' fits as one compiled call can take, with their shares of its time.

        The first step is this estimator's. No new kernel is begun after the time `pause`.
        """
        return []

    def adopt(self, data: TrainingSet, fit: Fit) -> Self:
        """Become fitted with the result of `train`."""
        self.machine_ = Machine(fit.machine.expansion, fit.machine.rule, fit.machine.classes)
        self.n_features_in_ = data.n_features
        self.__dict__.pop("feature_names_in_", None)
        if data.feature_names is not None:
            self.feature_names_in_ = data.feature_names
        if is_classifier(self):
            self.classes_ = data.classes
        self.converged_ = fit.converged
        self.dual_gap_ = sum(solution.gap for solution in fit.solutions)
        self.n_iter_: Any = sum(solution.iterations for solution in fit.solutions)
        self.screened_proved_, self.screened_set_aside_ = fit.proved, fit.set_aside
        return self

    def kernel_key(self) -> Hashable:
        """Equal for two estimators that can share a kernel matrix or a factorisation."""
        if callable(self.kernel):
            return id(self.kernel)  # a kernel object need not be hashable
        return self.kernel, *(getattr(self, name) for name in kernel_type(self.kernel).parameters)

    def memory_needed(self, n_rows: int, n_features: int) -> int:
        """An upper estimate of the bytes that one `train` call uses."""
        vectors = 8 * n_rows * (4 * n_features + 32)
        if self.kernel == "linear":
            return vectors
        return vectors + min(24 * n_rows**2, 5 * DEFAULT_BUDGET // 3)

    def _kernel(self, data: TrainingSet) -> Kernel:
        """The kernel with a number for gamma, and none of the parameters that it ignores."""
        if callable(self.kernel):
            return Kernel("callable", function=self.kernel)
        gamma = self.gamma
        if gamma == "scale" and "gamma" in kernel_type(self.kernel).parameters:
            gamma = 1 / (data.n_features * data.variance) if data.variance else 1.0
        elif gamma == "auto":
            gamma = 1 / data.n_features
        return _named_kernel(self.kernel, gamma, self.degree, self.coef0)

    def _tolerance(self, spread: float) -> float:
        """`spread` is the target's. It is 1 for class labels, and for the twin regressors' own."""
        return min(float(self.tol), _LOOSEST_TOL * spread)

    def _options(self, context: TrainContext, spread: float) -> Options:
        shrinking = getattr(self, "shrinking", True)
        return Options(
            tol=self._tolerance(spread),
            solver=self.solver,
            prove=bool(self.screening),
            set_aside=bool(self.screening and self.screening != "proved" and shrinking),
            max_iter=int(self.max_iter),
            deadline=context.deadline,
            cancel=context.cancel,
        )

    def _solve(
        self, problem: Problem, context: TrainContext, index: int = 0, spread: float = 1.0
    ) -> Solution:
        """Solve the model's `index`-th problem, from the neighbour's if there is one."""
        start = usable_start(context.starts, index, problem.p)
        options, constants = self._options(context, spread), context.workspace.constants
        known = constants[index].applied_to(problem) if index in constants else None
        solution = solve(problem, options, start, known)
        if options.prove and known is None and context.path_end and context.path_end > self.C:
            constants[index] = Constants.prove(problem, solution, self._growth(context.path_end))
        return polished(problem, options, solution) if len(problem.p) <= TINY else solution

    def _growth(self, path_end: float | None) -> float:
        """Of C, to the end of its path."""
        return float(path_end or self.C) / float(self.C)

    def _outputs(self, X: Points) -> Array:
        """The expansion's outputs for rows that a user passed."""
        if is_ready(self, X):
            return self.machine_.expansion(X)
        check_is_fitted(self, "machine_")
        return self.machine_.expansion(validate_data(self, X, reset=False, **ACCEPTED))

    def _adopt_support(self, data: TrainingSet, support: Array, vectors: Points = None) -> None:
        """`vectors` are those rows of the data, if the machine has a copy to share."""
        self.support_ = data.rows[support].astype(np.int32)
        if self.kernel == "precomputed":
            vectors = np.empty((0, 0))
        self.support_vectors_ = data.X[support] if vectors is None else vectors

    def _adopt_duals(self, data: TrainingSet, duals: Array) -> None:
        """As in scikit-learn, sparse rows give sparse attributes."""
        self.dual_coef_ = _sparse(duals) if data.given_sparse else duals
        if data.given_sparse:
            self.support_vectors_ = _sparse(self.support_vectors_)

    @property
    def _sign(self) -> int:
        """Of the fitted attributes, against the machine's weights."""
        return 1

    @property
    def coef_(self) -> Array:
        """A row of feature weights for each function, bound or plane; for the linear kernel."""
        check_is_fitted(self, "machine_")
        if self.machine_.expansion.vectors is not None:
            raise AttributeError("coef_ is only available when using a linear kernel")
        weights = self._sign * self.machine_.expansion.weights.T
        weights.flags.writeable = False  # a change to this copy would silently do nothing
        return _sparse(weights) if is_sparse(vars(self).get("dual_coef_")) else weights

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.pairwise = self.kernel == "precomputed"
        tags.input_tags.sparse = True
        return tags


def _sparse(values: Points) -> Any:
    as_array = get_config()["sparse_interface"] == "sparray"
    return (csr_array if as_array else csr_matrix)(values)


def class_pairs(data: TrainingSet) -> list[tuple[int, int]]:
    """One against one, in LIBSVM's order."""
    assert data.classes is not None
    return list(combinations(range(len(data.classes)), 2))


class PairwiseClassifier(ClassifierMixin, ScreenedEstimator):
    class_weight: Mapping[Any, float] | str | None
    decision_function_shape: str
    classes_: Array

    def decision_function(self, X: Any) -> Array:
        """As scikit-learn's SVC: shape (n,) for two classes, else (n, classes) or (n, pairs)."""
        outputs = self._outputs(X)
        if self.decision_function_shape == "ovo" and len(self.classes_) > 2:
            return self.machine_.margins(outputs)
        return self.machine_.decision_function(outputs)

    def adopt(self, data: TrainingSet, fit: Fit) -> Self:
        self.class_weight_ = self._class_weights(data)
        return super().adopt(data, fit)

    def _class_weights(self, data: TrainingSet) -> Array:
        assert data.classes is not None
        if self.class_weight is None:
            return np.ones(len(data.classes))
        if isinstance(self.class_weight, Mapping) and not all(
            map(POSITIVE.accepts, self.class_weight.values())
        ):
            raise RayscreenError(
                f"each class_weight must be {POSITIVE.wanted}, not {self.class_weight!r}"
            )
        return compute_class_weight(self.class_weight, classes=data.classes, y=data.classes[data.y])
