"""The bytes of a model file: a preamble, JSON, raw arrays and a checksum (docs/deployment.md)."""

import hashlib
import json
import math
import os
import struct
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from rayscreen.errors import RayscreenError
from rayscreen.system.files import write_atomically

MAGIC = b"rayscreen model\n"
FORMAT = 2
MAX_FILE_BYTES = 4 * 2**30
MAX_JSON_BYTES = 64 * 2**20

# The magic, the format, the length of the JSON and the length of the file.
_PREAMBLE = struct.Struct("<16sIIQ")
_DIGEST_BYTES = hashlib.sha256().digest_size
_DTYPES = {"float64": np.dtype("<f8"), "int64": np.dtype("<i8")}


def write_container(
    path: str | os.PathLike[str], model: dict[str, Any], arrays: dict[str, np.ndarray]
) -> None:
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


def read_container(path: str | os.PathLike[str]) -> tuple[Any, dict[str, np.ndarray]]:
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


def _split_arrays(data: np.ndarray, index: Any) -> dict[str, np.ndarray]:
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
