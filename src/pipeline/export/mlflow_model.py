"""The `mlflow` format: the ONNX file, or else the torch program, with the code that runs it."""

import hashlib
import json
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

import mlflow.pyfunc
import pandas as pd
from mlflow.models import ModelSignature, infer_signature
from mlflow.types.schema import AnyType, ColSpec
from mlflow.types.schema import Schema as Columns

from pipeline.data.table.columns import Preprocessing
from pipeline.errors import RunError
from pipeline.export import onnx_graph, standalone, torch_program
from pipeline.export.answers import Answering, to_feeds
from pipeline.export.conversion import quiet
from pipeline.export.verify import require_sample, verify
from pipeline.plugin.exporter import ExportContext, Reloaded
from pipeline.plugin.schema import Schema


def write(context: ExportContext) -> Path:
    require_sample(context)
    schema, path = context.schema, context.path / "mlflow"
    with tempfile.TemporaryDirectory(dir=context.path) as scratch:
        data = Path(scratch, "model")
        data.mkdir()
        packages = ["mlflow", "numpy", "pandas", *_write_network(context, data)]
        about = _about(context)
        kinds = {column["name"]: column["kind"] for column in about["columns"]}
        (data / standalone.ABOUT_FILE).write_text(json.dumps(about), encoding="utf-8")
        # Named by its content, so that models from two releases can share a process.
        source = Path(standalone.__file__).read_bytes()
        loader = Path(scratch, f"pipeline_model_{hashlib.sha256(source).hexdigest()[:8]}.py")
        loader.write_bytes(source)
        example = _as_input(schema, context.sample[:1])
        with _contained():
            signature = infer_signature(example, standalone.ServedModel(data).predict(example))
            if kinds:
                # `double` refuses integers, `long` gaps, and `string` a column that is all gaps.
                columns = Columns([ColSpec(AnyType(), name) for name in kinds])
                signature = ModelSignature(columns, signature.outputs)
            mlflow.pyfunc.save_model(
                path,
                loader_module=loader.stem,
                code_paths=[str(loader)],
                data_path=str(data),
                signature=signature,
                input_example=example,
                # Without a local tag such as +cpu, which an index would not have.
                pip_requirements=[f"{p}=={version(p).partition('+')[0]}" for p in packages],
                metadata={"columns": kinds} if kinds else None,
            )
    return path


def reload(path: Path, schema: Schema) -> Reloaded:
    with _contained():
        model = mlflow.pyfunc.load_model(path.absolute().as_uri(), suppress_warnings=True)

    def predict(rows: Any, _: Any) -> Any:
        answers = model.predict(_as_input(schema, rows))
        if not isinstance(answers, pd.DataFrame):
            return answers
        if schema.task == "classification":
            chances = answers.drop(columns="prediction").to_numpy()
            return {"prediction": answers["prediction"].to_numpy(), "probabilities": chances}
        return {"prediction": answers.squeeze("columns").to_numpy()}

    return predict


def _write_network(context: ExportContext, folder: Path) -> list[str]:
    """Returns the packages that run it."""
    try:
        verify(onnx_graph.reload(onnx_graph.write(context, folder), context.schema), context)
    except RunError:
        (folder / standalone.ONNX_FILE).unlink(missing_ok=True)
        torch_program.write(context, folder)
        return ["torch", "onnxruntime"] if context.schema.form == "table" else ["torch"]
    return ["onnxruntime"]


def _about(context: ExportContext) -> dict[str, Any]:
    schema = context.schema
    outputs = context.model(context.inputs[:2])
    about: dict[str, Any] = {
        "columns": [],
        "labels": schema.labels,
        "answers_in_columns": Answering(context.model, schema).fits_task(outputs),
    }
    if schema.form == "table":
        column_keys = {"__all__": {"name", "kind", "lenient", "date_format"}}
        keys: dict[str, Any] = {"columns": column_keys, "notation": True}
        about |= Preprocessing.of(schema).model_dump(include=keys)
    return about


def _as_input(schema: Schema, rows: Any) -> Any:
    feeds = to_feeds(schema, rows)
    return pd.DataFrame(feeds) if schema.form == "table" else feeds["input"]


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
