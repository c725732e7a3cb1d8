"""`Encoding.encode` as ONNX nodes."""

import math

from rayscreen.deploy.cells import fold
from rayscreen.deploy.columns import PERIODS, WEEKEND_PHASES, Column, DateColumn, TextColumn
from rayscreen.deploy.encoding import Encoding
from rayscreen.runs.export.graph import Graph

# What `str.split` splits on, in RE2's syntax.
_SPACE = r"[\t-\r\x1c-\x1f\x85\p{Z}]"


def expanded(graph: Graph, column: Column, cells: str, missing: list[float]) -> list[str]:
    """The column's features, each (n, 1) like its `cells`. A number in `missing` is no value."""
    if isinstance(column, TextColumn):
        return [
            graph.double(
                graph("RegexFullMatch", cells, pattern=_pattern(category, at == column.blank))
            )
            for at, category in enumerate(column.categories)
        ]
    if isinstance(column, DateColumn):
        return _date_features(graph, column, cells)
    for mark in missing:
        cells = graph("Where", graph("Equal", cells, mark), math.nan, cells)
    return [cells]


def standardised(graph: Graph, encoding: Encoding, features: str) -> str:
    filled = graph("Where", graph("IsNaN", features), encoding.fill, features)
    return graph("Div", graph("Sub", filled, encoding.centre), encoding.scale)


def _pattern(category: str, is_blank: bool) -> str:
    """Matches the category in any case, with any spaces around it and between its words."""
    spellings = dict.fromkeys([category, fold(category), "" if is_blank else category])
    options = [f"{_SPACE}+".join(map(_literal, spelling.split())) for spelling in spellings]
    return f"(?i){_SPACE}*(?:{'|'.join(options)}){_SPACE}*"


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
