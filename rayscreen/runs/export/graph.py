"""A few lines over `onnx.helper`, so that a graph can be written as nested expressions."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

DOUBLE = onnx.TensorProto.DOUBLE


@dataclass(frozen=True)
class Graph:
    """Collects nodes. Every name that it makes up starts with `prefix`."""

    prefix: str
    nodes: list[onnx.NodeProto] = field(default_factory=list)
    constants: list[onnx.TensorProto] = field(default_factory=list)
    counter: Iterator[int] = field(default_factory=itertools.count)

    def __call__(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        """Add a node and name its output. An input that is not a name becomes a constant."""
        names = [value if isinstance(value, str) else self.constant(value) for value in inputs]
        output = self.new_name()
        self.nodes.append(helper.make_node(operator, names, [output], **attributes))
        return output

    def constant(self, value: Any) -> str:
        name = self.new_name()
        self.constants.append(numpy_helper.from_array(np.asarray(value), name))
        return name

    def new_name(self) -> str:
        return f"{self.prefix}{next(self.counter)}"

    def inner(self) -> "Graph":
        """The body of a loop: its own nodes, with this graph's constants and names."""
        return replace(self, nodes=[])

    def double(self, value: str) -> str:
        return self("Cast", value, to=DOUBLE)

    def row_sums(self, value: str) -> str:
        return self("ReduceSum", value, [1])
