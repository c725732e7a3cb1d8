"""ONNX export. Only `write` can be imported without the `onnx` extra."""
