"""The twin support vector machine: for each pair of classes, two planes (14)."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
from scipy.linalg import solve_triangular

from rayscreen.deploy.kernel import Array
from rayscreen.deploy.machine import Machine
from rayscreen.models.base import PairwiseClassifier, class_pairs
from rayscreen.models.training import Fit, TrainContext, TrainingSet, Workspace
from rayscreen.models.twin_base import TwinEstimator, TwinFit
from rayscreen.models.twin_features import Columns
from rayscreen.models.twin_matrices import (
    STORED_ROWS,
    Factor,
    Whitening,
    factorise_shifted,
    grams_of,
)
from rayscreen.qp.gram import DEFAULT_BUDGET, Buffers, StoredGram
from rayscreen.qp.lapack import divide
from rayscreen.qp.newton import ROUNDING
from rayscreen.qp.problem import Gram, Problem, Solution
from rayscreen.qp.thresholds import FEW_COLUMNS
from rayscreen.system.lazy import cached_property

# The trace of K that a fit may omit, over √δ/(1 + C) and for each unit of the planes' contrast.
# Their values then move by a few 1e-5 of their deviation.
_NEGLIGIBLE, _USUAL_CONTRAST = 2e-3, 0.2
# (18) is tried up to this rounding error of HHᵀ, as a share of δ. Its plane is kept if it
# reproduces the solution's margins this well.
_PRODUCT_NOISE, _MARGIN_ERROR = 3e-7, 1e-6


@dataclass(frozen=True, eq=False)
class _Dual:
    """One form of a plane's Q. `plane` gives −v, or None if rounding has spoilt it."""

    gram: Gram
    plane: Callable[[Solution], Array | None]

    def problem(self, hi: Array) -> Problem:
        """Of (14)."""
        return Problem(self.gram, np.ones(len(hi)), 0.0, 0 * hi, hi, equality=False)


class _Planes:
    """[G 1] for a fold and kernel, and each class's factorisation if there is room for all."""

    def __init__(
        self, columns: Columns, data: TrainingSet, weights: Array, buffers: Buffers
    ) -> None:
        order, self.counts = np.argsort(data.y, kind="stable"), np.bincount(data.y)
        self.lift, self.weights, self._buffers = columns.lift, weights[order], buffers
        self.members = [slice(*ends) for ends in pairwise([0, *np.cumsum(self.counts)])]
        self.rows = np.empty((len(order), columns.values.shape[1] + 1))
        self.rows[np.argsort(order), :-1], self.rows[:, -1] = columns.values, 1
        self._kept = Workspace()

    def duals(self, label: int, ridge: float) -> Callable[[int], Iterator[_Dual]]:
        """For each other class, the forms of Q from the fastest to the most robust."""
        (size, columns), n_classes = self.rows.shape, len(self.counts)
        entries = n_classes * (3 * size * columns + 2 * columns**2 + size * min(size, STORED_ROWS))
        kept = self._kept if 8 * entries <= self._buffers.budget else Workspace()
        # One product of all rows replaces about two of each class with the columns.
        cheaper = size <= min(0.8 * n_classes * columns, 2 * STORED_ROWS)
        wide = columns > FEW_COLUMNS and self.counts.max() <= min(columns, STORED_ROWS)

        def forms(other: int) -> Iterator[_Dual]:
            if cheaper and wide:
                build = partial(self._from_products, label, ridge)
                yield from kept.get(ridge, build, slot=("products", label)).get(other, ())
            whitening = kept.get(None, partial(self._whitening, label), slot=("whitening", label))
            yield from kept.get(ridge, lambda: self._split(whitening.factor(ridge), label), label)[
                other
            ]

        return forms

    def contrast(self, normals: Array) -> float:
        """The least deviation of a plane's values, as a share of their size."""
        values = self.rows[:: -(-len(self.rows) // 200)] @ normals
        return float((values.std(axis=0) / (np.abs(values).mean(axis=0) + 1e-300)).min())

    def others(self, label: int) -> list[int]:
        return [other for other in range(len(self.counts)) if other != label]

    def _whitening(self, label: int) -> Whitening:
        own = self.members[label]
        return Whitening(self.rows[own], self.weights[own], np.delete(self.rows, own, 0), False)

    def _split(self, factor: Factor, label: int) -> dict[int, list[_Dual]]:
        def duals(Z: Array) -> list[_Dual]:
            part = Factor(Z, factor.weights)
            return [_Dual(Q, lambda found: part.weights(part.project(found))) for Q in grams_of(Z)]

        others = self.others(label)
        parts = np.split(factor.Z, np.cumsum(self.counts[others])[:-1])
        return dict(zip(others, map(duals, parts), strict=True))

    @cached_property
    def _products(self) -> Array:
        return self.rows @ self.rows.T

    def _from_products(self, label: int, ridge: float) -> dict[int, list[_Dual]]:
        """(18), if it has the digits."""
        own = self.members[label]
        H, weights = self.rows[own], self.weights[own]
        noise = ROUNDING * (1 + np.einsum("ij,ij->i", H, H) @ weights / ridge)
        if not noise <= _PRODUCT_NOISE:
            return {}
        # Dividing the ridge by the weights spares multiplying the rows by their roots.
        upper = self._products[own, own].copy()
        factorise_shifted(upper, ridge / weights)

        def dual(pushed: slice) -> _Dual:
            F, Y = self.rows[pushed], self._products[pushed, own].copy()
            divide(Y, upper)
            Q = Y @ Y.T
            np.subtract(self._products[pushed, pushed], Q, out=Q)
            Q /= ridge
            gram = StoredGram(Q, self._buffers)
            gram.roundoff = max(ROUNDING, noise / len(H) ** 0.5)

            def plane(solution: Solution) -> Array | None:
                fitted = solve_triangular(upper, solution.a @ Y, check_finite=False)
                v = (solution.a @ F - fitted @ H) / ridge
                errors = np.append(H @ v - fitted / weights, F @ v - (1 - solution.residual))
                return v if solution.timed_out or np.abs(errors).max() <= _MARGIN_ERROR else None

            return _Dual(gram, plane)

        return {other: [dual(self.members[other])] for other in self.others(label)}


class TWSVM(PairwiseClassifier, TwinEstimator):
    """Jayadeva, Khemchandani and Chandra's classifier. See docs/models.md.

    Each plane passes near one class and is pushed away from the other, and the nearer plane wins.
    C1 belongs to the plane of a pair's first class.
    """

    def __init__(
        self,
        *,
        kernel: Any = "rbf",
        gamma: float | str = "scale",
        degree: int = 3,
        coef0: float = 0.0,
        C: float = 1.0,
        ridge: float = 0.1,
        n_basis: int | str = "auto",
        tol: float = 1e-7,
        C1: float | None = None,
        C2: float | None = None,
        class_weight: Mapping[Any, float] | str | None = None,
        decision_function_shape: str = "ovr",
        screening: bool | str = True,
        solver: str = "auto",
        max_iter: int = -1,
    ) -> None:
        self.kernel = kernel
        self.gamma = gamma
        self.degree = degree
        self.coef0 = coef0
        self.C = C
        self.ridge = ridge
        self.n_basis = n_basis
        self.tol = tol
        self.C1 = C1
        self.C2 = C2
        self.class_weight = class_weight
        self.decision_function_shape = decision_function_shape
        self.screening = screening
        self.solver = solver
        self.max_iter = max_iter

    def memory_needed(self, n_rows: int, n_features: int) -> int:
        """With room for the factorisations of ten classes, as far as a workspace keeps them."""
        one_class = super().memory_needed(n_rows, n_features)
        return one_class + min(10 * one_class, DEFAULT_BUDGET)

    def train(self, data: TrainingSet, context: TrainContext) -> Fit:
        by_class = self._class_weights(data)
        weights, buffers = data.weights * by_class[data.y], context.workspace.buffers
        build = partial(_Planes, data=data, weights=weights, buffers=buffers)
        scale = _NEGLIGIBLE * self.ridge**0.5 / (1 + max(self._penalties())) / max(1, *by_class)
        contrast = _USUAL_CONTRAST
        while True:
            kept = self._shared(build, scale * contrast, data, context, by_class.tobytes())
            normals, solutions = self._planes(kept.made, class_pairs(data), context)
            if not kept.omitted or any(solution.timed_out for solution in solutions):
                break
            # A plane that is nearly constant on the data needs more digits.
            contrast = kept.made.contrast(normals)
            if not kept.omitted > scale * contrast:
                break
        directions, intercepts = kept.made.lift(normals[:-1]), normals[-1]
        machine = Machine(kept.features.expansion(directions, intercepts), "nearest", data.classes)
        outputs = kept.outputs(directions, intercepts)
        return TwinFit(machine, solutions, outputs, kept.features.basis)

    def _planes(
        self, planes: _Planes, pairs: list[tuple[int, int]], context: TrainContext
    ) -> tuple[Array, tuple[Solution, ...]]:
        """A column (w, b)/‖w‖ and a solution for each plane, two to a pair."""
        sides = [side for i, j in pairs for side in ((i, j), (j, i))]
        position = {side: index for index, side in enumerate(sides)}
        normals, solutions = np.zeros((planes.rows.shape[1], len(sides))), {}
        for label in range(len(planes.counts)):
            duals = planes.duals(label, float(self.ridge))
            for other in planes.others(label):
                index, second = position[label, other], label > other
                hi = self._penalties()[second] * planes.weights[planes.members[other]]
                problem = partial(_Dual.problem, hi=hi)
                solutions[index], normal = self._solve_in_turn(
                    duals(other), problem, lambda dual, found: dual.plane(found), context, index
                )
                normals[:, index] = _unit(normal if second else -normal)
            if solutions[index].timed_out:
                # The next class would begin with a factorisation, which cannot be interrupted.
                solutions = dict.fromkeys(range(len(sides)), solutions[index]) | solutions
                break
        return normals, tuple(solutions[index] for index in range(len(sides)))


def _unit(plane: Array) -> Array:
    """(w, b)/‖w‖, whose value at a point is the signed distance from the plane."""
    return plane / (np.linalg.norm(plane[:-1]) or 1.0)
