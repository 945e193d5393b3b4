"""Finds the input form that a schema names, and encodes raw rows with it."""

from typing import Any, cast

import numpy as np
import torch

from pipeline.data.tokens import named_inputs, tokenizer_of
from pipeline.plugin.data import Inputs, NamedTensors
from pipeline.plugin.form import Form
from pipeline.plugin.registry import discover
from pipeline.plugin.schema import Schema


def form_of(schema: Schema) -> Form:
    return cast(type[Form], discover().find(Form.kind, schema.form).spec)(schema)


def encode_rows(form: Form, rows: Any) -> Inputs:
    """The model's inputs, before the schema's mean and scale apply."""
    encoded = form.encode(rows)
    if isinstance(encoded, dict):
        return NamedTensors({name: torch.tensor(values) for name, values in encoded.items()})
    if names := form.text_columns:
        tokenizer, feeds = tokenizer_of(form.schema), form.feeds(rows)
        tokens = tokenizer.encode([feeds[name].tolist() for name in names])
        form.cut_rows += sum(row.is_cut for row in tokens)
        return named_inputs(tokenizer.pad(tokens, len(names) > 1), encoded)
    return torch.from_numpy(np.require(encoded, form.schema.input_dtype, ("C", "W")))
