"""The report, built from made-up run folders and opened in a real browser."""

import csv
import dataclasses
import math
import os
import random
import shutil
import threading
import time
from importlib.util import find_spec
from pathlib import Path

import pytest

from rayscreen.errors import RayscreenError
from rayscreen.runs import folder as files
from rayscreen.runs.report import live
from rayscreen.runs.report.page import write_report
from rayscreen.search.records import Progress

SCRIPT = "<script>window.ran=1</script>"
LINK = '<a href="https://example.org">&amp;</a>'
IMAGE = '"><img src=x onerror="window.ran=1">'
A4_PIXELS = 688  # between the margins
INFO = files.RunInfo(
    data="concrete.csv",
    target="strength",
    features=["cement", "water"],
    rows_used=500,
    rows_dropped=3,
    classification=False,
    metric="RMSE",
    lower_is_better=True,
    validation="5 shuffled folds; 100 rows held out.",
    sampler="pso",
    trials_planned=60,
    notes=["Left out id."],
    warnings=[],
    started="2027-01-02 10:00",
    version="1.0",
    data_digest="",
    options={},
)


def make_trials(count=40):
    rng = random.Random(0)
    trials = []
    for index in range(count):
        C, gamma = 10 ** rng.uniform(-1, 3), 10 ** rng.uniform(-3, 0)
        linear = index % 4 == 3
        trials.append(
            {
                "trial": index,
                "param_C": C,
                "param_gamma": "" if linear else gamma,
                "param_kernel": "linear" if linear else "rbf",
                "param_model": "twsvr" if linear else "svr",
                "score": 5 + (math.log10(C) - 2) ** 2 + (9 if linear else math.log10(gamma) ** 2),
                "seconds": 0.1,
                "status": "ok",
                "source_trial": index - 1 if index else "",
                "screened_proved": 0.25,
                "screened_set_aside": 0.5,
                "finished_at": 0.1 * (index + 1),
                "worker": "local",
                "error": "",
            }
        )
    return trials


def write_csv(path, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)


def start_run(folder, trials, **changes):
    files.write_record(folder / files.RUN, dataclasses.replace(INFO, **changes))
    if trials:
        write_csv(folder / files.TRIALS, trials)


def finish_run(
    folder, trials, pairs=((1, 2), (5, 4), (9, 9)), part="test", pick=min, columns=None, **changes
):
    best = pick((trial for trial in trials if trial["status"] == "ok"), key=lambda t: t["score"])
    summary = files.Summary(
        best_params={"C": best["param_C"], "kernel": best["param_kernel"]},
        cv_score=best["score"],
        test_score=6.125,
        target=INFO.target,
        features=INFO.features,
        rows_used=500,
        rows_dropped=3,
        model="svr",
        metric="RMSE",
        best_trial=best["trial"],
        trials={"ok": len(trials)},
        stopped_by="finished",
        seconds=4.0,
        rows_tested=len(pairs),
        test_scores={"RMSE": 6.125, "R²": None},
        baselines={"mean": 16.5, "ridge": 10.25},
        importance=[{"column": c, "mean": m, "std": 0.1} for c, m in [("water", 2), ("cement", 8)]],
    )
    files.write_record(folder / files.SUMMARY, dataclasses.replace(summary, **changes))
    rows = [
        {"row": at + 2, "part": part, "actual": actual, "predicted": predicted}
        | {name: values[at] for name, values in (columns or {}).items()}
        for at, (actual, predicted) in enumerate(pairs)
    ]
    write_csv(folder / files.PREDICTIONS, [rows[0] | {"part": "tuning"}, *rows])


@pytest.fixture(scope="module")
def browser():
    if not ((chromium := shutil.which("chromium")) and find_spec("playwright")):
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up("the browser tests need playwright, and chromium on PATH")
    from playwright import sync_api as playwright

    offline = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
    flags = [*offline, "--disable-gpu", "--disable-quic", "--no-first-run"]
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=chromium, args=flags)
        yield browser
        browser.close()


@pytest.fixture
def show(browser, tmp_path):
    """Build and open the report; it must load nothing else and raise no error."""
    pages = []

    def show(**device):
        pages.append(page := browser.new_page(offline=True, **device))
        address = write_report(tmp_path).as_uri()
        page.goto(address)
        assert [request.url for request in page.requests()] == [address]
        return page

    yield show
    for page in pages:
        assert page.page_errors() == [] and page.console_messages() == []
        page.close()


def column(page, index):
    return page.locator(f"#leaderboard td:nth-child({index})").all_text_contents()


def traces(page, within):
    """Of each chart, as Plotly holds them."""
    return page.locator(f"{within} .chart").evaluate_all("all => all.map(chart => chart.data)")


def centre(dot):
    dot.scroll_into_view_if_needed()
    box = dot.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def hover_lines(page):
    page.wait_for_selector(".hovertext")
    return page.locator(".hovertext .line").all_text_contents()


def test_a_finished_run_shows_every_part_and_sorts(tmp_path, show):
    trials = make_trials()
    start_run(tmp_path, trials, features=["cement", "water", "plant", "ash", "slag"])
    members = [
        {"trial": 1, "weight": 0.75, "params": {"kernel": "rbf", "scales": "learnt", "C": 2}},
        {"trial": 2, "weight": 0.25, "params": {"kernel": "rbf", "target": "log"}},
    ]
    finish_run(
        tmp_path,
        trials,
        columns={"lower": [0, 3.5, 8], "upper": [4, 4.5, 10], "time": [10, 9, 100]},
        advice=["Widen C."],
        members=members,
        baselines={"mean": 16.5, "gradient boosting": 7.0},
        constant_columns=["plant"],
        responses=[{"column": "water", "values": [1, 2], "curves": {"mean": [8, 3]}}],
        worst=[{"row": 77, "part": "test", "actual": 1, "predicted": 2, "cells": {"water": None}}],
    )
    page = show()
    assert page.inner_text("#verdict") == (
        "The saved model is a blend of 2 support vector regression models. On rows that its search "
        "never saw, its RMSE is 6.125, 12.5% lower than gradient boosting's."
    )
    assert float(page.inner_text("#tuning-score")) == round(min(t["score"] for t in trials), 3)
    assert "16.5" in page.inner_text("#baselines") and page.locator("#state").count() == 0
    assert "75%\tsvr, rbf kernel, learnt scales" in page.inner_text("#members")
    assert page.inner_text(".advice") == "Widen C."
    assert page.locator("figure:has(.point) h3").all_text_contents() == [
        "Predicted against actual",
        "Residuals",
        "Actual and predicted over time",
        "water",
        "Best score over time",
        "svr, rbf kernel, standardised columns",
        "twsvr, linear kernel, standardised columns",
    ]
    fit, residuals, (band, predicted, actual) = traces(page, "#predictions")
    assert (fit[0]["x"], fit[0]["y"], residuals[0]["y"]) == ([1, 5, 9], [2, 4, 9], [-1, 1, 0])
    assert (actual["x"], actual["y"], predicted["y"]) == ([9, 10, 100], [5, 1, 9], [4, 2, 9])
    assert band["y"] == [4.5, 4, 10, 8, 0, 3.5] and "67% of 3" in page.inner_text("#coverage")
    assert page.locator("#worst td").all_text_contents() == ["77", "test", "1", "2", "–"]
    assert page.locator("#importance th").all_text_contents() == ["cement", "water"]
    assert "plant" in page.inner_text("#constant") and "2 columns" in page.inner_text("#skipped")
    assert "25% proved, 50% set aside" in page.inner_text("#screening")

    page.mouse.move(*centre(page.locator("#predictions .point").nth(1)))
    assert hover_lines(page)[:4] == ["Row 3", "time 9", "actual 5", "predicted 4"]

    def order(key, reverse=False):
        return [str(trial["trial"]) for trial in sorted(trials, key=key, reverse=reverse)]

    assert column(page, 2) == order(lambda trial: trial["score"])
    for reverse in (False, True):
        page.click("button:text-is('C')")
        assert column(page, 2) == order(lambda trial: trial["param_C"], reverse)


def test_every_trial_is_shown_and_samples_are_kept_apart(tmp_path, show):
    trials = [trial | {"param_sample": ""} for trial in make_trials(40)]
    for at, score in [(0, 5.5), (1, 4), (2, 4.5), (4, 3)]:
        trials[at] |= {"param_sample": 2500, "score": score}
    trials[5] |= {"status": "pruned", "score": ""}
    trials[7] |= {"status": "timed_out", "score": ""}
    trials[9]["score"] = trials[11]["score"] = 6.0  # of two kinds
    start_run(tmp_path, trials)
    page = show(color_scheme="dark")
    assert column(page, 2)[-6:] == ["4", "1", "2", "0", "5", "7"]
    assert column(page, 4)[-3:] == ["scored", "pruned", "timed out"]
    (on_sample, record, on_all, *_), *maps = traces(page, "#search")
    assert (len(on_sample["x"]), len(on_all["x"])) == (4, 34) and record["y"] == [5.5, 4, 3, 3]
    assert [trace.get("name") for each in maps for trace in each].count("best") == 1
    dots = {
        text.split("</b>")[0].split()[-1]: (colour, symbol)
        for (own, *_) in maps
        for text, colour, symbol in zip(
            own["hovertext"], own["marker"]["color"], own["marker"]["symbol"], strict=True
        )
    }
    assert len(dots) == 40 and dots["9"] == dots["11"] != dots["3"]
    assert [dots[number][1] for number in "570"] == ["x", "x", "square"]


def test_text_stays_text_on_a_phone_and_ten_classes_fit_on_paper(tmp_path, show):
    trials = make_trials(8)
    trials[0] |= {"status": "failed", "score": "", "error": SCRIPT}
    trials[1]["param_kernel"] = IMAGE
    names = {"target": SCRIPT, "data": IMAGE, "features": [IMAGE, "=1+1", "{{ 7 * 7 }}"]}
    task = {"classification": True, "metric": "accuracy", "lower_is_better": False}
    start_run(tmp_path, trials, notes=[SCRIPT], warnings=[IMAGE], **names, **task)
    others = ["10", "9", "'+", "'-", *(f"long_name_of_class_{n}" for n in range(4))]
    pairs = [(SCRIPT, SCRIPT), (SCRIPT, "NA"), (SCRIPT, SCRIPT), *((c, c) for c in others)]
    curve = {"column": "<i>a</i>", "values": ["<b>1</b>", LINK], "curves": {LINK: [0.5, 1]}}
    importance = [{"column": "Superplasticizer", "mean": 1, "std": 0}]
    finish_run(tmp_path, trials, pairs, pick=max, importance=importance, responses=[curve])
    page = show(viewport={"width": 390, "height": 800}, has_touch=True, is_mobile=True)
    assert page.inner_text("h1") == f"Predicting {SCRIPT}"
    assert page.locator("#data .chips span").all_text_contents() == names["features"]
    classes = page.locator(".confusion th span").all_text_contents()
    assert classes[:6] == ["9", "10", "+", "-", SCRIPT, "NA"]
    counts = page.locator(".confusion tr:nth-child(6) td").all_text_contents()
    assert counts == [*"0000210000", "67%"]
    assert SCRIPT in page.inner_text("#problems")
    scores = [float(cell.rstrip("%")) for cell in column(page, 3)[:-1]]
    assert len(scores) == 7 and scores == sorted(scores, reverse=True)

    page.touchscreen.tap(*centre(page.locator("#responses .point").first))
    assert hover_lines(page)[0] == "at <b>1</b>"
    assert page.locator("#responses .ytick text").first.text_content() == "<b>1</b>"
    assert page.evaluate("window.ran") is None and page.locator("img, a").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    assert page.locator(".xtick text").first.bounding_box()["height"] >= 12
    assert page.locator("#importance th").bounding_box()["height"] < 30  # one line

    page.emulate_media(media="print")
    page.set_viewport_size({"width": A4_PIXELS, "height": 1000})
    page.evaluate("dispatchEvent(new Event('beforeprint'))")
    parts = page.locator("table, .main-svg")
    rights = parts.evaluate_all("all => all.map(each => each.getBoundingClientRect().right)")
    assert max(rights) <= A4_PIXELS


def text_of(folder):
    """Without Plotly's script."""
    page = write_report(folder).read_text(encoding="utf-8")
    return " ".join(page.partition('<script id="plotly">')[0].split())


def test_weights_and_percentages_are_named(tmp_path):
    trials = make_trials(3)
    start_run(tmp_path, trials, metric="MAPE", options={"weight": "trust"})
    finish_run(tmp_path, trials, [(10, 12), (10, 10)], columns={"weight": [1, 3]}, test_score=0.05)
    text = text_of(tmp_path)
    assert "weighted MAPE is <b>5%</b>" in text and "weighted</b> by trust" in text
    assert "counting alike, the test MAPE is <b>10%</b>" in text


def test_a_released_run_folder_and_its_command(tmp_path, monkeypatch):
    shutil.copytree(Path(__file__).parents[1] / "cli" / "format1", tmp_path / "my runs" / "wave")
    monkeypatch.chdir(tmp_path)
    text = text_of(Path("my runs/wave"))
    assert "one support vector regression model" in text and "Predicted against actual" in text
    assert "rayscreen predict &#39;my runs/wave/model.rayscreen&#39; NEW_DATA" in text


def test_a_resumed_nested_search_keeps_its_report_current(tmp_path, monkeypatch):
    trials = make_trials(6)
    start_run(tmp_path, trials)
    finish_run(tmp_path, trials, stopped_by="interrupt")
    assert "was interrupted" in text_of(tmp_path)
    pages, written = [], threading.Event()

    def write(folder):
        pages.append(text_of(folder))
        written.set()
        if len(pages) == 1:
            raise OSError("a full disk must not end the search")

    monkeypatch.setattr(live, "write_report", write)
    report = live.LiveReport(tmp_path, searches=4, trials=40)
    report.begin_search()
    report.begin_search()
    report.update(Progress(10, 40, 60.0, 180.0, (), (), 0, 0.0))
    with report:
        assert written.wait(60)
        left_by_a_kill = files.read_state(tmp_path)
    running, ended = pages[0], pages[-1]
    assert "search 2 of 4" in running and "10 of 40 trials" in running
    assert "About 11 minutes" in running and "was interrupted" not in running
    assert "unning at" in running and "unning at" not in ended
    overdue = dataclasses.replace(left_by_a_kill, expires=time.time() - 1)
    files.write_record(tmp_path / files.PROGRESS, overdue)
    assert "unning at" not in text_of(tmp_path)


def test_a_running_search_cut_at_any_byte(tmp_path):
    start_run(tmp_path, [])
    assert "No trial has a score yet" in text_of(tmp_path)
    trials = make_trials(2)
    trials[1] |= {"status": "failed", "score": "", "error": "γ,\nline two"}
    start_run(tmp_path, trials)
    whole = (tmp_path / files.TRIALS).read_bytes()
    for end in (10, len(whole) - 60, whole.index("γ".encode()) + 1, len(whole) - 5):
        (tmp_path / files.TRIALS).write_bytes(whole[:end])
        text = text_of(tmp_path)
        assert "has not written a model yet" in text and 'id="test-score"' not in text
        assert ("The best trial so far" in text) == (end > 10)


def test_an_interrupted_and_then_resumed_search(tmp_path):
    trials = make_trials(6)
    start_run(tmp_path, trials[:1])
    untested = {"test_score": None, "baselines": {}, "test_scores": {}, "importance": []}
    finish_run(tmp_path, trials[:1], [(3, 3)], "tuning", stopped_by="interrupt", **untested)
    text = text_of(tmp_path)
    assert "was interrupted" in text and "no test score" in text and "from cross-validation" in text
    (tmp_path / files.PREDICTIONS).unlink()
    start_run(tmp_path, trials)
    assert "has been resumed" in text_of(tmp_path)


def test_a_large_run_gives_a_small_page(tmp_path):
    trials = make_trials(5000)
    start_run(tmp_path, trials)
    finish_run(tmp_path, trials, [(row, row + row % 997) for row in range(20_000)])
    text = text_of(tmp_path)
    assert "1,000 of 5,000 trials" in text and len(text) < 3_500_000


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (files.TRIALS, "a,b\n1,2\n", "trials.csv is damaged: it has no column 'trial'"),
        (files.TRIALS, "a,b\n1\n1,2\n", "differ in length"),
        (
            files.PREDICTIONS,
            "row,part,actual,predicted\n2,test,x,1\n",
            "predictions.csv is damaged",
        ),
    ],
)
def test_a_damaged_file_is_named(tmp_path, name, content, message):
    start_run(tmp_path, make_trials(2))
    finish_run(tmp_path, make_trials(2))
    (tmp_path / name).write_text(content)
    with pytest.raises(RayscreenError, match=message):
        write_report(tmp_path)
