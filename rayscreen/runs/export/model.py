"""A predictor as one ONNX model: an input for each column, and the output `prediction`."""

from collections.abc import Callable

import numpy as np
import onnx
from onnx import TensorProto, helper

from rayscreen import __version__
from rayscreen.deploy.machine import Machine
from rayscreen.deploy.predictor import Predictor
from rayscreen.errors import RayscreenError
from rayscreen.runs.export import features, kernels
from rayscreen.runs.export.graph import DOUBLE, Graph

# The first operator set with RegexFullMatch, which matches the categories.
OPSET = 20
# The graph loops over blocks of rows, so that no array in it grows with the batch past this.
BLOCK_ENTRIES = 2**19
# Protocol buffers stop at 2 GiB; the rest is left for the nodes.
MAX_CONSTANT_BYTES = 1900 * 2**20


def build_model(predictor: Predictor) -> onnx.ModelProto:
    _refuse_unsupported(predictor)
    graph = Graph(_unused("rayscreen/", predictor.columns, str.startswith))
    results = _results(graph, predictor.machine, _outputs_in_blocks(graph, predictor))
    declared = []
    for name, (value, dtype, shape) in results.items():
        name = _unused(name, predictor.columns, str.__eq__)
        graph.nodes.append(helper.make_node("Identity", [value], [name]))
        declared.append(helper.make_tensor_value_info(name, dtype, shape))
    inputs = [
        helper.make_tensor_value_info(
            name, TensorProto.STRING if kind == "text" else DOUBLE, ["rows", 1]
        )
        for name, kind in predictor.kinds.items()
    ]
    return helper.make_model_gen_version(
        helper.make_graph(graph.nodes, "rayscreen", inputs, declared, graph.constants),
        opset_imports=[helper.make_opsetid("", OPSET)],
        producer_name="rayscreen",
        producer_version=__version__,
    )


def _refuse_unsupported(predictor: Predictor) -> None:
    expansion = predictor.machine.expansion
    name = expansion.kernel.name
    if name not in ("linear", "precomputed", *kernels.KERNELS):
        raise RayscreenError(f"a {name} kernel cannot be exported to ONNX")
    if "" in predictor.columns:
        raise RayscreenError("a column without a name cannot be exported to ONNX")
    width = predictor.encoding.width if name in kernels.KERNELS else 1
    size = 8 * (len(expansion.weights) * width + expansion.weights.size)
    if size > MAX_CONSTANT_BYTES:
        raise RayscreenError(
            f"the model's vectors take {size / 2**30:.1f} GiB, too much for one ONNX file (2 GiB)"
        )


def _unused(name: str, columns: tuple[str, ...], clash: Callable[[str, str], bool]) -> str:
    """`name`, with underscores added until it clashes with no column."""
    while any(clash(column, name) for column in columns):
        name += "_"
    return name


def _outputs_in_blocks(graph: Graph, predictor: Predictor) -> str:
    """The expansion's outputs, (n, k), computed a block of rows at a time."""
    encoding, expansion = predictor.encoding, predictor.machine.expansion
    size = BLOCK_ENTRIES // max(encoding.width, *expansion.weights.shape) or 1
    block = graph.inner()
    index, going, parts = (graph.new_name() for _ in range(3))
    start = block("Mul", index, [size])
    bounds = start, block("Add", start, [size]), graph.constant([0])
    expanded = []
    for column in encoding.columns:
        cells = block("Slice", column.name, *bounds)
        expanded += features.expanded(block, column, cells, encoding.conventions)
    encoded = features.standardised(block, encoding, block("Concat", *expanded, axis=1))
    extended = block("SequenceInsert", parts, kernels.outputs(block, expansion, encoded))
    still_going = block("Identity", going)
    body = helper.make_graph(
        block.nodes,
        "block_of_rows",
        [_scalar(index, TensorProto.INT64), _scalar(going, TensorProto.BOOL), _sequence(parts)],
        [_scalar(still_going, TensorProto.BOOL), _sequence(extended)],
    )
    # An empty batch still takes one turn, as an empty sequence cannot be joined.
    n_rows = graph("Max", graph("Size", encoding.names[0]), 1)
    turns = graph("Div", graph("Add", n_rows, size - 1), size)
    collected = graph("Loop", turns, True, graph("SequenceEmpty", dtype=DOUBLE), body=body)
    return graph("ConcatFromSequence", collected, axis=0)


def _scalar(name: str, dtype: int) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, dtype, [])


def _sequence(name: str) -> onnx.ValueInfoProto:
    return helper.make_tensor_sequence_value_info(name, DOUBLE, [None, None])


def _results(graph: Graph, machine: Machine, outputs: str) -> dict[str, tuple[str, int, list]]:
    """Each output's value, type and shape: `Machine.decide` as nodes."""
    if machine.classes is None:
        return {"prediction": (graph("ReduceMean", outputs, [1], keepdims=0), DOUBLE, ["rows"])}
    first, second = np.triu_indices(len(machine.classes), 1)
    margins = outputs
    if machine.rule == "nearest":
        distances, pairs = graph("Abs", outputs), np.arange(len(first))
        to_first, to_second = (graph("Gather", distances, 2 * pairs + i, axis=1) for i in (0, 1))
        margins = graph("Sub", to_second, to_first)
    # Every pair votes for its second class, and a positive margin moves the vote to its first.
    identity = np.eye(len(machine.classes))
    wins = graph.double(graph("Greater", margins, 0.0))
    moved = graph("MatMul", wins, identity[first] - identity[second])
    votes = graph("Add", moved, identity[second].sum(axis=0))
    labels = graph("Gather", machine.classes, graph("ArgMax", votes, axis=1, keepdims=0))
    return {
        "prediction": (labels, graph.constants[-1].data_type, ["rows"]),
        "margins": (margins, DOUBLE, ["rows", len(first)]),
    }
