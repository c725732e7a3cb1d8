"""The model families by name, and when they can stand in for those of scikit-learn."""

from contextlib import suppress
from typing import Any

import numpy as np
import sklearn.svm
from scipy.linalg.lapack import dpotrf

from rayscreen.deploy.kernel import dense
from rayscreen.errors import RayscreenError
from rayscreen.models.base import ScreenedEstimator
from rayscreen.models.svc import SVC
from rayscreen.models.svr import SVR
from rayscreen.models.training import TrainingSet
from rayscreen.models.twin import TSVR, TWSVR
from rayscreen.models.twsvm import TWSVM

MODELS: dict[str, type[ScreenedEstimator]] = {
    "svr": SVR,
    "tsvr": TSVR,
    "twsvr": TWSVR,
    "svc": SVC,
    "twsvm": TWSVM,
}
_COUNTERPARTS = {sklearn.svm.SVR: SVR, sklearn.svm.SVC: SVC}
# A kernel of the user's is judged on this many rows, as all of them would cost more than a search.
_JUDGED_ROWS = 200
_MIRRORED_ROWS = 16  # of those, for symmetry
_ROUNDING = 1e-7  # of the trace: what float32 entries can take from an eigenvalue


def from_sklearn(estimator: Any) -> ScreenedEstimator:
    """Our estimator with the same parameters. One that we cannot honour is refused by name."""
    if isinstance(estimator, ScreenedEstimator):
        return estimator
    family = _COUNTERPARTS.get(type(estimator))
    if family is None:
        raise RayscreenError(
            f"cannot tune {type(estimator).__name__}: the model must be scikit-learn's SVR or "
            f"SVC, or rayscreen's {', '.join(model.__name__ for model in MODELS.values())}"
        )
    known, defaults = family().get_params(), type(estimator)().get_params()
    changed = {
        name: value
        for name, value in estimator.get_params(deep=False).items()
        if not np.array_equal(value, defaults[name])
    }
    for name, value in changed.items():
        # Turning off what we lack, as `probability=False` does, asks for nothing.
        if name not in known and value is not False:
            raise RayscreenError(f"rayscreen's {family.__name__} cannot honour {name}={value!r}")
    converted = family(**{name: value for name, value in changed.items() if name in known})
    converted.check_params()
    # It counts LIBSVM's iterations, which say nothing of how many steps our solver needs.
    converted.max_iter = -1
    return converted


def counterpart(estimator: Any) -> ScreenedEstimator | None:
    """As `from_sklearn`, but None for what that refuses."""
    with suppress(RayscreenError):
        return from_sklearn(estimator)
    return None


def is_convex(model: Any) -> bool | None:
    """Whether the kernel is positive semidefinite; None if only the data can tell.

    With any other, the solution depends on the solver's path, so only LIBSVM gives LIBSVM's.
    """
    if callable(model.kernel) or model.kernel == "precomputed":
        return None
    return model.kernel != "poly" or bool(model.coef0 >= 0)


def is_convex_on(model: Any, data: TrainingSet) -> bool:
    """What `is_convex` leaves open. A kernel function may raise, if it wants other input."""
    rows = slice(None, None, 1 + (len(data.y) - 1) // _JUDGED_ROWS)
    points = data.X[rows]
    block = model.kernel(points, points) if callable(model.kernel) else points[:, rows]
    block = np.array(dense(block), dtype=np.float64)
    slack = _ROUNDING * np.trace(block)
    if not np.abs(block[:_MIRRORED_ROWS] - block.T[:_MIRRORED_ROWS]).max() <= slack:
        return False
    block.flat[:: len(block) + 1] += slack
    return dpotrf(block.T, lower=True, clean=False, overwrite_a=True)[1] == 0


def with_counterparts(estimator: Any, weighted: bool) -> Any:
    """Put ours in the place of each SVR or SVC inside `estimator` that it would equal."""
    from sklearn.ensemble import BaseEnsemble

    parts, replaced = estimator.get_params(deep=True), {}
    for name, part in parts.items():
        if type(part) not in _COUNTERPARTS or hasattr(part, "support_"):  # fitted, so frozen
            continue
        owners = [estimator, *(parts[key] for key in parts if name.startswith(key + "__"))]
        # A search may go on to set anything, and an ensemble passes weights of its own.
        if any(
            hasattr(owner, "param_grid") or hasattr(owner, "param_distributions")
            for owner in owners
        ):
            continue
        has_weights = weighted or any(isinstance(owner, BaseEnsemble) for owner in owners)
        ours = counterpart(part)
        if ours is not None and is_convex(ours) and not (has_weights and _scales_gamma(ours)):
            replaced[name] = with_requests(ours, part)
    return estimator.set_params(**replaced) if replaced else estimator


def _scales_gamma(model: ScreenedEstimator) -> bool:
    """Ours then counts whole-number weights as repeated rows, and scikit-learn's does not."""
    return model.gamma == "scale" and model.kernel != "linear"


def with_requests(ours: Any, given: Any) -> Any:
    """Make a converted estimator ask for the metadata that the user's does."""
    if ours is not given and sklearn.get_config()["enable_metadata_routing"]:
        requests = given.get_metadata_routing()
        ours.set_fit_request(**requests.fit.requests).set_score_request(**requests.score.requests)
    return ours
