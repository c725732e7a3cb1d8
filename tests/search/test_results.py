import optuna
import pytest
from optuna.trial import TrialState
from sklearn.preprocessing import StandardScaler

from rayscreen.errors import RayscreenError
from rayscreen.search.records import TrialResult
from rayscreen.search.results import to_study

TRIALS = [
    TrialResult(0, {"C": 0.1, "gamma": "scale", "degree": 2}, "ok", -3.0, fit_times=[2.0]),
    TrialResult(1, {"C": 100.0, "gamma": 0.5}, "ok", -1.0, screened_proved=0.25),
    TrialResult(2, {"C": 5.0, "scale": StandardScaler()}, "timed_out"),
    TrialResult(3, {"C": 7.0, "degree": 3}, "pruned"),
]


def test_a_study_has_the_trials_and_their_states():
    study = to_study(TRIALS)
    assert (study.best_params, study.best_value) == ({"C": 100.0, "gamma": 0.5}, -1.0)
    complete = TrialState.COMPLETE
    assert [t.state for t in study.trials] == [
        complete,
        complete,
        TrialState.FAIL,
        TrialState.PRUNED,
    ]
    assert study.best_trial.distributions["C"].log
    assert study.best_trial.user_attrs["screened_proved"] == 0.25
    assert study.trials[0].duration.total_seconds() == 2


def test_a_stored_study_can_be_loaded_and_is_never_overwritten(tmp_path):
    storage = f"sqlite:///{tmp_path / 'study.db'}"
    to_study(TRIALS, storage=storage, name="first")
    with pytest.raises(RayscreenError, match="already has a study named 'first'"):
        to_study(TRIALS[:1], storage=storage, name="first")
    assert len(optuna.load_study(study_name="first", storage=storage).trials) == 4
