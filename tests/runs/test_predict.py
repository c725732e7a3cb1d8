import subprocess
import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import mean_absolute_error, r2_score, root_mean_squared_error
from sklearn.pipeline import Pipeline

from rayscreen import SVC, SVR, load
from rayscreen.cli.main import main
from rayscreen.deploy.modelfile import save
from rayscreen.errors import RayscreenError
from rayscreen.runs.encoder import TableEncoder
from rayscreen.runs.folder import target_folders
from rayscreen.runs.package import build_predictor
from rayscreen.runs.predict import PredictJob, predict_file
from rayscreen.runs.tables.read import read_table
from rayscreen.runs.tables.selection import Roles, select
from rayscreen.runs.tables.table import ReadOptions, block_rows

rng = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {
        "id": range(1, 41),
        "y": rng.normal(size=40),
        "size": rng.normal(size=40),
        "city": ["Köln", "=1+1"] * 20,
        "day": pd.date_range("2024-02-01", periods=40),
    }
)


def train(folder, estimator, roles):
    FRAME.to_csv(folder / "train.csv", index=False, date_format="%m/%d/%Y")
    dataset = select(read_table(folder / "train.csv", ReadOptions(missing=("-999",))), roles)
    X, y = dataset.features, dataset.target
    fitted = Pipeline([("encode", TableEncoder()), ("model", estimator)]).fit(X, y)
    residuals = None if roles.classification else y - fitted.predict(X)
    known = {"conventions": dataset.conventions, "metadata": {"layout": dataset.layout}}
    predictor = build_predictor(
        fitted, features=X, y=y, target=dataset.target_name, residuals=residuals, **known
    )
    save(predictor, folder / "model.rayscreen")
    return folder / "model.rayscreen"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return train(tmp_path_factory.mktemp("run"), SVR(), Roles("y"))


@pytest.fixture
def job(model, tmp_path):
    FRAME.to_csv(tmp_path / "new.csv", index=False)
    return PredictJob(model, tmp_path / "new.csv", tmp_path / "out.csv")


def assert_predicts(job, frame):
    assert predict_file(job) == len(frame)
    np.testing.assert_allclose(pd.read_csv(job.out).prediction, load(job.model).predict(frame))


NEW = {
    "reordered": FRAME.iloc[:, ::-1].assign(note="?!").rename(columns=str.upper).to_csv(),
    "european": FRAME.to_csv(index=False, sep=";", decimal=",", date_format="%d.%m.%Y"),
    "no header": FRAME.to_csv(index=False, header=False),
    "no header or target": FRAME.drop(columns="y").to_csv(index=False, header=False),
    "bare features": FRAME[["size", "city", "day"]].to_csv(index=False, header=False),
    "other spelling": FRAME.replace("Köln", "KO\u0308LN.").to_csv(index=False),
    "no targets yet": FRAME.assign(y="unknown").to_csv(index=False),
}


@pytest.mark.parametrize("name", NEW)
def test_any_layout_gives_the_models_predictions(job, name):
    job.data.write_text(NEW[name], encoding="utf-8")
    assert_predicts(job, FRAME)


def test_the_training_files_date_order_and_missing_marks_carry_over(job):
    job.data.write_text("size,city,day\n-999,Bern,02/03/2024\nNA,NA,NA\n")
    rows = {"size": [np.nan] * 2, "city": ["Bern", None], "day": ["2024-02-03", None]}
    assert_predicts(job, pd.DataFrame(rows))


def test_unseen_categories_are_counted(job, capsys):
    FRAME.replace("Köln", "Bern").to_csv(job.data, index=False)
    predict_file(job)
    assert "never saw, which --far marks: 'city' (20)" in capsys.readouterr().out


def test_a_long_file_keeps_its_order_and_a_late_fault_spares_the_old_output(job):
    frame = FRAME.sample(block_rows(3) + 7, replace=True, random_state=0)[["size", "city", "day"]]
    frame.to_csv(job.data, index=False)
    assert_predicts(job, frame)
    before = job.out.read_bytes()
    with job.data.open("a") as file:
        file.write("large,Bern,2024-01-01\n")
    with pytest.raises(RayscreenError, match=f"'size', row {len(frame) + 2}: 'large'"):
        predict_file(job)
    assert job.out.read_bytes() == before
    assert sorted(job.out.parent.iterdir()) == [job.data, job.out]


def test_optional_columns(job):
    frame = FRAME.assign(size=[1e3, *FRAME["size"][1:]])
    frame.to_csv(job.data, index=False)
    options = ["--interval", "0.8", "--far", "--keep", "id,city"]
    assert main(["predict", str(job.model), str(job.data), "--out", str(job.out), *options]) == 0
    out = pd.read_csv(job.out)
    assert list(out) == ["id", "city", "prediction", "lower", "upper", "far"]
    np.testing.assert_allclose([out.lower, out.upper], load(job.model).predict_interval(frame, 0.8))
    assert out.far[0]
    assert not out.far.all()
    assert out.city[:2].tolist() == ["Köln", "'=1+1"]


def test_class_labels_stay_text(job, tmp_path):
    model = train(tmp_path, SVC(), Roles("city", classification=True))
    predict_file(replace(job, model=model))
    assert set(pd.read_csv(job.out).prediction) == {"Köln", "'=1+1"}


@pytest.mark.parametrize(
    ("content", "message"),
    [("size,day\n1,2024-01-01\n", "lacks the column 'city'"), ("1,5\n2,7\n", "no header")],
)
def test_missing_columns_are_named(job, content, message):
    job.data.write_text(content)
    with pytest.raises(RayscreenError, match=message):
        predict_file(job)
    assert not job.out.exists()


@pytest.mark.parametrize("role", ["data", "model"])
def test_an_input_is_never_overwritten(job, role):
    before = getattr(job, role).read_bytes()
    job.out.symlink_to(getattr(job, role))
    with pytest.raises(RayscreenError, match=f"is the {role} file"):
        predict_file(job)
    assert getattr(job, role).read_bytes() == before


def test_predicting_imports_nothing_that_training_needs(job):
    code = (
        "import sys; from rayscreen.cli.main import main; assert main(sys.argv[1:]) == 0;"
        "print(*{'ray', 'sklearn', 'optuna'} & set(sys.modules))"
    )
    command = [sys.executable, "-c", code, "predict", job.model, job.data, "--out", job.out]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout == "\n"


def test_true_values_are_scored_where_the_file_has_them(job):
    FRAME.assign(y=FRAME.y.mask(FRAME.index < 4)).to_csv(
        job.data, index=False, sep=";", decimal=","
    )
    predict_file(replace(job, coverage=0.5), (notes := []).append)
    out, y = pd.read_csv(job.out)[4:], FRAME.y[4:]
    rmse, mae, r2 = (
        score(y, out.prediction)
        for score in (root_mean_squared_error, mean_absolute_error, r2_score)
    )
    assert notes[-1] == (
        f"Against the file's 36 true values of 'y': RMSE {rmse:.4g}, MAE {mae:.4g}, R² {r2:.4g}; "
        f"{y.between(out.lower, out.upper).mean():.1%} lie in their intervals."
    )


@pytest.mark.parametrize("cell", [None, "pending"])
def test_without_true_values_there_is_no_score(job, cell):
    FRAME.assign(y=cell).to_csv(job.data, index=False)
    assert predict_file(job, (notes := []).append) == 40
    assert ["No score" in note for note in notes] == [True] * bool(cell)


def test_a_classifier_is_scored_by_its_accuracy(job, tmp_path):
    model = train(tmp_path, SVC(), Roles("city", classification=True))
    FRAME.replace("Köln", "KÖLN").to_csv(job.data, index=False)
    predict_file(replace(job, model=model), (notes := []).append)
    assert notes[-1].endswith(f"'city': accuracy {load(model).score(FRAME, FRAME.city):.4g}.")


def test_a_run_with_several_targets_gives_columns_for_each(job, tmp_path):
    models = {}
    folders = target_folders(tmp_path, ["other"] * 8 + ["size", "y"])[8:]
    for folder, target, drop in zip(folders, ["size", "y"], [("day",), ()], strict=True):
        folder.mkdir()
        models[target] = train(folder, SVR(), Roles(target, drop=drop, other_targets=("size", "y")))
    predict_file(replace(job, model=tmp_path, coverage=0.9, keep=("y:city",)), (notes := []).append)
    out = pd.read_csv(job.out)
    assert list(out)[:3] == ["y", "size", "city"]
    for note, (target, path) in zip(notes, models.items(), strict=True):
        expected = load(path).predict(FRAME), *load(path).predict_interval(FRAME)
        names = [f"{name}_{target}" for name in ("prediction", "lower", "upper")]
        np.testing.assert_allclose(out[names].T, expected)
        assert f"40 true values of {target!r}" in note
    with pytest.raises(RayscreenError, match="is the model file"):
        predict_file(replace(job, model=tmp_path, out=models["y"]))
    with pytest.raises(RayscreenError, match="a model for each target"):
        load(tmp_path)
