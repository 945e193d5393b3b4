"""The `torch` format: one traced program, from which the other formats are made too."""

import copy
import json
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.export import Dim

from pipeline.data.forms import form_of
from pipeline.export.answers import Answering, to_feeds, to_tensor
from pipeline.export.conversion import explained, once, quiet
from pipeline.export.standalone import ABOUT_FILE, ENCODER_FILE, TORCH_FILE, TorchModel
from pipeline.export.verify import require_sample
from pipeline.plugin.exporter import ExportContext, Reloaded
from pipeline.plugin.schema import TOKENIZER_FILE, Schema
from pipeline.tasks import task_of

OPSET = 20
_FIX = (
    "An export needs a `forward` that takes one batch of any size and does not branch on its "
    "values. Change the model, or set exporter=[]; `pipeline predict` works without exports."
)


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
        model(example)  # Lazy layers settle on their first call.
        export = partial(torch.export.export, model, (example,), dynamic_shapes=(shapes,))
        try:
            program = export(strict=False)
        except Exception as error:
            # Only the slower tracer, which reads bytecode, sees that len(x) is the batch size.
            try:
                program = export(strict=True)
            except Exception:
                raise error from error.__cause__
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # Paths and source lines of this machine.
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
    """Some programs that can be traced cannot be saved and loaded."""
    trace(context)
    problem = explained("torch.export cannot store the traced model", _FIX)
    with tempfile.TemporaryDirectory() as scratch, problem:
        torch.export.load(write(context, Path(scratch)))


def write_encoder(schema: Schema, folder: Path) -> bool:
    """Writes the form's own step from raw values to inputs, and says whether it has one."""
    if encoder := form_of(schema).onnx_front(OPSET):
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
