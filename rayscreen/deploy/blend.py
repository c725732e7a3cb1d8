"""A weighted sum of machines, each with its own steps before it and function of the target."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from rayscreen.deploy.kernel import Array, Points
from rayscreen.deploy.machine import Decider, Machine
from rayscreen.deploy.steps import Step, apply_steps


class TargetFunction(NamedTuple):
    forward: Callable[[Array], Array]
    inverse: Callable[[Array], Array]


TARGET_FUNCTIONS = {
    "plain": TargetFunction(lambda y: y, lambda u: u),
    "sqrt": TargetFunction(np.sqrt, lambda u: np.maximum(u, 0) ** 2),
    "log": TargetFunction(np.log, np.exp),
    "log1p": TargetFunction(np.log1p, np.expm1),
}


@dataclass(frozen=True, eq=False)
class Member:
    """`machine` takes the features after `steps`, and predicts `function` of the target."""

    machine: Machine
    steps: tuple[Step, ...] = ()
    function: str = "plain"
    weight: float = 1.0

    def __call__(self, features: Points) -> Array:
        """Its share of the prediction, shape (n, 1), or of each pair's margin."""
        machine = self.machine
        if self.steps:
            features = np.ascontiguousarray(apply_steps(self.steps, features))
        outputs = machine.expansion(features)
        if machine.classes is not None:
            return self.weight * machine.margins(outputs)
        with np.errstate(over="ignore"):
            predictions = TARGET_FUNCTIONS[self.function].inverse(machine.decide(outputs))
        return self.weight * predictions[:, None]


@dataclass(frozen=True, eq=False)
class Blend(Decider):
    """Stands in for a `Machine`. Its outputs are the prediction, or a margin for each pair."""

    members: tuple[Member, ...]
    rule = "sign"

    @property
    def classes(self) -> Array | None:
        return self.members[0].machine.classes

    @property
    def operations(self) -> int:
        return sum(member.machine.operations for member in self.members)

    def expansion(self, features: Points) -> Array:
        first, *others = self.members
        return sum((member(features) for member in others), first(features))


def blend(members: list[Member]) -> Machine | Blend:
    """A member that is no more than its machine is that machine, which predicts sooner."""
    only = members[0]
    is_plain = len(members) == 1 and (only.steps, only.function, only.weight) == ((), "plain", 1)
    return only.machine if is_plain else Blend(tuple(members))


def members_of(machine: Machine | Blend) -> tuple[Member, ...]:
    return machine.members if isinstance(machine, Blend) else (Member(machine),)
