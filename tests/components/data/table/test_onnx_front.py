"""The ONNX front, under ONNX Runtime, equals the Python encoder."""

import datetime as dt
import random

import numpy as np
import onnx
import onnxruntime
import pyarrow as pa
import pytest
from tables import load, write

from pipeline.components.data.table import onnx_front
from pipeline.components.data.table.encode import encode, onnx_feeds
from pipeline.components.export.standalone import OnnxModel


def moment(draw):
    when = dt.datetime(1890, 1, 1) + dt.timedelta(seconds=draw.randrange(7 * 10**9))
    clock = draw.choice(["", "T%H:%M", " %H:%M:%S", "T%H:%M:%S.250"])
    zone = draw.choice(["", "Z", "+05:30", "-0800", "+01"]) if clock else ""
    return when.strftime("%Y-%m-%d" + clock) + zone


def rows(draw, count, fresh=()):
    def pick(*choices):
        return draw.choice([*choices, *fresh])

    return [
        {
            "inputs": draw.choice([draw.gauss(1e6, 50), np.nan]),
            "skewed (g)": draw.choice([0.0, -999.0, draw.expovariate(0.01)]),
            "table/0": draw.gauss(0, 5 if fresh else 1),
            "color": pick("red", "é", "12", "TRUE", "a b", ""),
            "shop": pick(f"s{draw.randrange(90)}"),
            "when": draw.choice([moment(draw), moment(draw), "2000-02-29", "", "NA"]),
            "label": draw.choice("ab"),
        }
        for _ in range(count)
    ]


def front(tmp_path, draw, **options):
    schema = load(write(tmp_path / "t.csv", rows(draw, 600)), missing=[-999], **options).schema
    model = onnx_front.build(schema, 20)
    onnx.checker.check_model(model, full_check=True)
    return schema, OnnxModel(model.SerializeToString())


def raw_feeds(table):
    return {
        name: np.array(cells.to_pylist(), np.float32 if cells.type == pa.float64() else object)
        for name, cells in zip(table.column_names, table.columns, strict=True)
        if name != "label"
    }


@pytest.mark.parametrize(("seed", "numeric"), [(0, "standard"), (1, "quantile")])
def test_the_front_equals_the_encoder_on_raw_values(tmp_path, seed, numeric):
    draw = random.Random(seed)
    schema, model = front(tmp_path, draw, numeric=numeric)
    assert model.inputs == ["inputs", "skewed (g)", "table/0", "color", "shop", "when"]
    assert schema.categories
    fresh = ["unseen", " red ", "a b ", "NA", "?", " ", "12.0", "True", "e\u0301"]
    for count in (1, 2, 300):
        table = pa.Table.from_pylist(rows(draw, count, fresh))
        for feeds in (raw_feeds(table), onnx_feeds(schema, table)):
            (inputs,) = model(feeds).values()
            np.testing.assert_allclose(inputs, encode(schema, table), atol=1e-5)


@pytest.mark.parametrize("excluded", [[], ["shop", "when"], ["shop", "color"]])
def test_the_front_needs_none_of_the_runtimes_optimizations(tmp_path, excluded):
    draw = random.Random(0)
    schema, optimized = front(tmp_path, draw, exclude=excluded)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    plain = onnxruntime.InferenceSession(onnx_front.build(schema, 20).SerializeToString(), options)
    table = pa.Table.from_pylist(rows(draw, 20))
    feeds = onnx_feeds(schema, table)
    for inputs in [*plain.run(None, feeds), *optimized(feeds).values()]:
        np.testing.assert_allclose(inputs, encode(schema, table), atol=1e-5)


IMPOSSIBLE = ("2020-13-45", "2021-02-29", "1900-02-29", "2020-04-31", "2020-01-01T25:00")


def test_a_date_in_another_form_or_not_in_the_calendar_is_refused_by_name(tmp_path):
    draw = random.Random(0)
    _, model = front(tmp_path, draw)
    for when in ("31/01/2024", *IMPOSSIBLE):
        table = pa.Table.from_pylist([rows(draw, 1)[0] | {"when": when}])
        with pytest.raises(Exception, match="when must be an ISO 8601 date"):
            model(raw_feeds(table))


def test_both_know_the_same_days_where_an_impossible_one_is_a_gap(tmp_path):
    draw = random.Random(0)
    schema, model = front(tmp_path, draw, columns={"when": "date"})
    years = (1900, 2000, 2023, 2024)
    days = [f"{y}-{m:02}-{d:02}" for y in years for m in range(14) for d in (0, 1, *range(28, 33))]
    table = pa.Table.from_pylist([rows(draw, 1)[0] | {"when": day} for day in [*days, *IMPOSSIBLE]])
    (inputs,) = model(raw_feeds(table)).values()
    np.testing.assert_allclose(inputs, encode(schema, table), atol=1e-5)
