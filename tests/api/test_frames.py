"""A DataFrame with any kind of column gives the same answers by every route."""

from datetime import time

import mlflow.pyfunc
import numpy as np
import pandas as pd
import pytest

import pipeline

pytestmark = pytest.mark.usefixtures("project")
SHORT = {"trainer": "stacked", "trainer.max_steps": 3, "exporter": []}
KIND = np.arange(60) % 3


def test_awkward_columns_are_known_to_predict_to_mlflow_and_in_a_csv(capsys):
    columns = {
        "slot": [time(9 + kind) for kind in KIND],
        "moment": pd.Timestamp("2024-01-01 08:30") + pd.to_timedelta(KIND, "D"),
        "dose": np.float32([0.1, 0.2, 0.3])[KIND],
        "phone": pd.Categorical(np.array([12345678901, 12345678902, np.nan])[KIND]),
        "band": pd.cut(KIND, 3),
        "sparse": pd.arrays.SparseArray(KIND == 1),
        "flag": np.array([True, 0, "no"], object)[KIND],
        "pair": [(int(kind), 1) for kind in KIND],
    }
    frame = pd.DataFrame(columns | {"y": KIND})
    chosen = {"+data.columns.category": ["moment", "dose", "phone"], "exporter": ["mlflow"]}
    run = pipeline.train(SHORT | chosen | {"data.target": "y"}, data=frame)
    capsys.readouterr()
    ours = run.predict(frame)
    frame.to_csv("rows.csv", index=False)
    pd.testing.assert_frame_equal(run.predict("rows.csv"), ours)
    assert "warning" not in capsys.readouterr().err
    served = mlflow.pyfunc.load_model(str(run.exports["final"]["mlflow"])).predict(frame)
    pd.testing.assert_frame_equal(served, ours, atol=1e-5)


def test_columns_that_are_numbered_train_and_predict():
    frame = pd.DataFrame(np.column_stack([np.sin(np.arange(60)), KIND]))
    run = pipeline.train(SHORT | {"data.target": 1}, data=frame)
    pd.testing.assert_frame_equal(run.predict(frame), run.predict(frame.rename(columns=str)))


def test_held_out_rows_that_a_model_trained_on_are_named(cli):
    frame = pd.DataFrame({"x": np.sin(np.arange(60)), "y": KIND})
    settings = SHORT | {"data.target": "y", "data.folds": 3, "data.fold": 0}
    run = pipeline.train(settings, data=frame)
    assert "leak" not in cli("eval", run.path).err
    assert "had data.fold=0" in cli("eval", run.path, "data.fold=1").err
    assert "had data.split_seed=0" in cli("eval", run.path, "data.split_seed=1").err

    def leaks(fold, rows):
        warm = settings | {"model.init_from": run.path, "data.fold": fold}
        return any("leak" in w for w in pipeline.train(warm, data=rows).result.warnings)

    assert not leaks(0, frame)
    assert not leaks(1, frame.assign(x=frame.x + 5))
    with pytest.raises(pipeline.UserError, match="Validate on the fold"):
        leaks(1, frame)


def test_a_refused_call_leaves_no_frame_and_takes_none_that_is_used(project):
    frame = pd.DataFrame({"x": np.sin(np.arange(60)), "y": KIND})
    pipeline.train(SHORT | {"data.target": "y"}, data=frame)
    (stored,) = project.glob("runs/data/*.parquet")
    for call, rows in [
        (pipeline.train, frame),
        (pipeline.train, frame[1:]),
        (pipeline.multirun, frame[2:]),
    ]:
        with pytest.raises(pipeline.UserError, match="lrr"):
            call({"data.target": "y", "optimizer.lrr": 1}, data=rows)
        assert list(project.glob("runs/data/*.parquet")) == [stored]
