"""The steps around the network: its inputs are normalised, and its outputs become answers."""

from typing import Any

import torch
from torch import nn

from pipeline.data.forms import encode_rows, form_of
from pipeline.data.tokens import tokenizer_of
from pipeline.export.standalone import Arrays, with_text_labels
from pipeline.plugin.data import NamedTensors
from pipeline.plugin.schema import Schema
from pipeline.serving.route import OwnAnswers
from pipeline.tasks import task_of


def to_tensor(schema: Schema, rows: Any) -> Any:
    """What `Answering` takes: a table's encoded matrix, raw values, or named inputs."""
    return encode_rows(form_of(schema), rows)


def to_feeds(schema: Schema, rows: Any) -> Arrays:
    """Raw rows as the ONNX file takes them."""
    form = form_of(schema)
    feeds, names = form.feeds(rows), form.text_columns
    return tokenizer_of(schema).replace_text(feeds, names) if names else feeds


class Answering(nn.Module):
    """Normalises the inputs, runs the network, and answers in classes or the target's units."""

    input_mean: torch.Tensor
    input_scale: torch.Tensor

    def __init__(self, network: nn.Module, schema: Schema) -> None:
        super().__init__()
        self.network, self.task = network, task_of(schema)
        self.normalises = (schema.input_mean, schema.input_scale) != ((0.0,), (1.0,))
        per_first_axis = (-1,) + (1,) * (len(schema.input_shape) - 1)
        for name in ("input_mean", "input_scale"):
            self.register_buffer(name, torch.tensor(getattr(schema, name)).view(per_first_axis))

    def normalise(self, values: Any) -> Any:
        if isinstance(values, dict):
            return NamedTensors(values)
        return (values - self.input_mean) / self.input_scale if self.normalises else values

    def forward(self, values: Any) -> dict[str, torch.Tensor]:
        return self.decode(self.network(self.normalise(values)), values)

    def fits_task(self, outputs: Any) -> bool:
        is_floats = isinstance(outputs, torch.Tensor) and outputs.is_floating_point()
        return is_floats and self.task.fits(outputs)

    def decode(self, outputs: Any, inputs: Any) -> dict[str, torch.Tensor]:
        if isinstance(outputs, OwnAnswers):
            return {name: v for name, v in outputs.items() if isinstance(v, torch.Tensor)}
        if self.fits_task(outputs):
            answers = self.task.answer(outputs)
            mask = inputs.get("attention_mask") if isinstance(inputs, dict) else None
            return answers if mask is None else self.task.row_answers(answers, mask.sum(1))
        first, *others = _tensors(outputs)
        return {"prediction": first} | {f"output_{n}": o for n, o in enumerate(others, 1)}

    def to_arrays(self, answers: dict[str, torch.Tensor]) -> Arrays:
        return with_text_labels({n: v.numpy() for n, v in answers.items()}, self.task.text_labels)


def _tensors(outputs: Any) -> list[torch.Tensor]:
    if isinstance(outputs, torch.Tensor):
        return [outputs]
    parts = list(outputs.values()) if isinstance(outputs, dict) else outputs
    return [t for part in parts for t in _tensors(part)] if isinstance(parts, list | tuple) else []
