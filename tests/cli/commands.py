"""Synthetic tables, and ways to run `rayscreen tune` on them."""

import json
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from rayscreen.cli.main import main

SCRIPT = Path(__file__).parents[2] / "scripts" / "tune.py"
FEW = ["--engine", "local", "--workers", "1", "--sampler", "random", "--trials", "6"]
QUICK = [*FEW, "--space", "plain"]
SMALL_SPACE = "C: [1, 10]\ngamma: [0.3, 1]\nepsilon: 0.05\n"


def wave(rows=150, seed=0, noise=0.5):
    """y depends strongly on a, weakly on b and not at all on c."""
    random = np.random.default_rng(seed)
    frame = pd.DataFrame(random.uniform(-2, 2, (rows, 3)), columns=["a", "b", "c"])
    errors = random.normal(0, noise, rows)
    return frame.assign(y=50 + 10 * np.sin(1.5 * frame.a) + 2 * frame.b**2 + errors)


def write(frame, path="data.csv"):
    frame.to_csv(path, index=False)
    return str(path)


def space(text=SMALL_SPACE):
    """The arguments for a whole grid."""
    Path("space.yaml").write_text(text)
    return ["--space", "space.yaml", "--sampler", "grid", "--trials", "100"]


@dataclass(frozen=True)
class Run:
    folder: Path

    @property
    def summary(self):
        return json.loads((self.folder / "summary.json").read_text())

    @property
    def info(self):
        return json.loads((self.folder / "run.json").read_text())

    @property
    def trials(self):
        return pd.read_csv(self.folder / "trials.csv").sort_values("trial", ignore_index=True)

    @property
    def model(self):
        from rayscreen import load

        return load(self.folder / "model.rayscreen")

    def predictions(self, part):
        """Indexed by position in the frame: the file's first row holds the names."""
        table = pd.read_csv(self.folder / "predictions.csv")
        return table[table.part == part].set_index(table.row[table.part == part] - 2)


def tune(frame, *arguments, out="run"):
    assert main(["tune", write(frame), *QUICK, "--out", out, *arguments]) == 0
    return Run(Path(out))


def refusal(capsys, *arguments):
    """The one line that the command prints before it fails."""
    capsys.readouterr()
    try:
        status = main(["tune", *arguments])
    except SystemExit as exit:
        status = exit.code
    out, err = capsys.readouterr()
    assert status in (1, 2)
    assert out == ""
    (line,) = err.splitlines()
    return line


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def start(*arguments, **options):
    """The script as a process in a group of its own, as a shell would start it."""
    return subprocess.Popen(
        [sys.executable, SCRIPT, *arguments],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        **options,
    )


def wait_for_trials(process, folder, count):
    table = Path(folder) / "trials.csv"
    while not table.exists() or table.read_text().count("\n") <= count:
        assert process.poll() is None, process.communicate()
        time.sleep(0.02)
