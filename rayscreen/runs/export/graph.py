"""A predictor as one ONNX model: an input for each column, and the output `prediction`."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any
from unicodedata import normalize

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from rayscreen import __version__
from rayscreen.deploy.cells import MISSING_WORDS, as_text, fold, numbers_among
from rayscreen.deploy.columns import PERIODS, UNSEEN, WEEKEND_PHASES, Column, DateColumn, TextColumn
from rayscreen.deploy.conventions import Conventions
from rayscreen.deploy.encoding import Encoding
from rayscreen.deploy.kernel import LARGEST_EXPONENT, Kernel, common_centre, dense, squared_norms
from rayscreen.deploy.machine import Expansion, Machine
from rayscreen.deploy.predictor import Predictor
from rayscreen.errors import RayscreenError

DOUBLE = TensorProto.DOUBLE

# The first operator set with RegexFullMatch, which matches the categories.
OPSET = 20
# The graph loops over blocks of rows, so that no array in it grows with the batch past this.
BLOCK_ENTRIES = 2**19
# Protocol buffers stop at 2 GiB; the rest is left for the nodes.
MAX_CONSTANT_BYTES = 1900 * 2**20

# What `str.split` splits on, in RE2's syntax.
_SPACE = r"[\t-\r\x1c-\x1f\x85\p{Z}]"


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
    if name not in ("linear", "precomputed", *KERNEL_NODES):
        raise RayscreenError(f"a {name} kernel cannot be exported to ONNX")
    if "" in predictor.columns:
        raise RayscreenError("a column without a name cannot be exported to ONNX")
    width = predictor.encoding.width if name in KERNEL_NODES else 1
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
        expanded += _expanded(block, column, cells, encoding.conventions)
    encoded = _standardised(block, encoding, block("Concat", *expanded, axis=1))
    extended = block("SequenceInsert", parts, _outputs(block, expansion, encoded))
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


def _expanded(graph: Graph, column: Column, cells: str, conventions: Conventions) -> list[str]:
    """`Encoding.encode` as nodes: the column's features, each (n, 1) like its `cells`."""
    if isinstance(column, TextColumn):
        return [
            graph.double(graph("RegexFullMatch", cells, pattern=_pattern(spellings, column.exact)))
            for spellings in _spellings(column, conventions)
        ]
    if isinstance(column, DateColumn):
        return _date_features(graph, column, cells)
    for mark in conventions.missing_numbers:
        cells = graph("Where", graph("Equal", cells, mark), math.nan, cells)
    return [cells]


def _standardised(graph: Graph, encoding: Encoding, features: str) -> str:
    filled = graph("Where", graph("IsNaN", features), encoding.fill, features)
    return graph("Div", graph("Sub", filled, encoding.centre), encoding.scale)


def _spellings(column: TextColumn, conventions: Conventions) -> list[list[str]]:
    """Each category's spellings. The model itself says whose each one is."""
    words = [*column.categories, *map(fold, column.categories)]
    words += [normalize(form, word) for word in words for form in ("NFC", "NFD", "NFKC")]
    words += [word.rstrip(".") + end for word in words for end in ("", ".")]
    numbers = numbers_among(column.categories)
    words += [*map(str, numbers), *map(as_text, numbers), *sorted(MISSING_WORDS)]
    words += [spell(mark) for mark in conventions.missing for spell in (str, fold, str.upper)]
    if column.exact:
        cases = (zip(word, word.upper(), strict=True) for word in sorted(MISSING_WORDS))
        words += ["".join(letters) for pairs in cases for letters in product(*pairs)]
    words = list(dict.fromkeys(words))
    spellings: list[list[str]] = [[] for _ in column.categories]
    for word, index in zip(words, conventions.read(column, words), strict=True):
        if index != UNSEEN:
            spellings[int(index)].append(word)
    return spellings


def _pattern(spellings: list[str], exact: bool) -> str:
    """Matches any of the spellings, with any spaces around it and between its words."""
    options = [f"{_SPACE}+".join(map(_literal, spelling.split())) for spelling in spellings]
    return f"{'' if exact else '(?i)'}{_SPACE}*(?:{'|'.join(options)}){_SPACE}*"


def _literal(word: str) -> str:
    return "".join(c if c.isascii() and c.isalnum() else f"\\x{{{ord(c):x}}}" for c in word)


def _date_features(graph: Graph, column: DateColumn, seconds: str) -> list[str]:
    clipped = graph("Clip", seconds, column.first, column.last)
    features = [graph("Div", graph("Sub", clipped, column.first), column.duration)]
    for cycle in column.cycles:
        angle = graph("Mul", _phase(graph, seconds, cycle), 2 * math.pi)
        # Only recent versions of onnxruntime have a cosine in double precision.
        features += [graph("Sin", angle), graph("Sin", graph("Add", angle, math.pi / 2))]
    if "week" in column.cycles:
        phase = _phase(graph, seconds, "week")
        after_start = graph("GreaterOrEqual", phase, WEEKEND_PHASES[0])
        before_end = graph("Less", phase, WEEKEND_PHASES[1])
        features.append(graph.double(graph("And", after_start, before_end)))
    missing = graph("IsNaN", seconds)
    return [graph("Where", missing, math.nan, feature) for feature in features]


def _phase(graph: Graph, seconds: str, cycle: str) -> str:
    period = PERIODS[cycle]
    whole_turns = graph("Mul", graph("Floor", graph("Div", seconds, period)), period)
    return graph("Div", graph("Sub", seconds, whole_turns), period)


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
