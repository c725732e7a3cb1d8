"""The report, built from made-up run folders and opened in a real browser."""

import csv
import dataclasses
import math
import os
import random
import shutil
from importlib.util import find_spec

import pytest

from rayscreen.errors import RayscreenError
from rayscreen.runs import folder as files
from rayscreen.runs.report.page import write_report
from rayscreen.runs.report.plot import AxisScale, number

SCRIPT = "<script>window.ran=1</script>"
IMAGE = '"><img src=x onerror="window.ran=1">'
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


def finish_run(folder, trials, pairs=((1, 2), (5, 4), (9, 9)), part="test", pick=min, **changes):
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
    rows = [{"row": 1, "part": part, "actual": a, "predicted": p} for a, p in pairs]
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
    page = browser.new_page(offline=True)

    def show():
        address = write_report(tmp_path).as_uri()
        page.goto(address)
        assert [request.url for request in page.requests()] == [address]
        return page

    yield show
    assert page.page_errors() == [] and page.console_messages() == []


def column(page, index):
    return page.locator(f"#leaderboard td:nth-child({index})").all_text_contents()


def test_a_finished_run_shows_every_part_and_sorts(tmp_path, show):
    trials = make_trials()
    start_run(tmp_path, trials)
    finish_run(tmp_path, trials, advice=["Widen C."])
    page = show()
    assert page.inner_text("#test-score") == "6.125"
    assert float(page.inner_text("#tuning-score")) == round(min(t["score"] for t in trials), 3)
    assert "16.5" in page.inner_text("#baselines") and page.locator("#state").count() == 0
    assert page.inner_text(".advice") == "Widen C."
    assert page.locator("figure h3").all_text_contents() == [
        "Predicted against actual",
        "Residuals",
        "Best score over time",
        "Score over C and gamma (svr, rbf)",
        "Score over C (twsvr, linear)",
    ]
    assert page.locator("#importance th").all_text_contents() == ["cement", "water"]
    assert "25% proved, 50% set aside" in page.inner_text("#screening")

    def order(key, reverse=False):
        return [str(trial["trial"]) for trial in sorted(trials, key=key, reverse=reverse)]

    assert column(page, 2) == order(lambda trial: trial["score"])
    for reverse in (False, True):
        page.click("button:text-is('C')")
        assert column(page, 2) == order(lambda trial: trial["param_C"], reverse)


def test_dots_and_the_record_line_lie_where_the_numbers_say(tmp_path, show):
    scores = [3, 4, 2, 2.5, 1]
    trials = [trial | {"score": s} for trial, s in zip(make_trials(5), scores, strict=True)]
    start_run(tmp_path, trials)
    finish_run(tmp_path, trials, pairs=[(0, 10), (10, 0)])
    page = show()
    fit = page.locator("svg").first
    zero, ten = (
        float(fit.locator("text", has_text=t).first.get_attribute("x")) for t in ("0", "10")
    )
    dots = fit.locator("circle").evaluate_all("all => all.map(c => c.getAttribute('cx'))")
    assert list(map(float, dots)) == [zero, ten]
    corners = [point.split(",") for point in page.get_attribute(".record", "points").split()]
    heights = list(dict.fromkeys(float(y) for _, y in corners))
    assert len(heights) == 3 and heights == sorted(heights)
    assert heights[1] == pytest.approx((heights[0] + heights[2]) / 2, abs=0.1)


def test_classification_with_text_that_must_stay_text(tmp_path, show):
    trials = make_trials(8)
    trials[0] |= {"status": "failed", "score": "", "error": SCRIPT}
    trials[1]["param_kernel"] = IMAGE
    names = {"target": SCRIPT, "data": IMAGE, "features": [IMAGE, "=1+1", "{{ 7 * 7 }}"]}
    task = {"classification": True, "metric": "accuracy", "lower_is_better": False}
    start_run(tmp_path, trials, notes=[SCRIPT], warnings=[IMAGE], **names, **task)
    pairs = [(SCRIPT, SCRIPT), (SCRIPT, "NA"), (SCRIPT, SCRIPT), ("NA", "NA")]
    finish_run(
        tmp_path, trials, pairs, pick=max, importance=[{"column": IMAGE, "mean": 1, "std": 0}]
    )
    page = show()
    assert page.evaluate("window.ran") is None and page.locator("img").count() == 0
    assert page.inner_text("h1") == f"Predicting {SCRIPT}"
    assert page.locator("#data .chips span").all_text_contents() == names["features"]
    assert page.locator(".confusion td").all_text_contents() == ["2", "1", "67%", "0", "1", "100%"]
    assert SCRIPT in page.inner_text("#problems")
    scores = list(map(float, column(page, 3)))
    assert len(scores) == 7 and scores == sorted(scores, reverse=True)


def text_of(folder):
    return " ".join(write_report(folder).read_text(encoding="utf-8").split())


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
    assert "best 1,000 of 5,000" in text and len(text) < 2_000_000


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (files.TRIALS, "a,b\n1,2\n", "trials.csv is damaged: it has no column 'trial'"),
        (files.TRIALS, "a,b\n1\n1,2\n", "differ in length"),
        (files.PREDICTIONS, "part,actual,predicted\ntest,x,1\n", "predictions.csv is damaged"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, name, content, message):
    start_run(tmp_path, make_trials(2))
    finish_run(tmp_path, make_trials(2))
    (tmp_path / name).write_text(content)
    with pytest.raises(RayscreenError, match=message):
        write_report(tmp_path)


@pytest.mark.parametrize("log", [False, True])
@pytest.mark.parametrize("ends", [(1, 10), (3, 40), (1e-9, 1e9), (2e-12, 9e-11), (1e5, 3e6)])
def test_ticks_are_few_distinct_and_inside(ends, log):
    scale = AxisScale.around("", ends, log)
    labels = {number(tick, 7) for tick in scale.ticks()}
    assert 2 <= len(labels) == len(scale.ticks()) <= 7
    assert all(0 <= scale.share(tick) <= 1 for tick in scale.ticks())
