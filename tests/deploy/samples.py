"""A synthetic table, and predictors with random weights that need no solver."""

from dataclasses import replace

import numpy as np
import pandas as pd

from rayscreen.deploy.blend import TARGET_FUNCTIONS, Blend, Member
from rayscreen.deploy.kernel import Kernel
from rayscreen.deploy.machine import Expansion, Machine
from rayscreen.deploy.predictor import Predictor, Widths
from rayscreen.deploy.steps import Affine, Filter, Linear, Normalise, Split, Warp, apply_steps
from rayscreen.runs.calibration import fit_region
from rayscreen.runs.encoder import TableEncoder


def shop_table(n_rows=200, seed=0):
    """Every kind of column, each with blanks, and a target that depends on all of them."""
    random = np.random.default_rng(seed)
    hours = pd.to_timedelta(random.integers(2 * 365 * 24, size=n_rows), unit="h")
    frame = pd.DataFrame(
        {
            "area": random.normal(80, 20, n_rows),
            "town": random.choice(["Aix", "New York", "Straße (1.)"], n_rows),
            "sold": pd.Timestamp("2020-01-01") + hours,
            "age": random.uniform(0, 50, n_rows),
        }
    )
    y = 30 * frame.area - 20 * frame.age + 500 * (frame.town == "Aix")
    y += 300 * (frame.sold.dt.day_of_week >= 5) + random.normal(5000, 100, n_rows)
    for row, name in enumerate(frame.columns):
        frame.loc[row, name] = None
    return frame, y.rename("price")


def every_step(width):
    random = np.random.default_rng(2)
    low, high = (np.repeat([[a], [b]], width, axis=1) for a, b in [(-np.inf, 0.2), (0.2, np.inf)])
    parts = [
        (np.array([2, 0, 3]), (Normalise("l1"),)),
        (np.arange(width), (Normalise("l2", centred=True), Filter(np.array([1.0, 0, -0.5])))),
        (np.array([1, 3]), (Normalise("max"),)),
        (np.array([0]), ()),
    ]
    return (
        Warp(low, high, random.random((2, width)), random.random(width)),
        Affine(random.random(width), random.random(width)),
        Split(tuple(parts)),
        Linear(random.normal(size=(width + 4, 5))),
    )


class Stepped(TableEncoder):
    """An encoder with steps of its own, as the command's has."""

    def __init__(self, stepped=True):
        super().__init__()
        self.stepped = stepped

    def fit(self, X, y=None):
        super().fit(X)
        self.steps_ = every_step(self.encoding_.width) if self.stepped else ()
        return self

    def transform(self, X):
        return apply_steps(self.steps_, super().transform(X))


def random_predictor(frame, kernel="rbf", rule="mean", classes=None, n_vectors=20):
    encoding = TableEncoder().fit(frame).encoding_
    random = np.random.default_rng(1)
    vectors = encoding.transform(frame)[:n_vectors]
    if kernel == "precomputed":
        vectors = np.array([0, 2])
    n_terms = encoding.width if kernel == "linear" else len(vectors)
    n_pairs = 1 if classes is None else len(classes) * (len(classes) - 1) // 2
    n_outputs = n_pairs * (1 if rule == "sign" else 2)
    expansion = Expansion(
        Kernel(kernel, gamma=0.1, coef0=0.5),
        None if kernel == "linear" else vectors,
        random.normal(size=(n_terms, n_outputs)),
        random.normal(scale=0.1, size=n_outputs),
    )
    return Predictor(
        encoding,
        Machine(expansion, rule, None if classes is None else np.array(classes)),
        target="price",
        errors=np.arange(1.0, 100.0) if classes is None else None,
        region=fit_region(encoding, frame),
        metadata={"note": "<b>é</b>"},
    )


def random_blend(frame, kernel="rbf", n_vectors=20):
    """Every kind of step and function of the target, and intervals of several widths."""
    model = random_predictor(frame, kernel, n_vectors=n_vectors)
    steps, expansion = every_step(model.encoding.width), model.machine.expansion
    if kernel == "linear":
        stepped = replace(expansion, weights=expansion.weights[:5])
    else:
        stepped = replace(expansion, vectors=apply_steps(steps, expansion.vectors))
    members = [Member(model.machine, (), name, 0.1) for name in TARGET_FUNCTIONS]
    members.append(Member(Machine(stepped, "mean"), steps, weight=0.6))
    curve = Warp(*np.array([[[-1.0], [0]], [[0], [2]], [[0.5], [-0.2]]]), np.ones(1))
    return replace(model, machine=Blend(tuple(members)), widths=Widths(curve, model.errors / 9))
