"""Running a search from start to end, on either engine."""

import secrets
import signal
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from importlib import import_module
from numbers import Integral, Real
from typing import Any

from rayscreen.errors import RayscreenError
from rayscreen.models.warmup import compile_solver
from rayscreen.search.coordinator import Coordinator
from rayscreen.search.identity import identify
from rayscreen.search.log import TrialLog, lock_folder
from rayscreen.search.objective import Objective
from rayscreen.search.records import Progress, SearchOutcome, SearchSettings, TrialResult
from rayscreen.search.samplers import Sampler, make_sampler
from rayscreen.search.space import Space
from rayscreen.system import clock

# Imported on use, as Ray takes a second to import.
ENGINES = {
    "local": "rayscreen.search.engines.local",
    "ray": "rayscreen.search.engines.ray_tune.session",
}


class NoWinnerError(RayscreenError):
    """Every trial ran, and none has a score."""

    results: tuple[TrialResult, ...] = ()


def check_search(objective: Objective, space: Space, settings: SearchSettings) -> None:
    """Raise whatever `run_search` would refuse, without starting or writing anything."""
    _check_settings(settings)
    _check_names(objective, space)
    _make_sampler(space, settings)
    if settings.folder is not None:
        log = TrialLog(settings.folder, objective, space)
        log.check(identify(objective, space, settings.race), settings.resume)
        log.read()


def run_search(
    objective: Objective,
    space: Space,
    settings: SearchSettings,
    on_progress: Callable[[Progress], None] | None = None,
    announce: Callable[[str], None] = print,
    signals: tuple[signal.Signals, ...] = (signal.SIGINT, signal.SIGTERM),
) -> SearchOutcome:
    """Run trials until the sampler is exhausted, the budget is spent or one of `signals` comes.

    Raises if no trial succeeded: KeyboardInterrupt after a signal, else an error with the cause.
    """
    _check_settings(settings)
    _check_names(objective, space)
    with ExitStack() as stack:
        stack.enter_context(clock.ticking())
        if settings.folder is None:
            coordinator = Coordinator(objective, _make_sampler(space, settings), settings)
        else:
            stack.enter_context(lock_folder(settings.folder))
            log = TrialLog(settings.folder, objective, space)
            coordinator = _with_log(log, objective, space, settings)
            stack.callback(log.end, announce)
        if settings.so_far and not coordinator.finished:
            coordinator.stop("interrupt")
        if on_progress is not None:
            coordinator.listeners.append(on_progress)
        if settings.engine == "local" and not coordinator.finished:
            compile_solver(announce)  # Ray's session does it while Ray starts
        if on_progress is not None:
            on_progress(coordinator.progress())
        with _stopping_on(signals, coordinator):
            if not coordinator.finished:
                engine = import_module(ENGINES[settings.engine])
                engine.run(coordinator, objective, settings, announce)
    return _outcome(coordinator, settings)


def _check_settings(settings: SearchSettings) -> None:
    if settings.engine not in ENGINES:
        raise RayscreenError(f"the engine is {' or '.join(ENGINES)}, not {settings.engine!r}")
    if settings.address is not None and settings.engine != "ray":
        raise RayscreenError("an address needs the ray engine")
    if settings.resume and settings.folder is None:
        raise RayscreenError("resuming needs the folder of the earlier search")
    for name, value, kind in (
        ("the number of workers", settings.workers, Integral),
        ("the time budget", settings.time_budget, Real),
        ("the time limit for a trial", settings.trial_time_limit, Real),
    ):
        if value is not None and not (isinstance(value, kind) and value > 0):
            raise RayscreenError(f"{name} must be a positive number, not {value!r}")


def _check_names(objective: Objective, space: Space) -> None:
    # A number cannot make a name unknown, so of probes that differ only in numbers one will do.
    kinds = {
        tuple((name, isinstance(value, float) or id(value)) for name, value in each.items()): each
        for each in space.probes()
    }
    for params in kinds.values():
        objective.resolver.resolve(params)


def _make_sampler(space: Space, settings: SearchSettings) -> Sampler:
    return make_sampler(settings.sampler, space, n_trials=settings.n_trials, seed=settings.seed)


def _with_log(
    log: TrialLog, objective: Objective, space: Space, settings: SearchSettings
) -> Coordinator:
    """A coordinator that has replayed the log, and adds to it."""
    identity = identify(objective, space, settings.race)
    # An unseeded search records the seed that it draws, so that a resume goes on with its draws.
    seeds = (settings.seed, log.check(identity, settings.resume), secrets.randbits(31))
    seed = int(next(seed for seed in seeds if seed is not None))
    sampler, earlier = _make_sampler(space, replace(settings, seed=seed)), log.read()
    coordinator = Coordinator(objective, sampler, settings, earlier)
    header = {
        "metric": objective.scoring.metric,
        "greater_is_better": objective.scoring.greater_is_better,
        "sampler": sampler.name,
        "total": coordinator.total,
        "seed": seed,
        "identity": identity,
    }
    log.begin(header, coordinator.results.values())
    coordinator.listeners.append(lambda progress: log.append(progress.latest))
    return coordinator


@contextmanager
def _stopping_on(signals: tuple[signal.Signals, ...], coordinator: Coordinator) -> Iterator[None]:
    """The first signal lets the engine wind down and report; a second one breaks in."""

    def handle(*_: Any) -> None:
        if coordinator.cancel.is_set():
            raise KeyboardInterrupt
        coordinator.stop("interrupt")

    in_main = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, handle) for number in signals if in_main}
    try:
        yield
    except KeyboardInterrupt:
        coordinator.stop("interrupt")
    finally:
        for number, handler in previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


def _outcome(coordinator: Coordinator, settings: SearchSettings) -> SearchOutcome:
    if coordinator.error is not None:
        raise coordinator.error
    results = tuple(result for _, result in sorted(coordinator.results.items()))
    stopped_by = coordinator.stopped_by or "finished"
    if coordinator.leaders:
        best, sampler = coordinator.leaders[0], coordinator.sampler.name
        return SearchOutcome(results, best, stopped_by, coordinator.elapsed, sampler)
    if stopped_by == "interrupt":
        raise KeyboardInterrupt
    if not results and stopped_by == "time_budget":
        raise RayscreenError(
            f"no trial finished within the time budget of {settings.time_budget:g} s"
        )
    causes = Counter(result.error for result in results if result.error)
    cause = max(causes, key=causes.__getitem__, default="none could be scored")
    others = f" (and {len(causes) - 1} other causes)" if len(causes) > 1 else ""
    error = NoWinnerError(f"all {len(results)} trials failed: {cause}{others}")
    error.results = results
    raise error
