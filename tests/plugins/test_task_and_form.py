"""A task and an input form that a project adds, with no change to the core."""

import mlflow.pyfunc
import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import PoissonRegressor

import pipeline

COUNTS = '''
import torch
from pipeline import Task, hookimpl


class Counts(Task):
    """Poisson regression: the output is the logarithm of the expected count."""

    predicts_amounts = True
    directions = {"error": "min"}

    @classmethod
    def fit(cls, values):
        return {"outputs": 1}

    def encode(self, values, source):
        return values.astype("float32")[:, None]

    def example_targets(self, rows):
        return torch.arange(rows).float()[:, None]

    def default_loss(self):
        return torch.nn.functional.poisson_nll_loss

    def terms(self, outputs, targets):
        return (outputs.exp() - targets).abs()

    def scores(self, means):
        return {"error": float(means[0])}

    def metric_inputs(self, outputs, targets):
        return outputs.exp()[:, 0], targets[:, 0]

    def answer(self, outputs):
        return {"prediction": outputs.exp()[:, 0]}


@hookimpl
def pipeline_components():
    return {"counts": Counts}
'''
WORDS = """
import dataclasses
import numpy as np
import pyarrow as pa
from pipeline import ArrayDataSpec, Chunk, Form, hookimpl

WORDS = ["abab", "bbba", "aaab", "bbbb", "aaaa", "baaa"] * 10


def tally(words):
    return np.array([[word.count("a"), word.count("b")] for word in words], np.float32)


class Letters(Form):
    def read(self, source, size, keep=()):
        yield Chunk(pa.table({"word": source}), {"word": source})

    def blank(self):
        return Chunk(pa.table({"word": [""]}))

    def encode(self, rows):
        return tally(rows["word"].to_pylist())


class Words(ArrayDataSpec):
    def arrays(self):
        return {"x": tally(WORDS), "y": np.array([word.count("a") > 2 for word in WORDS])}

    def load(self, context):
        data = super().load(context)
        schema = data.schema.model_copy(update={"form": "letters"})
        return dataclasses.replace(data, schema=schema, sample=pa.table({"word": WORDS[:6]}))


@hookimpl
def pipeline_components():
    return {"letters": Letters, "words": Words}
"""
FAST = ["model=linear", "optimizer.lr=0.1", "trainer.max_steps=100", "monitor=[]"]


@pytest.fixture
def plugins(project):
    (project / "plugins").mkdir()
    return project / "plugins"


def test_a_plugins_task_trains_scores_predicts_and_exports(plugins):
    (plugins / "counts.py").write_text(COUNTS)
    x = np.random.default_rng(0).normal(size=(300, 1)).astype(np.float32)
    y = np.random.default_rng(1).poisson(np.exp(1 + x[:, 0]))
    np.savez("data.npz", x=x[:250], y=y[:250], x_test=x[250:], y_test=y[250:])
    data = ["data=arrays", "data.path=data.npz", "data.task=counts", "data.validation=0"]
    data += ["data.batch_size=250", "objective=train/loss"]
    run = pipeline.train([*data, *FAST, "eval.test.metrics=[error,mae]", "exporter=[mlflow]"])
    answers = run.predict(x[250:])
    exact = PoissonRegressor(alpha=0).fit(x[:250], y[:250])
    np.testing.assert_allclose(answers["prediction"], exact.predict(x[250:]), rtol=0.02)
    error = np.abs(answers["prediction"] - y[250:]).mean()
    assert [run.metrics["test"][key] for key in ("error", "mae")] == pytest.approx([error] * 2)
    served = mlflow.pyfunc.load_model(str(run.exports["final"]["mlflow"]))
    pd.testing.assert_frame_equal(served.predict(x[250:]), answers, rtol=1e-5)


def test_a_plugins_form_reads_and_encodes_the_rows_to_predict_on(plugins):
    (plugins / "words.py").write_text(WORDS)
    run = pipeline.train(["data=words", *FAST, "exporter=[torch]"])
    answers = run.predict(["aaba", "babb"])
    assert answers[["word", "prediction"]].to_numpy().tolist() == [["aaba", True], ["babb", False]]
