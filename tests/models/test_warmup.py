import os
import subprocess
import sys

SCRIPT = """
import numpy as np
from numba.core import event
from rayscreen import SVC, SVR, TWSVR, SearchCV
from rayscreen.models.warmup import compile_solver

compile_solver()
X = np.random.default_rng(0).normal(size=(2000, 3))
y = np.sin(X[:, 0]) + X[:, 1] * X[:, 2]
with event.install_recorder("numba:compile") as recorder:
    for model in (SVR(C=300), SVR(tol=1e-8), SVR(kernel="linear"), SVR(kernel="poly")):
        model.fit(X, y).predict(X)
    TWSVR().fit(X[:200], y[:200]).predict(X)
    TWSVR(kernel="laplacian").fit(X[:1300], y[:1300])
    SVC().fit(X, y > 0).predict(X)
    for rows in (50, 200):
        SearchCV(SVR(), {"C": [0.01, 0.0101, 0.0102]}, engine="local").fit(X[:rows], y[:rows])
print(sorted({each.data["dispatcher"].__name__ for _, each in recorder.buffer}))
"""


def test_the_first_run_says_so_and_leaves_nothing_to_compile(tmp_path):
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    first, second = (
        subprocess.check_output([sys.executable, "-c", SCRIPT], env=environment, text=True)
        for _ in range(2)
    )
    assert first.startswith("Compiling the solver") and first.endswith("\n[]\n")
    assert second == "[]\n"
