"""The twin support vector machine: for each pair of classes, two planes (14)."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from rayscreen.deploy.kernel import Array
from rayscreen.deploy.machine import Machine
from rayscreen.models.base import PairwiseClassifier, class_pairs
from rayscreen.models.training import Fit, TrainContext, TrainingSet, Workspace
from rayscreen.models.twin_base import Features, TwinEstimator, TwinFit
from rayscreen.models.twin_matrices import STORED_ROWS, Factor, Whitening, grams_of
from rayscreen.qp.gram import DEFAULT_BUDGET
from rayscreen.qp.problem import Gram, Problem


@dataclass(frozen=True, eq=False)
class _Opponent:
    """One other class, as seen from the plane of a class: its rows of Z, and their Q."""

    label: int
    factor: Factor
    grams: tuple[Gram, ...]


class _Planes:
    """[G 1] for a fold and kernel, and each class's factorisation if there is room for all."""

    def __init__(self, features: Features) -> None:
        data = features.data
        self.features, self.order = features, np.argsort(data.y, kind="stable")
        self.ends = np.concatenate([[0], np.cumsum(np.bincount(data.y))])
        self.rows = np.column_stack([features.of(data.X[self.order]), np.ones(len(data.y))])
        self.held_out = None if data.held_out is None else features.of(data.held_out)
        self._kept = Workspace()

    def members(self, label: int) -> slice:
        return slice(self.ends[label], self.ends[label + 1])

    def opponents(self, label: int, weights: Array, ridge: float, budget: int) -> list[_Opponent]:
        own, n_classes = self.members(label), len(self.ends) - 1
        size, columns = self.rows.shape
        needed = (
            8 * n_classes * (3 * size * columns + 2 * columns**2 + size * min(size, STORED_ROWS))
        )
        kept = self._kept if needed <= budget else Workspace()
        whitening = kept.get(
            None,
            lambda: Whitening(self.rows[own], weights[own], np.delete(self.rows, own, 0), False),
            slot=("whitening", label),
        )
        return kept.get(ridge, lambda: self._split(whitening.factor(ridge), label), slot=label)

    def _split(self, factor: Factor, label: int) -> list[_Opponent]:
        counts = np.diff(self.ends)
        others = np.delete(np.arange(len(counts)), label)
        parts = np.split(factor.Z, np.cumsum(counts[others])[:-1])
        return [
            _Opponent(int(other), Factor(Z, factor.weights), grams_of(Z))
            for other, Z in zip(others, parts, strict=True)
        ]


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
        class_weights = self._class_weights(data)
        planes: _Planes = self._shared(_Planes, data, context, class_weights.tobytes())
        weights = (data.weights * class_weights[data.y])[planes.order]
        sides = [side for i, j in class_pairs(data) for side in ((i, j), (j, i))]
        position = {side: index for index, side in enumerate(sides)}
        normals, solutions = np.zeros((planes.rows.shape[1], len(sides))), {}
        budget = context.workspace.buffers.budget
        for label in range(len(class_weights)):
            for opponent in planes.opponents(label, weights, float(self.ridge), budget):
                index, second = position[label, opponent.label], label > opponent.label
                hi = self._penalties()[second] * weights[planes.members(opponent.label)]
                dual = partial(_dual, hi=hi)
                _, solutions[index] = self._solve_in_turn(opponent.grams, dual, context, index)
                normal = opponent.factor.weights(opponent.factor.project(solutions[index]))
                normals[:, index] = _unit(normal if second else -normal)
            if solutions[index].timed_out:
                # The next class would begin with a factorisation, which cannot be interrupted.
                solutions = dict.fromkeys(range(len(sides)), solutions[index]) | solutions
                break
        features, held_out = planes.features, planes.held_out
        machine = Machine(features.expansion(normals[:-1], normals[-1]), "nearest", data.classes)
        outputs = None if held_out is None else held_out @ normals[:-1] + normals[-1]
        ordered = tuple(solutions[index] for index in range(len(sides)))
        return TwinFit(machine, ordered, outputs, features.basis)


def _dual(gram: Gram, hi: Array) -> Problem:
    """Of (14)."""
    return Problem(gram, np.ones(len(hi)), 0.0, 0 * hi, hi, equality=False)


def _unit(plane: Array) -> Array:
    """(w, b)/‖w‖, whose value at a point is the signed distance from the plane."""
    return plane / (np.linalg.norm(plane[:-1]) or 1.0)
