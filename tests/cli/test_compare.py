from pathlib import Path

from rayscreen.cli.main import main
from tests.cli.commands import space, tune, wave


def compared(capsys, *folders, status=0):
    capsys.readouterr()
    assert main(["compare", *folders]) == status
    out, err = capsys.readouterr()
    ranked = [line.split()[1] for line in out.splitlines() if line[0].isdigit()]
    return ranked, out + err


def test_runs_are_ranked_and_their_differences_named(capsys):
    good, poor = "C: 10\ngamma: 1\n", "C: 0.01\ngamma: 1\n"
    tune(wave(), *space(good), out="good")
    tune(wave(), *space(poor), "--metric", "r2", out="poor")
    tune(wave(), *space(good), "--cv", "3", out="folds")
    tune(wave(), *space(good), "--seed", "1", out="seed")
    tune(wave(), *space(poor), "--test-size", "0", out="untested")

    for order in (["poor", "good"], ["good", "poor"]):  # by R², and by RMSE
        ranked, text = compared(capsys, *order)
        assert ranked == ["good", "poor"]
        assert "differ" not in text
    text = compared(capsys, "good", "poor", "folds")[1]
    assert "tuning scores do not compare: good, poor against folds" in text
    assert "test rows differ" not in text
    assert "test rows differ" in compared(capsys, "good", "seed")[1]
    ranked, text = compared(capsys, "untested", "good")
    assert ranked == ["good", "untested"]
    assert "by the tuning score" in text
    assert "metrics differ" in compared(capsys, "untested", "poor", status=1)[1]
    assert "not a run folder" in compared(capsys, "good", "absent", status=1)[1]
    Path("seed/summary.json").unlink()
    ranked, text = compared(capsys, "seed", "good")
    assert ranked == ["good"]
    assert "seed is left out" in text
