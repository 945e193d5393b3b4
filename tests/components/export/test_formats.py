"""Each format, read by its own library alone and held against plain PyTorch."""

import csv
import io
import json
import os
import shutil
import socket
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import mlflow.pyfunc
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import requests
import torch
from mlflow.exceptions import MlflowException
from mlflow.pyfunc import scoring_server
from packaging.version import Version
from scipy.special import softmax
from stored_runs import StoredRun, array_run, table_run

import pipeline
from pipeline.components.data.table.encode import encode

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime


def run_onnx(path, feeds):
    session = onnxruntime.InferenceSession(path)
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(None, feeds), strict=True))


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("a #1 100% My%20Project?"))
        patch.setattr(sys, "path", list(sys.path))
        Path("uv.lock").touch()
        Path("pyproject.toml").touch()
        run, rows = table_run()
        assert run.export() == {}
    with torch.no_grad():
        logits = run.model(torch.from_numpy(encode(run.schema, pa.table(rows))))
    run.rows, run.chances = rows, softmax(logits.numpy(), 1)
    run.labels = np.array(run.schema.labels)[run.chances.argmax(1)]
    run.feeds = {
        "age": rows["age"].to_numpy(np.float32),
        "mass (g)": rows["mass (g)"].to_numpy(np.float32),
        "prediction__": rows["prediction"].to_numpy(np.float32),
        "prediction_": rows["prediction_"].to_numpy(np.float32),
        "größe/m²": rows["größe/m²"].to_numpy(np.float32),
        "day": pd.to_datetime(rows["day"], dayfirst=True).astype(str).to_numpy(object),
        **{
            n: rows[n].fillna("").astype(str).to_numpy(object) for n in ("colour", "shop", "member")
        },
    }
    return run


def test_a_tables_onnx_file_takes_raw_columns(table):
    inputs = onnxruntime.InferenceSession(table.exports["onnx"]).get_inputs()
    assert {i.name: i.shape for i in inputs} == {name: ["batch"] for name in table.feeds}
    answers = run_onnx(table.exports["onnx"], table.feeds)
    assert answers["prediction"].tolist() == table.labels.tolist()
    np.testing.assert_allclose(answers["probabilities"], table.chances, atol=1e-5)


def test_a_tables_torch_program_takes_what_its_encoder_gives(table):
    feeds = {name.removesuffix("__"): values for name, values in table.feeds.items()}
    (encoded,) = run_onnx(table.exports["torch"].with_name("encoder.onnx"), feeds).values()
    files = {"schema.json": ""}
    program = torch.export.load(table.exports["torch"], extra_files=files).module()
    labels = json.loads(files["schema.json"])["labels"]
    indices = program(torch.from_numpy(encoded))["prediction"]
    assert [labels[index] for index in indices] == table.labels.tolist()


def test_exports_hold_no_pickle_no_path_of_this_machine_and_nothing_of_the_project(table):
    home = table.folder.exports
    files = [path for path in home.rglob("*") if path.is_file()]
    assert not {".pkl", ".pyc", ".lock", ".toml"} & {file.suffix for file in files}
    assert [path.name for path in home.iterdir()] == ["final"]
    for file in files:
        assert str(Path(pipeline.__file__).parent).encode() not in file.read_bytes(), file
    with zipfile.ZipFile(table.exports["torch"]) as archive:
        assert not any(item.file_size for item in archive.filelist if item.filename.endswith(".pt"))
    requirements = (table.exports["mlflow"] / "requirements.txt").read_text().split()
    names = {line.partition("==")[0] for line in requirements}
    assert names == {"mlflow", "numpy", "pandas", "pyarrow", "onnxruntime"}


def test_the_mlflow_models_example_works_and_is_no_training_row(table, tmp_path):
    path = table.exports["mlflow"]
    example = pd.DataFrame(**json.loads(Path(path, "input_example.json").read_text()))
    assert example.loc[0, ["mass (g)", "colour", "day"]].tolist() == [0, "", "2024-01-31"]
    model = mlflow.pyfunc.load_model(Path(path).absolute().as_uri(), dst_path=tmp_path)
    assert model.predict(example)["prediction"][0] in table.schema.labels


def test_the_mlflow_model_takes_columns_of_any_type(table, tmp_path):
    model = mlflow.pyfunc.load_model(table.exports["mlflow"].as_uri(), dst_path=tmp_path)
    if Version(mlflow.__version__) >= Version("3.17"):  # Earlier ones get no input schema.
        assert model.metadata.get_input_schema().input_names() == list(table.rows)
    rows = table.rows.set_axis(table.rows.index + 7)
    days = pd.to_datetime(rows["day"], dayfirst=True)
    for variant in [
        rows,
        rows.iloc[:, ::-1].assign(extra=1),
        rows.convert_dtypes(),
        rows.astype({"age": "float64", "shop": "float64", "colour": "category"}),
        rows.astype({"age": "int8", "mass (g)": "float32", "shop": "str", "member": "str"}),
        rows.astype(object).fillna("?"),
        rows.assign(day=days),
        rows.assign(day=days.dt.date),
    ]:
        answers = model.predict(variant)
        assert answers.index.equals(rows.index)
        assert answers.pop("prediction").tolist() == table.labels.tolist()
        assert list(answers) == [f"probability_{label}" for label in table.schema.labels]
        np.testing.assert_allclose(answers, table.chances, atol=1e-5)
    assert model.predict(rows[:0]).shape == (0, 4)
    with pytest.raises(ValueError, match="'age' holds 'old'"):
        model.predict(rows.assign(age="old"))


def test_gaps_reach_the_mlflow_model_as_gaps(table, tmp_path):
    model = mlflow.pyfunc.load_model(table.exports["mlflow"].as_uri(), dst_path=tmp_path)
    run = pipeline.Run(table.path)
    # Each row lacks another column. Then half of the columns are empty, which makes them floats.
    one_each = table.rows[:9].astype(object).mask(np.eye(9, dtype=bool), None)
    halves = [table.rows.columns[start::2] for start in (0, 1)]
    emptied = [table.rows[:3].assign(**dict.fromkeys(half, np.nan)) for half in halves]
    for rows in (one_each.infer_objects(), *emptied):
        pd.testing.assert_frame_equal(model.predict(rows), run.predict(rows), atol=1e-5)


@pytest.mark.skipif(Version(mlflow.__version__) < Version("3.17"), reason="It has no signature.")
def test_a_csv_file_reaches_mlflows_server_as_json_records_or_parquet(table, tmp_path):
    model = mlflow.pyfunc.load_model(table.exports["mlflow"].as_uri(), dst_path=tmp_path)

    def post(body, kind):
        reply = scoring_server.invocations(body, kind, model, model.metadata.get_input_schema())
        return pd.DataFrame(json.loads(reply.response)["predictions"]).drop(columns="prediction")

    text = table.rows.to_csv(index=False)
    records = json.dumps({"dataframe_records": list(csv.DictReader(io.StringIO(text)))})
    for body, kind in [
        (records, "application/json"),
        (table.rows.to_parquet(), "application/vnd.apache.parquet"),
    ]:
        np.testing.assert_allclose(post(body, kind), table.chances, atol=1e-5)
    # If MLflow ever takes this, it must keep cells such as 007 and NA, and the docs must say so.
    with pytest.raises(MlflowException, match="not DataType"):
        post(text, "text/csv")


@pytest.mark.service
def test_mlflow_serves_the_model_without_this_package_or_torch(table, tmp_path):
    for name in ("pipeline", "torch"):
        (tmp_path / f"{name}.py").write_text("raise ImportError('not installed')")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    tools = Path(sys.executable).parent
    path = f"{tools}{os.pathsep}{os.environ['PATH']}"
    command = [tools / "mlflow", "models", "serve", "--env-manager", "local", "-h", "127.0.0.1"]
    server = subprocess.Popen(
        [*command, "-p", str(port), "-m", shutil.copytree(table.exports["mlflow"], tmp_path / "m")],
        env=os.environ
        | {"PYTHONPATH": str(tmp_path), "PATH": path, "PYTHONDONTWRITEBYTECODE": "1"},
        cwd=tmp_path,
        start_new_session=True,
    )
    try:
        session = requests.Session()
        session.trust_env = False
        deadline = time.monotonic() + 240
        while True:
            try:
                session.get(f"http://127.0.0.1:{port}/ping")
                break
            except requests.ConnectionError:
                assert server.poll() is None
                assert time.monotonic() < deadline
                time.sleep(0.2)
        rows = table.rows[:20]
        records = json.loads(rows.to_json(orient="records"))
        for body in [
            {"dataframe_records": records},
            {"dataframe_split": json.loads(rows.to_json(orient="split"))},
            {"inputs": {name: [row[name] for row in records] for name in rows}},
            {"instances": records},
        ]:
            reply = session.post(f"http://127.0.0.1:{port}/invocations", json=body).json()
            answers = pd.DataFrame(reply["predictions"])
            assert answers.pop("prediction").tolist() == table.labels[:20].tolist()
            np.testing.assert_allclose(answers, table.chances[:20], atol=1e-5)
    finally:
        os.killpg(server.pid, 9)
        server.wait()


def all_formats(run, x):
    """Each format's `prediction` for raw arrays."""
    served = mlflow.pyfunc.load_model(str(run.exports["mlflow"])).predict(x)
    program = torch.export.load(run.exports["torch"]).module()
    return [
        run_onnx(run.exports["onnx"], {"input": x})["prediction"],
        program(torch.from_numpy(x))["prediction"].detach().numpy(),
        served["prediction"] if "prediction" in served else served.to_numpy(),
    ]


@pytest.mark.parametrize("labels", [(True, False), (7, -3, 100)])
def test_array_exports_normalise_and_answer_in_labels(project, capfd, recwarn, labels):
    run, x = array_run(np.resize(labels, 80), "model=linear", "data.task=classification")
    capfd.readouterr()
    recwarn.clear()
    assert run.export() == {}
    assert (*capfd.readouterr(), *recwarn) == ("", "")
    expected = np.sort(labels)[run.outputs(x).argmax(1)]
    assert len(set(expected)) > 1
    for prediction in all_formats(run, x):
        np.testing.assert_array_equal(np.asarray(prediction), expected, strict=True)


def test_regression_exports_answer_in_the_targets_units(project):
    y = np.random.default_rng(0).normal(1.7e9, 10, (80, 3))
    run, x = array_run(y, "model=cnn", "model.channels=[4]", "model.hidden=[]", shape=(2, 7, 5))
    assert run.export() == {}
    expected = run.outputs(x) * np.array(run.schema.target_scale) + run.schema.target_mean
    for prediction in all_formats(run, x):
        np.testing.assert_allclose(prediction, expected, rtol=0, atol=1e-3)


def test_text_exports_give_the_next_byte_at_each_place(project):
    run = StoredRun("data=text", "data.context_length=8", "model.layers=1", "model.width=8")
    assert run.export() == {}
    x = run.data.sample[:5]
    expected = run.model(torch.from_numpy(x)).argmax(-1)
    for prediction in all_formats(run, x):
        np.testing.assert_array_equal(prediction, expected)
