"""The `onnx` format: a table's encoder, the converted program and the labels, in one graph."""

from pathlib import Path

import numpy as np
import onnx
from onnx import compose, helper, numpy_helper
from onnx.utils import Extractor

from pipeline.errors import RunError
from pipeline.export.answers import to_feeds
from pipeline.export.conversion import explained, once, to_onnx
from pipeline.export.standalone import ONNX_FILE, OnnxModel, has_text_labels
from pipeline.export.torch_program import OPSET, trace
from pipeline.plugin.exporter import ExportContext, Reloaded
from pipeline.plugin.schema import Schema

# Keeps the network's names apart from those of a table's columns.
PREFIX = "network/"
NETWORK_INPUT = f"{PREFIX}input"
_FIX = "Leave this format out with '~exporter.onnx'."


def write(context: ExportContext, folder: Path) -> Path:
    (folder / ONNX_FILE).write_bytes(_convert(context))
    return folder / ONNX_FILE


def reload(path: Path, schema: Schema) -> Reloaded:
    with explained("ONNX Runtime cannot load the converted model", _FIX):
        model = OnnxModel(path)
    run = explained("ONNX Runtime cannot run the converted model", _FIX)(model)
    return lambda rows, _: run(to_feeds(schema, rows))


def without_front(path: Path) -> bytes:
    """The graph from the point where a table's columns have been encoded."""
    model = onnx.load(path, load_external_data=False)
    outputs = [output.name for output in model.graph.output]
    return bytes(Extractor(model).extract_model([NETWORK_INPUT], outputs).SerializeToString())


@once
def _convert(context: ExportContext) -> bytes:
    program = trace(context)
    if sum(v.nbytes for v in program.state_dict.values()) > onnx.checker.MAXIMUM_PROTOBUF:
        raise RunError(f"the weights pass the 2 GB that one ONNX file can hold. {_FIX}")
    names = list(program.call_spec.out_spec.context)
    with explained("the model cannot be converted to ONNX", _FIX):
        converted = to_onnx(program, OPSET, input_names=["input"])
    model = compose.add_prefix(converted, PREFIX, inplace=True)
    graph = model.graph
    _name_batch_dimension(graph)
    labels = context.schema.labels
    for output, name in zip(graph.output, names, strict=True):
        if name == "prediction" and "probabilities" in names and has_text_labels(labels):
            table = numpy_helper.from_array(np.array(labels, object), f"{PREFIX}text_labels")
            graph.initializer.append(table)
            graph.node.append(helper.make_node("Gather", [table.name, output.name], [name]))
            output.type.tensor_type.elem_type = onnx.TensorProto.STRING
        else:
            graph.node.append(helper.make_node("Identity", [output.name], [name]))
        output.name = name
    _prepend(_front(context.schema, graph.input[0]), model)
    helper.set_model_props(model, {"schema.json": context.schema.model_dump_json()})
    return bytes(model.SerializeToString())


def _name_batch_dimension(graph: onnx.GraphProto) -> None:
    symbol = graph.input[0].type.tensor_type.shape.dim[0].dim_param
    for value in (*graph.input, *graph.output, *graph.value_info):
        for dimension in value.type.tensor_type.shape.dim:
            if symbol and dimension.dim_param == symbol:
                dimension.dim_param = "batch"


def _front(schema: Schema, network_input: onnx.ValueInfoProto) -> onnx.ModelProto:
    """From the file's inputs to the network's."""
    if schema.form == "table":
        from pipeline.data.table import onnx_front

        return onnx_front.build(schema, OPSET)
    given, passed = (helper.make_value_info(n, network_input.type) for n in ("input", "values"))
    node = helper.make_node("Identity", [given.name], [passed.name])
    graph = helper.make_graph([node], "front", [given], [passed])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)])


def _prepend(front: onnx.ModelProto, model: onnx.ModelProto) -> None:
    graph = model.graph
    front = compose.add_prefix(front, "front/", rename_inputs=False)
    # Names are unique in a graph, so a column named like an output gets an underscore.
    outputs = {output.name for output in graph.output}
    taken, renamed = outputs | {value.name for value in front.graph.input}, {}
    for value in front.graph.input:
        if (column := value.name) in outputs:
            while value.name in taken:
                value.name += "_"
            renamed[column] = value.name
    for node in front.graph.node:
        node.input[:] = [renamed.get(name, name) for name in node.input]
    seam = helper.make_node("Identity", [front.graph.output[0].name], [NETWORK_INPUT])
    nodes = [*front.graph.node, seam, *graph.node]
    graph.value_info.append(graph.input[0])
    for name in ("node", "input"):
        graph.ClearField(name)
    graph.node.extend(nodes)
    graph.input.extend(front.graph.input)
    graph.initializer.extend(front.graph.initializer)
    domains = {opset.domain for opset in model.opset_import}
    model.opset_import.extend(o for o in front.opset_import if o.domain not in domains)
