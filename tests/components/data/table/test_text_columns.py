"""Free text goes to a model's tokenizer, and is ignored by a model that has none."""

import pyarrow as pa
import pytest
import torch
from tables import load, whole

from pipeline.components.data.splits import encode_rows, form_of
from pipeline.components.data.table.cells import read
from pipeline.core.errors import UserError
from pipeline.core.plugin.data import DataContext, ModelPreprocessing

tokenizers = pytest.importorskip("tokenizers")
WORDS = ["[PAD]", "[UNK]", "my", "card", "is", "late", *map(str, range(60))]
COLUMNS = {
    "message": ["NA", *(f"my card is {'late ' * (n % 3)}{n}" for n in range(1, 60))],
    "ticket": [f"T-{n * 37}" for n in range(60)],
    "city": ["New York", "San Diego", "Oslo"] * 20,
    "day": [f"Sunday, Jan {n % 28 + 1}, 2015" for n in range(60)],
    "label": [0, 1] * 30,
}


@pytest.fixture(scope="module")
def context():
    vocabulary = {word: code for code, word in enumerate(WORDS)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "[UNK]"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.enable_padding()
    return DataContext(preprocessing=ModelPreprocessing(tokenizer=tokenizer.to_str().encode()))


def kinds(data):
    return {column["name"]: column["kind"] for column in data.schema.preprocessing["columns"]}


@pytest.mark.parametrize("exclude", [[], ["city", "day"]])
def test_text_is_found_and_reaches_the_model_as_in_predict(table, context, exclude):
    data = load(table(**COLUMNS), context, validation=0, test=0, exclude=exclude)
    others = {} if exclude else {"city": "category", "day": "date"}
    assert kinds(data) == {"message": "text"} | others
    inputs = whole(data.splits["train"]).inputs
    assert inputs["input_ids"][:2, :5].tolist() == [[0] * 5, [2, 3, 4, 5, 7]]
    assert ("features" in inputs) == bool(others)
    form, rows = form_of(data.schema), pa.table(COLUMNS)
    torch.testing.assert_close(dict(encode_rows(form, rows)), dict(inputs))
    served = read(rows.to_pandas(), form.serving().settings)
    assert list(served) == list(form.feeds(rows)) == [*others, "message"]
    assert served["message"].tolist() == form.feeds(rows)["message"].tolist()
    assert (form.onnx_front(20) is None) == (not others)


@pytest.mark.parametrize(
    "cells", [["good film", "bad film"] * 30, [f"我的卡迟到了{n}" for n in range(60)]]
)
def test_short_or_unspaced_text(table, context, cells):
    assert kinds(load(table(review=cells, label=[0, 1] * 30), context)) == {"review": "text"}


def test_a_model_with_no_tokenizer(table, context):
    path = table(**COLUMNS)
    assert list(kinds(load(path))) == ["city", "day"]
    for options in ({"columns": {"message": "text"}}, {"exclude": ["city", "day"]}):
        with pytest.raises(UserError, match="model=huggingface"):
            load(path, **options)
    with pytest.raises(UserError, match="kept in memory"):
        load(path, context, stream=True)
