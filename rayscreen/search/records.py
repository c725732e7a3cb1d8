"""What passes between the caller, the coordinator and the workers. Greater scores are better."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

Params = dict[str, Any]
SAMPLE = "sample"  # the parameter that fits a candidate on only so many of a fold's rows
Status = Literal["ok", "failed", "timed_out", "unconverged", "pruned"]
Route = Literal["fast", "general"]
StopReason = Literal["finished", "time_budget", "interrupt", "error"]


@dataclass(frozen=True)
class TrialResult:
    """One candidate on all folds. `score` is NaN unless `status` is "ok".

    `test_scores` and `train_scores` hold, by scorer name, a value for each fold: NaN where there
    is none. `means` holds each scorer's mean over the folds, or its pooled score.
    """

    number: int
    params: Params
    status: Status
    score: float = math.nan
    means: dict[str, float] = field(default_factory=dict)
    test_scores: dict[str, list[float]] = field(default_factory=dict)
    train_scores: dict[str, list[float]] = field(default_factory=dict)
    fit_times: list[float] = field(default_factory=list)
    score_times: list[float] = field(default_factory=list)
    source_trial: int | None = None
    screened_proved: float = 0.0
    screened_set_aside: float = 0.0
    error: str = ""
    worker: str = ""
    finished_at: float = 0.0  # seconds into the search, counting its earlier sittings
    loss_parts: list[list[float]] = field(default_factory=list)  # by fold, for a race
    time_limit: float = 0.0  # the one that it ran into, if it timed out
    route: Route = "fast"

    @property
    def seconds(self) -> float:
        """Time spent on all folds together."""
        return sum(self.fit_times) + sum(self.score_times)


@dataclass(frozen=True)
class SearchSettings:
    """How to search. None picks the default: every core, no budget, a limit scaled to the data."""

    sampler: Any = "auto"
    n_trials: int | None = None
    seed: int | None = None
    engine: str = "local"
    workers: int | None = None
    address: str | None = None
    time_budget: float | None = None
    trial_time_limit: float | None = None
    race: bool = False
    folder: str | os.PathLike[str] | None = None
    resume: bool = False
    so_far: bool = False  # end before any new trial, as if interrupted


@dataclass(frozen=True)
class Progress:
    """The state of a search: given once at the start, then after every batch."""

    done: int
    total: int
    elapsed: float
    seconds_left: float | None  # an estimate; None until a trial has finished in this sitting
    leaders: tuple[TrialResult, ...]  # the best few, best first
    latest: tuple[TrialResult, ...]
    store_bytes: int
    store_hit_rate: float


@dataclass(frozen=True)
class SearchOutcome:
    """Every finished trial in order of number, the best, and why the search ended."""

    results: tuple[TrialResult, ...]
    best: TrialResult
    stopped_by: StopReason
    seconds: float
    sampler: str


def format_params(params: Mapping[str, object], separator: str = ", ", spec: str = ".4g") -> str:
    """Parameters for people to read. `spec` formats the floats."""
    return separator.join(
        f"{name}={value:{spec}}" if isinstance(value, float) else f"{name}={value}"
        for name, value in params.items()
    )
