"""A file, a DataFrame and every export give one answer, however messy the cells are."""

import datetime as dt
import random
import unicodedata

import mlflow.pyfunc
import numpy as np
import pandas as pd
import torch
from stored_runs import StoredRun
from tables import write

import pipeline
from pipeline.components.data.table import onnx_front
from pipeline.components.export.standalone import OnnxModel

SPACES = " \t\u00a0\u2003\u202f\u3000"
MARKS = ["", "NA", "?", "null", "None", "#N/A"]
CITIES = ["Rome", "Zürich", "New\u00a0York", "Ohm \u2126"]


def clean_rows(draw, count):
    start = dt.datetime(2024, 1, 1)
    return [
        {
            "city": draw.choice([*CITIES, None]),
            "code": draw.choice(["7", "12", "x", None]),
            "member": draw.choice(["true", "false"]),
            "when": draw.choice([start + dt.timedelta(hours=draw.randrange(9000)), None]),
            "start": f"{draw.randrange(24):02}:{draw.randrange(60):02}",
            "price": draw.choice([round(draw.uniform(0, 5000), 2), None]),
            "label": draw.choice("ab"),
        }
        for _ in range(count)
    ]


def messy(draw, rows):
    def spell(name, cell):
        if cell is None:
            return draw.choice(MARKS)
        if name == "price":
            return draw.choice(["{}", "${:,.2f}"]).format(cell)
        if name == "when":
            return draw.choice([cell.isoformat(), f"{cell + dt.timedelta(hours=2)}.000 +0200"])
        if name == "member":
            return "".join(draw.choice([letter, letter.upper()]) for letter in cell)
        if cell.isdigit():
            return cell + draw.choice(["", ".0", ".000"])
        return draw.choice([cell, unicodedata.normalize("NFD", cell)])

    def padding():
        return "".join(draw.choices(SPACES, k=draw.randrange(4)))

    return [{n: padding() + spell(n, cell) + padding() for n, cell in row.items()} for row in rows]


def stored_run(folder, *overrides):
    draw = random.Random(0)
    path = write(folder / "t.csv", messy(draw, clean_rows(draw, 200)))
    settings = [
        "data=table",
        f"data.path={path}",
        "data.target=label",
        "+data.columns.code=category",
    ]
    return StoredRun(*settings, "model=linear", *overrides, path=folder / "run")


def test_every_route_answers_on_messy_cells_as_on_clean_ones(tmp_path, cli):
    run = stored_run(tmp_path)
    assert len(run.schema.preprocessing["columns"]) == 6
    assert run.export() == {}
    draw = random.Random(1)
    rows = clean_rows(draw, 300)
    raw = messy(draw, rows)
    clean, frame = pd.DataFrame(rows), pd.DataFrame(raw)
    path = write(tmp_path / "new.csv", raw)
    assert cli("predict", run.path, path, "-o", tmp_path / "answers.csv").code == 0
    feeds = {name: frame[name].to_numpy(object) for name in frame}
    feeds["price"] = clean["price"].to_numpy(np.float32)
    del feeds["label"]
    (encoded,) = OnnxModel(run.exports["torch"].with_name("encoder.onnx"))(feeds).values()
    program = torch.export.load(run.exports["torch"]).module()
    served = mlflow.pyfunc.load_model(str(run.exports["mlflow"]))
    routes = {
        "predict": pd.read_csv(tmp_path / "answers.csv")["probability_a"],
        "python": pipeline.Run(run.path).predict(frame)["probability_a"],
        "pandas": pipeline.Run(run.path).predict(pd.read_csv(path))["probability_a"],
        "mlflow": served.predict(frame)["probability_a"],
        "onnx": OnnxModel(run.exports["onnx"])(feeds)["probabilities"][:, 0],
        "torch": program(torch.from_numpy(encoded))["probabilities"][:, 0].detach(),
    }
    expected = pipeline.Run(run.path).predict(clean)["probability_a"]
    assert expected.nunique() > 270
    for name, answers in routes.items():
        np.testing.assert_allclose(answers, expected, atol=1e-5, err_msg=name)


def test_the_check_refuses_an_export_that_misreads_raw_cells(tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_front, "_trimmed", lambda graph, text: graph.trim(text))
    run = stored_run(tmp_path, "exporter=[onnx]")
    assert "onnx" in run.export()
