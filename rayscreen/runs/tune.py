"""From the command's options to a finished run folder."""

import math
import shlex
import signal
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Protocol

from rayscreen import __version__
from rayscreen.errors import RayscreenError
from rayscreen.runs import folder as files
from rayscreen.runs.assessment import Trained, train
from rayscreen.runs.blending import Choice, choose
from rayscreen.runs.conclusion import conclude
from rayscreen.runs.folder import RunInfo, Summary
from rayscreen.runs.interrupts import interrupts
from rayscreen.runs.job import Job, make_jobs
from rayscreen.runs.metrics import ScoringMetric
from rayscreen.runs.options import TuneOptions
from rayscreen.runs.preparation import learn_scales
from rayscreen.runs.report.live import LiveReport
from rayscreen.runs.splits import Stage
from rayscreen.search.engines.ray_tune.session import ray_session
from rayscreen.search.identity import digest_of
from rayscreen.search.records import Progress, SearchOutcome, SearchSettings
from rayscreen.search.run import check_search, run_search
from rayscreen.search.samplers import make_sampler
from rayscreen.system.lazy import cached_property

MOST_FOLDS_AHEAD = 10


class Observer(Protocol):
    """Whoever shows the run to its user."""

    def say(self, line: str) -> None: ...

    def warn(self, line: str) -> None: ...

    def searching(
        self, title: str, metric: ScoringMetric
    ) -> AbstractContextManager[Callable[[Progress], None]]: ...

    def finished(self, folder: Path, summary: Summary) -> None: ...


@dataclass(frozen=True)
class _Run:
    """One target's job in its folder."""

    job: Job
    info: RunInfo
    folder: Path
    settings: SearchSettings
    learnt: set[int] = field(default_factory=set)  # the ids of stages whose scales are known

    @cached_property
    def report(self) -> LiveReport:
        return LiveReport(self.folder, len(self.job.stages), self.info.trials_planned)

    def searches(self) -> list[tuple[Stage, SearchSettings]]:
        """The main search, then those of the outer folds."""
        outer = (self.folder / files.NESTED / str(n + 1) for n in range(len(self.job.plan.outer)))
        stages = zip(self.job.stages, (self.folder, *outer), strict=True)
        return [
            (stage, replace(self.settings, folder=folder, n_trials=self.job.trials))
            for stage, folder in stages
        ]


def check(options: TuneOptions) -> list[RunInfo]:
    """Raise whatever `tune` would refuse with this `out`, without writing anything."""
    assert options.out is not None
    jobs = make_jobs(options)
    infos = [_describe(job, options) for job in jobs]
    _checked_runs(Path(options.out), jobs, infos, options)
    return infos


def tune(options: TuneOptions, observer: Observer, so_far: bool = False) -> bool:
    """Tune each target in turn; False if interrupted. All refusals come before Ray starts.

    `so_far` ends a resumed run before its first new trial, as Ctrl-C would.
    """
    jobs = make_jobs(options)
    infos = [_describe(job, options) for job in jobs]
    with files.claimed_folder(options) as root:
        runs = _checked_runs(root, jobs, infos, options, so_far)
        try:
            for run in runs:
                run.folder.mkdir(exist_ok=True)
                files.write_record(run.folder / files.RUN, run.info)
            stops = _run_all(runs, options, observer)
        except KeyboardInterrupt:
            if not files.has_trials(root):
                raise
            stops = ["interrupt"]
        except OSError as error:
            if not files.has_trials(root):
                raise
            raise RayscreenError(f"{error}. {_how_to_resume(root, options)}") from error
    if set(stops) != {"finished"}:
        observer.say(_how_to_resume(root, options))
    return "interrupt" not in stops


def _describe(job: Job, options: TuneOptions) -> RunInfo:
    dataset = job.dataset
    roles = (dataset.target, dataset.groups, dataset.times, dataset.weights)
    sampler = make_sampler(options.sampler, job.space, n_trials=job.trials, seed=options.seed)
    return RunInfo(
        data="diabetes" if options.data is None else Path(options.data).name,
        target=dataset.target_name,
        features=list(dataset.features.columns),
        rows_used=dataset.rows_used,
        rows_dropped=dataset.rows_dropped,
        classification=job.classification,
        metric=job.metric.label,
        lower_is_better=job.metric.lower_is_better,
        validation=job.plan.description,
        sampler=sampler.name,
        trials_planned=sampler.total,
        notes=job.notes,
        warnings=list(dataset.warnings),
        started=datetime.now(UTC).isoformat(timespec="seconds"),
        version=__version__,
        data_digest=digest_of([dataset.features, *roles]),
        options=options.with_absolute_paths().saved(),
    )


def _checked_runs(
    root: Path, jobs: list[Job], infos: list[RunInfo], options: TuneOptions, so_far: bool = False
) -> list[_Run]:
    searches = sum(len(job.stages) for job in jobs)
    settings = SearchSettings(
        sampler=options.sampler,
        seed=options.seed,
        engine=options.engine,
        workers=options.workers,
        address=options.address,
        time_budget=options.time_budget and options.time_budget / searches,
        trial_time_limit=options.trial_time_limit,
        race=options.race,
        resume=options.resume,
        so_far=so_far,
    )
    folders = files.target_folders(root, [info.target for info in infos])
    if options.resume:
        files.check_unchanged(root, folders, infos)
    runs = [_Run(*parts, settings) for parts in zip(jobs, infos, folders, strict=True)]
    for run in runs:
        for stage, own_settings in run.searches():
            check_search(run.job.objective(stage), run.job.space, own_settings)
    return runs


def _run_all(runs: list[_Run], options: TuneOptions, observer: Observer) -> list[str]:
    """Why each run stopped."""
    _introduce(runs[0], observer)
    on_ray = options.engine == "ray"
    session = ray_session(options.address, options.workers, observer.say) if on_ray else None
    if on_ray:
        _learn_ahead(runs[0], runs[0].job.plan.main)  # while its head starts
    stops: list[str] = []
    with session or nullcontext():
        for run in runs:
            if stops:
                observer.say("")
                _introduce(run, observer)
            with interrupts.allowed():
                stops.append(_run_one(run, observer).stopped_by)
            if interrupts.received or "interrupt" in stops:
                return [*stops, "interrupt"]
    return stops


def _introduce(run: _Run, observer: Observer) -> None:
    info, space = run.info, run.job.space
    kinds = f"{len(space.branches)} kinds of " if len(space.branches) > len(space.models) else ""
    for note in info.notes:
        observer.say(note)
    for warning in info.warnings:
        observer.warn(warning)
    observer.say(
        f"Predicting {info.target!r} from {len(info.features):,} columns. {info.validation}"
    )
    observer.say(
        f"Searching {kinds}{' and '.join(space.models)} with the {info.sampler} sampler, "
        f"into {run.folder}"
    )


def _run_one(run: _Run, observer: Observer) -> Summary:
    with run.report:
        outcome = _search(run, *run.searches()[0], "Search", observer)
        interrupts.deferred = True
        interrupts.received |= outcome.stopped_by == "interrupt"
        nested: list[Trained] = []
        if not interrupts.received:
            try:
                with interrupts.allowed():
                    nested, cut_short = _outer_winners(run, observer)
                outcome = replace(outcome, stopped_by="time_budget") if cut_short else outcome
            except KeyboardInterrupt:
                interrupts.received = True
        observer.say("Fitting the winner on all rows, and testing it.")
        summary = conclude(run.job, outcome, nested, run.folder)
    observer.finished(run.folder, summary)
    for warning in run.info.warnings:  # Again, as it undermines the scores just shown.
        observer.warn(warning)
    return summary


def _outer_winners(run: _Run, observer: Observer) -> tuple[list[Trained], bool]:
    """Each outer fold's winner, and whether the time budget ended any of their searches."""
    outer, winners, cut_short = run.searches()[1:], [], False
    for number, (stage, settings) in enumerate(outer, 1):
        outcome = _search(run, stage, settings, f"Outer fold {number}/{len(outer)}", observer)
        if outcome.stopped_by == "interrupt":
            raise KeyboardInterrupt
        cut_short |= outcome.stopped_by == "time_budget"
        choice = Choice([(outcome.best, 1.0)])
        if run.job.blends:
            choice = choose(run.job, stage, outcome, blend=True)
        winners.append(train(run.job, choice, (stage.tuning, stage.test)))
    return winners, cut_short


def _search(
    run: _Run, stage: Stage, settings: SearchSettings, title: str, observer: Observer
) -> SearchOutcome:
    job, objective = run.job, run.job.objective(stage)
    run.report.begin_search()
    _learn_ahead(run, stage)
    with observer.searching(title, job.metric) as on_progress:

        def watch(progress: Progress) -> None:
            if progress.latest and stage is job.plan.main:
                interrupts.deferred = True  # There is a model to lose from the moment this ends.
            run.report.update(progress)
            on_progress(progress)

        return run_search(objective, job.space, settings, watch, observer.say, (signal.SIGINT,))


def _learn_ahead(run: _Run, stage: Stage) -> None:
    """Only if every kind is sure to run. Beyond a few folds, a cluster's workers are quicker."""
    job = run.job
    if id(stage) in run.learnt:
        return
    run.learnt.add(id(stage))
    runs_all = run.settings.time_budget is None and (job.trials or math.inf) >= len(
        job.space.branches
    )
    if runs_all and not run.settings.so_far and len(stage.folds) <= MOST_FOLDS_AHEAD:
        learn_scales(job.objective(stage), job.space.probes())


def _how_to_resume(root: Path, options: TuneOptions) -> str:
    command = ["rayscreen", "tune", "--resume", "--out", str(root)]
    for name in ("engine", "address", "workers"):  # A resume does not inherit these.
        if (value := getattr(options, name)) != getattr(TuneOptions, name):
            command += [f"--{name}", str(value)]
    return f"The trials are kept. To go on: {shlex.join(command)}"
