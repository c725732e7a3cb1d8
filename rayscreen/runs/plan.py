"""The searches of one target: which rows each tunes on, in which folds, and which it never sees."""

from dataclasses import dataclass

import numpy as np

from rayscreen.errors import RayscreenError
from rayscreen.runs.options import LEAVE_ONE_OUT, TuneOptions
from rayscreen.runs.splits import COPIES, GROUPS, ROWS, Rows, Split, Splitter
from rayscreen.runs.tables.selection import Dataset

DEFAULT_GAP_SHARE = 0.01
# A score such as R² is undefined or wild on fewer rows than this.
MIN_ROWS_FOR_A_SCORE = 5
MAX_FOLDS_TIMES_ROWS = 100_000_000  # each fold holds a number for every row


@dataclass(frozen=True)
class Stage:
    """One search. All row numbers are positions in the dataset."""

    tuning: Rows
    test: Rows  # may be empty
    folds: list[Split]
    pooled: bool  # score the predictions of all folds together, instead of averaging scores
    repeats: int = 1

    @property
    def one_round(self) -> list[Split]:
        """The folds of the first shuffle, which score no row twice."""
        return self.folds[: len(self.folds) // self.repeats]


@dataclass(frozen=True)
class Plan:
    main: Stage  # it picks the winner
    outer: list[Stage]  # of nested cross-validation
    description: str


def make_plan(dataset: Dataset, options: TuneOptions, classification: bool) -> Plan:
    splitter = _splitter(dataset, options, classification)
    rows = np.arange(dataset.rows_used)
    share = options.held_out_share
    split = splitter.hold_out(rows, share) if share else (rows, rows[:0])
    _check_size(splitter, options)
    main = _stage(splitter, split, dataset.target, options)
    outer_splits = splitter.folds(rows, options.nested) if options.nested else []
    outer = [_stage(splitter, split, dataset.target, options) for split in outer_splits]
    return Plan(main, outer, _describe(main, splitter, options))


def _splitter(dataset: Dataset, options: TuneOptions, classification: bool) -> Splitter:
    units, unit_name = np.arange(dataset.rows_used), ROWS
    if dataset.groups is not None:
        units, unit_name = dataset.groups, GROUPS
    # Rows of one time stay together anyway, and those of different times are not copies.
    elif dataset.duplicates is not None and not (options.time or options.split_duplicates):
        units, unit_name = dataset.duplicates, COPIES
    classes = _ranks(dataset.target) if classification else None
    if dataset.times is None:
        return Splitter(units, unit_name, classes, seed=options.seed)
    steps = _ranks(dataset.times)
    gap = int(DEFAULT_GAP_SHARE * (steps.max() + 1)) if options.gap is None else options.gap
    return Splitter(units, unit_name, classes, steps, gap, options.seed)


def _ranks(values: np.ndarray) -> Rows:
    return np.unique(values, return_inverse=True)[1]


def _stage(splitter: Splitter, split: Split, target: np.ndarray, options: TuneOptions) -> Stage:
    tuning, test = split
    if options.cv == LEAVE_ONE_OUT:
        return Stage(tuning, test, splitter.leave_one_out(tuning), pooled=True)
    folds = splitter.folds(tuning, int(options.cv), options.repeats)
    pooled = any(_too_thin(target[scored], splitter) for _, scored in folds)
    return Stage(tuning, test, folds, pooled, options.repeats)


def _too_thin(scored: np.ndarray, splitter: Splitter) -> bool:
    """Whether a fold's targets are too few, all equal or short of a class to score on their own."""
    values_needed = 2 if splitter.classes is None else splitter.classes.max() + 1
    return len(scored) < MIN_ROWS_FOR_A_SCORE or len(np.unique(scored)) < values_needed


def _check_size(splitter: Splitter, options: TuneOptions) -> None:
    if options.cv == LEAVE_ONE_OUT:
        each = len(np.unique(splitter.units))
    else:
        each = int(options.cv) * options.repeats
    folds, rows = each * (1 + (options.nested or 0)), len(splitter.units)
    if folds * rows > MAX_FOLDS_TIMES_ROWS:
        raise RayscreenError(
            f"{folds:,} folds of {rows:,} rows are over the limit of {MAX_FOLDS_TIMES_ROWS:,} in "
            "all: lower --cv, --repeats or --nested"
        )


def _describe(main: Stage, splitter: Splitter, options: TuneOptions) -> str:
    forward = splitter.steps is not None
    kind = "forward " if forward else "" if splitter.classes is None else "stratified "
    folds = f"{len(main.one_round):,} {kind}folds"
    if options.repeats > 1:
        folds += f", repeated {options.repeats} times"
    if main.pooled:
        folds += ", whose predictions are scored together"
    sentences = [f"Tuning on {len(main.tuning):,} rows in {folds}."]
    if len(main.test):
        which = "The latest " if forward else ""
        sentences.append(f"{which}{len(main.test):,} rows are held out for the test score.")
    if options.nested:
        sentences.append(f"The test score is from {options.nested} outer folds, a search in each.")
    if forward:
        sentences.append(f"Time steps left out before each scored period: {splitter.gap:,}.")
    if splitter.unit_name == GROUPS:
        sentences.append("No group is on both sides of a split.")
    if splitter.unit_name == COPIES:
        sentences.append("Copies of a row stay on one side of every split.")
    return " ".join(sentences)
