"""The README and the manual: their examples run and their links lead somewhere."""

import re
import shlex
from collections import Counter
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pandas as pd
import pytest
from markdown_it import MarkdownIt

from rayscreen.cli.main import main

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
TUTORIAL = ROOT / "docs" / "tutorial.md"
BRIEFLY = ["--engine", "local", "--trials", "4"]


def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def blocks(page, *languages):
    return [token for token in tokens(page) if token.type == "fence" and token.info in languages]


def run_python(page, block, names):
    # The padding makes a traceback show the page's own lines.
    exec(compile("\n" * (block.map[0] + 1) + block.content, page, "exec"), names)


def run_commands(block):
    for line in block.content.replace("\\\n", "").splitlines():
        words = shlex.split(line, comments=True)
        if words[:1] == ["rayscreen"]:
            assert main(words[1:] + (BRIEFLY if words[1] == "tune" else [])) == 0, line


def links(page):
    for token in tokens(page):
        for child in token.children or ():
            if address := child.attrGet("href") or child.attrGet("src"):
                yield urlsplit(address)


def anchors(page):
    """As GitHub makes them from headings."""
    parsed, seen = tokens(page), Counter()
    for at, token in enumerate(parsed):
        if token.type == "heading_open":
            title = "".join(child.content for child in parsed[at + 1].children)
            slug = re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-")
            yield f"{slug}-{seen[slug]}" if seen[slug] else slug
            seen[slug] += 1


def resolves(page, link):
    target = page.parent / unquote(link.path) if link.path else page
    return target.exists() and (not link.fragment or unquote(link.fragment) in anchors(target))


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if page != TUTORIAL and blocks(page, "python")],
    ids=lambda page: page.name,
)
def test_the_examples_run(page):
    names = {"__name__": "example"}
    for block in blocks(page, "python"):
        run_python(page, block, names)


def test_the_tutorial_works_in_the_order_written():
    names = {"__name__": "example"}
    for block in blocks(TUTORIAL, "python", "py", "sh"):
        if block.info == "sh":
            run_commands(block)
        else:
            run_python(TUTORIAL, block, names)
    assert list(pd.read_csv("predictions.csv")) == ["prediction", "lower", "upper", "far"]
    assert Path("concrete.onnx").exists()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    relative = [link for link in links(page) if not link.scheme]
    assert [link.geturl() for link in relative if not resolves(page, link)] == []
