from pathlib import Path

from rayscreen.cli.arguments import build_parser

DOCS = Path(__file__).parents[2] / "docs"


def test_every_option_of_tune_is_documented():
    pages = "".join((DOCS / name).read_text(encoding="utf-8") for name in ("command.md", "data.md"))
    names = vars(build_parser().parse_args(["tune"])).keys() - {"command", "data"}
    assert {name for name in names if f"`--{name.replace('_', '-')}" not in pages} == set()
