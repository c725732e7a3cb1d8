"""A space is a list of branches; a branch gives each of its parameters a dimension."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rayscreen.models.parameters import PREPARATION, REAL_PARAMETERS
from rayscreen.search.records import Params
from rayscreen.search.space.dimensions import (
    Choices,
    Dimension,
    Distribution,
    Range,
    describe_value,
    is_number,
    is_plain,
)
from rayscreen.system.lazy import cached_property

# A winner within this share of a range's end counts as lying on it.
EDGE_MARGIN = 0.02


@dataclass(frozen=True)
class Edge:
    """A parameter whose value is the "lowest" or "highest" that the space allows."""

    name: str
    side: str
    value: float
    low: float
    high: float


@dataclass(frozen=True)
class Product:
    """Every combination of some lists, in ParameterGrid's order, without building them."""

    axes: Mapping[str, Sequence[Any]]

    @cached_property
    def size(self) -> int:
        return math.prod(map(len, self.axes.values()))

    def at(self, index: int) -> Params:
        params = {}
        for name in sorted(self.axes, reverse=True):
            index, offset = divmod(index, len(self.axes[name]))
            params[name] = self.axes[name][offset]
        return dict(reversed(params.items()))


@dataclass(frozen=True, eq=False)
class Branch:
    """One box of a space, such as one family with one kernel."""

    dimensions: Mapping[str, Dimension]

    @cached_property
    def free(self) -> dict[str, Dimension]:
        """The dimensions with more than one value: the axes of this branch's unit cube."""
        return {
            name: dimension
            for name, dimension in sorted(self.dimensions.items())
            if dimension.support is None or len(dimension.support) > 1
        }

    @cached_property
    def grid(self) -> Product:
        return Product({name: each.levels() for name, each in self.dimensions.items()})

    @cached_property
    def support(self) -> Product | None:
        """All candidates, or None if they are not finitely many."""
        axes = {
            name: each.support for name, each in self.dimensions.items() if each.support is not None
        }
        return Product(axes) if len(axes) == len(self.dimensions) else None

    def at(self, position: Sequence[float]) -> Params:
        units = dict(zip(self.free, position, strict=True))
        return {name: each.at(units.get(name, 0)) for name, each in sorted(self.dimensions.items())}

    def position(self, params: Params) -> list[float] | None:
        """The candidate's place in the unit cube, or None if it is not in this branch."""
        if params.keys() != self.dimensions.keys():
            return None
        units = {}
        for name, dimension in self.dimensions.items():
            if (unit := dimension.unit(params[name])) is None:
                return None
            units[name] = unit
        return [units[name] for name in self.free]


@dataclass(frozen=True, eq=False)
class Space:
    """`named` spaces come from YAML: they use bare parameter names and cover `models`."""

    branches: tuple[Branch, ...]
    named: bool = False
    models: tuple[str, ...] = ()

    @property
    def names(self) -> tuple[str, ...]:
        """Every parameter that some branch sets, sorted."""
        return tuple(sorted({name for name, _ in self._dimensions()}))

    @property
    def prepares(self) -> bool:
        """Whether it has keys for the command's preparation of a table."""
        return self.named and not PREPARATION.keys().isdisjoint(self.names)

    @property
    def widens(self) -> bool:
        """Whether a search may go past the end of some range."""
        return any(isinstance(each, Range) and each.widen for _, each in self._dimensions())

    @property
    def is_grid(self) -> bool:
        """Whether every parameter is a list of values."""
        return all(type(dimension) is Choices for _, dimension in self._dimensions())

    @property
    def size(self) -> int | None:
        """The number of candidates (overlapping branches count twice); None if infinite."""
        sizes = [branch.support.size for branch in self.branches if branch.support]
        return sum(sizes) if len(sizes) == len(self.branches) else None

    def locate(self, params: Params) -> tuple[int, list[float]] | None:
        """The first branch that holds the candidate, and its place in that branch's cube."""
        for index, branch in enumerate(self.branches):
            if (position := branch.position(params)) is not None:
                return index, position
        return None

    def key(self, params: Mapping[str, Any]) -> str:
        """JSON text that identifies a candidate, the same in every process."""
        return json.dumps({name: self._encode(name, params[name]) for name in sorted(params)})

    def params_of(self, key: str) -> Params:
        """The inverse of `key`."""
        return {
            name: self.objects[value["object"]] if isinstance(value, dict) else value
            for name, value in json.loads(key).items()
        }

    def describe(self) -> list[dict[str, Any]]:
        return [
            {name: dimension.describe() for name, dimension in sorted(branch.dimensions.items())}
            for branch in self.branches
        ]

    def probes(self) -> Iterator[Params]:
        """A few candidates that between them hold every listed value and every range's ends."""
        for branch in self.branches:
            axes = branch.grid.axes
            for index in range(max(map(len, axes.values()), default=1)):
                yield {name: values[index % len(values)] for name, values in axes.items()}

    def edges(self, params: Params) -> list[Edge]:
        """The parameters for which a better value may lie outside the space."""
        found = self.locate(params)
        if found is None:
            return []
        dimensions = self.branches[found[0]].free
        edges = (_edge(name, dimension, params[name]) for name, dimension in dimensions.items())
        return [edge for edge in edges if edge]

    def _dimensions(self) -> Iterator[tuple[str, Dimension]]:
        for branch in self.branches:
            yield from branch.dimensions.items()

    @cached_property
    def objects(self) -> dict[str, Any]:
        """The listed values that JSON cannot hold, by label."""
        objects: dict[str, Any] = {}
        for _, dimension in self._dimensions():
            for value in dimension.values if isinstance(dimension, Choices) else ():
                if is_plain(value) or isinstance(value, np.generic):
                    continue
                label = describe_value(value)
                # Two lambdas read alike, yet are different candidates.
                while objects.setdefault(label, value) is not value:
                    label += "'"
        return objects

    def _encode(self, name: str, value: Any) -> Any:
        if is_number(value) and name.rpartition("__")[2] in REAL_PARAMETERS:
            return float(value)
        if is_plain(value) or isinstance(value, np.generic):
            return describe_value(value)
        labels = (label for label, listed in self.objects.items() if listed is value)
        return {"object": next(labels, None) or describe_value(value)}


def _edge(name: str, dimension: Dimension, value: Any) -> Edge | None:
    # Of two values, either is an end: that says nothing.
    too_few = dimension.support is not None and len(dimension.support) < 3
    if isinstance(dimension, Distribution) or not dimension.ordered or too_few:
        return None
    low, high = dimension.at(0), dimension.at(1)
    unit = dimension.unit(value) if isinstance(dimension, Range) else None
    if value != 0 and (value == low or (unit is not None and unit < EDGE_MARGIN)):
        return Edge(name, "lowest", value, low, high)
    if value == high or (unit is not None and unit > 1 - EDGE_MARGIN):
        return Edge(name, "highest", value, low, high)
    return None
