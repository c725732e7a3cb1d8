"""Refusals, the run folder, and resuming."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from rayscreen.cli.main import main
from rayscreen.runs.folder import read_summary, settle_options
from rayscreen.system import clock
from tests.cli.commands import QUICK, Run, contents, refusal, space, tune, wave, write

FORMAT_1 = Path(__file__).with_name("format1")
RESUME = ["--resume", "--out", "run", "--engine", "local"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("absent.csv", "absent.csv"),
        ("data.csv --target height", "no column 'height'"),
        ("data.csv --target flat", "constant"),
        ("data.csv --target=", "--target: it is empty"),
        ("data.csv --drop height", "no column 'height'"),
        ("short.csv", "too few rows"),
        ("data.csv --cv 200", "too few rows"),
        ("data.csv --group site", "too few groups"),
        ("data.csv --model forest", "twsvr"),
        ("data.csv --model svr,svc", "regressors and classifiers"),
        ("data.csv --model svc", "too many for classes"),
        ("data.csv --sampler annealing", "pso"),
        ("data.csv --space huge", "thorough"),
        ("data.csv --metric accuracy", "choose from rmse"),
        ("data.csv --target site --model svc --metric roc_auc", "two classes"),
        ("data.csv --trials 0", "--trials"),
        ("data.csv --cv 1", "--cv"),
        ("data.csv --test-size 20", "--test-size"),
        ("data.csv --time-budget nan", "--time-budget"),
        ("data.csv --gap 3", "--gap needs --time"),
        ("data.csv --time a --cv loo", "--time"),
        ("data.csv --nested 3 --test-size 0.1", "--nested"),
        ("data.csv --engine local --address auto", "--address"),
        ("data.csv --out short.csv", "is a file"),
        ("data.csv --out short.csv/run", "short.csv"),
        ("data.csv --out runtime_resources/working_dir_files/x", "Ray deletes"),
        ("data.csv --resume", "no run runs/data"),
        ("data.csv --resume --out new/run", "no run to resume"),
        ("data.csv --space space.yaml", "precomputed"),
        ("data.csv --target vast", "change its units"),
        ("data.csv --cv 1000 --nested 1000", "over the limit"),
        ("data.csv --features site --target site2", "--split-duplicates"),
        ("data.csv --colour", "--colour"),
    ],
)
def test_a_refusal_is_one_line_and_leaves_nothing(capsys, arguments, cause):
    # The engine is Ray, which would announce itself if it were started first.
    odd = {
        "flat": 1,
        "site": ["p", "q", "r"] * 50,
        "site2": [1, 2, 4] * 50,
        "vast": wave().c * 1e120,
    }
    write(wave()[["a", "b"]].assign(**odd, y=wave().y))
    space("kernel: precomputed")
    write(wave(5), "short.csv")
    assert cause in refusal(capsys, *arguments.split())
    assert sorted(path.name for path in Path().iterdir()) == ["data.csv", "short.csv", "space.yaml"]


@pytest.mark.parametrize("out", [[], ["--out", "deep/run"], ["--target", "c,y"]])
def test_a_run_that_ends_before_its_first_trial_leaves_nothing(capsys, out):
    assert main(["tune", write(wave()), *QUICK, "--time-budget", "1e-9", *out]) == 1
    assert "time budget" in capsys.readouterr().err
    assert [path.name for path in Path().iterdir()] == ["data.csv"]


def test_when_all_trials_fail_the_cause_is_given_and_kept(capsys):
    assert main(["tune", write(wave()), *QUICK, "--trial-time-limit", "1e-9", "--out", "run"]) == 1
    assert "all 6 trials failed" in capsys.readouterr().err
    assert set(Run(Path("run")).trials.status) == {"timed_out"}
    assert not Path("run/model.rayscreen").exists()


def test_without_a_file_it_tunes_on_the_diabetes_data():
    assert main(["tune", *QUICK]) == 0
    summary = Run(Path("runs/diabetes")).summary
    assert summary["rows_used"] == 442
    assert 40 < summary["test_score"] < summary["baselines"]["mean"]


def test_an_earlier_run_is_never_overwritten(capsys):
    command = ["tune", write(wave()), *QUICK]
    assert main(command) == 0
    first = contents("runs/data")
    assert main([*command, "--seed", "1"]) == 0
    assert "earlier run" in refusal(capsys, *command[1:], "--out", "runs/data")
    assert main([*command, "--resume", "--trials", "7"]) == 0
    assert contents("runs/data") == first
    assert len(Run(Path("runs/data-2")).trials) == 7


def test_a_folder_with_other_files_is_used_and_they_are_left_alone():
    Path("run").mkdir()
    Path("run/job.log").write_text("queued")
    assert tune(wave()).summary["trials"] == {"ok": 6}
    assert Path("run/job.log").read_text() == "queued"


@pytest.mark.parametrize("sampler", ["random", "pso", "ga", "optuna"])
def test_resume_extends_a_search_with_its_saved_options(sampler, monkeypatch):
    run = tune(wave(), "--sampler", sampler, "--seed", "7", "--cv", "3", "--drop", "c")
    before, folder = run.trials, run.folder.absolute()
    monkeypatch.chdir(folder)
    assert main(["tune", "--resume", "--out", ".", "--engine", "local", "--trials", "10"]) == 0
    after = Run(folder).trials
    assert after[:6][["score", "seconds"]].equals(before[["score", "seconds"]])
    assert len(after[["param_C", "param_gamma"]].drop_duplicates()) == 10
    assert Run(folder).summary["cv_score"] == pytest.approx(after.score.min())


def test_resume_covers_every_target_and_outer_fold():
    tune(wave(60), "--target", "c,y", "--nested", "2", "--trials", "2")
    assert main(["tune", *RESUME, "--trials", "3"]) == 0
    assert [len(Run(table.parent).trials) for table in Path("run").rglob("trials.csv")] == [3] * 6


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--seed 1", "--seed was 0 and is now 1"),
        ("--cv 3", "--cv was 5"),
        ("--test-size 0.5", "folds"),
        ("--metric mae", "scoring"),
        ("--space quick", "space"),
        ("--model twsvr", "space"),
        ("--target a", "target changed from 'y' to 'a'"),
        ("--target y,a", "target changed"),
        ("--drop b", "features changed ('b')"),
        ("edited.csv", "data changed"),
    ],
)
def test_resume_refuses_a_change_by_name(capsys, arguments, cause):
    frame = wave(60)
    run = tune(frame, "--trials", "2")
    frame.loc[run.predictions("test").index[0], "a"] += 1
    write(frame, "edited.csv")
    before = contents("run")
    assert cause in refusal(capsys, "--resume", "--out", "run", *arguments.split())
    assert contents("run") == before


def test_a_time_budget_ends_the_search_with_a_model(capsys, monkeypatch):
    log = Path("run/trials.jsonl")  # ten trials take a second, on any machine
    monkeypatch.setattr(clock, "now", lambda: log.exists() and log.read_text().count("\n") / 10)
    run = tune(wave(), "--sampler", "pso", "--trials", "1000000", "--time-budget", "2s")
    assert run.summary["stopped_by"] == "time_budget"
    assert run.summary["test_score"] > 0
    assert "--resume --out run --engine local --workers 1" in capsys.readouterr().out


def test_racing_prunes_and_finds_the_same_winner():
    grid = space("C: [10, 0.001, 0.01]\ngamma: [1, 100, 1000]")
    exact, raced = (
        tune(wave(300), *grid, out="exact"),
        tune(wave(300), *grid, "--race", out="raced"),
    )
    assert raced.summary["best_params"] == exact.summary["best_params"]
    assert raced.summary["trials"]["pruned"] > 0
    assert exact.summary["trials"] == {"ok": 9}


def test_names_are_printed_as_plain_text(capsys):
    names = {"a": "[/bold]", "b": "[red]b:smile:", "y": "\x1b[2Jy"}
    tune(wave().rename(columns=names), out="[run]")
    out = capsys.readouterr().out
    assert "Most important columns: [/bold], [red]b:smile:" in out
    assert "\x1b" not in out


def test_a_terminal_shows_the_leaders(capsys, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    run = tune(wave())
    out = capsys.readouterr().out
    assert "6/6 trials" in out
    assert all(f"{score:.5g}" in out for score in run.trials.score.nsmallest(3))


def test_a_run_folder_of_format_1_can_be_reported_and_used():
    shutil.copytree(FORMAT_1, "run")
    run = Run(Path("run"))
    assert main(["report", "run"]) == 0
    assert "wave.csv" in Path("run/report.html").read_text()
    assert read_summary(run.folder).cv_score == pytest.approx(run.trials.score.min())
    assert settle_options({"resume": True, "out": "run"}).seed == 3
    assert np.corrcoef(run.model.predict(wave()), wave().y)[0, 1] > 0.9


def test_a_run_folder_of_format_1_can_be_resumed():
    shutil.copytree(FORMAT_1, "run")
    before = Run(Path("run")).trials
    assert main(["tune", "run/wave.csv", *RESUME, "--trials", "8"]) == 0
    after = Run(Path("run")).trials
    assert after[:6][["score", "seconds"]].equals(before[["score", "seconds"]])
    assert after.param_C.nunique() == 8


@pytest.mark.parametrize(
    ("content", "cause"),
    [(json.dumps({"format": 3}), "format 3"), ('{"format": 1', "damaged"), ("[3]", "damaged")],
)
def test_a_newer_or_damaged_run_folder_is_refused(capsys, content, cause):
    shutil.copytree(FORMAT_1, "run")
    Path("run/run.json").write_text(content)
    assert cause in refusal(capsys, *RESUME)
    assert main(["report", "run"]) == 1
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize("option", [{"seed": "x"}, {"cv": "x"}, {"target": 3}, {"colour": 1}])
def test_damaged_options_are_refused(capsys, option):
    shutil.copytree(FORMAT_1, "run")
    info = Run(Path("run")).info
    Path("run/run.json").write_text(json.dumps({**info, "options": info["options"] | option}))
    assert "run.json is damaged" in refusal(capsys, *RESUME)
