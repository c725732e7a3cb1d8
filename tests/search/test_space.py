import json
import random
import subprocess
import sys
from functools import partial

import numpy as np
import optuna
import pytest
from scipy import stats
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.preprocessing import StandardScaler

from rayscreen.errors import RayscreenError
from rayscreen.models.parameters import PREPARATION
from rayscreen.models.registry import MODELS
from rayscreen.search.samplers import SAMPLERS, make_sampler
from rayscreen.search.space import Range, make_space, packaged_spaces
from rayscreen.search.space.dimensions import describe_value


@pytest.fixture
def read(tmp_path):
    def read(content, models=None, n_features=1):
        path = tmp_path / "space.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return make_space(path, n_features=n_features, models=models)

    return read


def candidates(space, sampler="grid", n_trials=None):
    return list(iter(make_sampler(sampler, space, n_trials=n_trials, seed=0).ask, None))


def test_numbers_are_read_as_people_write_them(read):
    values = read("C: [1e-3, 1E2, 010, .5, '2e1', 1_000]").branches[0].dimensions["C"].levels()
    assert values == [0.001, 100, 10, 0.5, 20, 1000]
    assert {type(value) for value in values} == {float}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_as_editors_save_it(read, encoding):
    text = "# γ\r\n---\r\nC:\r\n  low: 1\r\n  high: 100\r\n  log: True\r\n  points: 3\r\n"
    assert candidates(read(text.encode(encoding))) == [{"C": 1}, {"C": 10}, {"C": 100}]


def test_gamma_is_relative_in_yaml_and_absolute_in_python(read):
    assert candidates(read("gamma: [2, scale]", n_features=8)) == [
        {"gamma": 0.25},
        {"gamma": "scale"},
    ]
    ranged = read("gamma: {low: 1, high: 4}", n_features=8)
    assert ranged.branches[0].dimensions["gamma"] == Range(0.125, 0.5)
    assert candidates(make_space({"gamma": [2]}, n_features=8)) == [{"gamma": 2}]


def test_each_kernel_keeps_only_its_own_parameters(read):
    assert candidates(read("kernel: [linear, rbf, poly]\ngamma: 1\ndegree: {low: 2, high: 3}")) == [
        {"kernel": "linear"},
        {"kernel": "rbf", "gamma": 1},
        {"kernel": "poly", "gamma": 1, "degree": 2},
        {"kernel": "poly", "gamma": 1, "degree": 3},
    ]


def test_models_choose_branches_and_keep_their_own_parameters(read):
    text = "model: [svr, twsvr]\nC: 2\nridge: 3"
    both = [{"model": "svr", "C": 2}, {"model": "twsvr", "C": 2, "ridge": 3}]
    assert candidates(read(text)) == both
    assert candidates(read("C: 2\nridge: 3", ["svr", "twsvr"])) == both
    assert candidates(read(text, ["svr"])) == [{"C": 2}]


def test_class_weights(read):
    found = candidates(read("class_weight: [null, balanced, {1: 5, yes: 2}]", ["svc"]))
    assert [params["class_weight"] for params in found] == [None, "balanced", {1: 5, "yes": 2}]


@pytest.mark.parametrize("name", [None, "quick", "thorough", "paper", "fingerprints"])
def test_the_general_spaces_serve_every_family(name):
    assert make_space(name, n_features=5).models == ("svr",)
    for model, family in MODELS.items():
        for params in make_space(name, n_features=5, models=[model]).probes():
            family(**params).check_params()
    both = make_space(name, n_features=5, models=["svr", "twsvr"])
    assert {params["model"] for params in both.probes()} == {"svr", "twsvr"}


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_every_packaged_space_works_with_every_sampler(sampler):
    assert set(MODELS) < set(packaged_spaces())
    for name in packaged_spaces():
        space = make_space(name, n_features=7)
        found = candidates(space, sampler, 12)
        assert len(found) == 12 and all(space.locate(p) or space.widens for p in found)
        assert name not in MODELS or space.models == (name,)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("C: 1\ngama: 1", "line 2: unknown svr parameter 'gama'.*did you mean gamma.*epsilon"),
        ("c: 1", "did you mean C"),
        ("C: 1\nepsilon: 1\nC: 2", "line 3: 'C' is given twice"),
        ("C: {low: 1, low: 2, high: 3}", "'low' is given twice"),
        ("C: {min: 1, max: 2}", "unknown range key 'min'.*low, high, log, points"),
        ("C: {low: 1}", "both ends"),
        ("C: {low: 5, high: 1}", r"C: low \(5\) must be below high"),
        ("epsilon: {low: 0, high: 1, log: true}", "log range needs low above 0"),
        ("C: {low: 1, high: 2, log: maybe}", "true or false"),
        ("C: {low: 1, high: 2, points: 1e9}", "points must be"),
        ("C: {low: a, high: 2}", "finite numbers"),
        ("C: {low: 0, high: 2}", "C must be a finite number above 0"),
        ("degree: {low: 1.5, high: 3}", "whole numbers"),
        ("C: [1, -1]", "C must be"),
        ("C: [yes]", "expected a number"),
        ("C: [1, nan]", "not a finite number"),
        ("C: [0,1, 0,5]", "listed twice"),
        ("C: 1, 10", "needs brackets"),
        ("C: []", "1 to 1000 values"),
        ("C:", "value is missing"),
        ("C:1", "space after the colon"),
        ("C: [[1]]", "single value"),
        ("C: &loop [*loop]", "single value"),
        ("C: [1", "not valid YAML"),
        ("C: !!python/object/apply:os.getcwd []", "1 to 1000 values"),
        ("kernel: [rbf, gauss]", "kernel must be.*linear.*not 'gauss'"),
        ("kernel: linear\ngamma: [1, 2]", "line 2: gamma has no effect"),
        ("model: svm", "unknown model 'svm'.*svr, tsvr, twsvr, svc, twsvm"),
        ("# nothing", "names no parameter"),
        (b"# \xe9\nC: 1", "UTF-8"),
        pytest.param("[" * 600, "nested too deeply", id="deep"),
        pytest.param("#" * 70_000, "at most 64,000 bytes", id="long"),
    ],
)
def test_a_wrong_file_is_refused_in_one_line(read, text, message):
    with pytest.raises(RayscreenError, match=message) as refusal:
        read(text)
    assert "space.yaml" in str(refusal.value) and "\n" not in str(refusal.value)


@pytest.mark.parametrize(
    ("spec", "models", "message"),
    [
        ("quik", None, "did you mean quick.*thorough"),
        ("missing/svr.yaml", None, "no file 'missing/svr.yaml'"),
        ("svr", ["twsvr"], "no branch for twsvr, only for svr"),
        (None, ["svr", "svc"], "regressors and classifiers"),
        (None, ["lasso"], "unknown model"),
        ({"C": 1.0}, None, "'C'.*wrap a single value in a list"),
        ({"kernel": "rbf"}, None, "wrap a single value"),
        ({"C": []}, None, "give 1 to"),
        ({"C": np.ones((2, 2))}, None, "list of values"),
        ({"C": stats.loguniform(10, 1)}, None, "arguments are invalid"),
        ({"C": stats.loguniform}, None, "incomplete"),
        ({1: [1]}, None, "must be text"),
        ([], None, "empty list"),
        (3, None, "a space is a dict"),
    ],
)
def test_a_wrong_spec_is_refused(spec, models, message):
    with pytest.raises(RayscreenError, match=message):
        make_space(spec, n_features=1, models=models)


def test_a_damaged_file_gives_valid_candidates_or_a_clear_error(read):
    rng = random.Random(0)
    texts = [path.read_text().splitlines() for path in packaged_spaces().values()]
    seeds = ["\n".join(line for line in text if "#" not in line).encode() for text in texts]
    pieces = b'[ ] { } : , - &a *a *C ! ? << \n \t \xff \x00 " e308 e-320 0 9 null --- svc'.split(
        b" "
    )
    accepted = 0
    for _ in range(400):
        content = bytearray(rng.choice(seeds))
        digits = [at for at, byte in enumerate(content) if chr(byte).isdigit()]
        at = rng.choice(rng.choice([digits, range(len(content))]))
        content[at : at + rng.choice([0, 1, 1, 4])] = rng.choice(pieces)
        try:
            space = read(bytes(content), n_features=3)
        except RayscreenError as error:
            assert "\n" not in str(error)
            continue
        accepted += 1
        for params in candidates(space, "random", 3):
            params = {name: each for name, each in params.items() if name not in PREPARATION}
            MODELS[params.pop("model", space.models[0])](**params).check_params()
    assert 10 < accepted < 390


def test_other_kinds_of_distribution():
    class OnlyDraws:
        def rvs(self, random_state):
            return random_state.choice([3, 5])

    spec = {
        "a": optuna.distributions.FloatDistribution(0, 1, step=0.5),
        "b": optuna.distributions.IntDistribution(1, 2),
        "c": optuna.distributions.CategoricalDistribution(["x"]),
        "d": OnlyDraws(),
    }
    assert not make_space({"d": spec["d"]}, n_features=1).is_grid
    found = candidates(make_space(spec, n_features=1), "random", 12)
    assert {tuple(params.values()) for params in found} == {
        (a, b, "x", d) for a in (0, 0.5, 1) for b in (1, 2) for d in (3, 5)
    }


def test_keys_tell_objects_apart_and_give_them_back():
    kernels = [lambda a, b: a, lambda a, b: b, partial(rbf_kernel, gamma=2), "rbf"]
    spec = {"kernel": kernels, "scale": [StandardScaler(), None], "share": [1, 1.0, (1, 2)]}
    space = make_space(spec, n_features=1)
    found = candidates(space)
    assert len(found) == 24
    assert [space.params_of(space.key(params)) for params in found] == found
    assert space.key({"svr__C": np.int64(1)}) == space.key({"svr__C": 1.0})


def test_keys_and_descriptions_are_the_same_in_another_process():
    code = """
import json
from rayscreen.search.space import make_space
space = make_space({"f": [lambda: 0, object(), {"a", "b", "c"}], "C": [1]}, n_features=1)
described = json.dumps([space.describe(), [space.key(params) for params in space.probes()]])
"""
    here = {}
    exec(code, here)
    there = subprocess.check_output([sys.executable, "-c", code + "print(described)"])
    assert json.loads(there) == json.loads(here["described"])


def test_edges(read):
    space = read("C: {low: 1, high: 1e4, log: true}\nepsilon: [0, 1, 2]\ncoef0: [1, 2]")

    def edges(C, epsilon):
        return [(e.name, e.side) for e in space.edges({"C": C, "epsilon": epsilon, "coef0": 1})]

    assert edges(100, 1) == edges(100, 0) == []
    assert edges(1.1, 2) == [("C", "lowest"), ("epsilon", "highest")]
    assert edges(9000, 1) == [("C", "highest")]


def test_an_estimator_is_described_without_its_defaults():
    assert describe_value(MODELS["svr"](C=2, tol=1e-3)) == "SVR({'C': 2})"


def test_tunes_distributions_hold_the_values_that_tune_draws():
    from ray import tune

    def dimension(domain):
        return make_space({"x": domain}, n_features=1).branches[0].dimensions["x"]

    random = np.random.default_rng(0)
    finite = [
        tune.randint(2, 5),
        tune.lograndint(1, 4),
        tune.qrandint(1, 9, 2),
        tune.qrandint(1, 3),
    ]
    for domain in [*finite, tune.quniform(0.1, 0.5, 0.1), tune.choice([3, 1])]:
        drawn = np.unique(np.round(domain.sample(size=300, random_state=random), 9))
        assert sorted(dimension(domain).support) == list(drawn)
    for domain in (tune.uniform(1, 9), tune.loguniform(0.01, 100), tune.randn(3, 2)):
        drawn = domain.sample(size=300, random_state=random)
        assert stats.kstest([dimension(domain).unit(x) for x in drawn], "uniform").pvalue > 0.01
    space = make_space({"C": tune.grid_search([1, 2]), "kernel": "rbf"}, n_features=1)
    assert space.is_grid and space.describe() == [{"C": [1, 2], "kernel": ["rbf"]}]
    for domain in (tune.sample_from(abs), tune.qloguniform(1, 8, 1), tune.choice(finite)):
        with pytest.raises(RayscreenError, match="parameter 'x'"):
            dimension(domain)
