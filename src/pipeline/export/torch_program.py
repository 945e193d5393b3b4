"""The `torch` format: one traced program, from which the other formats are made too."""

import copy
from functools import partial
from pathlib import Path

import torch

from pipeline.export.answers import Answering, to_feeds, to_tensor
from pipeline.export.conversion import explained, once, quiet
from pipeline.export.standalone import ENCODER_FILE, TORCH_FILE, TorchModel
from pipeline.export.verify import require_sample
from pipeline.plugin.exporter import ExportContext, Reloaded
from pipeline.plugin.schema import Schema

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
    example = values[torch.arange(3) % len(values)]
    with explained("torch.export cannot trace the model", _FIX):
        model = Answering(context.model, context.schema).eval()
        model(example)  # Lazy layers settle on their first call.
        any_batch = ({0: torch.export.Dim.DYNAMIC},)
        export = partial(torch.export.export, model, (example,), dynamic_shapes=any_batch)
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
    with quiet():
        extra_files = {"schema.json": context.schema.model_dump_json()}
        torch.export.save(program, folder / TORCH_FILE, extra_files=extra_files)
    if context.schema.form == "table":
        from pipeline.data.table import onnx_front

        encoder = onnx_front.build(context.schema, OPSET)
        (folder / ENCODER_FILE).write_bytes(encoder.SerializeToString())
    return folder / TORCH_FILE


def reload(path: Path, schema: Schema) -> Reloaded:
    with quiet():
        model = TorchModel(path)
    run = explained("the traced model does not run", _FIX)(model)
    return lambda rows, _: run(to_feeds(schema, rows))
