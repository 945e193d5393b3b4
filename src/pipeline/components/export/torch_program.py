"""The `torch` format: one traced program, from which the other formats are converted too."""

from __future__ import annotations

import contextlib
import copy
import functools
import io
import json
import logging
import sys
import tempfile
import traceback
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch.export import Dim

from pipeline.components.data.splits import form_of
from pipeline.components.export.standalone import ABOUT_FILE, ENCODER_FILE, TORCH_FILE, TorchModel
from pipeline.components.export.verify import Answering, require_sample, to_feeds, to_tensor
from pipeline.components.tasks import task_of
from pipeline.core.compat.torch import export_onnx
from pipeline.core.errors import RunError
from pipeline.core.machine import importing
from pipeline.core.plugin.data import TOKENIZER_FILE, Schema
from pipeline.core.plugin.exporter import ExportContext, Reloaded

if TYPE_CHECKING:
    from onnx import ModelProto
    from torch.export import ExportedProgram


OPSET = 20
_FIX = (
    "An export needs a `forward` that takes one batch of any size and does not branch on its "
    "values. Change the model, or set exporter=[]; `pipeline predict` works without exports."
)
Value = TypeVar("Value")
_CONVERTERS = {"pipeline", "torch", "sympy", "onnx", "onnx_ir", "onnxscript", "onnxruntime"}


def once(convert: Callable[[ExportContext], Value]) -> Callable[[ExportContext], Value]:
    """Shares a result, or a failure, among the formats of one export."""

    @functools.wraps(convert)
    def shared(context: ExportContext) -> Value:
        key = f"{convert.__module__}.{convert.__name__}"
        if key not in context.shared:
            try:
                context.shared[key] = convert(context)
            except RunError as error:
                context.shared[key] = error
        outcome: Value | RunError = context.shared[key]
        if isinstance(outcome, RunError):
            raise outcome
        return outcome

    return shared


def to_onnx(program: ExportedProgram, **names: Any) -> ModelProto:
    """Converts a program without the usual rewrites, which take `x + 1e-8` for `x + 0`."""
    with importing():
        import onnxscript.optimizer

    converted = export_onnx(program, OPSET, **names)
    onnxscript.optimizer.inline(converted.model)
    onnxscript.optimizer.fold_constants(converted.model)
    onnxscript.optimizer.remove_unused_nodes(converted.model)
    model: ModelProto = converted.model_proto
    for holder in (model.graph, *model.graph.node):
        del holder.metadata_props[:]  # It holds this machine's paths.
    return model


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Hides the converters' warnings, logs and printed graphs, which the user cannot act on."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(level)


@contextlib.contextmanager
def explained(what: str, fix: str) -> Iterator[None]:
    """Turns a converter's failure into a RunError with the root cause and the model's lines."""
    try:
        with quiet():
            yield
    except Exception as error:  # The converters run the model, and raise many kinds of error.
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        frames = [
            step for step in traceback.walk_tb(cause.__traceback__) if _is_model_code(step[0])
        ]
        own = traceback.StackSummary.extract(frames)
        summary = str(cause).strip().partition("\n")[0][:400]
        lines = [f"{what}: {type(cause).__name__}: {summary}\n", *own.format(), fix]
        raise RunError("".join(lines)) from error


def _is_model_code(frame: FrameType) -> bool:
    package = frame.f_globals.get("__name__", "").partition(".")[0]
    is_generated = frame.f_code.co_filename.startswith("<")
    return not (is_generated or package in _CONVERTERS or package in sys.stdlib_module_names)


@once
def trace(context: ExportContext) -> torch.export.ExportedProgram:
    require_sample(context)
    values = to_tensor(context.schema, context.sample)
    # Tracing would take a batch size of one for a constant.
    example = values[torch.arange(3) % len(context.sample)]
    shapes: Any = {0: Dim.DYNAMIC}
    if isinstance(example, dict):
        example = dict(example)
        shapes = {n: shapes | ({1: Dim.AUTO} if v.ndim > 1 else {}) for n, v in example.items()}
    with explained("torch.export cannot trace the model", _FIX):
        model = Answering(context.model, context.schema).eval()
        model(example)  # Lazy layers get their weights in their first call.
        export = functools.partial(torch.export.export, model, (example,), dynamic_shapes=(shapes,))
        try:
            program = export(strict=False)
        except Exception as error:  # The user's `forward` may upset the tracer in any way.
            # Only the slower tracer, which reads bytecode, sees that len(x) is the batch size.
            try:
                program = export(strict=True)
            except Exception:  # The first tracer's error is the clearer one.
                raise error from error.__cause__
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # It holds this machine's paths.
    return program


def write(context: ExportContext, folder: Path) -> Path:
    program = copy.copy(trace(context))
    program.example_inputs = None  # They are training rows, and would be stored as a pickle.
    schema = context.schema
    write_tokenizer(schema, folder)
    about = {
        "encoder": write_encoder(schema, folder),
        "named": schema.named_inputs,
        "labels": task_of(schema).text_labels,
    }
    with quiet():
        extra_files = {"schema.json": schema.model_dump_json(), ABOUT_FILE: json.dumps(about)}
        torch.export.save(program, folder / TORCH_FILE, extra_files=extra_files)
    return folder / TORCH_FILE


@once
def try_round_trip(context: ExportContext) -> None:
    """Saves and loads the program, which can fail even though it could be traced."""
    trace(context)
    problem = explained("torch.export cannot store the traced model", _FIX)
    with tempfile.TemporaryDirectory() as scratch, problem:
        torch.export.load(write(context, Path(scratch)))


def write_encoder(schema: Schema, folder: Path) -> bool:
    """Writes the step from raw values to inputs, and returns whether the data has one."""
    encoder = form_of(schema).onnx_front(OPSET)
    if encoder:
        (folder / ENCODER_FILE).write_bytes(encoder.SerializeToString())
    return encoder is not None


def write_tokenizer(schema: Schema, folder: Path) -> None:
    if form_of(schema).text_columns:
        (folder / TOKENIZER_FILE).write_bytes(schema.file(TOKENIZER_FILE))


def reload(path: Path, schema: Schema) -> Reloaded:
    with quiet():
        model = TorchModel(path)
    run = explained("the traced model does not run", _FIX)(model)
    return lambda rows, _: run(to_feeds(schema, rows))
