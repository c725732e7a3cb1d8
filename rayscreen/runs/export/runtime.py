"""The one place that imports onnxruntime."""

import os
from typing import Any


def open_session(model: bytes | str | os.PathLike[str]) -> Any:
    # Its official builds upload usage events unless this is set before they are loaded.
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    return onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
