"""A predictor as one ONNX model: an input for each column, and the output `prediction`."""

import math
from collections.abc import Callable
from itertools import product
from unicodedata import normalize

import numpy as np
import onnx
from onnx import TensorProto, helper

from rayscreen import __version__
from rayscreen.deploy.blend import members_of
from rayscreen.deploy.cells import MISSING_WORDS, as_text, fold, numbers_among
from rayscreen.deploy.columns import PERIODS, UNSEEN, WEEKEND_PHASES, Column, DateColumn, TextColumn
from rayscreen.deploy.conventions import Conventions
from rayscreen.deploy.encoding import Encoding
from rayscreen.deploy.predictor import Predictor, conformal
from rayscreen.errors import RayscreenError
from rayscreen.runs.export.nodes import DOUBLE, KERNEL_NODES, Graph, machine_nodes, step_nodes

# The first operator set with RegexFullMatch, which matches the categories.
OPSET = 20
# The graph loops over blocks of rows, so that no array in it grows with the batch past this.
BLOCK_ENTRIES = 2**19
# Protocol buffers stop at 2 GiB; the rest is left for the nodes.
MAX_CONSTANT_BYTES = 1900 * 2**20

Results = dict[str, tuple[str, int, list]]  # each output's value, type and shape

# What `str.split` splits on, in RE2's syntax.
_SPACE = r"[\t-\r\x1c-\x1f\x85\p{Z}]"


def build_model(predictor: Predictor, coverage: float | None = None) -> onnx.ModelProto:
    _refuse_unsupported(predictor)
    graph = Graph(_unused("rayscreen/", predictor.columns, str.startswith))
    outputs = _outputs_in_blocks(graph, predictor)
    results = _results(graph, predictor.classes, outputs)
    if coverage is not None:
        results |= _bounds(graph, predictor, outputs, coverage)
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
    if "" in predictor.columns:
        raise RayscreenError("a column without a name cannot be exported to ONNX")
    size = 0
    for member in members_of(predictor.machine):
        expansion = member.machine.expansion
        name = expansion.kernel.name
        if name not in ("linear", "precomputed", *KERNEL_NODES):
            raise RayscreenError(f"a {name} kernel cannot be exported to ONNX")
        vectors = expansion.vectors
        size += 8 * (expansion.weights.size + (0 if vectors is None else math.prod(vectors.shape)))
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
    """The prediction or the margins, computed a block of rows at a time."""
    encoding, machine = predictor.encoding, predictor.machine
    sides = (max(member.machine.expansion.weights.shape) for member in members_of(machine))
    size = BLOCK_ENTRIES // max(encoding.width, *sides) or 1
    block = graph.inner()
    index, going, parts = (graph.new_name() for _ in range(3))
    start = block("Mul", index, [size])
    bounds = start, block("Add", start, [size]), graph.constant([0])
    expanded = []
    for column in encoding.columns:
        cells = block("Slice", column.name, *bounds)
        expanded += _expanded(block, column, cells, encoding.conventions)
    encoded = _standardised(block, encoding, block("Concat", *expanded, axis=1))
    extended = block("SequenceInsert", parts, machine_nodes(block, machine, encoded))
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


def _bounds(graph: Graph, predictor: Predictor, prediction: str, coverage: float) -> Results:
    """`Predictor.bounds` as nodes."""
    if predictor.widths is None:
        half_widths = graph.constant(predictor.half_width(coverage))
    else:
        relative = graph("Exp", step_nodes(graph, (predictor.widths.curve,), prediction))
        half_widths = graph("Mul", relative, conformal(predictor.widths.scores, coverage))
    return {
        name: (graph("Squeeze", graph(operator, prediction, half_widths), [1]), DOUBLE, ["rows"])
        for name, operator in (("lower", "Sub"), ("upper", "Add"))
    }


def _results(graph: Graph, classes: np.ndarray | None, margins: str) -> Results:
    """`Decider.decide` as nodes. A regressor's one `margins` column is its prediction."""
    if classes is None:
        return {"prediction": (graph("Squeeze", margins, [1]), DOUBLE, ["rows"])}
    first, second = np.triu_indices(len(classes), 1)
    # Every pair votes for its second class, and a positive margin moves the vote to its first.
    identity = np.eye(len(classes))
    wins = graph.double(graph("Greater", margins, 0.0))
    moved = graph("MatMul", wins, identity[first] - identity[second])
    votes = graph("Add", moved, identity[second].sum(axis=0))
    labels = graph("Gather", classes, graph("ArgMax", votes, axis=1, keepdims=0))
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
