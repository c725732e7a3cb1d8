import re
import shlex
from pathlib import Path

import pandas as pd

from rayscreen.cli.main import build_parser, main

DOCS = Path(__file__).parents[2] / "docs"


def blocks(language):
    page = (DOCS / "tutorial.md").read_text(encoding="utf-8")
    return "".join(re.findall(rf"```{language}\n(.*?)```", page, re.DOTALL))


def test_the_tutorial_works_as_written():
    names = {}
    exec(blocks("python"), names)
    for line in blocks("sh").splitlines():
        arguments = shlex.split(line)[1:]
        briefly = ["--engine", "local", "--trials", "4"] if arguments[0] == "tune" else []
        assert main([*arguments, *briefly]) == 0, line
    exec(blocks("py"), names)
    assert list(pd.read_csv("predictions.csv")) == ["prediction", "lower", "upper", "far"]
    assert Path("concrete.onnx").exists()


def test_every_option_of_tune_is_documented():
    pages = "".join((DOCS / name).read_text(encoding="utf-8") for name in ("command.md", "data.md"))
    names = vars(build_parser().parse_args(["tune"])).keys() - {"run", "data"}
    assert {name for name in names if f"`--{name.replace('_', '-')}" not in pages} == set()
