"""Cuts a file into windows of bytes. The file is mapped, so its size does not matter."""

import hashlib
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from pipeline.data.splits import IndexedSplit, batch_seed
from pipeline.data.text.specs import Text
from pipeline.errors import UserError
from pipeline.plugin.data import Data, DataContext, Plan, Split
from pipeline.plugin.schema import Schema

Bytes = NDArray[np.uint8]
VOCABULARY = 256
SAMPLE_ROWS = 64
DEFAULT_SOURCE = "Python's language reference (pydoc_data)"


class WindowSplit(IndexedSplit):
    """Row n holds the `length` bytes from n * length on; its targets lie one byte later."""

    def __init__(self, text: Bytes, length: int) -> None:
        super().__init__((len(text) - 1) // length)
        self.text, self.length = text, length

    def gather(
        self, indices: torch.Tensor, plan: Plan, position: int
    ) -> tuple[torch.Tensor, torch.Tensor]:
        starts = indices.numpy() * self.length
        if plan.training and plan.shuffle:
            # Each epoch cuts the text elsewhere, or a byte would always have the same context.
            shift = batch_seed(plan, 0) % self.length
            starts = np.minimum(starts + shift, len(self.text) - 1 - self.length)
        places = starts[:, None] + np.arange(self.length)
        inputs, targets = (self.text[places + ahead].astype(np.int64) for ahead in (0, 1))
        return torch.from_numpy(inputs), torch.from_numpy(targets)


def load_text(spec: Text, context: DataContext) -> Data:
    context.require_form("text")
    text = _language_reference() if spec.path is None else read_bytes(spec.path, "data.path")
    parts, end = {}, len(text)
    for name, setting in (("test", spec.test), ("validation", spec.validation)):
        if isinstance(setting, str):
            parts[name] = read_bytes(setting, f"data.{name}")
        elif setting:
            start = max(end - round(setting * len(text)), 0)
            parts[name], end = text[start:end], start
    parts = dict(reversed([*parts.items(), ("train", text[:end])]))
    length = spec.context_length
    splits: dict[str, Split] = {
        name: windows(part, length, f"The {name} split") for name, part in parts.items()
    }
    digest = hashlib.sha256()
    for name, part in parts.items():
        digest.update(f"{name} {len(part)}".encode())
        digest.update(part.data)
    schema = Schema(
        task="next_token",
        form="text",
        input_shape=(length,),
        input_dtype="int64",
        outputs=VOCABULARY,
    )
    sample = next(splits["train"].batches(Plan(SAMPLE_ROWS))).inputs.numpy()
    source = spec.path or DEFAULT_SOURCE
    note = f"{len(text):,} bytes of {source}, in rows of {length}."
    return Data(schema, splits, digest.hexdigest(), sample, source, [note])


def windows(text: Bytes, length: int, what: str) -> WindowSplit:
    if len(text) <= length:
        raise UserError(
            f"{what} has {len(text)} bytes, and one row needs {length + 1}. "
            "Use more text, or lower data.context_length."
        )
    return WindowSplit(text, length)


def read_bytes(path: str, key: str) -> Bytes:
    try:
        if Path(path).stat().st_size == 0:
            raise UserError(f"{key}: '{path}' is empty.")
        return np.asarray(np.memmap(path, np.uint8, mode="r"))
    except OSError as error:
        raise UserError(f"{key}: cannot read '{path}': {error.strerror}. Name a file.") from error


def _language_reference() -> Bytes:
    from pydoc_data.topics import topics

    # Topics quote each other, which would put training text into the test split.
    paragraphs = dict.fromkeys(
        p.strip("\n") for text in topics.values() for p in text.split("\n\n")
    )
    return np.frombuffer("\n\n".join(paragraphs).encode(), np.uint8)
