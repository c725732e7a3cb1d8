"""The worker's side of a search, in both engines: what it keeps, and how it starts a batch."""

import threading
from collections.abc import Iterable

import numpy as np
import psutil
from sklearn import config_context

from rayscreen.models.training import TrainContext, Workspace
from rayscreen.qp.gram import DEFAULT_BUDGET
from rayscreen.qp.problem import Array
from rayscreen.search.batch import BatchRun
from rayscreen.search.evaluation import held_out
from rayscreen.search.folds import Fold, FoldCache
from rayscreen.search.objective import Objective
from rayscreen.search.race import RaceRun
from rayscreen.search.records import Batch, Params, Solutions
from rayscreen.system.threads import available_cores, blas_threads, thread_pool


def workspace_bytes(workers: int) -> int:
    """Each worker's memory for kernel matrices: together, at most half of the machine's."""
    return min(DEFAULT_BUDGET, psutil.virtual_memory().total // (2 * workers))


class TrialRunner:
    """What a worker keeps between batches: prepared folds, and a Workspace for each thread."""

    def __init__(self, objective: Objective, worker: str = "", budget: int | None = None) -> None:
        self.objective = objective
        self.worker = worker
        self.folds = FoldCache(objective)
        self._budget = budget or workspace_bytes(1)
        self._workspaces: dict[int, Workspace] = {}

    def workspace(self) -> Workspace:
        thread = threading.get_ident()
        if thread not in self._workspaces:
            self._workspaces[thread] = Workspace(self._budget)
        return self._workspaces[thread]

    def start(
        self, batch: Batch, solutions: Iterable[Solutions], cancel: threading.Event | None = None
    ) -> BatchRun:
        """`solutions` holds the batch's sources. One that is missing costs only time."""
        stored = {trial: starts for parcel in solutions for trial, starts in parcel.items()}
        return (RaceRun if batch.race else BatchRun)(
            self, batch, stored, cancel or threading.Event()
        )


def out_of_fold(
    objective: Objective, params: Params, workers: int | None = None
) -> tuple[Array, Array]:
    """The test rows of all folds, fold after fold, and a candidate's predictions for them."""
    setup, cores = objective.resolve(params), workers or available_cores()
    workers = min(cores, len(objective.folds))
    runner, cancel = TrialRunner(objective, budget=workspace_bytes(workers)), threading.Event()

    def predict(index: int) -> Array:
        context = TrainContext(
            threads=cores // workers, workspace=runner.workspace(), cancel=cancel
        )
        with config_context(**objective.config):
            fold = Fold(objective, setup, index)
            fit = setup.model.train(fold.data, context)
            return fold.preprocessing.restore(held_out(fit))

    with blas_threads(1), thread_pool(workers) as pool:
        try:
            predictions = list(pool.map(predict, range(len(objective.folds))))
        finally:
            cancel.set()
    return np.concatenate([test for _, test in objective.folds]), np.concatenate(predictions)
