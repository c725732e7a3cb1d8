"""Describing a job in run.json, and holding a resumed job against that description."""

from datetime import UTC, datetime
from pathlib import Path

from rayscreen import __version__
from rayscreen.deploy.cells import listing
from rayscreen.errors import RayscreenError
from rayscreen.runs import folder as files
from rayscreen.runs.folder import RunInfo
from rayscreen.runs.job import Job
from rayscreen.runs.location import with_absolute_paths
from rayscreen.runs.options import TuneOptions
from rayscreen.runs.tables.selection import Dataset
from rayscreen.search.identity import digest_of
from rayscreen.search.samplers import make_sampler


def describe(job: Job, options: TuneOptions) -> RunInfo:
    dataset = job.dataset
    sampler = make_sampler(options.sampler, job.space, n_trials=options.trials, seed=options.seed)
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
        data_digest=_digest(dataset),
        options=with_absolute_paths(options).saved(),
    )


def check_unchanged(root: Path, folders: list[Path], infos: list[RunInfo]) -> None:
    """A search checks the rows that it tunes on; this covers the test rows and the columns."""
    earlier = {folder: files.read_info(folder) for folder in files.run_folders(root)}
    targets = {folder: info.target for folder, info in zip(folders, infos, strict=True)}
    if any(targets.get(folder) != info.target for folder, info in earlier.items()):
        before = _names([info.target for info in earlier.values()])
        raise RayscreenError(
            f"cannot resume: the target changed from {before} to {_names(list(targets.values()))}"
        )
    for folder, info in zip(folders, infos, strict=True):
        _check_same_data(earlier.get(folder, info), info)


def _check_same_data(before: RunInfo, now: RunInfo) -> None:
    if differing := sorted(set(before.features) ^ set(now.features)):
        raise RayscreenError(f"cannot resume: the features changed ({_names(differing)})")
    if before.data_digest != now.data_digest:
        raise RayscreenError(
            f"cannot resume: the data changed (the {now.rows_used:,} rows of {now.data} differ "
            f"from the run's {before.rows_used:,} in their values, groups, times or weights)"
        )


def _names(names: list[str]) -> str:
    return listing(map(repr, names))


def _digest(dataset: Dataset) -> str:
    roles = (dataset.target, dataset.groups, dataset.times, dataset.weights)
    return digest_of([dataset.features, *roles])
