"""`rayscreen export`: a model file to ONNX."""

import argparse
from pathlib import Path
from typing import Any


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "export",
        help="write a model as ONNX",
        description="Write the preprocessing and the model as one ONNX graph, checked in "
        "onnxruntime first. Needs the extra 'onnx'.",
    )
    add = parser.add_argument
    add("model", type=Path, metavar="MODEL", help="a model.rayscreen file, or its run folder")
    add("--onnx", type=Path, required=True, metavar="FILE", help="the file to write")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    from rayscreen.deploy.modelfile import load
    from rayscreen.runs.export.write import export_onnx

    predictor = load(arguments.model)
    check = export_onnx(predictor, arguments.onnx)
    print(f"Wrote {arguments.onnx}, with one input for each of {len(predictor.columns)} columns.")
    print(
        f"On {check.rows} made-up rows, onnxruntime agrees with the model "
        f"to {check.error:.1e} of the spread."
    )
    return 0
