"""Ranking finished runs, and what makes their scores incomparable."""

import csv
import json
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from pathlib import Path

from rayscreen.errors import RayscreenError
from rayscreen.runs import folder as files
from rayscreen.runs.folder import RunInfo, Summary
from rayscreen.search import log


@dataclass(frozen=True)
class FinishedRun:
    folder: Path
    info: RunInfo
    summary: Summary

    def test_score(self, metric: str) -> float | None:
        own = self.summary.test_score if metric == self.summary.metric else None
        return self.summary.test_scores.get(metric, own)

    def test_rows(self) -> Hashable:
        with (self.folder / files.PREDICTIONS).open(encoding="utf-8", newline="") as file:
            rows = csv.DictReader(file)
            return tuple((r.get("row"), r.get("actual")) for r in rows if r.get("part") == "test")

    def searched(self, *parts: str) -> Hashable:
        """The digests of parts of what its search was run on."""
        try:
            identity = json.loads((self.folder / log.HEADER).read_bytes())["identity"]
            return tuple(identity[part] for part in parts)
        except (ValueError, TypeError, KeyError) as error:
            raise RayscreenError(f"{self.folder / log.HEADER} is damaged") from error


@dataclass(frozen=True)
class Ranking:
    runs: list[FinishedRun]  # best first
    metric: str  # the first run's
    by_test: bool  # or by the tuning score
    cautions: list[str]


def compare(folders: list[Path]) -> Ranking:
    """By the test score if every run has one, as tuning scores flatter the larger search."""
    runs, cautions = [], []
    for folder in dict.fromkeys(each for f in folders for each in files.run_folders(f) or [f]):
        info, summary = files.read_info(folder), files.read_summary(folder)
        if summary is None:
            cautions.append(f"{folder} is left out, as it has no model yet.")
        else:
            runs.append(FinishedRun(folder, info, summary))
    if not runs:
        raise RayscreenError("none of these runs has a model yet")
    first = runs[0].info
    tested = {run.folder: run.test_score(first.metric) for run in runs}
    scores = {folder: score for folder, score in tested.items() if score is not None}
    if not (by_test := len(scores) == len(runs)):
        if len({run.info.metric for run in runs}) > 1:
            metrics = _grouped(runs, lambda run: run.info.metric)
            raise RayscreenError(f"these runs share no score, as their metrics differ: {metrics}")
        scores = {run.folder: run.summary.cv_score for run in runs}
    cautions += _differences(runs)
    runs.sort(key=lambda run: scores[run.folder], reverse=not first.lower_is_better)
    return Ranking(runs, first.metric, by_test, cautions)


def _differences(runs: list[FinishedRun]) -> Iterator[str]:
    aspects: dict[str, Callable[[FinishedRun], Hashable]] = {
        "The targets differ, so no scores compare": lambda run: run.info.target,
        "The test rows differ, so the test scores do not compare": FinishedRun.test_rows,
        "The folds differ, so the tuning scores do not compare": lambda run: run.searched(
            "the folds", "the data's target"
        ),
        "The weights of the rows differ": lambda run: (
            run.info.options["weight"] and run.searched("the weights or other fit parameters")
        ),
    }
    for caution, aspect in aspects.items():
        if groups := _grouped(runs, aspect):
            yield f"{caution}: {groups}."
    for run in runs:
        if run.summary.stopped_by == "interrupt":
            yield f"{run.folder} holds the best model of an unfinished search."


def _grouped(runs: list[FinishedRun], aspect: Callable[[FinishedRun], Hashable]) -> str:
    """The runs that agree, group against group; nothing if all do."""
    groups: dict[Hashable, list[str]] = {}
    for run in runs:
        groups.setdefault(aspect(run), []).append(str(run.folder))
    return " against ".join(map(", ".join, groups.values())) if len(groups) > 1 else ""
