"""Export to ONNX: build the graph, run it beside the predictor on made-up rows, then write it."""

import os
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from rayscreen.deploy.columns import UNSEEN, Column, DateColumn, TextColumn
from rayscreen.deploy.kernel import dense
from rayscreen.deploy.predictor import Predictor
from rayscreen.errors import RayscreenError
from rayscreen.system.files import write_atomically

TOLERANCE = 1e-5
_ROWS = 200
_MOST_CELLS = 2**22


@dataclass(frozen=True)
class ExportCheck:
    """`error` is the largest difference, as a share of the target's (or the margins') spread."""

    rows: int
    error: float


def export_onnx(predictor: Predictor, path: str | os.PathLike[str]) -> ExportCheck:
    if missing := [name for name in ("onnx", "onnxruntime") if find_spec(name) is None]:
        raise RayscreenError(
            f"ONNX export needs {' and '.join(missing)}: install rayscreen with its extra, "
            "as rayscreen[onnx]"
        )
    from rayscreen.runs.export.graph import build_model

    if Path(path).exists() and Path(path).suffix.lower() != ".onnx":
        raise RayscreenError(f"{path} exists and is not an .onnx file, so it was not replaced")
    content = build_model(predictor).SerializeToString()
    check = check_export(predictor, content)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, content)
    return check


def open_session(model: bytes | str | os.PathLike[str]) -> Any:
    # Its official builds upload usage events unless this is set before they are loaded.
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    return onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])


def check_export(predictor: Predictor, content: bytes) -> ExportCheck:
    encoding, machine = predictor.encoding, predictor.machine
    values = _made_up_values(predictor)
    inputs = {c.name: _as_input(c, v) for c, v in zip(encoding.columns, values.T, strict=True)}
    exported = open_session(content).run(None, inputs)
    outputs = machine.expansion(encoding.encode(values))
    expected = machine.decide(outputs) if machine.classes is None else machine.margins(outputs)
    # A constant has no spread, and differs by rounding alone.
    spread = predictor.spread or max(expected.std(), 1e-9 * np.abs(expected).max()) or 1.0
    error = float(np.abs(exported[-1] - expected).max() / spread)
    if not error <= TOLERANCE:
        raise RayscreenError(
            f"onnxruntime differs from the model by {error:.1e} of the spread, "
            f"more than {TOLERANCE:.0e}, so nothing was written"
        )
    if machine.classes is not None:
        clear = (np.abs(expected) > TOLERANCE * spread).all(axis=1)
        if (exported[0] != machine.decide(outputs))[clear].any():
            raise RayscreenError("onnxruntime predicts other classes, so nothing was written")
    return ExportCheck(len(values), error)


def _made_up_values(predictor: Predictor) -> np.ndarray:
    """Rows as `Encoding.read` gives them, with unseen categories, future dates and blanks."""
    encoding, random = predictor.encoding, np.random.default_rng(0)
    n_rows = max(min(_ROWS, _MOST_CELLS // encoding.width), 20)
    scale = np.where(np.isinf(encoding.scale), 1.0, encoding.scale)
    raw = _near_training_rows(predictor, n_rows, random) * scale + encoding.centre
    first_features = np.unique(encoding.owners, return_index=True)[1]
    values = raw[:, first_features]
    for column, feature, cells in zip(encoding.columns, first_features, values.T, strict=True):
        if isinstance(column, TextColumn):
            cells[:] = np.resize(random.permutation(range(UNSEEN, len(column.categories))), n_rows)
            continue
        if isinstance(column, DateColumn):
            cells[:] = np.round(column.first + column.duration * random.uniform(-0.2, 1.2, n_rows))
        if not np.isnan(encoding.fill[feature]):
            cells[random.integers(n_rows // 4)] = np.nan
    return values


def _near_training_rows(
    predictor: Predictor, n_rows: int, random: np.random.Generator
) -> np.ndarray:
    """Features close to the vectors: far from them, a local kernel is zero whatever its bugs."""
    vectors = predictor.machine.expansion.vectors
    if vectors is None or vectors.ndim == 1 or vectors.shape[0] == 0:
        return random.standard_normal((n_rows, predictor.encoding.width))
    own, other = (dense(vectors[random.integers(vectors.shape[0], size=n_rows)]) for _ in range(2))
    return own + random.random((n_rows, 1)) ** 4 * (other - own)


def _as_input(column: Column, values: np.ndarray) -> np.ndarray:
    if not isinstance(column, TextColumn):
        return values[:, None].copy()
    unseen = "?" * (2 + max(map(len, column.categories)))
    return np.array([*column.categories, unseen], dtype=object)[values.astype(int), None]
