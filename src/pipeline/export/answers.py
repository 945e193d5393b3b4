"""The steps around the network: raw rows into its inputs, and its outputs into answers."""

from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from pipeline.export.standalone import Arrays, with_text_labels
from pipeline.plugin.schema import Schema


def to_tensor(schema: Schema, rows: Any) -> torch.Tensor:
    """What `Answering` takes: a table's encoded matrix, or the raw values of any other form."""
    if schema.form == "table":
        from pipeline.data.table.encode import encode

        rows = encode(schema, rows)
    return torch.from_numpy(np.require(rows, schema.input_dtype, ("C", "W")))


class Answering(nn.Module):
    """Normalises the inputs, runs the network, and answers in classes or the target's units."""

    input_mean: torch.Tensor
    input_scale: torch.Tensor
    target_mean: torch.Tensor
    target_scale: torch.Tensor
    labels: torch.Tensor | None

    def __init__(self, network: nn.Module, schema: Schema) -> None:
        super().__init__()
        self.network = network
        self.task, self.width = schema.task, schema.outputs
        self.normalises = (schema.input_mean, schema.input_scale) != ((0.0,), (1.0,))
        per_first_axis = (-1,) + (1,) * (len(schema.input_shape) - 1)
        for name in ("input_mean", "input_scale"):
            self.register_buffer(name, torch.tensor(getattr(schema, name)).view(per_first_axis))
        # Doubles, because a target such as a timestamp has more digits than a float holds.
        for name in ("target_mean", "target_scale"):
            self.register_buffer(name, torch.tensor(getattr(schema, name), dtype=torch.float64))
        labels = np.array(schema.labels)
        is_numeric = labels.size and labels.dtype.kind in "bif"
        self.register_buffer("labels", torch.from_numpy(labels) if is_numeric else None)

    def normalise(self, values: torch.Tensor) -> torch.Tensor:
        return (values - self.input_mean) / self.input_scale if self.normalises else values

    def forward(self, values: torch.Tensor) -> dict[str, torch.Tensor]:
        return self.decode(self.network(self.normalise(values)))

    def fits_task(self, outputs: Any) -> bool:
        """Whether these are a class's logits or a target's values: a user's own may be neither."""
        if not isinstance(outputs, torch.Tensor) or not outputs.is_floating_point():
            return False
        shape = outputs.shape[1:] or (1,)
        if self.task == "classification":
            return shape == (self.width,) or (shape == (1,) and self.width == 2)
        return self.task == "regression" and shape == (self.width,)

    def decode(self, outputs: Any) -> dict[str, torch.Tensor]:
        if not self.fits_task(outputs):
            first, *others = [o for o in tree_leaves(outputs) if isinstance(o, torch.Tensor)]
            if self.task == "next_token":
                return {"prediction": first.argmax(-1), "logits": first}
            return {"prediction": first} | {f"output_{n}": o for n, o in enumerate(others, 1)}
        values = outputs.unsqueeze(1) if outputs.ndim == 1 else outputs
        if self.task == "regression":
            answers = values.double() * self.target_scale + self.target_mean
            return {"prediction": answers.squeeze(1) if self.width == 1 else answers}
        if values.shape[1] < self.width:
            # The softmax of [0, z] is the sigmoid of z.
            values = torch.cat([torch.zeros_like(values), values], 1)
        best = values.argmax(1)
        prediction = best if self.labels is None else self.labels.index_select(0, best)
        return {"prediction": prediction, "probabilities": values.softmax(1), "logits": values}


def to_arrays(answers: dict[str, torch.Tensor], schema: Schema) -> Arrays:
    return with_text_labels({name: v.numpy() for name, v in answers.items()}, schema.labels)


def to_feeds(schema: Schema, rows: Any) -> Arrays:
    """Raw rows as the ONNX file takes them."""
    if schema.form == "table":
        from pipeline.data.table.encode import onnx_feeds

        return onnx_feeds(schema, rows)
    return {"input": np.asarray(rows, schema.input_dtype)}
