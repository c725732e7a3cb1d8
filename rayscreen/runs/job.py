"""From the options to one job for each target. Everything here is quick, and writes nothing."""

import shlex
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.base import is_classifier
from sklearn.datasets import load_diabetes
from sklearn.pipeline import Pipeline

from rayscreen.errors import RayscreenError
from rayscreen.models.registry import MODELS
from rayscreen.runs.encoder import TableEncoder
from rayscreen.runs.metrics import Predictions, ScoringMetric, choose_metric, metrics_for
from rayscreen.runs.options import PLAIN_SPACE, TuneOptions
from rayscreen.runs.preparation import (
    KeyTranslation,
    Preparation,
    find_channels,
    fit_space,
    make_estimator,
)
from rayscreen.runs.splits import Rows, Split, Stage, Validation, make_plan
from rayscreen.runs.tables.read import read_table
from rayscreen.runs.tables.selection import Dataset, Roles, select
from rayscreen.runs.tables.table import ReadOptions, Table, find_columns
from rayscreen.search.objective import Objective
from rayscreen.search.pipeline import feature_steps
from rayscreen.search.records import SAMPLE
from rayscreen.search.space import Space, make_space, packaged_spaces

DEFAULT_SPACE = "default"
# Without --trials, a space that prepares the table gets this many, and more for each of its kinds.
BASE_TRIALS, TRIALS_FOR_A_KIND = 40, 4
# Beyond these, squared errors overflow or vanish.
SMALLEST_TARGET, LARGEST_TARGET = 1e-100, 1e100


@dataclass(frozen=True)
class Job:
    """One target, ready to be searched."""

    dataset: Dataset
    notes: list[str]
    space: Space
    dimension: int  # what the gamma of the space's file was divided by
    classification: bool
    metric: ScoringMetric
    metrics: dict[str, ScoringMetric]  # all that are reported
    plan: Validation
    estimator: Any
    trials: int | None
    blends: bool

    @property
    def stages(self) -> list[Stage]:
        return [self.plan.main, *self.plan.outer]

    @property
    def all_rows(self) -> Rows:
        return np.arange(self.dataset.rows_used)

    def rows(self, rows: Rows) -> tuple[Any, np.ndarray, np.ndarray | None]:
        """The features, target and weights of some rows."""
        features, weights = self.dataset.features, self.dataset.weights
        return (
            features.iloc[rows].reset_index(drop=True),
            self.dataset.target[rows],
            None if weights is None else weights[rows],
        )

    def objective(self, stage: Stage, folds: list[Split] | None = None) -> Objective:
        """What a search is given: the tuning rows, and nothing of the test rows."""
        features, target, weights = self.rows(stage.tuning)
        positions = [
            (np.searchsorted(stage.tuning, fitted), np.searchsorted(stage.tuning, scored))
            for fitted, scored in folds or stage.folds
        ]
        weighs_scales = weights is not None and isinstance(
            feature_steps(self.estimator)[0], Preparation
        )
        return Objective(
            self.estimator,
            features,
            target,
            positions,
            scoring=self.metric.scorer,
            sample_weight=weights,
            pooled=stage.pooled,
            translate=KeyTranslation(
                f"{'' if isinstance(self.estimator, Pipeline) else 'regressor__'}encode"
            ),
            fit_params={"encode__sample_weight": weights} if weighs_scales else None,
        )

    def score(self, predictions: Predictions, metric: ScoringMetric | None = None) -> float | None:
        return (metric or self.metric).score(predictions, self.dataset.target, self.dataset.weights)


def make_jobs(options: TuneOptions) -> list[Job]:
    # The space comes first: its faults are found without reading a large file.
    space = _space(options, 1)
    if any(params.get("kernel") == "precomputed" for params in space.probes()):
        raise RayscreenError("a precomputed kernel cannot be used on a table: pass it to SearchCV")
    classification = is_classifier(MODELS[space.models[0]]())
    table = _read(options)
    targets = find_columns(list(table.frame.columns), options.target)
    roles = Roles(
        features=tuple(options.features),
        drop=tuple(options.drop),
        group=options.group,
        time=options.time,
        weight=options.weight,
        classification=classification,
        other_targets=tuple(targets),
    )
    each_target = [replace(roles, target=target) for target in targets] or [roles]
    return [_make_job(table, roles, options) for roles in each_target]


def _space(options: TuneOptions, n_features: int) -> Space:
    spec = options.space or packaged_spaces()[DEFAULT_SPACE]
    return make_space(
        None if spec == PLAIN_SPACE else spec, n_features=n_features, models=options.model
    )


def _read(options: TuneOptions) -> Table:
    if options.data is None:
        frame = load_diabetes(as_frame=True, scaled=False).frame
        frame.index += 1
        return Table(
            frame, f"No file given: using scikit-learn's diabetes data, {len(frame)} rows."
        )
    reading: dict[str, Any] = {
        name: tuple(value) if isinstance(value, list) else value
        for name, value in options.reading.items()
    }
    return read_table(Path(options.data), ReadOptions(**reading))


def _make_job(table: Table, roles: Roles, options: TuneOptions) -> Job:
    dataset = select(table, roles)
    if dataset.weights is not None:
        # A weight multiplies C, so the space's range of C suits only weights of about 1.
        weights = dataset.weights / dataset.weights.max()
        dataset = replace(dataset, weights=weights / weights.mean())
    if not roles.classification:
        _check_magnitude(dataset)
    metrics = metrics_for(dataset.target, roles.classification)
    metric = metrics[choose_metric(options.metric, dataset.target, roles.classification)]
    encoder = TableEncoder().fit(dataset.features)
    written = _space(options, encoder.encoding_.dimension)
    plan = make_plan(dataset, options, roles.classification, SAMPLE in written.names)
    space, channels, trials = written, None, options.trials
    if written.prepares:
        is_grid = options.sampler == "grid" or (options.sampler == "auto" and written.is_grid)
        channels = find_channels(encoder, dataset.features.iloc[plan.main.tuning])
        rows = None if is_grid else len(plan.main.folds[0][0])
        space = fit_space(written, dataset.target, plan.main.tuning, channels is not None, rows)
        if trials is None and not is_grid:
            trials = BASE_TRIALS + TRIALS_FOR_A_KIND * len(space.branches)
    notes = [table.description, *table.notes, *dataset.notes]
    return Job(
        dataset=dataset,
        notes=[*notes, *_notes(dataset, space, channels)],
        space=space,
        dimension=encoder.encoding_.dimension,
        classification=roles.classification,
        metric=metric,
        metrics=metrics,
        plan=plan,
        estimator=make_estimator(written, channels),
        trials=trials,
        blends=written.prepares and not options.single,
    )


def _notes(dataset: Dataset, space: Space, channels: tuple[str, str] | None) -> Iterator[str]:
    if channels is not None and {"snv", "derivative"} & {*space.names}:
        yield (
            f"The columns {channels[0]!r} to {channels[1]!r} look like spectra, so the search also "
            "tries standardising each spectrum, and its derivatives."
        )
    if SAMPLE in space.names:
        yield "The table is large, so the search compares kinds of model on a sample first."
    dates = [name for name, dtype in dataset.features.dtypes.items() if dtype.kind == "M"]
    if dates and dataset.times is None:
        yield (
            f"{dates[0]!r} holds dates, but the rows are shuffled: the scores show how well the "
            "model fills in between known dates, not how well it forecasts. "
            f"For that, add --time {shlex.quote(dates[0])}."
        )


def _check_magnitude(dataset: Dataset) -> None:
    largest = np.abs(dataset.target).max()
    if not SMALLEST_TARGET <= largest <= LARGEST_TARGET:
        raise RayscreenError(
            f"the target {dataset.target_name!r} reaches a size of {largest:.3g}, outside "
            f"{SMALLEST_TARGET:g} to {LARGEST_TARGET:g}: change its units, or take its logarithm"
        )
