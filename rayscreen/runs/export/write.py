"""Exporting a predictor: build the graph, check it, and only then write it."""

import os
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from rayscreen.deploy.predictor import Predictor
from rayscreen.errors import RayscreenError
from rayscreen.system.files import write_atomically

if TYPE_CHECKING:
    from rayscreen.runs.export.check import Check


def export_onnx(predictor: Predictor, path: str | os.PathLike[str]) -> "Check":
    if missing := [name for name in ("onnx", "onnxruntime") if find_spec(name) is None]:
        raise RayscreenError(
            f"ONNX export needs {' and '.join(missing)}: install rayscreen with its extra, "
            "as rayscreen[onnx]"
        )
    from rayscreen.runs.export.check import check_export
    from rayscreen.runs.export.model import build_model

    if Path(path).exists() and Path(path).suffix.lower() != ".onnx":
        raise RayscreenError(f"{path} exists and is not an .onnx file, so it was not replaced")
    content = build_model(predictor).SerializeToString()
    check = check_export(predictor, content)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, content)
    return check
