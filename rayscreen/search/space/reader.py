"""Read a YAML space into dimensions, with the line of each for error messages.

We walk PyYAML's node tree instead of loading it. Loading would read `1e-3` as text and `010` as
eight, keep only the last of two equal keys, and forget the lines.
"""

import difflib
import math
import reprlib
from collections.abc import Collection
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import yaml

from rayscreen.errors import RayscreenError
from rayscreen.models.parameters import REAL_PARAMETERS
from rayscreen.search.space.dimensions import LARGEST_INTEGER, Choices, Range, is_number

MAX_BYTES = 64_000
MAX_BRANCHES = 100
MAX_PARAMETERS = 50
MAX_VALUES = 1000
RANGE_KEYS = ("low", "high", "log", "points", "widen")
WORDS = {"true": True, "yes": True, "false": False, "no": False}
WORDS_FOR_NONE = ("null", "none", "~")


class LineError(RayscreenError):
    """A fault on one line; the caller adds the file's name."""

    def __init__(self, line: int, message: str) -> None:
        super().__init__(f"line {line}: {message}")


@dataclass(frozen=True)
class Entry:
    dimension: Choices | Range
    line: int


def unknown(kind: str, word: object, valid: Collection[str]) -> str:
    """Say that a word is wrong, with the nearest valid one and all the others."""
    by_lower = {name.lower(): name for name in valid}
    close = difflib.get_close_matches(str(word).lower()[:50], by_lower, n=1)
    hint = f" (did you mean {by_lower[close[0]]}?)" if close else ""
    return f"unknown {kind} {reprlib.repr(word)}{hint}; choose from {', '.join(valid)}"


def read_branches(path: Path) -> list[dict[str, Entry]]:
    root = _compose(path)
    if root is None or not root.value:
        raise LineError(1, "the file names no parameter; write for instance `C: [1, 10]`")
    nodes = root.value if isinstance(root, yaml.SequenceNode) else [root]
    if len(nodes) > MAX_BRANCHES:
        raise LineError(1, f"a space has at most {MAX_BRANCHES} branches, not {len(nodes)}")
    # Aliases can repeat one long list thousands of times.
    entry = cache(_entry)
    return [{name: entry(name, value) for name, value in _pairs(node).items()} for node in nodes]


def _compose(path: Path) -> yaml.Node | None:
    with path.open("rb") as file:
        content = file.read(MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        raise RayscreenError(f"a space file has at most {MAX_BYTES:,} bytes")
    try:
        return yaml.compose(content, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        cause = ", ".join(filter(None, [error.context, error.problem]))
        raise LineError(line, f"not valid YAML: {cause}") from None
    except yaml.YAMLError as error:
        cause = str(error).splitlines()[0]
        raise RayscreenError(f"not readable as UTF-8 or UTF-16 text: {cause}") from None
    except (RecursionError, ValueError, OverflowError):
        raise RayscreenError("not valid YAML: nested too deeply, or a bad escape") from None


def _line(node: yaml.Node) -> int:
    return int(node.start_mark.line) + 1


def _pairs(node: yaml.Node) -> dict[str, yaml.Node]:
    if not isinstance(node, yaml.MappingNode):
        raise LineError(_line(node), "expected `name: values`, with a space after the colon")
    if len(node.value) > MAX_PARAMETERS:
        raise LineError(_line(node), f"more than {MAX_PARAMETERS} keys")
    pairs: dict[str, yaml.Node] = {}
    for key, value in node.value:
        if not isinstance(key, yaml.ScalarNode) or not key.value.isprintable():
            raise LineError(_line(key), "a key must be a plain name")
        if key.value in pairs:
            raise LineError(_line(key), f"{reprlib.repr(key.value)} is given twice")
        pairs[key.value] = value
    return pairs


def _entry(name: str, node: yaml.Node) -> Entry:
    try:
        if isinstance(node, yaml.MappingNode):
            return Entry(_range(name, _pairs(node)), _line(node))
        items = node.value if isinstance(node, yaml.SequenceNode) else [node]
        return Entry(_choices(name, items), _line(node))
    except LineError:
        raise
    except RayscreenError as error:
        raise LineError(_line(node), f"{name}: {error}") from None


def _choices(name: str, nodes: list[yaml.Node]) -> Choices:
    if not 0 < len(nodes) <= MAX_VALUES:
        raise RayscreenError(f"give 1 to {MAX_VALUES} values, not {len(nodes)}")
    values: list[Any] = []
    for node in nodes:
        value = _value(name, node)
        if value in values:
            raise RayscreenError(f"{reprlib.repr(value)} is listed twice (decimals take a point)")
        values.append(value)
    return Choices(values)


def _value(name: str, node: yaml.Node) -> Any:
    if name == "class_weight" and isinstance(node, yaml.MappingNode):
        _pairs(node)
        return {_label(label): _scalar(weight) for label, weight in node.value}
    value = _scalar(node)
    if isinstance(value, str) and "," in value:
        raise RayscreenError("a list needs brackets, as in [1, 10], and a decimal a point")
    if name in REAL_PARAMETERS and isinstance(value, bool):
        raise RayscreenError(f"expected a number, not {node.value}")
    return float(value) if name in REAL_PARAMETERS and is_number(value) else value


def _label(node: yaml.ScalarNode) -> int | str:
    """A class named `yes` or `none` is text."""
    value = _scalar(node)
    return value if type(value) is int and not node.style else node.value


def _scalar(node: yaml.Node) -> Any:
    if not isinstance(node, yaml.ScalarNode):
        raise RayscreenError("expected a single value, found a list or a mapping")
    text = node.value.strip()
    if not text:
        raise RayscreenError("a value is missing (a colon needs a space after it)")
    if text.lower() in WORDS_FOR_NONE:
        return None
    try:
        number = float(text)
    except ValueError:
        return WORDS.get(text.lower(), text)
    if not math.isfinite(number):
        raise RayscreenError(f"{reprlib.repr(text)} is not a finite number")
    return int(number) if number.is_integer() and abs(number) <= LARGEST_INTEGER else number


def _range(name: str, nodes: dict[str, yaml.Node]) -> Choices | Range:
    for key in nodes:
        if key not in RANGE_KEYS:
            raise RayscreenError(unknown("range key", key, RANGE_KEYS))
    fields = {key: _scalar(node) for key, node in nodes.items()}
    if "low" not in fields or "high" not in fields:
        raise RayscreenError("a range needs both ends, as in {low: 0.1, high: 100, log: true}")
    flags = {key: fields.get(key, False) for key in ("log", "widen")}
    for key, flag in flags.items():
        if not isinstance(flag, bool):
            raise RayscreenError(f"{key} must be true or false, not {reprlib.repr(flag)}")
    whole = Range(fields["low"], fields["high"], integer=name not in REAL_PARAMETERS, **flags)
    if "points" not in fields:
        return whole
    if type(fields["points"]) is not int or not 2 <= fields["points"] <= MAX_VALUES:
        raise RayscreenError(f"points must be a whole number from 2 to {MAX_VALUES}")
    return Choices(whole.levels(fields["points"]))
