"""SearchCV: GridSearchCV's interface on our solver, samplers and engines."""

import copy
import math
import os
import signal
import time
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from joblib import effective_n_jobs
from sklearn import get_config
from sklearn.base import is_classifier
from sklearn.callback import with_callbacks
from sklearn.model_selection import GridSearchCV, check_cv
from sklearn.utils import check_random_state, indexable
from sklearn.utils.metadata_routing import process_routing
from sklearn.utils.validation import check_is_fitted

from rayscreen.errors import RayscreenError
from rayscreen.models.registry import MODELS, from_sklearn
from rayscreen.search.engines.ray_tune.session import is_ray_driver, reserved_cores
from rayscreen.search.evaluation import n_model_features, refit
from rayscreen.search.feedback import Feedback, announce, explain_failure, warn_of_faults
from rayscreen.search.objective import Objective
from rayscreen.search.pipeline import unwrap
from rayscreen.search.records import Params, SearchOutcome, SearchSettings
from rayscreen.search.results import cv_results, grid_rows, to_study, without_unconverged
from rayscreen.search.run import NoWinnerError, run_search
from rayscreen.search.samplers.random import RandomizedSpace
from rayscreen.search.scoring import SINGLE
from rayscreen.search.space import Space, make_space

if TYPE_CHECKING:
    from optuna import Study


class SearchCV(GridSearchCV):
    """A hyperparameter search for support vector models. See docs/scikit-learn.md.

    `estimator` is anything that GridSearchCV takes. The fast route serves ours, and scikit-learn's
    SVR and SVC: bare, last in a Pipeline, or inside a TransformedTargetRegressor. `space` is a
    `param_grid`, `param_distributions`, a YAML file or the name of a packaged space.
    """

    def __init__(
        self,
        estimator: Any,
        space: Any = None,
        sampler: Any = "auto",
        n_trials: int | None = None,
        cv: Any = 5,
        scoring: Any = None,
        engine: str = "auto",
        n_jobs: int | None = -1,
        refit: Any = True,
        random_state: Any = None,
        *,
        race: bool = False,
        time_budget: float | None = None,
        trial_time_limit: float | None = None,
        address: str | None = None,
        folder: Any = None,
        resume: bool = False,
        error_score: float | str = math.nan,
        return_train_score: bool = False,
        verbose: int = 0,
        pre_dispatch: int | str = "2*n_jobs",
        param_grid: Any = None,
        param_distributions: Any = None,
        n_iter: int | None = None,
    ) -> None:
        self.estimator = estimator
        self.space = space
        self.sampler = sampler
        self.n_trials = n_trials
        self.cv = cv
        self.scoring = scoring
        self.engine = engine
        self.n_jobs = n_jobs
        self.refit = refit
        self.random_state = random_state
        self.race = race
        self.time_budget = time_budget
        self.trial_time_limit = trial_time_limit
        self.address = address
        self.folder = folder
        self.resume = resume
        self.error_score = error_score
        self.return_train_score = return_train_score
        self.verbose = verbose
        self.pre_dispatch = pre_dispatch
        self.param_grid = param_grid
        self.param_distributions = param_distributions
        self.n_iter = n_iter

    @with_callbacks
    def fit(self, X: Any, y: Any = None, **params: Any) -> Self:
        """Search, then refit the winner. `params` may hold `groups` and `sample_weight`."""
        self._check_arguments()
        for name in [name for name in vars(self) if name.endswith("_")]:
            delattr(self, name)
        objective, settings = self._objective(X, y, params), self._settings()
        space = self._space(objective)
        feedback = Feedback(self, objective, in_process=settings.engine == "local")
        try:
            outcome = run_search(
                objective, space, settings, feedback.listener, announce, (signal.SIGINT,)
            )
        except NoWinnerError as error:
            trials = grid_rows(error.results, space) if space.is_grid else error.results
            raise RayscreenError(explain_failure(trials, objective) or str(error)) from None
        feedback.end_search()
        self._keep_results(objective, space, outcome)
        if outcome.stopped_by == "interrupt":
            # The results stay on the object, but a loop around the search must stop as well.
            raise KeyboardInterrupt
        if self.refit:
            self._refit(objective, settings.workers)
        feedback.end()
        return self

    def __sklearn_clone__(self) -> Self:
        """Clones share the sampler, which `fit` leaves as it is. Some of Optuna's hold a lock."""
        plain = copy.copy(self)
        plain.sampler = None
        unfitted = super(SearchCV, plain).__sklearn_clone__()
        unfitted.sampler = self.sampler
        return unfitted

    def to_study(self, storage: Any = None, name: str = "rayscreen") -> "Study":
        """The trials as an Optuna study, for its plots and its dashboard."""
        check_is_fitted(self)
        distinct = {trial.number: trial for trial in self.trials_}
        return to_study(distinct.values(), storage=storage, name=name)

    def _check_arguments(self) -> None:
        for names in (("space", "param_grid", "param_distributions"), ("n_trials", "n_iter")):
            if len(given := [name for name in names if getattr(self, name) is not None]) > 1:
                raise RayscreenError(f"give only one of {' and '.join(given)}")
        if self.error_score != "raise" and not isinstance(self.error_score, Real):
            raise RayscreenError(f"error_score is a number or 'raise', not {self.error_score!r}")
        if self.n_jobs is not None and (not isinstance(self.n_jobs, Integral) or self.n_jobs == 0):
            raise RayscreenError(f"n_jobs is a whole number other than 0, not {self.n_jobs!r}")
        if isinstance(self.scoring, list | tuple | set | dict):
            self._check_refit_name(list(map(str, self.scoring)))

    def _check_refit_name(self, names: list[str]) -> None:
        if self.refit and not callable(self.refit) and self.refit not in names:
            raise RayscreenError(
                "For multi-metric scoring, the parameter refit must be set to a scorer key or a "
                f"callable to refit, or to False, not {self.refit!r}. The keys: {', '.join(names)}"
            )

    def _objective(self, X: Any, y: Any, params: Params) -> Objective:
        X, y = indexable(X, y)
        fit_params, score_params, split_params = self._route(params)
        splitter = check_cv(self.cv, y, classifier=is_classifier(self.estimator))
        objective = Objective(
            self.estimator,
            X,
            y,
            _folds(splitter, X, y, split_params),
            self.scoring,
            primary=self.refit if isinstance(self.refit, str) else None,
            fit_params=fit_params,
            score_params=score_params,
            train_scores=bool(self.return_train_score),
            raise_errors=self.error_score == "raise",
        )
        # One row has no R², so GridSearchCV would give NaN for every candidate.
        one_row = all(len(test) == 1 for _, test in objective.data.folds)
        is_r2 = objective.scoring.metric == "r2" and objective.data.vector is not None
        objective.pooled = one_row and is_r2
        if score_params and not get_config()["enable_metadata_routing"]:
            for name in objective.scoring.ignoring("sample_weight"):
                scorer = f"{name}={objective.scoring.scorers[name]}"
                message = f"The scoring {scorer} does not support sample_weight: it is unweighted"
                warnings.warn(message, stacklevel=4)
        return objective

    def _route(self, params: Params) -> tuple[Params, Params, Params]:
        """The arguments of `fit` that are for the estimator, the scorers and the splitter."""
        if get_config()["enable_metadata_routing"]:
            routed = process_routing(self, "fit", **params)
            # The scorers' arguments keep the caller's names, as each scorer has its own aliases.
            names = {name: name for name, value in params.items() if value is not None}
            scored = process_routing(self, "fit", **names).scorer.score.values()
            score_params = {name: params[name] for name in scored}
            return routed.estimator.fit, score_params, routed.splitter.split
        fit_params = {name: value for name, value in params.items() if name != "groups"}
        weights = params.get("sample_weight")
        score_params = {} if weights is None else {"sample_weight": weights}
        return fit_params, score_params, {"groups": params.get("groups")}

    def _space(self, objective: Objective) -> Space:
        specs = (self.space, self.param_grid, self.param_distributions)
        spec = next((spec for spec in specs if spec is not None), None)
        if not isinstance(spec, str | os.PathLike | None):
            space = make_space(spec, n_features=1)
            is_theirs = self._is_randomized() and _suits_parameter_sampler(spec)
            return RandomizedSpace(space.branches, distributions=spec) if is_theirs else space
        try:
            final = from_sklearn(unwrap(self.estimator)[1])
        except RayscreenError as error:
            raise RayscreenError(f"{error}. For any other, give the space as a dict") from None
        own = next(name for name, model in MODELS.items() if isinstance(final, model))
        written = make_space(spec, n_features=1)
        if written.prepares:
            raise RayscreenError(
                f"the space {spec} prepares a table, which only the command does: in Python, put "
                "LearntScaler, SpectraTransformer or TransformedTargetRegressor in the estimator"
            )
        named = written.models
        # A file that compares families keeps them all; any other is for the estimator's.
        models = None if len(named) > 1 else [own]
        return make_space(spec, n_features=n_model_features(objective), models=models)

    def _is_randomized(self) -> bool:
        """Whether it was called as RandomizedSearchCV is."""
        named = self.n_iter is not None or self.param_distributions is not None
        return named and self.sampler == "auto"

    def _settings(self) -> SearchSettings:
        engine = self.engine
        if engine == "auto":
            engine = "ray" if self.address is not None or is_ray_driver() else "local"
        sampler, n_trials = self.sampler, self.n_iter if self.n_trials is None else self.n_trials
        if self._is_randomized():
            sampler, n_trials = "random", 10 if n_trials is None else n_trials
        seed = self.random_state
        if not isinstance(seed, Integral):
            seed = None if seed is None else check_random_state(seed).randint(2**31 - 1)
        if self.n_jobs == -1 or (engine == "ray" and self.n_jobs is None):
            workers = None
        else:
            workers = effective_n_jobs(self.n_jobs)
        if engine == "local" and (self.n_jobs or 0) < 0 and (cores := reserved_cores()) is not None:
            workers = max(int(cores) + 1 + (self.n_jobs or 0), 1)
        return SearchSettings(
            sampler=sampler,
            n_trials=n_trials,
            seed=None if seed is None else int(seed),
            engine=engine,
            workers=workers,
            address=self.address,
            time_budget=self.time_budget,
            trial_time_limit=self.trial_time_limit,
            race=bool(self.race),
            folder=self.folder,
            resume=bool(self.resume),
        )

    def _keep_results(self, objective: Objective, space: Space, outcome: SearchOutcome) -> None:
        names, scorers = list(outcome.best.means), objective.scoring.scorers
        self.multimetric_ = objective.scoring.several or names != [SINGLE]
        self.scorer_ = scorers if objective.scoring.several else scorers[SINGLE]
        self.n_splits_ = len(objective.data.folds)
        self.trials_, self.stopped_by_ = outcome.results, outcome.stopped_by
        if outcome.sampler == "grid":
            self.trials_ = grid_rows(outcome.results, space)
        rows = list(self.trials_)
        if space.named:
            rows = [replace(row, params=objective.resolver.settable(row.params)) for row in rows]
        error_score = math.nan if isinstance(self.error_score, str) else self.error_score
        self.cv_results_ = cv_results(rows, self.n_splits_, error_score, objective.train_scores)
        warn_of_faults(self.trials_, objective, error_score)
        if self.multimetric_:
            self._check_refit_name(names)
        if callable(self.refit):
            self.best_index_ = self._checked_index(
                self.refit(without_unconverged(self.cv_results_))
            )
        elif self.refit or not self.multimetric_:
            self.best_index_ = [trial.number for trial in self.trials_].index(outcome.best.number)
            self.best_score_ = outcome.best.score
        else:
            return
        self.best_params_ = rows[self.best_index_].params

    def _checked_index(self, index: Any) -> int:
        if not isinstance(index, Integral):
            raise TypeError("best_index_ returned is not an integer")
        if not 0 <= int(index) < len(self.trials_):
            raise IndexError("best_index_ index out of range")
        if (status := self.trials_[index].status) != "ok":
            raise RayscreenError(f"refit chose candidate {index}, whose status is {status!r}")
        return int(index)

    def _refit(self, objective: Objective, workers: int | None) -> None:
        began, best = time.perf_counter(), self.trials_[self.best_index_]
        self.best_estimator_ = refit(objective, best.params, workers, best.route)
        self.refit_time_ = time.perf_counter() - began
        if hasattr(self.best_estimator_, "feature_names_in_"):
            self.feature_names_in_ = self.best_estimator_.feature_names_in_


def _suits_parameter_sampler(spec: Any) -> bool:
    grids = [spec] if isinstance(spec, dict) else spec
    return isinstance(grids, list) and all(
        isinstance(values, Sequence | np.ndarray) or hasattr(values, "rvs")
        for grid in grids
        for values in grid.values()
    )


def _folds(splitter: Any, X: Any, y: Any, params: Params) -> Iterator[tuple[Any, Any]]:
    folds, count = list(splitter.split(X, y, **params)), splitter.get_n_splits(X, y, **params)
    if len(folds) != count:
        raise RayscreenError(
            "cv.split and cv.get_n_splits return inconsistent results. "
            f"Expected {count} splits, got {len(folds)}"
        )
    yield from folds
