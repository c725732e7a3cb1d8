"""The arithmetic from encoded features to a model's outputs, as ONNX nodes."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from rayscreen.deploy.blend import Blend, Member, members_of
from rayscreen.deploy.kernel import LARGEST_EXPONENT, Kernel, common_centre, dense, squared_norms
from rayscreen.deploy.machine import Expansion, Machine
from rayscreen.deploy.steps import Affine, Filter, Linear, Normalise, Split, Step, Warp

DOUBLE = TensorProto.DOUBLE


@dataclass(frozen=True)
class Graph:
    """Collects nodes from nested expressions. Every name that it makes up starts with `prefix`."""

    prefix: str
    nodes: list[onnx.NodeProto] = field(default_factory=list)
    constants: list[TensorProto] = field(default_factory=list)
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

    def total(self, values: list[str]) -> str:
        # onnxruntime's Sum would hold all its terms at once.
        return reduce(lambda left, right: self("Add", left, right), values)


def machine_nodes(graph: Graph, machine: Machine | Blend, features: str) -> str:
    """The prediction, (n, 1), or each pair's margin, (n, pairs)."""
    return graph.total([_member(graph, member, features) for member in members_of(machine)])


def _member(graph: Graph, member: Member, features: str) -> str:
    machine = member.machine
    outputs = _outputs(graph, machine.expansion, step_nodes(graph, member.steps, features))
    if machine.classes is None:
        outputs = INVERSE_NODES[member.function](graph, graph("ReduceMean", outputs, [1]))
    elif machine.rule == "nearest":
        distances, firsts = (
            graph("Abs", outputs),
            np.arange(0, len(machine.expansion.intercepts), 2),
        )
        to_first, to_second = (graph("Gather", distances, firsts + i, axis=1) for i in (0, 1))
        outputs = graph("Sub", to_second, to_first)
    return graph("Mul", outputs, float(member.weight))


INVERSE_NODES = {
    "plain": lambda graph, u: u,
    "sqrt": lambda graph, u: graph("Pow", graph("Max", u, 0.0), 2.0),
    "log": lambda graph, u: graph("Exp", u),
    "log1p": lambda graph, u: graph("Sub", graph("Exp", u), 1.0),
}


def step_nodes(graph: Graph, steps: tuple[Step, ...], rows: str) -> str:
    return reduce(lambda value, step: _step(graph, step, value), steps, rows)


def _step(graph: Graph, step: Step, rows: str) -> str:
    match step:
        case Affine(scale, offset):
            return graph("Add", graph("Mul", rows, scale), offset)
        case Linear(matrix):
            return graph("MatMul", rows, matrix)
        case Warp(low, high, slopes, offset):
            pieces = [
                graph("Mul", graph("Min", graph("Max", rows, start), end), slope)
                for start, end, slope in zip(low, high, slopes, strict=True)
            ]
            return graph("Add", graph.total(pieces), offset)
        case Filter(coefficients):  # onnxruntime has no Conv in double precision
            ends = [*range(1 - len(coefficients), 0), np.iinfo(np.int64).max]
            shifted = (graph("Slice", rows, [k], [end], [1]) for k, end in enumerate(ends))
            terms = zip(shifted, coefficients, strict=True)
            return graph.total([graph("Mul", *term) for term in terms])
        case Split(parts):
            results = [
                step_nodes(graph, steps, graph("Gather", rows, chosen.astype(np.int64), axis=1))
                for chosen, steps in parts
            ]
            return graph("Concat", *results, axis=1)
        case Normalise():
            return _normalised(graph, step, rows)


def _normalised(graph: Graph, step: Normalise, rows: str) -> str:
    if step.centred:
        rows = graph("Sub", rows, graph("Gather", rows, [0], axis=1))
        rows = graph("Sub", rows, graph("ReduceMean", rows, [1]))
    if step.norm == "l2":
        norms = graph("Sqrt", graph.row_sums(graph("Mul", rows, rows)))
    else:
        norms = graph("ReduceSum" if step.norm == "l1" else "ReduceMax", graph("Abs", rows), [1])
    return graph("Div", rows, graph("Where", graph("Greater", norms, 0.0), norms, 1.0))


def _outputs(graph: Graph, expansion: Expansion, features: str) -> str:
    """`Expansion` as nodes: its values, (n, k)."""
    kernel, vectors, weights = expansion.kernel, expansion.vectors, expansion.weights
    if len(weights) == 0:
        weights = np.zeros((1, len(expansion.intercepts)))
        terms = graph("Gather", features, [0], axis=1)
    elif vectors is None:
        terms = features
    elif kernel.name == "precomputed":
        terms = graph("Gather", features, vectors.astype(np.int64), axis=1)
    else:
        terms = KERNEL_NODES[kernel.name](
            graph, kernel, dense(vectors).astype(np.float64), features
        )
    return graph("Add", graph("MatMul", terms, weights), expansion.intercepts)


def _poly(graph: Graph, kernel: Kernel, vectors: np.ndarray, rows: str) -> str:
    base = graph("Add", graph("MatMul", rows, kernel.gamma * vectors.T), float(kernel.coef0))
    return graph("Pow", base, float(kernel.degree))


def _by_dots(graph: Graph, kernel: Kernel, vectors: np.ndarray, rows: str) -> str:
    centre = common_centre(kernel, vectors)
    if centre is None:
        return _by_differences(graph, kernel, vectors, rows)
    dots, norms = _dots_and_norms(graph, vectors - centre, graph("Sub", rows, centre))
    return _decay(graph, kernel, graph("Sub", norms, graph("Add", dots, dots)))


def _tanimoto(graph: Graph, kernel: Kernel, vectors: np.ndarray, rows: str) -> str:
    dots, norms = _dots_and_norms(graph, vectors, rows)
    ratio = graph("Div", dots, graph("Sub", norms, dots))
    return graph("Where", graph("Equal", norms, 0.0), 1.0, ratio)


def _by_differences(graph: Graph, kernel: Kernel, vectors: np.ndarray, rows: str) -> str:
    """Sums a feature at a time: broadcasting would hold rows × vectors × features numbers."""
    step = graph.inner()
    total, of_rows, of_vectors = (graph.new_name() for _ in range(3))
    gaps = step("Sub", step("Unsqueeze", of_rows, [1]), of_vectors)
    terms = step("Mul", gaps, gaps) if kernel.type.squared else step("Abs", gaps)
    result = step("Add", total, terms)
    arguments = [(total, [None, None]), (of_rows, [None]), (of_vectors, [None])]
    body = helper.make_graph(
        step.nodes,
        "add_feature",
        [helper.make_tensor_value_info(name, DOUBLE, shape) for name, shape in arguments],
        [helper.make_tensor_value_info(result, DOUBLE, [None, None])],
    )
    zeros = graph("MatMul", graph("Gather", rows, [0], axis=1), np.zeros((1, len(vectors))))
    by_feature = graph("Transpose", rows)
    distances = graph("Scan", zeros, by_feature, vectors.T, body=body, num_scan_inputs=2)
    return _decay(graph, kernel, distances)


def _dots_and_norms(graph: Graph, vectors: np.ndarray, rows: str) -> tuple[str, str]:
    """x·z and x·x + z·z."""
    norms = graph("Add", graph.row_sums(graph("Mul", rows, rows)), squared_norms(vectors))
    return graph("MatMul", rows, vectors.T), norms


def _decay(graph: Graph, kernel: Kernel, distances: str) -> str:
    nu = kernel.type.nu
    if nu is None:
        return graph("Exp", graph("Mul", distances, -float(kernel.gamma)))
    # Dot products can round to below 0.
    exponent = graph("Sqrt", graph("Mul", graph("Abs", distances), 2 * nu * kernel.gamma))
    exponent = graph("Min", exponent, LARGEST_EXPONENT)
    decay = graph("Exp", graph("Neg", exponent))
    return decay if nu == 0.5 else graph("Mul", graph("Add", exponent, 1.0), decay)


KERNEL_NODES = {
    "poly": _poly,
    "rbf": _by_dots,
    "tanimoto": _tanimoto,
    "laplacian": _by_differences,
    "matern12": _by_differences,
    "matern32": _by_dots,
}
