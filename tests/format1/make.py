"""Writes the pickles in this folder. Run it with rayscreen 0.1.0, never with a later version."""

import json
import pickle
import tempfile
from contextlib import chdir
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.stats import loguniform
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import rayscreen
from rayscreen import SVC, SVR, TSVR, TWSVM, TWSVR, SearchCV
from rayscreen.runs.encoder import TableEncoder

HERE = Path(__file__).parent
random = np.random.default_rng(0)
X = random.normal(size=(36, 3)).round(3)
y = np.sin(X[:, 0]) + X[:, 1]
labels = np.array(["low", "mid", "top"])[y.argsort().argsort() // 12]
wide = random.random((36, 40)).round(2) * (random.random((36, 40)) < 0.08)
table = {
    "area": [None, *X[1:, 0]],
    "town": ["Aix", "Bonn", "Cork"] * 12,
    "sold": [f"2020-{1 + i % 12:02}-{13 + i // 3}" for i in range(36)],
}
inputs = {"X": X.tolist(), "wide": wide.tolist(), "table": table}
frame = pd.DataFrame(table).astype({"sold": "datetime64[s]"})
encoded = make_pipeline(TableEncoder(), SVR(C=3)).fit(frame, y)
with tempfile.TemporaryDirectory() as folder, chdir(folder):
    rayscreen.save(encoded, "model.rayscreen", frame, y, residuals=y / 10)
    loaded = rayscreen.load("model.rayscreen")
    Path("space.yaml").write_text(
        "model: svr\nkernel: [rbf, laplacian]\nC: {low: 0.1, high: 10, log: true}\n"
        "gamma: [0.5, 1]\n"
    )
    options = {"cv": 3, "random_state": 0, "engine": "local", "n_trials": 4}
    from_yaml = SearchCV(SVR(), "space.yaml", "random", **options).fit(X, y)
ranges = {"C": loguniform(0.1, 10), "gamma": loguniform(0.1, 1)}
scaled = make_pipeline(StandardScaler(), SVR())
metrics = {"scoring": {"score": "r2", "error": "neg_mean_absolute_error"}, "refit": "score"}
cases = {
    "svr": (SVR(C=3).fit(X, y), "X"),
    "svr_linear": (SVR(kernel="linear").fit(X, y), "X"),
    "svr_sparse": (SVR().fit(sparse.csr_array(wide), y), "wide"),
    "svc": (SVC(kernel="poly").fit(X, labels), "X"),
    "tsvr": (TSVR().fit(X, y), "X"),
    "twsvr": (TWSVR(kernel="laplacian").fit(X, y), "X"),
    "twsvm": (TWSVM().fit(X, labels), "X"),
    "encoder_pipeline": (encoded, "table"),
    "loaded_model": (loaded, "table"),
    "search_grid": (SearchCV(scaled, {"svr__C": [1, 10]}, cv=3).fit(X, y), "X"),
    "search_distributions": (SearchCV(SVR(), ranges, "random", **options).fit(X, y), "X"),
    "search_yaml": (from_yaml, "X"),
    "search_optuna": (SearchCV(SVR(), ranges, "optuna", **options).fit(X, y), "X"),
    "search_metrics": (SearchCV(SVR(), {"C": [1, 10]}, cv=3, **metrics).fit(X, y), "X"),
    "search_classifier": (SearchCV(SVC(), {"C": [1, 10]}, cv=3).fit(X, labels), "X"),
}
expected = {}
for name, (fitted, rows) in cases.items():
    given = frame if rows == "table" else np.array(inputs[rows])
    expected[name] = {"rows": rows, "predictions": fitted.predict(given).tolist()}
    fitted.predict(given[:1])  # what predicting caches is pickled too
    if isinstance(fitted, SearchCV):
        expected[name] |= {
            "best_params": fitted.best_params_,
            "scores": fitted.cv_results_["mean_test_score"].tolist(),
            "trials": len(fitted.to_study().trials),
        }
    (HERE / f"{name}.pickle").write_bytes(pickle.dumps(fitted, protocol=5))
(HERE / "expected.json").write_text(json.dumps({"inputs": inputs, "cases": expected}) + "\n")
