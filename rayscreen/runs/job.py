"""From the options to one job for each target. Everything here is quick, and writes nothing."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.base import is_classifier
from sklearn.compose import TransformedTargetRegressor
from sklearn.datasets import load_diabetes
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import StandardScaler

from rayscreen.errors import RayscreenError
from rayscreen.models.registry import MODELS
from rayscreen.runs.encoder import TableEncoder, needs_scaling
from rayscreen.runs.metrics import Predictions, ScoringMetric, choose_metric, metrics_for
from rayscreen.runs.options import TuneOptions
from rayscreen.runs.splits import Rows, Split, Stage, Validation, make_plan
from rayscreen.runs.tables.read import read_table
from rayscreen.runs.tables.selection import Dataset, Roles, select
from rayscreen.runs.tables.table import ReadOptions, Table, find_columns
from rayscreen.search.objective import Objective
from rayscreen.search.records import Params
from rayscreen.search.space import Space, make_space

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
        return Objective(
            self._estimator(),
            features,
            target,
            positions,
            scoring=self.metric.scorer,
            sample_weight=weights,
            pooled=stage.pooled,
            translate=Scaling(
                "encode__scale" if self.classification else "regressor__encode__scale"
            ),
        )

    def score(self, predictions: Predictions, metric: ScoringMetric | None = None) -> float | None:
        return (metric or self.metric).score(predictions, self.dataset.target, self.dataset.weights)

    def _estimator(self) -> Any:
        pipeline = Pipeline([("encode", TableEncoder()), ("model", MODELS[self.space.models[0]]())])
        if self.classification:
            return pipeline
        return TransformedTargetRegressor(pipeline, transformer=StandardScaler())


@dataclass(frozen=True)
class Scaling:
    """Turns the encoder's standardising off for the kernels that need the raw features."""

    parameter: str

    def __call__(self, params: Params) -> Params:
        return params | ({} if needs_scaling(params.get("kernel")) else {self.parameter: False})


def make_jobs(options: TuneOptions) -> list[Job]:
    # The space comes first: its faults are found without reading a large file.
    space = make_space(options.space, n_features=1, models=options.model)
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
    dimension = TableEncoder().fit(dataset.features).encoding_.dimension
    return Job(
        dataset=dataset,
        notes=[table.description, *table.notes, *dataset.notes],
        space=make_space(options.space, n_features=dimension, models=options.model),
        dimension=dimension,
        classification=roles.classification,
        metric=metric,
        metrics=metrics,
        plan=make_plan(dataset, options, roles.classification),
    )


def _check_magnitude(dataset: Dataset) -> None:
    largest = np.abs(dataset.target).max()
    if not SMALLEST_TARGET <= largest <= LARGEST_TARGET:
        raise RayscreenError(
            f"the target {dataset.target_name!r} reaches a size of {largest:.3g}, outside "
            f"{SMALLEST_TARGET:g} to {LARGEST_TARGET:g}: change its units, or take its logarithm"
        )
