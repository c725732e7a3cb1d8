"""What SearchCV tells its caller: printed lines, scikit-learn's callbacks, and warnings.

Programs filter warnings and match errors by their words, so the key phrases are GridSearchCV's.
"""

import math
import sys
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from typing import Any, TextIO

from sklearn.exceptions import FitFailedWarning
from sklearn.utils import get_tags

from rayscreen.search.evaluation import NOT_FINITE
from rayscreen.search.objective import Objective, Task, take
from rayscreen.search.records import Progress, TrialResult, format_params

_MOST_CAUSES = 10


class Feedback:
    """One `fit`'s progress.

    Callbacks follow the general route's fits `in_process`. Of others they hear when the trial ends.
    """

    def __init__(self, search: Any, objective: Objective, in_process: bool) -> None:
        self._search = search
        self._data = data = objective.data
        self._has_callbacks = bool(getattr(search, "_skl_callbacks", ()))
        self.listener = self._on_progress if search.verbose or self._has_callbacks else None
        self._all_rows = {"X": data.X, "y": data.y, "metadata": _weights(data.fit_params)}
        self._root = search._init_callback_context(max_subtasks=1 + bool(search.refit))
        self._root.call_on_fit_task_begin(estimator=search, **self._all_rows)
        self._trials: Any = None
        self._reported: set[Task] = set()
        if self._has_callbacks and in_process:
            objective.watch = self._watch

    def end_search(self) -> None:
        if self._trials is not None:
            self._trials.call_on_fit_task_end(estimator=self._search)

    def end(self) -> None:
        if self._search.refit:
            self._report(None)
        self._root.call_on_fit_task_end(estimator=self._search, **self._all_rows)

    def _on_progress(self, progress: Progress) -> None:
        if self._trials is None:
            self._begin(progress.total - progress.done)
        first = progress.done - len(progress.latest) + 1
        for count, trial in enumerate(progress.latest, first):
            for line in self._lines(trial):
                announce(f"[{count}/{progress.total}] {line}", sys.stdout)
            for fold in range(len(self._data.folds)) if self._has_callbacks else ():
                self._report((trial.number, fold))

    def _begin(self, candidates: int) -> None:
        folds = len(self._data.folds)
        self._trials = self._root.subcontext(
            task_name="search", max_subtasks=folds * candidates, sequential_subtasks=False
        ).call_on_fit_task_begin(estimator=self._search)
        if self._search.verbose:
            fits = f"totalling {folds * candidates} fits"
            announce(
                f"Fitting {folds} folds for each of {candidates} candidates, {fits}", sys.stdout
            )

    def _lines(self, trial: TrialResult) -> Iterator[str]:
        """`verbose=2` gives a line for each candidate, and more gives one for each fold."""
        params, verbose = format_params(trial.params, spec=""), self._search.verbose
        if verbose > 2 and trial.status == "ok":
            for fold, seconds in enumerate(trial.fit_times):
                scores = " ".join(_fold_score(trial, name, fold) for name in trial.test_scores)
                yield f"fold {fold + 1}; {params}; {scores}; {seconds:.2f} s"
        elif verbose > 1:
            end = f"score={trial.score:.4g}" if trial.status == "ok" else trial.status
            yield f"{params}; {end}; {trial.seconds:.2f} s"

    def _report(self, task: Task) -> None:
        with self._watch(None, task):
            pass

    @contextmanager
    def _watch(self, estimator: Any, task: Task) -> Iterator[None]:
        """Call the hooks around a task, once only, and hand the callbacks on to its estimator."""
        if task in self._reported:
            yield
            return
        self._reported.add(task)
        if task is None:
            context, rows = self._root.subcontext("refit-with-best-params"), self._all_rows
        else:
            number = task[0] * len(self._data.folds) + task[1]
            context = self._trials.subcontext("candidate-split-evaluation", number)
            rows = self._training_rows(task[1])
        with nullcontext() if estimator is None else context.propagate_callback_context(estimator):
            context.call_on_fit_task_begin(estimator=self._search, **rows)
            try:
                yield
            finally:
                context.call_on_fit_task_end(estimator=self._search, **rows)

    def _training_rows(self, fold: int) -> dict[str, Any]:
        data, train = self._data, self._data.folds[fold][0]
        # scikit-learn calls these only for a callback that asks for them.
        return {
            "X": partial(data.features, train, train, get_tags(self._search).input_tags.pairwise),
            "y": partial(take, data.y, train),
            "metadata": lambda: _weights(data.cut(data.fit_params, train)),
        }


def _weights(fit_params: dict[str, Any]) -> dict[str, Any] | None:
    weights = fit_params.get("sample_weight")
    return None if weights is None else {"sample_weight": weights}


def _fold_score(trial: TrialResult, name: str, fold: int) -> str:
    test = f"{trial.test_scores[name][fold]:.3f}"
    if name in trial.train_scores:
        return f"{name}=(train={trial.train_scores[name][fold]:.3f}, test={test})"
    return f"{name}={test}"


def announce(message: str, stream: TextIO | None = None) -> None:
    with suppress(OSError):  # A closed pipe or terminal must not cost the search.
        print(message, file=stream or sys.stderr)


def warn_of_faults(trials: Sequence[TrialResult], objective: Objective, error_score: float) -> None:
    n_folds = len(objective.data.folds)
    failed, lines = _failed_fits(trials, n_folds), []
    if failed:
        lines.append(
            f"{failed.total()} fits failed out of a total of {len(trials) * n_folds}. The score on "
            f"these train-test partitions for these parameters will be set to {error_score}."
            + _details(failed)
        )
    others = Counter(trial.error for trial in trials if trial.error not in {"", *failed})
    for cause, count in others.most_common(_MOST_CAUSES):
        if not cause.startswith(NOT_FINITE):
            lines.append(f"{count} of {len(trials)} candidates lack a score: {cause}")
    if lines:
        warnings.warn("\n".join(lines), FitFailedWarning, stacklevel=5)
    scored = [t for t in trials if not t.error or t.error.startswith(NOT_FINITE)]
    tests = [score for trial in scored for score in trial.means.values()]
    trains = [
        sum(scores) for trial in scored if trial.means for scores in trial.train_scores.values()
    ]
    for rows, scores in (("test", tests), ("train", trains)):
        if not all(map(math.isfinite, scores)):
            warnings.warn(f"One or more of the {rows} scores are non-finite", stacklevel=5)


def explain_failure(trials: Sequence[TrialResult], objective: Objective) -> str | None:
    """For a search without a winner, if that is because nothing could be fitted."""
    failed = _failed_fits(trials, len(objective.data.folds))
    if not failed or failed.total() < len(trials) * len(objective.data.folds):
        return None
    return (
        f"All the {failed.total()} fits failed: your model is misconfigured, or does not suit the "
        f"data.{_details(failed)}"
    )


def _failed_fits(trials: Sequence[TrialResult], n_folds: int) -> Counter[str]:
    """By cause. A fold whose fit failed has spent no time on scoring."""
    failed: Counter[str] = Counter()
    for trial in trials:
        if trial.status == "failed":
            failed[trial.error] += n_folds - sum(map(bool, trial.score_times))
    return +failed


def _details(failed: Counter[str]) -> str:
    causes = failed.most_common(_MOST_CAUSES)
    return "".join(f"\n{n} fits failed with the following error: {cause}" for cause, n in causes)
