"""The `mlflow` format: the ONNX file, or else the torch program, with the code that runs it."""

import hashlib
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

import mlflow.pyfunc
import numpy as np
import pandas as pd
from mlflow.models import ModelSignature, infer_signature
from mlflow.types.schema import AnyType, ColSpec, TensorSpec
from mlflow.types.schema import Schema as Columns
from packaging.version import Version

from pipeline.components.data.splits import form_of
from pipeline.components.export import onnx_graph, standalone, torch_program
from pipeline.components.export.torch_program import quiet
from pipeline.components.export.verify import Answering, require_sample, verify
from pipeline.components.tasks import task_of
from pipeline.core import tokenizer
from pipeline.core.errors import RunError
from pipeline.core.plugin.data import Schema
from pipeline.core.plugin.exporter import ExportContext, Reloaded
from pipeline.core.plugin.form import Form


def write(context: ExportContext) -> Path:
    require_sample(context)
    form, path = form_of(context.schema), context.path / "mlflow"
    with tempfile.TemporaryDirectory(dir=context.path) as scratch:
        data = Path(scratch, "model")
        data.mkdir()
        packages = ["mlflow", "numpy", "pandas", *_write_network(context, data)]
        about, kinds = _about(context, form), {}
        serving = form.serving()
        if serving:
            shutil.copyfile(serving.code, data / standalone.READER_FILE)
            about["reader"], kinds = serving.settings, serving.columns
        if context.schema.form == "table":
            packages.append("pyarrow")
        if form.text_columns:
            shutil.copyfile(tokenizer.__file__, data / standalone.TOKENIZER_CODE)
            packages.append("tokenizers")
        (data / standalone.ABOUT_FILE).write_text(json.dumps(about), encoding="utf-8")
        # The file is named by its content, so that models from two releases can share a process.
        source = Path(standalone.__file__).read_bytes()
        loader = Path(scratch, f"pipeline_model_{hashlib.sha256(source).hexdigest()[:8]}.py")
        loader.write_bytes(source)
        example = _as_input(form, context.sample[:1])
        with _contained():
            signature = infer_signature(example, standalone.ServedModel(data).predict(example))
            if kinds:
                # MLflow's other types refuse integers for floats, or refuse missing values.
                columns = Columns([ColSpec(AnyType(), name) for name in kinds])
                # Earlier versions drop a DataFrame's index when they check such columns.
                keeps_index = Version(mlflow.__version__) >= Version("3.17")
                signature = ModelSignature(columns if keeps_index else None, signature.outputs)
            elif isinstance(example, dict):
                signature = ModelSignature(_any_length(example), signature.outputs)
            mlflow.pyfunc.save_model(
                path,
                loader_module=loader.stem,
                code_paths=[str(loader)],
                data_path=str(data),
                signature=signature,
                input_example=_made_up(example, kinds),
                # A local tag such as +cpu is dropped, since a package index does not have it.
                pip_requirements=[f"{p}=={version(p).partition('+')[0]}" for p in packages],
                metadata={"columns": kinds} if kinds else None,
            )
    return path


def warm_up(scratch: Path) -> None:
    """Saves an empty model, since MLflow's first save lists every installed package's files."""
    with _contained():
        mlflow.pyfunc.save_model(scratch, loader_module="none", pip_requirements=["mlflow"])


def reload(path: Path, schema: Schema) -> Reloaded:
    path = path.absolute()
    with _contained(), tempfile.TemporaryDirectory() as scratch:
        # MLflow parses the path as a URI again, so a path with these signs loads from a copy.
        copy = scratch if set("%#?") & set(str(path)) else None
        model = mlflow.pyfunc.load_model(path.as_uri(), suppress_warnings=True, dst_path=copy)

    form, names = form_of(schema), task_of(schema).answer_columns

    def predict(rows: Any, _: Any) -> Any:
        answers = model.predict(_as_input(form, rows))
        if not isinstance(answers, pd.DataFrame):
            return answers
        columns: dict[str, Any] = {name: name for name in answers} | names
        return {name: answers[which].to_numpy() for name, which in columns.items()}

    return predict


def _write_network(context: ExportContext, folder: Path) -> list[str]:
    """Writes the ONNX file, or else the torch program, and returns the packages it needs."""
    try:
        verify(onnx_graph.reload(onnx_graph.write(context, folder), context.schema), context)
    except RunError:
        (folder / standalone.ONNX_FILE).unlink(missing_ok=True)
        torch_program.write(context, folder)
        has_encoder = (folder / standalone.ENCODER_FILE).exists()
        return ["torch", "onnxruntime"] if has_encoder else ["torch"]
    return ["onnxruntime"]


def _about(context: ExportContext, form: Form) -> dict[str, Any]:
    answering, inputs = Answering(context.model, context.schema), context.inputs[:2]
    outputs = context.model(inputs)
    is_table = answering.fits_task(outputs) and all(
        answer.ndim <= 2 for answer in answering.decode(outputs, inputs).values()
    )
    return {
        "text_columns": form.text_columns,
        "feeds": list(form.feeds(context.sample[:1])),
        "answer_columns": answering.task.answer_columns if is_table else None,
    }


def _as_input(form: Form, rows: Any) -> Any:
    feeds = form.feeds(rows)
    if form.serving():
        return pd.DataFrame(feeds)
    return feeds if form.schema.named_inputs else feeds["input"]


def _made_up(example: Any, kinds: dict[str, str]) -> Any:
    """Returns an input of the same form. A real row would show to all who can see the model."""
    if isinstance(example, pd.DataFrame):
        cells = {"number": 0.0, "date": "2024-01-31", "text": "Some text."}
        return pd.DataFrame({name: [cells.get(kinds.get(name, ""), "")] for name in example})
    if isinstance(example, dict):
        return {name: np.ones_like(array) for name, array in example.items()}
    return np.zeros_like(example)


def _any_length(example: standalone.Arrays) -> Columns:
    shapes = {name: (-1, -1, *v.shape[2:])[: v.ndim] for name, v in example.items()}
    return Columns([TensorSpec(v.dtype, shapes[name], name) for name, v in example.items()])


@contextmanager
def _contained() -> Iterator[None]:
    """Keeps the project's uv files and bytecode out of the model, and the model off sys.path."""
    search_path, no_bytecode = list(sys.path), sys.dont_write_bytecode
    sys.dont_write_bytecode = True
    os.environ.setdefault("MLFLOW_UV_AUTO_DETECT", "false")
    try:
        with quiet():
            yield
    finally:
        sys.path[:], sys.dont_write_bytecode = search_path, no_bytecode
