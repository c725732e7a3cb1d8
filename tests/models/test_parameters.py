import numpy as np
import pytest

from rayscreen.errors import RayscreenError
from rayscreen.models.parameters import PARAMETERS, REAL_PARAMETERS
from rayscreen.models.registry import MODELS
from rayscreen.models.training import check_sample_weight


def test_the_table_holds_the_parameters_of_all_models_and_no_others():
    assert set(PARAMETERS) == {name for model in MODELS.values() for name in model().get_params()}


def test_a_parameter_that_takes_fractions_is_real():
    fractional = {name for name, row in PARAMETERS.items() if row.rule.accepts(0.5)}
    # Neither changes the model, and runs on disk name them as they were written.
    assert fractional - {"cache_size", "random_state"} == REAL_PARAMETERS


@pytest.mark.parametrize(
    ("given", "expected"), [(None, [1, 1, 1]), (2, [2, 2, 2]), ([0, 1, 2.5], [0, 1, 2.5])]
)
def test_sample_weights_become_an_array(given, expected):
    np.testing.assert_array_equal(check_sample_weight(given, 3), expected)


@pytest.mark.parametrize(
    ("given", "cause"), [([1, 1], "shape"), ([1, -1, 1], "negative"), ([0, 0, 0], "non-zero")]
)
def test_bad_sample_weights_are_refused(given, cause):
    with pytest.raises(RayscreenError, match=cause):
        check_sample_weight(given, 3)
