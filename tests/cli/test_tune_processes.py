"""The script as a real process: on Ray, under signals, and beside a second command."""

import os
import resource
import signal
import subprocess
import sys
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path

import numpy as np
import psutil
import pytest

from rayscreen import SVR, SearchCV
from rayscreen.cli.main import main
from rayscreen.runs import conclusion
from rayscreen.search.coordinator import Coordinator
from tests.cli.commands import (
    QUICK,
    SCRIPT,
    Run,
    refusal,
    start,
    tune,
    wait_for_trials,
    wave,
    write,
)
from tests.search.ray_tune.tools import wait_for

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


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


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
    wait_for(lambda: not any(map(is_alive, children)))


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


def test_a_closed_terminal_writes_the_best_model():
    terminal, line = os.openpty()
    command = [sys.executable, SCRIPT, write(wave()), *QUICK, *ENDLESS]
    with subprocess.Popen(command, preexec_fn=lambda: os.login_tty(line)) as process:
        try:
            os.close(line)
            while not (Path("run/trials.jsonl").exists() and finished_lines()):
                os.read(terminal, 2**16)
            os.close(terminal)
            assert process.wait(120) == 130
        finally:
            process.kill()
    assert RUN.summary["stopped_by"] == "interrupt"
    assert RUN.model.target == "y"


def signal_before(monkeypatch, owner, name, *signals):
    original, unsent = getattr(owner, name), iter(signals)

    def signalled(*arguments, **options):
        for number in unsent:
            signal.raise_signal(number)
        return original(*arguments, **options)

    monkeypatch.setattr(owner, name, signalled)


@pytest.mark.parametrize("first", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
@pytest.mark.parametrize("step", ["_sum_up", "fit", "assess", "build_predictor"])
def test_no_signal_costs_the_model_and_nor_do_repeats(monkeypatch, step, first):
    if step == "_sum_up":
        signal_before(monkeypatch, Coordinator, step, first)
    else:
        signal_before(monkeypatch, conclusion, step, first)
    signal_before(monkeypatch, conclusion, "_predictions_table", signal.SIGHUP, signal.SIGTERM)
    more = ENDLESS if step == "_sum_up" else ["--out", "run"]
    assert main(["tune", write(wave(60)), *QUICK, *more]) == 130
    assert RUN.model.target == RUN.summary["target"] == "y"
    assert Path("run/report.html").exists()


def test_a_second_ctrl_c_gives_up_on_the_model(monkeypatch):
    signal_before(monkeypatch, conclusion, "fit", signal.SIGINT, signal.SIGINT)
    assert main(["tune", write(wave(60)), *QUICK, "--out", "run"]) == 130
    assert len(RUN.trials) == 6
    assert not Path("run/model.rayscreen").exists()


def test_under_nohup_the_search_goes_on(monkeypatch):
    signal_before(monkeypatch, Coordinator, "record", signal.SIGHUP)
    previous = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        assert tune(wave(60)).summary["trials"] == {"ok": 6}
    finally:
        signal.signal(signal.SIGHUP, previous)


def test_every_command_gives_its_result_when_nobody_reads_its_messages():
    for command in (
        ["tune", write(wave(60)), *QUICK, "--out", "run"],
        ["predict", "run", "data.csv", "--out", "predicted.csv"],
        ["export", "run", "--onnx", "model.onnx"],
        ["report", "run"],
    ):
        reader, writer = os.pipe()
        os.close(reader)
        with os.fdopen(writer, "w", 1) as pipe, redirect_stdout(pipe), redirect_stderr(pipe):
            assert main(command) == 0
    assert RUN.summary["stopped_by"] == "finished"
    assert Path("predicted.csv").read_text().count("\n") == 61
    assert Path("model.onnx").exists()


def test_predictions_are_appended_to_a_file_that_standard_output_appends_to():
    tune(wave(60))
    Path("all.txt").write_text("earlier\n")
    command = '"$0" -m rayscreen predict run data.csv --out /dev/stdout >> all.txt 2>&-'
    subprocess.run(["sh", "-c", command, sys.executable], check=True)
    lines = Path("all.txt").read_text().splitlines()
    assert lines[:2] == ["earlier", "prediction"]
    assert np.allclose(np.array(lines[2:], float), RUN.model.predict(wave(60)))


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


def test_a_verbose_search_outlives_the_reader_of_its_lines():
    frame, (reader, writer) = wave(60), os.pipe()
    os.close(reader)
    with suppress(BrokenPipeError), os.fdopen(writer, "w", 1) as pipe, redirect_stdout(pipe):
        search = SearchCV(SVR(), {"C": [1, 10]}, verbose=2)
        search.fit(frame[["a", "b"]], frame.y)
    assert search.best_params_ == {"C": 10}
