import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.exceptions import NotFittedError

from rayscreen import SVR, RayscreenError
from rayscreen.models.convert import to_sklearn

X = np.random.default_rng(0).normal(size=(50, 3))
Y = X[:, 0] * X[:, 1] + X[:, 2]
FRAME = pd.DataFrame(X, columns=["a", "b", "c"])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("estimator", "data"),
    [
        (SVR(), FRAME),
        (SVR(), sparse.csr_array(X)),
        (SVR(epsilon=100), X),
        (SVR(kernel="linear"), FRAME),
        (SVR(kernel="poly", degree=2, coef0=0.5, fit_intercept=False), X),
        (SVR(kernel="laplacian"), X),
        (SVR(kernel="precomputed"), X @ X.T),
    ],
)
def test_the_plain_estimator_predicts_alike_and_owes_nothing_to_rayscreen(estimator, data):
    pickled = pickle.dumps(estimator.fit(data, Y).to_sklearn())
    assert b"rayscreen" not in pickled
    assert_allclose(pickle.loads(pickled).predict(data), estimator.predict(data), atol=1e-10)


def test_columns_in_another_order_are_refused():
    with pytest.raises(ValueError, match="feature names"):
        to_sklearn(SVR().fit(FRAME, Y)).predict(FRAME[["b", "a", "c"]])


def test_what_cannot_be_converted_is_refused():
    with pytest.raises(RayscreenError, match="tanimoto kernel"):
        to_sklearn(SVR(kernel="tanimoto").fit(X, Y))
    with pytest.raises(NotFittedError):
        to_sklearn(SVR())
