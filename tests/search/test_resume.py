import csv
import importlib
import json
import multiprocessing
import resource
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from types import ModuleType

import numpy as np
import pandas as pd
import pytest
from scipy.stats import loguniform
from sklearn.base import clone
from sklearn.model_selection import KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, StandardScaler

from rayscreen import SVR, RayscreenError, SearchCV
from rayscreen.search.log import lock_folder
from rayscreen.search.objective import Objective
from rayscreen.search.records import SearchSettings
from rayscreen.search.run import check_search
from rayscreen.search.samplers import SAMPLERS
from tests.search.problems import FOLDS, GRID, objective, regression, search, space


def table(folder):
    with (folder / "trials.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def cut_log(folder, lines):
    """Leave the files as a kill in the middle of a write would."""
    log = folder / "trials.jsonl"
    written = log.read_bytes().splitlines(keepends=True)
    log.write_bytes(b"".join(written[:lines]) + written[lines][:40])
    (folder / "trials.csv").write_text("trial,par")
    return {json.loads(line)["number"] for line in written[:lines]}


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.glob("[!.]*")}


def test_the_table_has_a_row_for_each_trial_with_errors_positive(tmp_path):
    outcome = search(None, {"C": [1.0, 2.0], "kernel": ["rbf", "=1+1"]}, folder=tmp_path)
    rows = sorted(table(tmp_path), key=lambda row: int(row["trial"]))
    assert [row["status"] for row in rows] == ["ok", "failed"] * 2
    assert [row["param_kernel"] for row in rows] == ["rbf", "'=1+1"] * 2
    assert [row["score"] for row in rows[:2]] == [str(-outcome.results[0].score), ""]


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_a_resume_repeats_nothing_and_can_extend(tmp_path, sampler):
    options = {"sampler": sampler, "folder": tmp_path}
    first = search(n_trials=10, **options)
    kept, again = cut_log(tmp_path, 6), []
    second = search(
        None, GRID, lambda p: again.extend(p.latest), resume=True, n_trials=10, **options
    )
    assert sorted(result.number for result in again) == sorted(set(range(10)) - kept)
    assert all(second.results[number] == first.results[number] for number in kept)
    if sampler in ("grid", "random"):
        assert [r.params for r in second.results] == [r.params for r in first.results]
    third = search(resume=True, n_trials=16, **options)
    assert third.results[:10] == second.results
    assert len({str(result.params) for result in third.results}) == len(table(tmp_path)) == 16


def changed_features():
    problem = objective()
    problem.data.X[3, 2] += 1e-9
    return {"problem": problem}


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (changed_features, "the data's features"),
        (lambda: {"problem": objective(seed=1)}, "the data's features, the data's target"),
        (lambda: {"problem": objective(cv=KFold(3))}, "the folds"),
        (lambda: {"problem": objective(scoring="r2")}, "the scoring"),
        (lambda: {"problem": objective(sample_weight=np.ones(90))}, "the weights or .*"),
        (lambda: {"spec": {"C": [1.0, 3.0]}}, "the search space"),
    ],
)
def test_a_change_is_refused_by_name_and_nothing_is_touched(tmp_path, change, named):
    options = {"spec": {"C": [1.0, 2.0]}, "folder": tmp_path}
    search(**options)
    before = contents(tmp_path)
    with pytest.raises(RayscreenError, match=f"changed: {named}$"):
        search(**{**options, **change()}, resume=True)
    assert contents(tmp_path) == before


def test_a_changed_estimator_is_refused_before_a_start(tmp_path):
    X, y = regression()
    before, after = (Objective(SVR(tol=tol), X, y, FOLDS.split(X)) for tol in (1e-3, 1e-2))
    search(before, folder=tmp_path)
    with pytest.raises(RayscreenError, match=r"changed: the estimator$"):
        check_search(after, space(), SearchSettings(folder=tmp_path, resume=True))


SCRIPT = """
import functools
import numpy as np
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.metrics import make_scorer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from rayscreen import SVR

POWER = 2
TABLE = {"weights": np.ones(2000)}
calls = []

@functools.cache
def factor(depth=1):
    return factor(depth - 1) if depth else 1.5

def metric_for(shift):
    def metric(y, predicted, scale=3):
        # a comment
        import my_helpers
        calls.append(1)
        errors = [abs(error) ** POWER for error in y - predicted + shift]
        return -my_helpers.total(errors) * factor() * scale * TABLE["weights"].mean()
    return metric

class Clip(TransformerMixin, BaseEstimator):
    limit = 9
    def fit(self, X, y=None):
        return self
    def transform(self, X):
        return np.minimum(X, self.limit)

scoring = make_scorer(metric_for(0.25))
estimator = make_pipeline(FunctionTransformer(lambda X: X / 7), Clip(), SVR())
space = {"svr__kernel": [lambda A, B: A @ B.T + 4]}
---
def total(errors):
    return sum(errors)

def unused():
    return 11
"""


@pytest.fixture
def run_script(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def load(text):
        script, helpers = text.split("---")
        (tmp_path / "my_helpers.py").write_text(helpers)
        sys.modules.pop("my_helpers", None)
        importlib.invalidate_caches()
        module = ModuleType("my_script")
        exec(script, vars(module))
        options = {"scoring": module.scoring, "folder": tmp_path / "run", "resume": True}
        return SearchCV(module.estimator, module.space, cv=2, **options).fit(*regression())

    yield load
    sys.modules.pop("my_helpers", None)


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ("y - predicted", "predicted - y", "the function metric_for.<locals>.metric"),
        ("scale=3", "scale=4", "the function metric_for.<locals>.metric"),
        ("(0.25)", "(0.5)", "shift in metric_for"),
        ("POWER = 2", "POWER = 1", "POWER in metric_for"),
        ("np.ones(2000)", "1.0 * (np.arange(2000) != 900)", "TABLE in metric_for"),
        ("else 1.5", "else 2.5", "the function factor"),
        ("sum(errors)", "max(errors)", "the function total"),
        ("X / 7", "X / 8", "the function <lambda>"),
        ("B.T + 4", "B.T + 5", "the function <lambda>"),
        ("np.minimum", "np.maximum", "the function Clip.transform"),
        ("limit = 9", "limit = 8", "Clip.limit"),
    ],
)
def test_an_edit_to_the_users_code_is_refused_by_name(run_script, old, new, named):
    run_script(SCRIPT)
    with pytest.raises(RayscreenError, match=f"changed: {named}[^,]*$"):
        run_script(SCRIPT.replace(old, new))


def test_comments_unused_code_and_counters_do_not_prevent_a_resume(run_script):
    first = run_script(SCRIPT)
    text = SCRIPT.replace("# a comment", "'A docstring.'\n").replace("return 11", "return 12")
    assert run_script(text).trials_[0].fit_times == first.trials_[0].fit_times
    again = clone(first).fit(*regression())  # with the calls counted so far
    assert again.trials_[0].fit_times == first.trials_[0].fit_times


def test_a_folder_without_digests_of_functions_resumes_and_gains_them(run_script, tmp_path):
    first, path = run_script(SCRIPT), tmp_path / "run" / "search.json"
    header = json.loads(path.read_text())
    del header["functions"]
    path.write_text(json.dumps(header))
    assert run_script(SCRIPT).trials_[0].fit_times == first.trials_[0].fit_times
    with pytest.raises(RayscreenError, match="POWER"):
        run_script(SCRIPT.replace("POWER = 2", "POWER = 1"))


def test_an_earlier_search_is_never_overwritten(tmp_path):
    search(folder=tmp_path)
    with pytest.raises(RayscreenError, match="holds an earlier search"):
        search(folder=tmp_path)
    (tmp_path / "trials.jsonl").unlink()
    with pytest.raises(RayscreenError, match=r"no trials\.jsonl"):
        search(folder=tmp_path, resume=True)
    assert len(table(tmp_path)) == 16


@pytest.mark.parametrize("line", [b"\0\0\0", b"[]", b'{"params": "{}"}', b"\xff"])
def test_a_damaged_line_is_named(tmp_path, line):
    search(None, {"C": [1.0]}, folder=tmp_path)
    with (tmp_path / "trials.jsonl").open("ab") as file:
        file.write(line + b"\n")
    with pytest.raises(RayscreenError, match=r"line 2 of .* is damaged"):
        search(None, {"C": [1.0]}, folder=tmp_path, resume=True)


def test_two_searches_cannot_share_a_folder(tmp_path):
    with lock_folder(tmp_path), ThreadPoolExecutor(1) as other:
        with pytest.raises(RayscreenError, match="another search is writing"):
            other.submit(search, folder=tmp_path).result()
        assert len(search(folder=tmp_path).results) == 16


def fill_the_disk_then_die(folder, messages):
    """In a process of its own: a limit on file size stands for a full disk."""
    options = {"sampler": "pso", "folder": folder, "resume": True, "workers": 1}
    _, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (3000, hard))
    with pytest.raises(RayscreenError) as full:
        search(**options)
    messages.put(str(full.value))
    resource.setrlimit(resource.RLIMIT_FSIZE, (hard, hard))
    search(None, GRID, lambda p: p.done == 10 and signal.raise_signal(signal.SIGKILL), **options)


def test_a_full_disk_and_a_kill_lose_no_written_trial(tmp_path):
    search()  # so that the other process finds the solver compiled
    context = multiprocessing.get_context("spawn")
    messages = context.SimpleQueue()
    process = context.Process(target=fill_the_disk_then_die, args=(tmp_path, messages))
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL
    assert "cannot write" in messages.get()
    done = []
    outcome = search(None, GRID, done.append, sampler="pso", folder=tmp_path, resume=True)
    assert done[0].done == 10
    assert len({str(result.params) for result in outcome.results}) == len(table(tmp_path)) == 16


def test_searchcv_resumes_with_objects_in_the_space(tmp_path):
    X, y = regression()

    def fit(frame):
        space = {"standardscaler": [StandardScaler(), MinMaxScaler()], "svr__C": loguniform(1, 9)}
        estimator = make_pipeline(StandardScaler(), SVR())
        return SearchCV(estimator, space, "random", 6, folder=tmp_path, resume=True).fit(frame, y)

    first = fit(pd.DataFrame(X))
    cut_log(tmp_path, 3)
    second = fit(pd.DataFrame(dict(enumerate(X.T))))
    assert str(second.cv_results_["params"]) == str(first.cv_results_["params"])
    np.testing.assert_allclose(second.predict(X), first.predict(X))


@pytest.mark.parametrize("closed", [True, False])
def test_a_table_that_a_spreadsheet_locks_catches_up(tmp_path, monkeypatch, capsys, closed):
    locked, plain_open = [], type(tmp_path).open

    def shared_open(path, mode="r", *arguments, **options):
        if locked and path.name == "trials.csv" and mode == "ab":
            raise PermissionError(13, "Permission denied")  # as Windows has it
        return plain_open(path, mode, *arguments, **options)

    def watch(progress):
        locked[:] = [True] * (not closed or progress.done < progress.total)

    monkeypatch.setattr(type(tmp_path), "open", shared_open)
    outcome = search(on_progress=watch, folder=tmp_path)
    assert ("Close it and resume" in capsys.readouterr().out) != closed
    if not closed:
        assert not table(tmp_path)
        search(folder=tmp_path, resume=True)
    assert sorted(int(row["trial"]) for row in table(tmp_path)) == [*range(len(outcome.results))]
