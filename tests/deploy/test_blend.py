import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.compose import TransformedTargetRegressor
from sklearn.pipeline import make_pipeline

from rayscreen import SVC, SVR, TWSVM, TWSVR, RayscreenError, load
from rayscreen.deploy.machine import Machine
from rayscreen.deploy.modelfile import save
from rayscreen.runs.encoder import TargetScaler
from rayscreen.runs.package import build_predictor
from tests.deploy.samples import Stepped, shop_table

FRAME, Y = shop_table(60)
FRESH, _ = shop_table(40, seed=1)


def regressor(encoder, model, function):
    scaled = TransformedTargetRegressor(model, transformer=TargetScaler(function))
    return make_pipeline(encoder, scaled).fit(FRAME, Y)


def test_a_blend_is_the_weighted_sum_of_its_members_predictions(tmp_path):
    members = [
        (regressor(Stepped(), SVR(), "log"), 0.5),
        (regressor(Stepped(False), TWSVR(kernel="laplacian"), "sqrt"), 0.3),
        (regressor(Stepped(), SVR(kernel="linear"), "plain"), 0.2),
    ]
    save(build_predictor(members), tmp_path / "model")
    expected = sum(weight * fitted.predict(FRESH) for fitted, weight in members)
    assert_allclose(load(tmp_path / "model").predict(FRESH), expected, rtol=1e-10)


def test_a_blend_of_classifiers_sums_their_margins(tmp_path):
    labels = pd.qcut(Y, 2, labels=["low", "high"]).astype(str)
    first, second = (make_pipeline(Stepped(), m).fit(FRAME, labels) for m in (SVC(), TWSVM()))
    save(build_predictor([(first, 0.7), (second, 0.3)]), tmp_path / "model")
    model = load(tmp_path / "model")
    margins = 0.7 * first.decision_function(FRESH) + 0.3 * second.decision_function(FRESH)
    outputs = model.machine.expansion(model.encoding.transform(FRESH))
    assert_allclose(model.machine.decision_function(outputs), margins, atol=1e-10)
    assert_array_equal(model.predict(FRESH), np.where(margins > 0, "low", "high"))


def test_a_plain_model_stays_a_bare_machine():
    fitted = regressor(Stepped(False), SVR(), "plain")
    assert type(build_predictor([(fitted, 1.0)]).machine) is Machine


def test_a_target_outside_its_function_is_refused():
    with pytest.raises(RayscreenError, match="holds 0, which has no log"):
        TargetScaler("log").fit([[1.0], [0.0]])
    assert TargetScaler("sqrt").fit([[1.0], [9.0]]).inverse_transform([[-5.0]]) == 0
