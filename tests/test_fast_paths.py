"""What makes rayscreen fast changes no answer, so it is guarded by counts of the work done."""

import numpy as np
import pytest
from scipy.stats import loguniform
from threadpoolctl import threadpool_limits

from rayscreen import SVR, TWSVR, SearchCV
from rayscreen.compiled import tiles
from rayscreen.deploy.kernel import KernelColumns
from rayscreen.search import batch
from tests.qp.test_large import table


@pytest.fixture
def entries(monkeypatch):
    """How many kernel entries the compiled loops and NumPy were asked for."""
    counts = {"compiled": 0, "numpy": 0}

    def counted(loop):
        def run(*arguments):
            rows, columns = (each for each in arguments if getattr(each, "ndim", 0) == 3)
            counts["compiled"] += rows[:, 0].size * columns[:, 0].size
            return loop(*arguments)

        return run

    def rows(self, A, plain=KernelColumns.rows):
        values = plain(self, A)
        counts["numpy"] += values.size
        return values

    monkeypatch.setattr(tiles, "fill_tiles", counted(tiles.fill_tiles))
    monkeypatch.setattr(tiles, "accumulate_tiles", counted(tiles.accumulate_tiles))
    monkeypatch.setattr(KernelColumns, "rows", rows)
    return counts


@pytest.mark.parametrize(("rows", "C"), [(600, 1000), (1000, 300)])
def test_admm_spares_most_steps_at_a_large_C(rows, C):
    model = SVR(C=C, gamma=0.3).fit(*table(0, rows, 3))
    assert model.converged_
    assert model.n_iter_ < 60_000  # about 13,000; SMO alone take 300,000


def test_a_subsampled_start_spares_kernel_rows_and_steps(entries):
    rows = 8000
    with threadpool_limits(1):  # each thread would count the entries that they share out
        model = SVR(gamma=0.1).fit(*table(0, rows, 2))
    assert model.converged_ and entries["numpy"] == 0
    assert 0 < entries["compiled"] < 2 * rows**2  # about 1.3; 2.9 from zero
    assert model.n_iter_ < 8000  # about 3,000; 20,000 from zero


@pytest.mark.parametrize("sampler", ["pso", "optuna", "random"])
def test_warm_starts_spare_most_steps_of_a_search(sampler, monkeypatch):
    """The first two start from the store, and the last from earlier trials of its batch."""
    X, y = table(0, 300, 3)
    steps, score = [], batch.score_fit

    def counted(objective, model, fold, fit):
        steps.append(fit.solutions[0].iterations)
        return score(objective, model, fold, fit)

    monkeypatch.setattr(batch, "score_fit", counted)
    options = {"n_trials": 16, "cv": 2, "engine": "local", "n_jobs": 1, "random_state": 0}
    SearchCV(SVR(gamma=0.3), {"C": loguniform(1, 1.2)}, sampler, refit=False, **options).fit(X, y)
    assert len(steps) == 32
    assert np.mean(steps) < 0.5 * steps[0]  # about 0.2 of the first solve, which is cold


@pytest.mark.parametrize("family", [SVR, TWSVR])
@pytest.mark.parametrize("kernel", ["rbf", "laplacian"])
def test_a_batch_is_predicted_by_compiled_loops_and_a_row_without(family, kernel, entries):
    X, y = table(0, 1000, 3)
    model = family(kernel=kernel).fit(X[:200], y[:200])
    vectors = len(model.support_)
    entries.update(compiled=0, numpy=0)
    model.predict(X[:1])
    assert entries == {"compiled": 0, "numpy": vectors}
    model.predict(X)
    assert entries["compiled"] >= len(X) * vectors and entries["numpy"] == vectors
