"""The model families by name, and their counterparts in scikit-learn."""

from typing import Any

import numpy as np
import sklearn.svm

from rayscreen.errors import RayscreenError
from rayscreen.models.base import ScreenedEstimator
from rayscreen.models.svc import SVC
from rayscreen.models.svr import SVR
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
