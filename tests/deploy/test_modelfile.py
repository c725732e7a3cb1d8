import copy
import hashlib
import json
import pickle
import struct
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from rayscreen.deploy.kernel import KERNELS
from rayscreen.deploy.modelfile import MAX_FILE_BYTES, load, save
from rayscreen.errors import RayscreenError
from tests.deploy.samples import random_blend, random_predictor, shop_table

FIXTURES = Path(__file__).parent / "format1"
FRAME, _ = shop_table(40)
MODEL = random_predictor(FRAME, n_vectors=3)


@pytest.fixture
def path(tmp_path):
    save(MODEL, tmp_path / "model.rayscreen")
    return tmp_path / "model.rayscreen"


def with_expansion(model, **changes):
    expansion = replace(model.machine.expansion, **changes)
    return replace(model, machine=replace(model.machine, expansion=expansion))


def unseal(content):
    """The file's JSON and array bytes, read as docs/deployment.md describes them."""
    _, _, json_bytes, _ = struct.unpack_from("<16sIIQ", content)
    return json.loads(content[32 : 32 + json_bytes]), content[32 + json_bytes : -32]


def seal(text, arrays):
    text += b" " * (-len(text) % 8)
    size = 32 + len(text) + len(arrays) + 32
    body = struct.pack("<16sIIQ", b"rayscreen model\n", 1, len(text), size) + text + arrays
    return body + hashlib.sha256(body).digest()


NORMALISE = {"kind": "normalise", "norm": "l1", "centred": False}
SPARSE_MODEL = with_expansion(MODEL, vectors=sparse.csr_array(MODEL.machine.expansion.vectors))


@pytest.mark.parametrize(
    "model",
    [
        *(random_predictor(FRAME, kernel) for kernel in KERNELS),
        random_predictor(FRAME, n_vectors=0),
        SPARSE_MODEL,
        random_blend(FRAME),
    ],
)
def test_a_regressor_comes_back_the_same(model, path):
    save(model, path)
    loaded = load(path)
    assert_allclose(loaded.predict_interval(FRAME), model.predict_interval(FRAME), rtol=1e-13)
    assert_array_equal(loaded.is_far(FRAME), model.is_far(FRAME))
    assert (loaded.kinds, loaded.target, loaded.metadata) == (model.kinds, "price", model.metadata)


@pytest.mark.parametrize("rule", ["sign", "nearest"])
@pytest.mark.parametrize("classes", [["a", "bé", "c"], [-1, 7], [1.0, 2.0], [False, True]])
def test_class_labels_keep_their_type(rule, classes, path):
    model = random_predictor(FRAME, rule=rule, classes=classes)
    save(model, path)
    labels = load(path).predict(FRAME).tolist()
    assert labels == model.predict(FRAME).tolist()
    assert type(labels[0]) is type(classes[0])


def test_objects_pickled_by_the_first_release_give_their_recorded_results():
    predictor, encoder, rows, predictions, features = pickle.loads(
        (FIXTURES / "objects.pickle").read_bytes()
    )
    np.testing.assert_allclose(predictor.predict(rows), predictions, atol=1e-12)
    np.testing.assert_allclose(encoder.transform(rows | {"area": [60, 70]}), features, atol=1e-12)


def test_format_1_still_gives_its_recorded_results():
    model = load(FIXTURES / "model.rayscreen")
    recorded = json.loads((FIXTURES / "results.json").read_text(encoding="utf-8"))
    assert_allclose(model.predict(recorded["rows"]), recorded["prediction"], rtol=1e-10)
    assert model.is_far(recorded["rows"]).tolist() == recorded["far"]
    assert model.half_width(0.9) == recorded["half_width"]


def test_loading_and_predicting_import_nothing_heavy(path):
    script = (
        "import sys, rayscreen\n"
        "model = rayscreen.load(sys.argv[1])\n"
        "row = dict(area=70, town='Aix', sold='2020-05-01', age=3)\n"
        "model.predict_interval(row), model.is_far(row)\n"
        "print(*sys.modules)"
    )
    modules = subprocess.check_output([sys.executable, "-c", script, path], text=True).split()
    assert "numpy" in modules
    assert not {"ray", "optuna", "sklearn", "numba", "scipy", "pandas"} & set(modules)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda c: b"", "truncated"),
        (lambda c: c[:20], "truncated"),
        (lambda c: c[:-1], "truncated"),
        (lambda c: c + b"\n", "altered"),
        (lambda c: c.replace(b"price", b"prize"), "checksum"),
        (lambda c: c[:16] + struct.pack("<I", 3) + c[20:], "newer format 3.*upgrade"),
        (lambda c: c[:20] + struct.pack("<I", 2**31) + c[24:], "too large"),
        (lambda c: b"area,town\n70,Aix\n", "not a rayscreen model"),
        (lambda c: seal(b"[" * 100_000, b""), "not a valid model file"),
        (lambda c: seal(c[32:-32], b""), "not a valid model file"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(damage, message, path):
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(RayscreenError, match=message):
        load(path)


def test_an_oversized_file_is_refused(path):
    with path.open("r+b") as file:
        file.truncate(MAX_FILE_BYTES + 1)
    with pytest.raises(RayscreenError, match="too large"):
        load(path)
    path.unlink()


def test_any_changed_byte_or_cut_is_noticed(path):
    content, random = path.read_bytes(), np.random.default_rng(0)
    for position in [*range(32), *random.integers(len(content), size=150)]:
        changed = bytearray(content)
        changed[position] ^= int(random.integers(1, 256))
        for damaged in (changed, content[:position]):
            path.write_bytes(damaged)
            with pytest.raises(RayscreenError):
                load(path)


def slots(node):
    """Every (container, key) in a JSON tree."""
    for key in range(len(node)) if isinstance(node, list) else node:
        yield node, key
        if isinstance(node[key], list | dict):
            yield from slots(node[key])


ODD_VALUES = [None, True, -1, 0, 2, 10**400, 1e308, np.nan, "", "text", "int64", [], [[]], {}]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    "model",
    [
        SPARSE_MODEL,
        random_predictor(FRAME, "precomputed"),
        random_blend(FRAME, n_vectors=2),
        random_predictor(FRAME, "poly", "nearest", ["a", "b", "c"], n_vectors=3),
    ],
)
def test_nonsense_under_a_good_checksum_is_refused_or_predicts(model, path):
    save(model, path)
    header, arrays = unseal(path.read_bytes())
    rows, random, refused = FRAME[:5].to_numpy(), np.random.default_rng(0), 0
    for _ in range(400):
        changed, data = copy.deepcopy(header), bytearray(arrays)
        places = list(slots(changed))
        node, key = places[random.integers(len(places))]
        if (choice := random.random()) < 0.15:
            del node[key]
        elif choice < 0.7:
            node[key] = ODD_VALUES[random.integers(len(ODD_VALUES))]
        else:
            start = 8 * random.integers(len(data) // 8)
            data[start : start + 8] = random.bytes(8)
        path.write_bytes(seal(json.dumps(changed).encode(), data))
        try:
            loaded = load(path)
            assert len(loaded.predict(rows)) == len(loaded.is_far(rows)) == 5
        except RayscreenError:
            refused += 1
    assert 200 < refused < 400


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda members: members * 21, "more than 100 members"),
        (lambda members: members[:1] * 2, "it has no 'weights"),
        (lambda members: [members[0] | {"steps": [NORMALISE] * 101}], "more than 100 steps"),
    ],
)
def test_a_small_file_cannot_ask_for_much_work(change, message, path):
    save(random_blend(FRAME), path)
    header, arrays = unseal(path.read_bytes())
    header["model"]["members"] = change(header["model"]["members"])
    path.write_bytes(seal(json.dumps(header).encode(), arrays))
    with pytest.raises(RayscreenError, match=message):
        load(path)


def test_a_model_that_could_not_be_loaded_is_not_saved(path):
    before = path.read_bytes()
    with pytest.raises(RayscreenError, match="'intercepts' is not finite"):
        save(with_expansion(MODEL, intercepts=np.array([np.nan, 0])), path)
    assert path.read_bytes() == before
