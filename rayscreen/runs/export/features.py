"""`Encoding.encode` as ONNX nodes."""

import math
from itertools import product
from unicodedata import normalize

from rayscreen.deploy.cells import MISSING_WORDS, as_text, fold, numbers_among
from rayscreen.deploy.columns import PERIODS, UNSEEN, WEEKEND_PHASES, Column, DateColumn, TextColumn
from rayscreen.deploy.conventions import Conventions
from rayscreen.deploy.encoding import Encoding
from rayscreen.runs.export.graph import Graph

# What `str.split` splits on, in RE2's syntax.
_SPACE = r"[\t-\r\x1c-\x1f\x85\p{Z}]"


def expanded(graph: Graph, column: Column, cells: str, conventions: Conventions) -> list[str]:
    """The column's features, each (n, 1) like its `cells`."""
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


def standardised(graph: Graph, encoding: Encoding, features: str) -> str:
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
