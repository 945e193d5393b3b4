"""Runs an exported model. Each MLflow model holds a copy of this file, so it imports no more than
that model's requirements, and nothing from this package."""

import json
import os
import re
from collections.abc import Callable, Mapping, Sequence
from datetime import date
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

ONNX_FILE = "model.onnx"
TORCH_FILE = "model.pt2"
ENCODER_FILE = "encoder.onnx"
ABOUT_FILE = "about.json"

Arrays = dict[str, NDArray[Any]]


class OnnxModel:
    def __init__(self, source: Path | bytes) -> None:
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4  # Its errors are raised as well.
        self._session = onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])
        self.inputs = [value.name for value in self._session.get_inputs()]
        self._outputs = [value.name for value in self._session.get_outputs()]

    def __call__(self, feeds: Mapping[str, NDArray[Any]]) -> Arrays:
        # By position, since the input for a column that is named like an output is renamed.
        given = dict(zip(self.inputs, feeds.values(), strict=True))
        return dict(zip(self._outputs, self._session.run(None, given), strict=True))


class TorchModel:
    """Takes and gives what the ONNX file would."""

    def __init__(self, path: Path) -> None:
        import torch

        extra_files = {"schema.json": ""}
        self._module = torch.export.load(path, extra_files=extra_files).module()
        schema = json.loads(extra_files["schema.json"])
        self._labels = schema["labels"]
        self._encoder = OnnxModel(path.parent / ENCODER_FILE) if schema["form"] == "table" else None

    def __call__(self, feeds: Mapping[str, NDArray[Any]]) -> Arrays:
        import torch

        (values,) = (self._encoder(feeds) if self._encoder else feeds).values()
        with torch.no_grad():
            answers = self._module(torch.tensor(values))
        return with_text_labels({name: v.numpy() for name, v in answers.items()}, self._labels)


def has_text_labels(labels: Sequence[object]) -> bool:
    return bool(labels) and isinstance(labels[0], str)


def with_text_labels(answers: Arrays, labels: Sequence[object]) -> Arrays:
    """No torch tensor holds text, so such a prediction comes as the label's index."""
    if "probabilities" in answers and has_text_labels(labels):
        return answers | {"prediction": np.array(labels, object)[answers["prediction"]]}
    return answers


def answer_columns(answers: Arrays, labels: Sequence[object]) -> Arrays:
    """One value per row in each column."""
    if "probabilities" in answers:
        chances = zip(labels, answers["probabilities"].T, strict=True)
        return {"prediction": answers["prediction"]} | {f"probability_{n}": p for n, p in chances}
    columns = {}
    for name, values in answers.items():
        if values.ndim == 1:
            columns[name] = values
        elif name != "logits":
            flat = values.reshape(len(values), np.prod(values.shape[1:])).T
            columns |= {f"{name}_{index}": column for index, column in enumerate(flat)}
    return columns


class ServedModel:
    """What MLflow calls."""

    def __init__(self, folder: Path) -> None:
        self.about = json.loads((folder / ABOUT_FILE).read_bytes())
        self.model: Callable[[Arrays], Arrays] = (
            OnnxModel(folder / ONNX_FILE)
            if (folder / ONNX_FILE).is_file()
            else TorchModel(folder / TORCH_FILE)
        )

    def predict(self, model_input: Any, params: Any = None) -> Any:
        import pandas as pd

        if columns := self.about["columns"]:
            notation = self.about["notation"]
            feeds = {c["name"]: _feed(model_input[c["name"]], c | notation) for c in columns}
        else:
            feeds = {"input": np.asarray(model_input)}
        if len(model_input):
            answers = self.model(feeds)
        else:  # An empty batch makes some of ONNX Runtime's operators abort the process.
            blank = self.model({name: _blank_row(values) for name, values in feeds.items()})
            answers = {name: values[:0] for name, values in blank.items()}
        if not self.about["answers_in_columns"]:
            return answers
        table = answer_columns(answers, self.about["labels"])
        return pd.DataFrame(table, index=model_input.index if columns else None)


def _blank_row(like: NDArray[Any]) -> NDArray[Any]:
    return np.full((1, *like.shape[1:]), "" if like.dtype == object else 0, like.dtype)


def _feed(cells: Any, column: dict[str, Any]) -> NDArray[Any]:
    """A pandas column of any type, as float32 with NaN for a gap or as text with ""."""
    if column["kind"] == "number" and cells.dtype.kind in "biuf":
        return np.asarray(cells.to_numpy(np.float32, na_value=np.nan))
    codes, distinct = cells.factorize()  # A gap has the code -1.
    if column["kind"] == "number":
        values = np.array([*(_number(cell, column) for cell in distinct), np.nan], np.float32)
    else:
        values = np.array([*(_text(cell, column) for cell in distinct), ""], object)
    return np.asarray(values[codes])


def _number(cell: Any, column: dict[str, Any]) -> float:
    if not isinstance(cell, str):
        return float(cell)
    text = cell.strip()
    if text in column["missing"] or (column["lenient"] and not re.search(r"\d", text)):
        return np.nan
    # Where the training file had decimal commas, 1.234 may be over a thousand.
    fraction = r"(\.\d*)?" if column["decimal"] in (None, "point") else ""
    if not re.fullmatch(rf"[+-]?\d+{fraction}([eE][+-]?\d+)?", text):
        raise ValueError(f"The column {column['name']!r} holds {cell!r}. Give it as a number.")
    return float(text)


def _text(cell: Any, column: dict[str, Any]) -> str:
    import pandas as pd

    if isinstance(cell, date):
        return cell.isoformat()
    is_float = isinstance(cell, float | np.floating)
    text = np.format_float_positional(cell, trim="-") if is_float else str(cell).strip()
    if form := column["date_format"]:
        moment = pd.to_datetime(text, format=form, utc=True, errors="coerce")
        return text if moment is pd.NaT else str(moment.isoformat())
    return text


def _load_pyfunc(path: str) -> ServedModel:
    return ServedModel(Path(path))
