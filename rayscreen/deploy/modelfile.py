"""The model file: a preamble, JSON, raw arrays and a checksum (docs/deployment.md).

Nothing in a file is trusted, and nothing is run.
"""

import hashlib
import json
import math
import os
import struct
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from rayscreen.deploy.blend import TARGET_FUNCTIONS, Blend, Member
from rayscreen.deploy.cells import as_seen, fold
from rayscreen.deploy.columns import PERIODS, Column, DateColumn, NumberColumn, TextColumn
from rayscreen.deploy.conventions import Conventions
from rayscreen.deploy.encoding import Encoding
from rayscreen.deploy.kernel import KERNELS, Kernel, is_sparse
from rayscreen.deploy.machine import Expansion, Machine
from rayscreen.deploy.predictor import Predictor, Widths
from rayscreen.deploy.region import Region
from rayscreen.deploy.steps import NORMS, Affine, Filter, Linear, Normalise, Split, Step, Warp
from rayscreen.errors import RayscreenError
from rayscreen.system.files import write_atomically

FILE_NAME = "model.rayscreen"  # in a run folder
TARGET_FOLDER = "target-"  # how each target's folder begins, in a run with several
Arrays = dict[str, np.ndarray]
_FORMAT_1_CONVENTIONS = {"dates": (), "durations": (), "ticks": True}
_UNSOUND = (ValueError, TypeError, LookupError, OverflowError, RecursionError)

MAGIC = b"rayscreen model\n"
FORMAT = 2
MAX_FILE_BYTES = 4 * 2**30
MAX_JSON_BYTES = 64 * 2**20
# These keep a small file from asking for much time or memory.
MAX_MEMBERS, MAX_STEPS, MAX_NESTING, MAX_WIDENING = 100, 100, 8, 32

# The magic, the format, the length of the JSON and the length of the file.
_PREAMBLE = struct.Struct("<16sIIQ")
_DIGEST_BYTES = hashlib.sha256().digest_size
_DTYPES = {"float64": np.dtype("<f8"), "int64": np.dtype("<i8")}


def save(predictor: Predictor, path: str | os.PathLike[str]) -> None:
    """Write the model file, replacing any old one only when the new one is complete."""
    model, arrays = _describe(predictor)
    try:
        _predictor(model, dict(arrays))  # Never write what `load` would refuse.
    except _UNSOUND as error:
        raise RayscreenError(f"the model cannot be saved: {error}") from error
    _write(path, model, arrays)


def load(path: str | os.PathLike[str]) -> Predictor:
    """Read a model file, or that of a run folder."""
    path, *others = model_files(Path(path))
    if others:
        raise RayscreenError(f"this run has a model for each target: choose one, such as {path}")
    try:
        return _predictor(*_read(path))
    except RayscreenError:
        raise
    except _UNSOUND as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else str(error)
        raise RayscreenError(f"{path} is not a valid model file: {cause[:200]}") from error


def model_files(path: Path) -> list[Path]:
    """The file itself, that of a run folder, or those of its targets in their order."""
    if not path.is_dir():
        return [path]
    folders = [each for each in path.glob(f"{TARGET_FOLDER}[0-9]*-*") if each.is_dir()]
    folders.sort(key=lambda each: (each.name.index("-", len(TARGET_FOLDER)), each.name))
    is_single = (path / FILE_NAME).exists() or not folders
    return [folder / FILE_NAME for folder in ([path] if is_single else folders)]


def _write(path: str | os.PathLike[str], model: dict[str, Any], arrays: Arrays) -> None:
    index, chunks = [], []
    for name, array in arrays.items():
        dtype = "float64" if array.dtype.kind == "f" else "int64"
        index.append({"name": name, "dtype": dtype, "shape": array.shape})
        chunks.append(np.ascontiguousarray(array, _DTYPES[dtype]).reshape(-1).view(np.uint8).data)
    text = json.dumps({"model": model, "arrays": index}, allow_nan=False).encode()
    text += b" " * (-len(text) % 8)  # So that the arrays are aligned, and used without a copy.
    size = _PREAMBLE.size + len(text) + sum(map(len, chunks)) + _DIGEST_BYTES
    _check_limits("the model", size, len(text))
    head = _PREAMBLE.pack(MAGIC, FORMAT, len(text), size) + text
    digest = hashlib.sha256(head)
    for chunk in chunks:
        digest.update(chunk)
    write_atomically(path, head, *chunks, digest.digest())


def _read(path: str | os.PathLike[str]) -> tuple[Any, Arrays]:
    """The model's JSON and its arrays. A sound file with unsound JSON raises what parsing does."""
    with Path(path).open("rb") as file:
        json_bytes, size = _read_preamble(file, str(path))
        file.seek(0)
        content = np.fromfile(file, np.uint8, count=size)
    if hashlib.sha256(content.data[:-_DIGEST_BYTES]).digest() != content[-_DIGEST_BYTES:].tobytes():
        raise RayscreenError(f"{path} was altered or damaged: its checksum does not match")
    body = content[_PREAMBLE.size : -_DIGEST_BYTES]
    header = json.loads(body[:json_bytes].tobytes())
    return header["model"], _split_arrays(body[json_bytes:], header["arrays"])


def _read_preamble(file: BinaryIO, name: str) -> tuple[int, int]:
    preamble = file.read(_PREAMBLE.size)
    actual = os.fstat(file.fileno()).st_size
    if not MAGIC.startswith(preamble[: len(MAGIC)]):
        raise RayscreenError(f"{name} is not a rayscreen model file")
    if len(preamble) < _PREAMBLE.size:
        raise RayscreenError(f"{name} is truncated: it has only {actual} bytes")
    _, version, json_bytes, size = _PREAMBLE.unpack(preamble)
    if version > FORMAT:
        raise RayscreenError(
            f"{name} has the newer format {version}, and this rayscreen reads format {FORMAT}: "
            "upgrade rayscreen"
        )
    if actual < size:
        raise RayscreenError(f"{name} is truncated: it has {actual:,} of its {size:,} bytes")
    _check_limits(name, actual, json_bytes)
    if actual > size or version < 1 or json_bytes % 8:
        raise RayscreenError(f"{name} was altered or damaged: it does not match its preamble")
    return json_bytes, size


def _check_limits(name: str, size: int, json_bytes: int) -> None:
    if size > MAX_FILE_BYTES or json_bytes > MAX_JSON_BYTES:
        raise RayscreenError(
            f"{name} is too large: a model file holds at most {MAX_FILE_BYTES // 2**30} GiB, "
            f"{MAX_JSON_BYTES // 2**20} MiB of them JSON"
        )


def _split_arrays(data: np.ndarray, index: Any) -> Arrays:
    arrays, start = {}, 0
    for entry in index:
        dtype, shape = _DTYPES[entry["dtype"]], entry["shape"]
        if len(shape) > 2 or not all(type(side) is int and side >= 0 for side in shape):
            raise ValueError("an array has an impossible shape")
        stop = start + math.prod(shape) * dtype.itemsize
        arrays[entry["name"]] = data[start:stop].view(dtype).reshape(shape)
        start = stop
    if start != len(data):
        raise ValueError("the arrays do not fill their space")
    return arrays


def _describe(predictor: Predictor) -> tuple[dict[str, Any], Arrays]:
    encoding, machine, region = predictor.encoding, predictor.machine, predictor.region
    arrays = {"fill": encoding.fill, "centre": encoding.centre, "scale": encoding.scale}
    if predictor.errors is not None:
        arrays["errors"] = predictor.errors
    if region is not None:
        arrays |= {"centres": region.centres, "low": region.low, "high": region.high}
    model = {
        "columns": [{"kind": c.kind, **asdict(c)} for c in encoding.columns],
        "named": encoding.named,
        "conventions": asdict(encoding.conventions),
        "classes": None if machine.classes is None else _labels(machine.classes),
        "target": predictor.target,
        "spread": predictor.spread,
        "radius": None if region is None else region.radius,
        "metadata": predictor.metadata,
    }
    if predictor.widths is not None:
        model["widths"] = _describe_step(predictor.widths.curve, arrays)
        arrays["scores"] = predictor.widths.scores
    if isinstance(machine, Machine):
        return model | _describe_machine(machine), arrays | _machine_arrays(machine)
    return model | {"members": [_describe_member(m, arrays) for m in machine.members]}, arrays


def _labels(classes: np.ndarray) -> list[Any]:
    scalars = np.number | np.bool_ | np.str_
    return [label.item() if isinstance(label, scalars) else label for label in classes]


def _describe_machine(machine: Machine) -> dict[str, Any]:
    kernel = machine.expansion.kernel
    numbers = {"gamma": float(kernel.gamma), "coef0": float(kernel.coef0)}
    entry = {"name": kernel.name, "degree": int(kernel.degree), **numbers}
    return {"kernel": entry, "rule": machine.rule}


def _machine_arrays(machine: Machine) -> Arrays:
    vectors = machine.expansion.vectors
    arrays = {"weights": machine.expansion.weights, "intercepts": machine.expansion.intercepts}
    if is_sparse(vectors):
        return arrays | {part: getattr(vectors, part) for part in ("data", "indices", "indptr")}
    return arrays if vectors is None else arrays | {"vectors": vectors}


def _describe_member(member: Member, arrays: Arrays) -> dict[str, Any]:
    return _describe_machine(member.machine) | {
        "weight": member.weight,
        "function": member.function,
        "steps": [_describe_step(step, arrays) for step in member.steps],
        "arrays": _put(_machine_arrays(member.machine), arrays),
    }


def _describe_step(step: Step, arrays: Arrays) -> dict[str, Any]:
    entry = {"kind": type(step).__name__.lower()}
    if isinstance(step, Normalise):
        return entry | asdict(step)
    if not isinstance(step, Split):
        return entry | {"arrays": _put(vars(step), arrays)}
    parts = [
        {
            "arrays": _put({"features": chosen}, arrays),
            "steps": [_describe_step(each, arrays) for each in steps],
        }
        for chosen, steps in step.parts
    ]
    return entry | {"parts": parts}


def _put(own: Arrays, arrays: Arrays) -> dict[str, str]:
    """Adds a member's or a step's `own` arrays to the file's, and gives their names there."""
    names = {role: f"{role} {len(arrays)}" for role in own}
    arrays |= {names[role]: array for role, array in own.items()}
    return names


def _take(entry: Any, arrays: Arrays) -> Arrays:
    """The reverse of `_put`. No array serves twice, so the file's size bounds the work."""
    return {role: arrays.pop(name) for role, name in _typed(entry, "arrays", dict).items()}


def _predictor(model: Any, arrays: Arrays) -> Predictor:
    encoding = _encoding(model, arrays)
    spread = None if model["spread"] is None else _number(model, "spread", least=0)
    region = None if model["radius"] is None else _region(model, arrays, encoding.width)
    errors = _sorted(arrays, "errors") if "errors" in arrays else None
    widths = _widths(model["widths"], arrays, errors) if "widths" in model else None
    target, metadata = _typed(model, "target", str), _typed(model, "metadata", dict)
    classes = None if model["classes"] is None else _classes(_typed(model, "classes", list))
    machine = (_blend if "members" in model else _machine)(model, arrays, encoding.width, classes)
    return Predictor(encoding, machine, target, spread, errors, region, metadata, widths)


def _sorted(arrays: Arrays, name: str) -> np.ndarray:
    array = _array(arrays, name, (None,))
    _require(len(array) and (np.diff(array, prepend=0) >= 0).all(), f"{name} are not sorted")
    return array


def _widths(entry: Any, arrays: Arrays, errors: np.ndarray | None) -> Widths:
    curve, scores = _step(entry, arrays, 1)[0], _sorted(arrays, "scores")
    if not isinstance(curve, Warp) or errors is None or len(errors) != len(scores):
        raise ValueError("the intervals' widths do not fit their errors")
    return Widths(curve, scores)


def _encoding(model: Any, arrays: Arrays) -> Encoding:
    columns = tuple(map(_column, model["columns"]))
    _require(0 < len(columns) == len({c.name for c in columns}), "columns are absent or repeated")
    shape = (sum(len(column.feature_names) for column in columns),)
    fill, scale = (_array(arrays, name, shape, finite=False) for name in ("fill", "scale"))
    _require(not np.isinf(fill).any() and (scale > 0).all(), "a fill or a scale is out of range")
    centre = _array(arrays, "centre", shape)
    return Encoding(columns, fill, centre, scale, _typed(model, "named", bool), _conventions(model))


def _conventions(model: Any) -> Conventions:
    entry = _FORMAT_1_CONVENTIONS | _typed(model, "conventions", dict)
    spellings, missing = _typed(entry, "spellings", dict), tuple(entry["missing"])
    is_text = (isinstance(text, str) for text in (*spellings.values(), *missing))
    _require(all(is_text), "a spelling or a mark for no value is not text")
    dates, durations = (_texts(entry, key, str) for key in ("dates", "durations"))
    return Conventions(spellings, missing, dates, durations, _typed(entry, "ticks", bool))


def _column(entry: Any) -> Column:
    name, kind = _typed(entry, "name", str), entry["kind"]
    if kind == "text":
        exact = "exact" in entry and _typed(entry, "exact", bool)
        categories = _texts(entry, "categories", as_seen if exact else fold)
        _require(categories, f"column {name!r} has no categories")
        imputed = None if entry.get("imputed") is None else _typed(entry, "imputed", str)
        return TextColumn(name, categories, exact, imputed)
    if kind == "date":
        first, cycles = _number(entry, "first"), _texts(entry, "cycles")
        _require(set(cycles) <= set(PERIODS), f"column {name!r} has an unknown cycle")
        return DateColumn(name, first, _number(entry, "last", least=first), cycles)
    _require(kind == "number", f"column {name!r} is of an unknown kind")
    return NumberColumn(name)


def _blend(model: Any, arrays: Arrays, width: int, classes: np.ndarray | None) -> Blend:
    members = []
    for entry in _list(model, "members", MAX_MEMBERS):
        steps, reached = _steps(entry, arrays, width, MAX_WIDENING * width)
        machine = _machine(entry, _take(entry, arrays), reached, classes)
        function = entry["function"]
        _require(function in tuple(TARGET_FUNCTIONS), "the function of the target is unknown")
        members.append(Member(machine, steps, function, _number(entry, "weight")))
    _require(members, "the blend has no members")
    return Blend(tuple(members))


def _steps(
    entry: Any, arrays: Arrays, width: int, widest: int, depth: int = 0
) -> tuple[tuple[Step, ...], int]:
    """The entry's steps, and how many features they make of `width`."""
    _require(depth <= MAX_NESTING, f"the steps are nested more than {MAX_NESTING} deep")
    steps = []
    for each in _list(entry, "steps", MAX_STEPS):
        step: Step
        if each["kind"] == "split":
            parts, joined = [], 0
            for part in _typed(each, "parts", list):
                own = _take(part, arrays)
                chosen = _indices(own, "features", own["features"].size, below=width)
                _require(0 < len(chosen) <= widest, "a part has no features, or too many")
                inner, reached = _steps(part, arrays, len(chosen), widest - joined, depth + 1)
                parts.append((chosen, inner))
                joined += reached
            step, width = Split(tuple(parts)), joined
        else:
            step, width = _step(each, arrays, width)
        _require(0 < width <= widest, "a step gives no features, or too many")
        steps.append(step)
    return tuple(steps), width


def _step(entry: Any, arrays: Arrays, width: int) -> tuple[Step, int]:
    kind = entry["kind"]
    if kind == "normalise":
        _require(entry["norm"] in tuple(NORMS), "a norm is unknown")
        return Normalise(entry["norm"], _typed(entry, "centred", bool)), width
    own = _take(entry, arrays)
    if kind == "affine":
        return Affine(_array(own, "scale", (width,)), _array(own, "offset", (width,))), width
    if kind == "linear":
        matrix = _array(own, "matrix", (width, None))
        return Linear(matrix), matrix.shape[1]
    if kind == "filter":
        coefficients = _array(own, "coefficients", (None,))
        _require(len(coefficients), "a filter is empty")
        return Filter(coefficients), width - len(coefficients) + 1
    _require(kind == "warp", "a step is of an unknown kind")
    slopes = _array(own, "slopes", (None, width))
    low, high = (_array(own, name, slopes.shape, finite=False) for name in ("low", "high"))
    _require(len(slopes) and (low <= high).all(), "a warp's pieces are absent or reversed")
    return Warp(low, high, slopes, _array(own, "offset", (width,))), width


def _machine(model: Any, arrays: Arrays, width: int, classes: np.ndarray | None) -> Machine:
    kernel, rule = _kernel(model["kernel"]), model["rule"]
    weights = _array(arrays, "weights", (width if kernel.name == "linear" else None, None))
    n_vectors, n_outputs = weights.shape
    intercepts = _array(arrays, "intercepts", (n_outputs,))
    expansion = Expansion(kernel, _vectors(kernel, arrays, n_vectors, width), weights, intercepts)
    if classes is None:
        _require(n_outputs > 0 and rule == "mean", "the outputs do not fit the rule")
        return Machine(expansion, rule)
    _require(rule in ("sign", "nearest"), "the rule is unknown")
    needed = math.comb(len(classes), 2) * (2 if rule == "nearest" else 1)
    _require(0 < n_outputs == needed, "the outputs do not fit the classes")
    return Machine(expansion, rule, classes)


def _kernel(entry: Any) -> Kernel:
    name, degree = entry["name"], _typed(entry, "degree", int)
    _require(name in tuple(KERNELS) and 0 <= degree < 2**31, "the kernel is unknown")
    return Kernel(name, _number(entry, "gamma", least=0), degree, _number(entry, "coef0"))


def _vectors(kernel: Kernel, arrays: Arrays, count: int, width: int) -> Any:
    if kernel.name == "linear":
        return None
    if kernel.name == "precomputed":
        return _indices(arrays, "vectors", count, below=width)
    if "vectors" in arrays:
        return _array(arrays, "vectors", (count, width))
    from scipy.sparse import csr_array

    data = _array(arrays, "data", (None,))
    indices = _indices(arrays, "indices", len(data), below=width)
    indptr = _indices(arrays, "indptr", count + 1, below=len(data) + 1)
    _require((np.diff(indptr) >= 0).all(), "the sparse vectors are out of order")
    return csr_array((data, indices, indptr), shape=(count, width))


def _classes(labels: list[Any]) -> np.ndarray:
    kinds = {type(label) for label in labels}
    _require(
        kinds in ({str}, {int}, {float}, {bool}),
        "class labels must be all text, all numbers or all booleans",
    )
    return np.array(labels, dtype=object if str in kinds else None)


def _region(model: Any, arrays: Arrays, width: int) -> Region:
    centres = _array(arrays, "centres", (None, width))
    _require(len(centres), "the training region has no centres")
    low, high = (_array(arrays, name, (width,)) for name in ("low", "high"))
    return Region(centres, _number(model, "radius", least=0), low, high)


def _array(
    arrays: Arrays, name: str, shape: tuple[int | None, ...], finite: bool = True
) -> np.ndarray:
    """The float array `name`, whose sides must be `shape`, None being any length."""
    array = arrays[name]
    fits = array.ndim == len(shape) and all(
        wanted in (None, side) for wanted, side in zip(shape, array.shape, strict=True)
    )
    _require(fits and array.dtype.kind == "f", f"{name!r} has the wrong shape or type")
    _require(not finite or np.isfinite(array).all(), f"{name!r} is not finite")
    return array


def _indices(arrays: Arrays, name: str, count: int, below: int) -> np.ndarray:
    array = arrays[name]
    _require(array.shape == (count,) and array.dtype.kind == "i", f"{name!r} is not an index")
    _require(((array >= 0) & (array < below)).all(), f"{name!r} is out of range")
    return array


def _typed(entry: Any, key: str, kind: type) -> Any:
    _require(isinstance(entry[key], kind), f"{key!r} has the wrong type")
    return entry[key]


def _list(entry: Any, key: str, most: int) -> list[Any]:
    _require(len(_typed(entry, key, list)) <= most, f"it has more than {most} {key}")
    return entry[key]


def _number(entry: Any, key: str, least: float = -math.inf) -> float:
    value = entry[key]
    _require(math.isfinite(value) and value >= least, f"{key!r} is out of range")
    return float(value)


def _texts(entry: Any, key: str, spell: Callable[[str], str] = fold) -> tuple[str, ...]:
    texts = tuple(entry[key])
    _require(all(isinstance(text, str) for text in texts), f"{key!r} is not a list of texts")
    _require(len(set(map(spell, texts))) == len(texts), f"{key!r} has a repeated entry")
    return texts


def _require(condition: Any, fault: str) -> None:
    if not condition:
        raise ValueError(fault)
