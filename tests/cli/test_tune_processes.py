"""The script as a real process: on Ray, under signals, and beside a second command."""

import os
import resource
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import psutil

from rayscreen.cli.main import main
from tests.cli.commands import QUICK, Run, refusal, start, wait_for_trials, wave, write

ENDLESS = ["--trials", "1000000", "--out", "run"]
RESUME = ["--resume", "--out", "run", "--engine", "local"]
RUN = Run(Path("run"))


@contextmanager
def running(*arguments, **options):
    with start(*arguments, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def finished_lines():
    text = Path("run/trials.jsonl").read_text()
    return text[: text.rfind("\n") + 1]


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "rayscreen", "tune", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "--trials" in done.stdout
    assert "argparse" in imported
    assert not imported & {"numpy", "pandas", "rich", "sklearn", "ray"}


def test_ctrl_c_on_ray_writes_the_best_model_quietly_and_leaves_no_process():
    with running(write(wave()), "--sampler", "pso", *ENDLESS) as process:
        wait_for_trials(process, "run", 20)
        children = psutil.Process(process.pid).children(recursive=True)
        os.killpg(process.pid, signal.SIGINT)
        out, err = process.communicate(timeout=120)
    assert (process.returncode, err) == (130, "")
    assert "Ray dashboard: http://127.0.0.1" in out
    assert "--resume" in out
    assert RUN.summary["stopped_by"] == "interrupt"
    assert np.isclose(RUN.summary["cv_score"], RUN.trials.score.min())
    assert RUN.trials.source_trial.notna().any()
    assert np.corrcoef(RUN.model.predict(wave()), wave().y)[0, 1] > 0.9
    assert children
    _, alive = psutil.wait_procs(children, timeout=5)
    assert [child for child in alive if child.status() != psutil.STATUS_ZOMBIE] == []


def test_a_killed_run_keeps_others_out_until_it_dies_and_then_resumes(capsys):
    with running(write(wave()), *QUICK, *ENDLESS) as process:
        wait_for_trials(process, "run", 5)
        assert "another search is writing" in refusal(capsys, *RESUME)
        assert "earlier run" in refusal(capsys, "data.csv", "--out", "run")
        assert main(["report", "run"]) == 0
    kept = finished_lines()
    with Path("run/trials.jsonl").open("a") as log:
        log.write('{"number": 99')
    total = kept.count("\n") + 3
    assert main(["tune", *RESUME, "--trials", str(total)]) == 0
    assert finished_lines().startswith(kept)
    assert RUN.summary["trials"] == {"ok": total}
    assert RUN.trials.param_C.is_unique


def test_sigterm_writes_the_best_model():
    with running(write(wave()), *QUICK, *ENDLESS) as process:
        wait_for_trials(process, "run", 5)
        process.terminate()
        process.communicate(timeout=120)
    assert process.returncode == 130
    assert RUN.model.target == "y"


def test_a_disk_that_refuses_the_model_loses_no_trial(monkeypatch):
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")  # The limit would cut .pyc files short.

    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))

    data = write(wave(600))
    # This run fills the cache of compiled code, which the limit would keep the next from writing.
    assert main(["tune", data, *QUICK, "--out", "unlimited"]) == 0
    with running(data, *QUICK, "--out", "run", preexec_fn=limit_file_size) as process:
        _, err = process.communicate(timeout=120)
    (line,) = err.splitlines()
    assert process.returncode == 1
    assert "--resume" in line
    assert not [*Path("run").glob("*.part")]
    kept = finished_lines()
    assert main(["tune", *RESUME]) == 0
    assert finished_lines() == kept
    assert RUN.summary["best_params"] == Run(Path("unlimited")).summary["best_params"]
