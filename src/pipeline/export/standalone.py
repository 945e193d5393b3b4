"""Runs an exported model. Each MLflow model holds a copy of this file, so it imports no more than
that model's requirements, and nothing from this package."""

import json
import os
from collections.abc import Callable, Mapping, Sequence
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
        # The input for a column that is named like an output has an underscore added.
        given = {name: feeds[name if name in feeds else name[:-1]] for name in self.inputs}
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


def answer_columns(answers: Arrays, labels: Sequence[object], targets: Sequence[str]) -> Arrays:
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
            suffixes = targets if len(targets) == len(flat) else range(len(flat))
            columns |= {f"{name}_{suffix}": v for suffix, v in zip(suffixes, flat, strict=True)}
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
            feeds = {name: _feed(model_input[name], kind) for name, kind in columns.items()}
        else:
            feeds = {"input": np.asarray(model_input)}
        answers = self.model(feeds)
        if not self.about["answers_in_columns"]:
            return answers
        table = answer_columns(answers, self.about["labels"], self.about["targets"])
        return pd.DataFrame(table, index=model_input.index if columns else None)


def _feed(column: Any, kind: str) -> NDArray[Any]:
    raise NotImplementedError


def _load_pyfunc(path: str) -> ServedModel:
    return ServedModel(Path(path))
