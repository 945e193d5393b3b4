"""Computes the answers that an export must give, and checks a reloaded export against them."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from pipeline.components.data.randomness import isolated_randomness
from pipeline.components.data.splits import encode_rows, form_of, tokenizer_of
from pipeline.components.export.standalone import Arrays, with_text_labels
from pipeline.components.serving.route import OwnAnswers, Served, predict
from pipeline.components.serving.watch import Call, summarise
from pipeline.components.tasks import task_of
from pipeline.core.errors import RunError
from pipeline.core.plugin.data import NamedTensors, Schema
from pipeline.core.plugin.exporter import ExportContext, Reloaded
from pipeline.core.plugin.task import Task

BATCH_SIZES = (1, 2, 37)
TOLERANCE = 1e-4

Array = NDArray[Any]


def to_tensor(schema: Schema, rows: Any) -> Any:
    """Returns rows as `Answering` takes them: an encoded table, raw values or named inputs."""
    return encode_rows(form_of(schema), rows)


def to_feeds(schema: Schema, rows: Any) -> Arrays:
    """Returns raw rows as the ONNX file takes them."""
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


def made_up_rows(schema: Schema, count: int = 16) -> Any:
    """Returns raw rows that are spread as the schema says, or None for a form that it cannot."""
    random = np.random.default_rng(0)
    if schema.form in ("table", "prompt"):
        import pyarrow as pa

        from pipeline.components.data.table.cells import timestamps
        from pipeline.components.data.table.columns import Preprocessing

        texts = ["Some text. " * (1 + row % 3) for row in range(count)]
        if schema.form == "prompt":
            return pa.table({"text": texts})
        cells = {}
        for column in Preprocessing.of(schema).columns:
            numbers = (column.mean + column.scale * random.normal(size=count)).clip(
                *column.limits(0)
            )
            if column.is_scaled:
                cells[column.name] = timestamps(numbers) if column.kind == "date" else numbers
            else:
                cells[column.name] = random.choice(column.values or texts, count).tolist()
        return pa.table(cells)
    is_one_array = schema.form in ("array", "image", "text") and not schema.named_inputs
    if not (is_one_array and schema.input_shape):
        return None
    shape = (count, *schema.input_shape)
    if schema.input_dtype == "int64":
        return random.integers(2, size=shape)  # Any embedding has these codes.
    mean, scale = (
        np.reshape(values, (-1,) + (1,) * (len(shape) - 2))
        for values in (schema.input_mean, schema.input_scale)
    )
    return (mean + scale * random.normal(size=shape)).astype(np.float32)


def require_sample(context: ExportContext) -> None:
    if context.problem:
        raise RunError(context.problem)
    if context.sample is None:
        raise RunError(
            "there is no sample input to trace and check the model with, because the data's "
            "batches do not begin with one tensor. Set exporter=[] and use model.safetensors."
        )


def verify(reloaded: Reloaded, context: ExportContext) -> None:
    """Raises RunError unless the export agrees with the model on real rows, at each batch size."""
    require_sample(context)
    answering = Answering(context.model, context.schema)
    batches = [np.arange(size) % len(context.sample) for size in BATCH_SIZES]
    with torch.no_grad():
        outputs = [context.model(context.inputs[indices]) for indices in batches]
    answers = [
        answering.to_arrays(answering.decode(output, context.inputs[indices]))
        for indices, output in zip(batches, outputs, strict=True)
    ]
    for indices, output, expected in zip(batches, outputs, answers, strict=True):
        is_array = isinstance(context.sample, np.ndarray)
        rows = context.sample[indices] if is_array else context.sample.take(indices)
        with torch.no_grad():
            given = reloaded(rows, context.inputs[indices])
        # The largest batch sets the scale: one row's answer may happen to lie near zero.
        try:
            if isinstance(given, Mapping):
                _compare_answers(given, expected, answers[-1], answering.task)
            else:
                _compare("output", np.asarray(given), np.asarray(output), np.asarray(outputs[-1]))
        except _Mismatch as mismatch:
            raise RunError(
                "the reloaded export differs from the trained model at batch size "
                f"{len(indices)}: {mismatch}."
            ) from None


def differs_from_predict_loop(served: Served, inputs: Any, rows: int) -> str | None:
    """Says how the calls that an export traces differ from Lightning's own loop, if they do."""
    batches = [inputs[np.arange(size) % rows] for size in BATCH_SIZES]
    try:
        with torch.no_grad(), isolated_randomness(0):
            expected = predict(served, batches)
        with torch.no_grad(), isolated_randomness(0):
            given = [served(batch) for batch in batches]
    except Exception as error:  # It is the user's code, on batch sizes that it has not met.
        return f"the module fails on the sample rows: {type(error).__name__}: {error}"
    for direct, in_loop in zip(given, expected, strict=True):
        columns = in_loop.values() if isinstance(in_loop, OwnAnswers) else []
        if not all(isinstance(values, torch.Tensor) for values in columns):
            return "`predict_step` returns more than tensors. Use `pipeline predict`."
        if not Call(summarise(direct)).was_given(summarise(in_loop)):
            return (
                "its answers depend on hooks of the predict loop, such as on_predict_batch_start, "
                "which an export cannot hold. Move that work into `predict_step`."
            )
    return None


class _Mismatch(Exception):
    pass


def _compare_answers(
    given: Mapping[str, Any], expected: Arrays, typical: Arrays, task: Task
) -> None:
    for name in ["prediction"] if "prediction" in expected else expected:
        if name not in given:
            raise _Mismatch(f"it gives no `{name}`")
    for name in sorted(given.keys() & expected.keys(), key="prediction".__eq__):
        if name == "prediction" and "logits" in expected:
            # Rounding may decide a near tie either way.
            margin = task.margin(torch.from_numpy(expected["logits"])).numpy()
            is_tie = margin <= 2 * _allowed(typical["logits"])
            _compare_choices(np.asarray(given[name]), expected[name], is_tie)
        else:
            _compare(name, np.asarray(given[name]), expected[name], typical[name])


def _compare(name: str, given: Array, expected: Array, typical: Array) -> None:
    _compare_shapes(name, given, expected)
    if np.isnan(expected).any():
        raise RunError("the trained model answers NaN on its own training rows.")
    allowed = _allowed(typical)
    differs = ~np.isclose(given, expected, rtol=0, atol=allowed)
    if differs.any():
        gap = np.abs(given[differs].astype(float) - expected[differs]).max()
        raise _Mismatch(f"`{name}` is off by {gap:.3g}, where {allowed:.3g} is allowed")


def _compare_choices(given: Array, expected: Array, is_tie: Array) -> None:
    _compare_shapes("prediction", given, expected)
    wrong = (given != expected) & ~is_tie
    if wrong.any():
        raise _Mismatch(f"it predicts {given[wrong].item(0)!r}, not {expected[wrong].item(0)!r}")


def _compare_shapes(name: str, given: Array, expected: Array) -> None:
    if given.shape != expected.shape:
        raise _Mismatch(f"`{name}` has shape {given.shape}, not {expected.shape}")


def _allowed(typical: Array) -> float:
    return TOLERANCE * float(np.abs(typical[np.isfinite(typical)]).max(initial=0))
