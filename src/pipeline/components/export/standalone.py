"""Runs an exported model.

Each MLflow model holds a copy of this file, so it imports only that model's requirements, and
nothing from this package.
"""

import importlib.util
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
READER_FILE = "reader.py"
TOKENIZER_CODE = "tokenizer.py"
TOKENIZER_FILE = "tokenizer.json"
# Among a model's named inputs, this one holds a table's encoded columns.
FEATURES = "features"

Arrays = dict[str, NDArray[Any]]
_FLOATS = {"tensor(float)": np.float32, "tensor(double)": np.float64}


class OnnxModel:
    def __init__(self, source: Path | bytes) -> None:
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4  # Its errors are raised as well.
        self._session = onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])
        self.inputs = [value.name for value in self._session.get_inputs()]
        self._types = [_FLOATS.get(value.type) for value in self._session.get_inputs()]
        self._outputs = [value.name for value in self._session.get_outputs()]

    def __call__(self, feeds: Mapping[str, NDArray[Any]]) -> Arrays:
        # Feeds are matched by position, since an input that is named like an output is renamed.
        parts = zip(self.inputs, feeds.values(), self._types, strict=True)
        with np.errstate(over="ignore"):
            given = {name: np.asarray(values, dtype) for name, values, dtype in parts}
        return dict(zip(self._outputs, self._session.run(None, given), strict=True))


class TorchModel:
    """Runs a torch program on the inputs of the ONNX file, and returns the same outputs."""

    def __init__(self, path: Path) -> None:
        import torch

        extra_files = {ABOUT_FILE: ""}
        self._module = torch.export.load(path, extra_files=extra_files).module()
        self._about = json.loads(extra_files[ABOUT_FILE])
        self._encoder = OnnxModel(path.parent / ENCODER_FILE) if self._about["encoder"] else None

    def __call__(self, feeds: Mapping[str, NDArray[Any]]) -> Arrays:
        import torch

        if self._encoder:
            items, count = list(feeds.items()), len(self._encoder.inputs)
            (features,) = self._encoder(dict(items[:count])).values()
            feeds = {FEATURES: features, **dict(items[count:])}
        named = {name: torch.tensor(values) for name, values in feeds.items()}
        with torch.no_grad():
            answers = self._module(named if self._about["named"] else named.popitem()[1])
        return with_text_labels({n: v.numpy() for n, v in answers.items()}, self._about["labels"])


def with_text_labels(answers: Arrays, labels: Sequence[str]) -> Arrays:
    """Replaces predicted indices with their text labels, which a tensor cannot hold."""
    if labels and "logits" in answers:
        return answers | {"prediction": np.array(labels, object)[answers["prediction"]]}
    return answers


def answer_columns(answers: Arrays, names: Mapping[str, Sequence[str]]) -> Arrays:
    """Splits answers into columns of one value per row. `names` gives their titles."""
    columns = {}
    for name, values in answers.items():
        if values.ndim == 1:
            columns[name] = values
        elif name != "logits":
            flat = values.reshape(len(values), np.prod(values.shape[1:])).T
            fits = len(names.get(name, ())) == len(flat)
            titles = names[name] if fits else [f"{name}_{index}" for index in range(len(flat))]
            columns |= dict(zip(titles, flat, strict=True))
    return columns


class ServedModel:
    """The model that MLflow loads and calls."""

    def __init__(self, folder: Path) -> None:
        self.about = json.loads((folder / ABOUT_FILE).read_bytes())
        self.reader = _import(folder / READER_FILE) if "reader" in self.about else None
        if self.about["text_columns"]:
            stored = (folder / TOKENIZER_FILE).read_bytes()
            self.tokenizer = _import(folder / TOKENIZER_CODE).Tokenizer(stored)
        self.model: Callable[[Arrays], Arrays] = (
            OnnxModel(folder / ONNX_FILE)
            if (folder / ONNX_FILE).is_file()
            else TorchModel(folder / TORCH_FILE)
        )

    def predict(self, model_input: Any, params: Any = None) -> Any:
        import pandas as pd

        if self.reader:
            feeds = self.reader.read(model_input, self.about["reader"])
        elif isinstance(model_input, Mapping):
            feeds = {name: np.asarray(model_input[name]) for name in self.about["feeds"]}
        else:
            feeds = {"input": np.asarray(model_input)}
        if self.about["text_columns"]:
            feeds = self.tokenizer.replace_text(feeds, self.about["text_columns"])
        if len(next(iter(feeds.values()))):
            answers = self.model(feeds)
        else:  # An empty batch makes some of ONNX Runtime's operators abort the process.
            blank = self.model({name: _blank_row(values) for name, values in feeds.items()})
            answers = {name: values[:0] for name, values in blank.items()}
        if self.about["answer_columns"] is None:
            return answers
        table = answer_columns(answers, self.about["answer_columns"])
        return pd.DataFrame(table, index=model_input.index if self.reader else None)


def _blank_row(like: NDArray[Any]) -> NDArray[Any]:
    return np.full((1, *like.shape[1:]), "" if like.dtype == object else 0, like.dtype)


def _import(path: Path) -> Any:
    """Imports a file outside sys.modules, so that models of two releases can share a process."""
    spec = importlib.util.spec_from_file_location(path.stem, path)
    assert spec is not None
    assert spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _load_pyfunc(path: str) -> ServedModel:
    return ServedModel(Path(path))
