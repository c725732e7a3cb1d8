"""Loops over chosen rows of a stored matrix."""

import numpy as np

from rayscreen.compiled.jit import compiled, part
from rayscreen.compiled.lanes import LINE_BYTES, load, put
from rayscreen.deploy.kernel import Array


@compiled
def add_rows(matrix: Array, rows: Array, weights: Array, out: Array) -> None:
    """out += weights @ matrix[rows], summed in float64."""
    grouped = len(rows) - len(rows) % 4
    for k in range(0, grouped, 4):
        q0, q1 = matrix[rows[k]], matrix[rows[k + 1]]
        q2, q3 = matrix[rows[k + 2]], matrix[rows[k + 3]]
        w0, w1, w2, w3 = weights[k], weights[k + 1], weights[k + 2], weights[k + 3]
        for j in range(len(out)):
            out[j] += w0 * q0[j] + w1 * q1[j] + w2 * q2[j] + w3 * q3[j]
    for k in range(grouped, len(rows)):
        q0, w0 = matrix[rows[k]], weights[k]
        for j in range(len(out)):
            out[j] += w0 * q0[j]


@part
def multiply_rows(matrix: Array, rows: Array, x: Array, out: Array) -> None:
    """out[: len(rows)] = matrix[rows] @ x."""
    last = len(rows) - 1
    for k in range(0, len(rows), 4):
        k1, k2, k3 = min(k + 1, last), min(k + 2, last), min(k + 3, last)
        q0, q1, q2, q3 = matrix[rows[k]], matrix[rows[k1]], matrix[rows[k2]], matrix[rows[k3]]
        s0 = s1 = s2 = s3 = 0.0
        for j in range(len(x)):
            s0, s1 = s0 + q0[j] * x[j], s1 + q1[j] * x[j]
            s2, s3 = s2 + q2[j] * x[j], s3 + q3[j] * x[j]
        out[k], out[k1], out[k2], out[k3] = s0, s1, s2, s3


@compiled
def gather(matrix: Array, rows: Array, columns: Array, out: Array) -> None:
    """out[i, j] = matrix[rows[i], columns[j]]. Neighbouring columns are copied by lanes."""
    width = LINE_BYTES // matrix.itemsize
    in_a_row = np.empty(len(columns), np.int64)
    for j in range(len(columns) - 1, -1, -1):
        goes_on = j + 1 < len(columns) and columns[j + 1] == columns[j] + 1
        in_a_row[j] = in_a_row[j + 1] + 1 if goes_on else 1
    for i in range(len(rows)):
        row = np.uint64(rows[i])
        for first in range(0, len(columns), width):
            if in_a_row[first] >= width:
                put(out, (i, first), load(matrix, (row, columns[first])))
            else:
                for j in range(np.uint64(first), np.uint64(min(first + width, len(columns)))):
                    out[np.uint64(i), j] = matrix[row, np.uint64(columns[j])]
