"""A few candidates' predictions for each fold's test rows, from which a blend is chosen."""

from itertools import product
from threading import Event
from typing import Any

from sklearn import config_context

from rayscreen.models.training import TrainContext
from rayscreen.qp.problem import Array
from rayscreen.search.batch import TrialRunner, workspace_bytes
from rayscreen.search.candidate import Candidate
from rayscreen.search.evaluation import Fold, held_out
from rayscreen.search.objective import Objective
from rayscreen.search.records import Params
from rayscreen.system.threads import available_cores, side_by_side


def out_of_fold(objective: Objective, chosen: list[Params]) -> list[list[tuple[Any, Array]]]:
    """For each candidate and fold, its classes and its margins or predictions for the test rows."""
    n_folds, cores = len(objective.data.folds), available_cores()
    fits = list(product(map(objective.resolver.resolve, chosen), range(n_folds)))
    workers = min(cores, len(fits))
    runner = TrialRunner(objective, budget=workspace_bytes(workers))

    def predict(which: tuple[Candidate, int], cancel: Event) -> tuple[Any, Array]:
        context = TrainContext(
            threads=cores // workers, workspace=runner.workspace(), cancel=cancel
        )
        with config_context(**objective.config):
            fold = Fold(objective, *which)
            fit = which[0].model.train(fold.data, context)
            assert fit.held_out is not None
            if fold.classifier:
                return fit.machine.classes, fit.machine.margins(fit.held_out)
            return None, fold.preprocessing.restore(held_out(fit))[:, None]

    found = side_by_side(predict, fits, workers)
    return [found[first : first + n_folds] for first in range(0, len(fits), n_folds)]
