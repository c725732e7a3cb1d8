"""The searches of one target: which rows each tunes on, in which folds, and which it never sees."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from rayscreen.errors import RayscreenError
from rayscreen.runs.options import LEAVE_ONE_OUT, MAX_FOLDS, TuneOptions
from rayscreen.runs.tables.selection import Dataset

Rows = NDArray[np.intp]
Split = tuple[Rows, Rows]  # rows to fit on, rows to score on

MIN_TRAINING_ROWS = 2
# What a unit is, as messages call it.
ROWS, GROUPS, COPIES = "rows", "groups", "distinct rows"

DEFAULT_GAP_SHARE = 0.01
# A score such as R² is undefined or wild on fewer rows than this.
MIN_ROWS_FOR_A_SCORE = 5
ENOUGH_SCORED_ROWS = 2400  # to rank candidates and calibrate intervals
ENOUGH_OF_EACH = 100  # groups, and rows of every class, among those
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
class Validation:
    """All the searches of one target."""

    main: Stage  # it picks the winner
    outer: list[Stage]  # of nested cross-validation
    description: str


@dataclass(frozen=True)
class Splitter:
    """Splits any subset of a table's rows by one set of rules.

    Rows of one unit (a group, or copies of a row) are never on both sides of a split. With
    `steps`, every scored row is more than `gap` steps later than every row fitted on.
    """

    units: NDArray[np.intp]
    unit_name: str = ROWS
    classes: NDArray[np.intp] | None = None
    steps: NDArray[np.intp] | None = None  # each row's rank among the distinct times
    gap: int = 0
    seed: int = 0

    def hold_out(self, rows: Rows, share: float) -> Split:
        random = np.random.default_rng([self.seed, 0])
        if self.steps is not None:
            return self._forward(rows, [1 - share], random)[0]
        places, count = self._shuffled_places(rows, random, at_least=2)
        wanted = min(max(round(share * count), 1), count - 1)
        # Evenly spaced places, so that every class gives its share.
        held = np.isin(places, ((np.arange(wanted) + 0.5) * count / wanted).astype(np.intp))
        return self._checked(rows[~held], rows[held])

    def folds(self, rows: Rows, count: int, repeats: int = 1) -> list[Split]:
        random = np.random.default_rng([self.seed, 1])
        if self.steps is not None:
            return self._forward(rows, list(np.arange(1, count + 1) / (count + 1)), random)
        splits = []
        for _ in range(repeats):
            fold = self._shuffled_places(rows, random, at_least=count)[0] % count
            splits += [self._checked(rows[fold != k], rows[fold == k]) for k in range(count)]
        return splits

    def leave_one_out(self, rows: Rows) -> list[Split]:
        count = len(np.unique(self.units[rows]))
        if count > MAX_FOLDS:
            raise RayscreenError(
                f"--cv loo would make {count:,} folds and the limit is {MAX_FOLDS:,}: use --cv 10"
            )
        return self.folds(rows, max(count, 2))

    def _shuffled_places(
        self, rows: Rows, random: np.random.Generator, at_least: int
    ) -> tuple[Rows, int]:
        """Line the units up, by class and then at random; give each row its unit's place."""
        _, first_rows, unit = np.unique(self.units[rows], return_index=True, return_inverse=True)
        count = len(first_rows)
        if count < at_least:
            raise RayscreenError(
                f"too few {self.unit_name}: {count} cannot be split into {at_least} parts "
                f"(see {self._remedies()})"
            )
        order = random.permutation(count)
        if self.classes is not None:
            order = order[np.argsort(_rarest_class(self.classes[rows], unit)[order], kind="stable")]
        return np.argsort(order)[unit], count

    def _forward(self, rows: Rows, shares: list[float], random: np.random.Generator) -> list[Split]:
        """One split for each share of the rows at which a scored period starts."""
        assert self.steps is not None
        steps = self.steps[rows]
        splits = []
        for start, end in pairwise([*_period_starts(steps, shares), np.inf]):
            earlier, period = rows[steps < start - self.gap], rows[(steps >= start) & (steps < end)]
            splits.append(self._checked(*self._keep_units_apart(earlier, period, random)))
        return splits

    def _keep_units_apart(self, earlier: Rows, later: Rows, random: np.random.Generator) -> Split:
        """Of the units on both sides, a third keep their later rows and the rest their earlier."""
        shared = random.permutation(np.intersect1d(self.units[earlier], self.units[later]))
        scored, fitted = np.split(shared, [(len(shared) + 1) // 3])
        return (
            earlier[~np.isin(self.units[earlier], scored)],
            later[~np.isin(self.units[later], fitted)],
        )

    def _checked(self, fitted: Rows, scored: Rows) -> Split:
        if len(fitted) < MIN_TRAINING_ROWS or len(scored) == 0:
            raise RayscreenError(
                f"too few {self.unit_name}: a split leaves {len(fitted)} rows to fit on and "
                f"{len(scored)} to score on (see {self._remedies()})"
            )
        if self.classes is not None and np.ptp(self.classes[fitted]) == 0:
            raise RayscreenError(
                "a split leaves only one class to fit on: the others have too few "
                f"{self.unit_name} (see {self._remedies()})"
            )
        return fitted, scored

    def _remedies(self) -> str:
        if self.steps is not None:
            return "--cv, --test-size and --gap"
        if self.unit_name == COPIES:
            return "--cv, --test-size and --split-duplicates"
        return "--cv and --test-size"


def _rarest_class(classes: Rows, unit: Rows) -> Rows:
    """Each unit's rarest class, as a rank: that is the class that most needs spreading."""
    rank = np.argsort(np.argsort(np.bincount(classes), kind="stable"))
    rarest = np.full(unit.max() + 1, len(rank))
    np.minimum.at(rarest, unit, rank[classes])
    return rarest


def _period_starts(steps: Rows, shares: list[float]) -> Rows:
    """Distinct steps, after the first, that cut the rows as near as possible to the shares."""
    distinct, sizes = np.unique(steps, return_counts=True)
    cuts = len(shares)
    if len(distinct) <= cuts:
        raise RayscreenError(
            f"too few distinct times: {len(distinct)} cannot be split into {cuts + 1} periods "
            "(see --cv, --test-size and --gap)"
        )
    share_before = np.cumsum(sizes)[:-1] / len(steps)
    nearest = np.array([np.abs(share_before - share).argmin() for share in shares])
    # Many rows at one time can attract two cuts: move such cuts apart.
    offsets = np.arange(cuts)
    slack = np.maximum.accumulate(nearest - offsets).clip(0, len(share_before) - cuts)
    return distinct[1 + slack + offsets]


def make_plan(
    dataset: Dataset, options: TuneOptions, classification: bool, may_skip: bool = False
) -> Validation:
    """With `may_skip`, a large table is scored on only some of its default folds."""
    splitter = _splitter(dataset, options, classification)
    rows = np.arange(dataset.rows_used)
    share = options.held_out_share
    split = splitter.hold_out(rows, share) if share else (rows, rows[:0])
    _check_size(splitter, options)
    main = _stage(splitter, split, dataset.target, options, may_skip)
    outer_splits = splitter.folds(rows, options.nested) if options.nested else []
    outer = [_stage(splitter, split, dataset.target, options, may_skip) for split in outer_splits]
    return Validation(main, outer, _describe(main, splitter, options))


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


def _stage(
    splitter: Splitter, split: Split, target: np.ndarray, options: TuneOptions, may_skip: bool
) -> Stage:
    tuning, test = split
    if options.cv == LEAVE_ONE_OUT:
        return Stage(tuning, test, splitter.leave_one_out(tuning), pooled=True)
    folds = splitter.folds(tuning, options.folds, options.repeats)
    if may_skip and options.cv is None and options.repeats == 1:
        while len(folds) > 1 and _score_enough(folds[1:], splitter):
            del folds[0]  # Of forward folds, the last are the most like the test.
    pooled = any(_too_thin(target[scored], splitter) for _, scored in folds)
    return Stage(tuning, test, folds, pooled, options.repeats)


def _score_enough(folds: list[Split], splitter: Splitter) -> bool:
    """Many rows are not enough if they come from a few groups, or hardly any are of some class."""
    rows = np.concatenate([scored for _, scored in folds])
    counts = [len(np.unique(splitter.units[rows]))]
    if splitter.classes is not None:
        counts.extend(np.bincount(splitter.classes[rows], minlength=splitter.classes.max() + 1))
    return len(rows) >= ENOUGH_SCORED_ROWS and min(counts) >= ENOUGH_OF_EACH


def _too_thin(scored: np.ndarray, splitter: Splitter) -> bool:
    """Whether a fold's targets are too few, all equal or short of a class to score on their own."""
    values_needed = 2 if splitter.classes is None else splitter.classes.max() + 1
    return len(scored) < MIN_ROWS_FOR_A_SCORE or len(np.unique(scored)) < values_needed


def _check_size(splitter: Splitter, options: TuneOptions) -> None:
    if options.cv == LEAVE_ONE_OUT:
        each = len(np.unique(splitter.units))
    else:
        each = options.folds * options.repeats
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
    if options.cv is None and len(main.folds) < options.folds:
        folds = f"{len(main.folds)} of {options.folds} {kind}folds, which score enough rows"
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
