import subprocess
import sys
from dataclasses import replace

import numpy as np
import onnx
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.pipeline import make_pipeline

from rayscreen import SVC, SVR, TSVR, TWSVM, TWSVR, RayscreenError
from rayscreen.cli.main import main
from rayscreen.deploy.conventions import Conventions
from rayscreen.deploy.kernel import KERNELS, Kernel
from rayscreen.deploy.modelfile import save
from rayscreen.runs.encoder import TableEncoder
from rayscreen.runs.export import graph as onnx_model
from rayscreen.runs.export.write import check_export, export_onnx, open_session
from rayscreen.runs.package import build_predictor
from tests.deploy.samples import Stepped, random_blend, random_predictor, shop_table

FRAME, Y = shop_table(80)
FRESH, _ = shop_table(50, seed=1)
FRESH.loc[10:14, "town"] = [" aix", "NEW\u00a0 YORK ", "STRASSE (1.)", "Straße (1x)", "Aixe"]
FRESH.loc[10:11, "sold"] = pd.to_datetime(["1960-01-02", "2050-01-01"])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


def run(path, frame, outputs=0):
    inputs = {}
    for name, cells in frame.items():
        if cells.dtype.kind == "M":
            cells = (cells - pd.Timestamp(0)).dt.total_seconds()
        inputs[name] = (cells if cells.dtype.kind == "f" else cells.fillna("")).to_numpy()[:, None]
    return open_session(path).run(None, inputs)[outputs]


def with_kernel(model, kernel):
    expansion = replace(model.machine.expansion, kernel=kernel)
    return replace(model, machine=replace(model.machine, expansion=expansion))


@pytest.mark.parametrize("kernel", KERNELS)
def test_every_kernel_runs_in_double_precision_for_any_batch(kernel, path, monkeypatch):
    monkeypatch.setattr(onnx_model, "BLOCK_ENTRIES", 200)
    model = random_predictor(FRAME, kernel)
    export_onnx(model, path)
    onnx.checker.check_model(path, full_check=True)
    for rows in (FRESH, FRESH[:11], FRESH[:1], FRESH[:0]):
        assert_allclose(run(path, rows), model.predict(rows), atol=1e-11, strict=True)


@pytest.mark.parametrize("estimator", [SVR(C=1000), SVR(epsilon=1e9), TSVR(), TWSVR()])
def test_every_regressor_is_exported(estimator, path):
    fitted = make_pipeline(TableEncoder(), estimator).fit(FRAME, Y)
    export_onnx(build_predictor(fitted, y=Y), path)
    assert_allclose(run(path, FRESH), fitted.predict(FRESH), atol=1e-8 * Y.std())


@pytest.mark.parametrize("family", [SVC, TWSVM])
@pytest.mark.parametrize("labels", [["bas", "élevé", "top"], [3, 5], [False, True]])
def test_every_classifier_is_exported_with_its_labels(family, labels, path):
    y = np.array(labels)[pd.qcut(Y, len(labels), labels=False)]
    fitted = make_pipeline(TableEncoder(), family()).fit(FRAME, y)
    export_onnx(build_predictor(fitted), path)
    onnx.checker.check_model(path, full_check=True)
    assert run(path, FRESH).tolist() == fitted.predict(FRESH).tolist()
    assert set(run(path, FRESH)) == set(labels)


def test_marks_for_no_value_are_exported(path):
    frame = pd.DataFrame({"a": [1.0, 2, 4], "b": ["None", "x", "y"]})
    model = random_predictor(frame)
    encoding = replace(model.encoding, conventions=Conventions(missing=("-999", "ND")))
    export_onnx(replace(model, encoding=encoding), path)
    marked = frame.assign(a=[1, -999.0, 4], b=[None, "x", "y"])
    assert_allclose(run(path, marked), model.predict(frame))


@pytest.mark.parametrize(
    "categories",
    [["Köln", "Inc", "4", None], ["NA", "ko\u0308ln", "None"], ["Köln", "KÖLN", "Na", None] * 3],
)
def test_text_is_read_as_the_model_reads_it(categories, path):
    model = random_predictor(pd.DataFrame({"c": categories}))
    encoding = replace(model.encoding, conventions=Conventions(missing=("ND",)))
    export_onnx(model := replace(model, encoding=encoding), path)
    cells = ["NA", "na", "Na", " ? ", "N/A", "NULL", "none", "ND", "nd", "", "Inc.", "4.0", "x"]
    cells += ["Köln", "Ko\u0308ln", "KO\u0308LN", "köln", "Köln.", "Koln"]
    frame = pd.DataFrame({"c": cells})
    assert_allclose(run(path, frame), model.predict(frame), atol=1e-11)


def test_two_empty_fingerprints_are_alike(path):
    bits = pd.DataFrame([[0, 0], [0, 1], [1, 1]], columns=["a", "b"], dtype=float)
    fitted = SVR(kernel="tanimoto").fit(bits, [3.0, 0, 1])
    export_onnx(build_predictor(fitted), path)
    assert_allclose(run(path, bits), fitted.predict(bits))


def test_columns_may_bear_the_names_that_the_graph_would_use(path):
    frame = FRAME.set_axis(["prediction", "rayscreen/0", "rayscreen/_1", "a b=é"], axis=1)
    model = random_predictor(frame)
    export_onnx(model, path)
    assert [each.name for each in open_session(path).get_inputs()] == list(frame)
    assert_allclose(run(path, frame), model.predict(frame), atol=1e-11)


@pytest.mark.parametrize("options", [{}, {"rule": "sign", "classes": [0, 1]}])
def test_the_check_notices_a_slightly_different_model(options):
    model = random_predictor(FRAME, **options)
    other = onnx_model.build_model(with_kernel(model, Kernel("rbf", 0.10002)))
    with pytest.raises(RayscreenError, match="onnxruntime differs"):
        check_export(model, other.SerializeToString())


def test_what_cannot_be_exported_is_refused_by_name(path, monkeypatch):
    model = random_predictor(FRAME)
    with pytest.raises(RayscreenError, match="callable kernel"):
        export_onnx(with_kernel(model, Kernel("callable", function=np.inner)), path)
    monkeypatch.setattr(onnx_model, "MAX_CONSTANT_BYTES", 1000)
    with pytest.raises(RayscreenError, match="too much for one ONNX file"):
        export_onnx(model, path)
    assert not path.exists()


def test_the_command_exports_but_never_over_the_model(path, capsys):
    model, source = random_predictor(FRAME), path.with_suffix(".rayscreen")
    save(model, source)
    assert main(["export", str(source), "--onnx", str(source)]) == 1
    assert "was not replaced" in capsys.readouterr().err
    assert main(["export", str(source), "--onnx", str(path)]) == 0
    assert "onnxruntime agrees" in capsys.readouterr().out
    assert_allclose(run(path, FRESH), model.predict(FRESH), atol=1e-11)
    assert main(["export", str(source), "--onnx", str(path), "--interval"]) == 0
    assert_allclose(run(path, FRESH, slice(1, 3)), model.predict_interval(FRESH))


def test_without_the_extra_the_error_says_what_to_install(path):
    save(random_predictor(FRAME), source := path.with_suffix(".rayscreen"))
    script = (
        "import sys; sys.modules['onnx'] = None\n"
        "from rayscreen import load\n"
        "from rayscreen.runs.export.write import export_onnx\n"
        "export_onnx(load(sys.argv[1]), sys.argv[2])"
    )
    result = subprocess.run([sys.executable, "-c", script, source, path], capture_output=True)
    assert b"RayscreenError: ONNX export needs onnx" in result.stderr
    assert b"rayscreen[onnx]" in result.stderr


@pytest.mark.parametrize("kernel", ["rbf", "linear", "matern12"])
def test_a_blend_is_exported_with_its_intervals(kernel, path):
    model = random_blend(FRAME, kernel)
    export_onnx(model, path, coverage=0.8)
    onnx.checker.check_model(path, full_check=True)
    for rows in (FRESH, FRESH[:0]):
        expected = model.predict(rows), *model.predict_interval(rows, 0.8)
        assert_allclose(run(path, rows, slice(None)), expected, rtol=1e-9, strict=True)
    export_onnx(model := replace(model, widths=None), path, coverage=0.8)
    assert_allclose(run(path, FRESH, slice(1, 3)), model.predict_interval(FRESH, 0.8))


def test_a_blend_of_classifiers_is_exported(path):
    y = pd.qcut(Y, 3, labels=False)
    members = [(make_pipeline(Stepped(), each).fit(FRAME, y), 0.5) for each in (SVC(), TWSVM())]
    export_onnx(model := build_predictor(members), path)
    assert run(path, FRESH).tolist() == model.predict(FRESH).tolist()
