"""The `onnx` format: a table's encoder, the converted program and the labels, in one graph."""

import json
import shutil
import tempfile
import weakref
from pathlib import Path
from typing import IO

import numpy as np
import onnx
from onnx import compose, helper, numpy_helper
from onnx.utils import Extractor

from pipeline.components.data.splits import form_of
from pipeline.components.export.standalone import FEATURES, ONNX_FILE, OnnxModel
from pipeline.components.export.torch_program import (
    OPSET,
    explained,
    once,
    to_onnx,
    trace,
    write_tokenizer,
)
from pipeline.components.export.verify import to_feeds
from pipeline.components.tasks import task_of
from pipeline.core.errors import RunError
from pipeline.core.plugin.data import Schema
from pipeline.core.plugin.exporter import ExportContext, Reloaded

# The prefix keeps the network's names apart from those of a table's columns.
PREFIX = "network/"
AXES = ("batch", "length")
INPUTS_KEY = "network_inputs"
_FIX = "Leave this format out with '~exporter.onnx'."


def write(context: ExportContext, folder: Path) -> Path:
    converted = convert(context)
    converted.seek(0)
    with (folder / ONNX_FILE).open("wb") as file:
        shutil.copyfileobj(converted, file)
    write_tokenizer(context.schema, folder)
    return folder / ONNX_FILE


def reload(path: Path, schema: Schema) -> Reloaded:
    with explained("ONNX Runtime cannot load the converted model", _FIX):
        model = OnnxModel(path)
    run = explained("ONNX Runtime cannot run the converted model", _FIX)(model)
    return lambda rows, _: run(to_feeds(schema, rows))


def try_conversion(context: ExportContext) -> None:
    """Converts and runs the model. An untrained model's answers are not worth comparing."""
    reload(write(context, context.path), context.schema)(context.sample[:1], None)


def without_front(path: Path) -> bytes:
    """Returns the part of the graph that follows the encoding of a table's columns."""
    model = onnx.load(path, load_external_data=False)
    outputs = [output.name for output in model.graph.output]
    stored = {entry.key: entry.value for entry in model.metadata_props}
    inputs = [PREFIX + name for name in json.loads(stored.get(INPUTS_KEY, '["input"]'))]
    return bytes(Extractor(model).extract_model(inputs, outputs).SerializeToString())


@once
def convert(context: ExportContext) -> IO[bytes]:
    """Returns the ONNX model in a temporary file, to keep a copy of the weights out of memory."""
    program = trace(context)
    if sum(v.nbytes for v in program.state_dict.values()) > onnx.checker.MAXIMUM_PROTOBUF:
        raise RunError(f"the weights pass the 2 GB that one ONNX file can hold. {_FIX}")
    names = list(program.call_spec.out_spec.context)
    inputs = list(context.inputs) if context.schema.named_inputs else ["input"]
    with explained("the model cannot be converted to ONNX", _FIX):
        converted = to_onnx(program, input_names=inputs)
    model = compose.add_prefix(converted, PREFIX, inplace=True)
    graph = model.graph
    _name_dimensions(graph)
    labels = task_of(context.schema).text_labels
    for output, name in zip(graph.output, names, strict=True):
        if name == "prediction" and "logits" in names and labels:
            table = numpy_helper.from_array(np.array(labels, object), f"{PREFIX}text_labels")
            graph.initializer.append(table)
            graph.node.append(helper.make_node("Gather", [table.name, output.name], [name]))
            output.type.tensor_type.elem_type = onnx.TensorProto.STRING
        else:
            graph.node.append(helper.make_node("Identity", [output.name], [name]))
        output.name = name
    _prepend(form_of(context.schema).onnx_front(OPSET), model)
    about = {"schema.json": context.schema.model_dump_json(), INPUTS_KEY: json.dumps(inputs)}
    helper.set_model_props(model, about)
    file = tempfile.TemporaryFile()  # noqa: SIM115
    weakref.finalize(program, file.close)
    file.write(model.SerializeToString())
    return file


def _name_dimensions(graph: onnx.GraphProto) -> None:
    names = {
        dimension.dim_param: name
        for value in graph.input
        for dimension, name in zip(value.type.tensor_type.shape.dim, AXES, strict=False)
        if dimension.dim_param
    }
    # Lengths that need not be equal keep their own symbols.
    lengths = [symbol for symbol, name in names.items() if name == AXES[1]]
    names = {symbol: name for symbol, name in names.items() if symbol not in lengths[1:]}
    for value in (*graph.input, *graph.output, *graph.value_info):
        for dimension in value.type.tensor_type.shape.dim:
            if dimension.dim_param in names:
                dimension.dim_param = names[dimension.dim_param]


def _prepend(front: onnx.ModelProto | None, model: onnx.ModelProto) -> None:
    """Puts the encoder in front of the network's features. Other inputs pass straight in."""
    graph = model.graph
    inputs: list[onnx.ValueInfoProto] = []
    nodes: list[onnx.NodeProto] = []
    if front:
        front = compose.add_prefix(front, "front/", rename_inputs=False)
        inputs, nodes = list(front.graph.input), list(front.graph.node)
        graph.initializer.extend(front.graph.initializer)
        domains = {opset.domain for opset in model.opset_import}
        model.opset_import.extend(o for o in front.opset_import if o.domain not in domains)
    for value in graph.input:
        source = value.name.removeprefix(PREFIX)
        if front and source in ("input", FEATURES):
            source = front.graph.output[0].name
        else:
            inputs.append(helper.make_value_info(source, value.type))
        nodes.append(helper.make_node("Identity", [source], [value.name]))
    # Names are unique in a graph, so an input named like an output gets an underscore.
    outputs = {output.name for output in graph.output}
    taken, renamed = outputs | {value.name for value in inputs}, {}
    for value in inputs:
        name = value.name
        if name in outputs:
            while value.name in taken:
                value.name += "_"
            renamed[name] = value.name
    for node in nodes:
        node.input[:] = [renamed.get(name, name) for name in node.input]
    nodes += graph.node
    graph.value_info.extend(graph.input)
    for name in ("node", "input"):
        graph.ClearField(name)
    graph.node.extend(nodes)
    graph.input.extend(inputs)
