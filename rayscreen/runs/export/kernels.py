"""`Expansion` as ONNX nodes."""

import numpy as np
from onnx import helper

from rayscreen.deploy.kernel import Kernel, common_centre, dense, squared_norms
from rayscreen.deploy.machine import Expansion
from rayscreen.runs.export.graph import DOUBLE, Graph


def outputs(graph: Graph, expansion: Expansion, features: str) -> str:
    """The expansion's values, (n, k)."""
    kernel, vectors, weights = expansion.kernel, expansion.vectors, expansion.weights
    if len(weights) == 0:
        weights = np.zeros((1, len(expansion.intercepts)))
        terms = graph("Gather", features, [0], axis=1)
    elif vectors is None:
        terms = features
    elif kernel.name == "precomputed":
        terms = graph("Gather", features, vectors.astype(np.int64), axis=1)
    else:
        terms = KERNELS[kernel.name](graph, kernel, dense(vectors).astype(np.float64), features)
    return graph("Add", graph("MatMul", terms, weights), expansion.intercepts)


def _poly(graph: Graph, kernel: Kernel, vectors: np.ndarray, rows: str) -> str:
    base = graph("Add", graph("MatMul", rows, kernel.gamma * vectors.T), float(kernel.coef0))
    return graph("Pow", base, float(kernel.degree))


def _rbf(graph: Graph, kernel: Kernel, vectors: np.ndarray, rows: str) -> str:
    centre = common_centre(kernel, vectors)
    if centre is None:
        return _by_differences(graph, kernel, vectors, rows)
    dots, norms = _dots_and_norms(graph, vectors - centre, graph("Sub", rows, centre))
    return _decay(graph, kernel, graph("Sub", norms, graph("Add", dots, dots)))


def _tanimoto(graph: Graph, kernel: Kernel, vectors: np.ndarray, rows: str) -> str:
    dots, norms = _dots_and_norms(graph, vectors, rows)
    ratio = graph("Div", dots, graph("Sub", norms, dots))
    return graph("Where", graph("Equal", norms, 0.0), 1.0, ratio)


def _by_differences(graph: Graph, kernel: Kernel, vectors: np.ndarray, rows: str) -> str:
    """Sums a feature at a time: broadcasting would hold rows × vectors × features numbers."""
    step = graph.inner()
    total, of_rows, of_vectors = (graph.new_name() for _ in range(3))
    gaps = step("Sub", step("Unsqueeze", of_rows, [1]), of_vectors)
    terms = step("Mul", gaps, gaps) if kernel.type.squared else step("Abs", gaps)
    result = step("Add", total, terms)
    arguments = [(total, [None, None]), (of_rows, [None]), (of_vectors, [None])]
    body = helper.make_graph(
        step.nodes,
        "add_feature",
        [helper.make_tensor_value_info(name, DOUBLE, shape) for name, shape in arguments],
        [helper.make_tensor_value_info(result, DOUBLE, [None, None])],
    )
    zeros = graph("MatMul", graph("Gather", rows, [0], axis=1), np.zeros((1, len(vectors))))
    by_feature = graph("Transpose", rows)
    distances = graph("Scan", zeros, by_feature, vectors.T, body=body, num_scan_inputs=2)
    return _decay(graph, kernel, distances)


def _dots_and_norms(graph: Graph, vectors: np.ndarray, rows: str) -> tuple[str, str]:
    """x·z and x·x + z·z."""
    norms = graph("Add", graph.row_sums(graph("Mul", rows, rows)), squared_norms(vectors))
    return graph("MatMul", rows, vectors.T), norms


def _decay(graph: Graph, kernel: Kernel, distances: str) -> str:
    return graph("Exp", graph("Mul", distances, -float(kernel.gamma)))


KERNELS = {"poly": _poly, "rbf": _rbf, "tanimoto": _tanimoto, "laplacian": _by_differences}
