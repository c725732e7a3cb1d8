"""Export to ONNX: build the graph, run it beside the predictor on made-up rows, then write it."""

import os
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from rayscreen.deploy.columns import Column, TextColumn
from rayscreen.deploy.predictor import Predictor
from rayscreen.errors import RayscreenError
from rayscreen.runs.probe import made_up_values
from rayscreen.system.files import write_atomically

TOLERANCE = 1e-5


@dataclass(frozen=True)
class ExportCheck:
    """`error` is the largest difference, as a share of the target's (or the margins') spread."""

    rows: int
    error: float


def export_onnx(
    predictor: Predictor, path: str | os.PathLike[str], coverage: float | None = None
) -> ExportCheck:
    """A `coverage` adds the outputs `lower` and `upper`."""
    if missing := [name for name in ("onnx", "onnxruntime") if find_spec(name) is None]:
        raise RayscreenError(
            f"ONNX export needs {' and '.join(missing)}: install rayscreen with its extra, "
            "as rayscreen[onnx]"
        )
    from rayscreen.runs.export.graph import build_model

    if Path(path).exists() and Path(path).suffix.lower() != ".onnx":
        raise RayscreenError(f"{path} exists and is not an .onnx file, so it was not replaced")
    content = build_model(predictor, coverage).SerializeToString()
    check = check_export(predictor, content, coverage)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, content)
    return check


def open_session(model: bytes | str | os.PathLike[str]) -> Any:
    # Its official builds upload usage events unless this is set before they are loaded.
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    return onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])


def check_export(
    predictor: Predictor, content: bytes, coverage: float | None = None
) -> ExportCheck:
    encoding, machine = predictor.encoding, predictor.machine
    values = made_up_values(predictor)
    inputs = {c.name: _as_input(c, v) for c, v in zip(encoding.columns, values.T, strict=True)}
    exported = open_session(content).run(None, inputs)
    outputs = machine.expansion(encoding.encode(values))
    expected = machine.decide(outputs) if machine.classes is None else machine.margins(outputs)
    # A constant has no spread, and differs by rounding alone.
    spread = predictor.spread or max(expected.std(), 1e-9 * np.abs(expected).max()) or 1.0
    found = exported[-1]
    if coverage is not None:
        found, expected = (
            np.array(exported),
            np.array([expected, *predictor.bounds(expected, coverage)]),
        )
    error = float(np.abs(found - expected).max() / spread)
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


def _as_input(column: Column, values: np.ndarray) -> np.ndarray:
    if not isinstance(column, TextColumn):
        return values[:, None].copy()
    unseen = "?" * (2 + max(map(len, column.categories)))
    return np.array([*column.categories, unseen], dtype=object)[values.astype(int), None]
