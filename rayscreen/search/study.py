"""A search's results as an Optuna study, for Optuna's plots and dashboard."""

from collections import defaultdict
from collections.abc import Iterable
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from rayscreen.errors import RayscreenError
from rayscreen.search.records import TrialResult
from rayscreen.search.space.dimensions import is_number, spans_decades
from rayscreen.search.space.identity import describe_value

if TYPE_CHECKING:
    from optuna import Study
    from optuna.distributions import BaseDistribution
    from optuna.trial import FrozenTrial


def new_study(**options: Any) -> "Study":
    """`optuna.create_study` without its log line; the user's verbosity stays as it was."""
    import optuna

    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(max(verbosity, optuna.logging.WARNING))
    try:
        return optuna.create_study(direction="maximize", **options)
    finally:
        optuna.logging.set_verbosity(verbosity)


def to_study(
    trials: Iterable[TrialResult],
    *,
    storage: Any = None,
    name: str = "rayscreen",
) -> "Study":
    """A new study of the trials: in memory, or in `storage`, such as "sqlite:///study.db"."""
    from optuna.exceptions import DuplicatedStudyError

    results = list(trials)
    values = defaultdict(list)
    for result in results:
        for parameter, value in result.params.items():
            values[parameter].append(describe_value(value))
    distributions = {parameter: _distribution(seen) for parameter, seen in values.items()}
    try:
        study = new_study(storage=storage, study_name=name)
    except DuplicatedStudyError:
        raise RayscreenError(f"the storage already has a study named {name!r}") from None
    study.add_trials(_trial(result, distributions) for result in results)
    return study


def _distribution(values: list[Any]) -> "BaseDistribution":
    from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

    if not all(map(is_number, values)):
        return CategoricalDistribution(list(dict.fromkeys(values)))
    low, high = min(values), max(values)
    if all(isinstance(value, int) for value in values):
        return IntDistribution(low, high, log=spans_decades(low, high))
    return FloatDistribution(low, high, log=spans_decades(low, high))


def _trial(result: TrialResult, distributions: dict[str, "BaseDistribution"]) -> "FrozenTrial":
    from optuna.trial import TrialState, create_trial

    states = {"ok": TrialState.COMPLETE, "pruned": TrialState.PRUNED}
    trial = create_trial(
        state=states.get(result.status, TrialState.FAIL),
        value=result.score if result.status == "ok" else None,
        params={name: describe_value(value) for name, value in result.params.items()},
        distributions={name: distributions[name] for name in result.params},
        user_attrs={
            "trial": result.number,
            "status": result.status,
            "source_trial": result.source_trial,
            "screened_proved": result.screened_proved,
            "screened_set_aside": result.screened_set_aside,
        },
    )
    if trial.datetime_complete is not None:
        trial.datetime_start = trial.datetime_complete - timedelta(seconds=result.seconds)
    return trial
