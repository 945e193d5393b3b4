"""Cuts a file into windows of bytes or tokens. Bytes are memory-mapped, so any size will do."""

import hashlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from pipeline.components.data.copies import SPLITS, TRAIN, Keys
from pipeline.components.data.splits import IndexedSplit, batch_seed, tokenizer_of
from pipeline.core.errors import UserError
from pipeline.core.plugin.data import (
    TOKENIZER_FILE,
    Data,
    DataContext,
    DataSpec,
    NamedTensors,
    Plan,
    RowSplits,
    Schema,
    Split,
)

Symbols = NDArray[np.uint8] | NDArray[np.int32]
VOCABULARY = 256
SAMPLE_ROWS = 64
# Short, since exports are checked with a logit for each position and token.
SAMPLE_TOKENS = 16
DEFAULT_SOURCE = "Python's language reference (pydoc_data)"
FIRST_TOKENS = "first_tokens"
"""In a schema's `preprocessing`: the tokens that begin each row, as they begin each prompt."""
# Runs store the hashes of passages, so a change to these three makes a parent's text look new.
PASSAGE_BYTES = 64
"""A passage is this many bytes, or a quarter as many tokens."""
ONE_PASSAGE_IN = 256
_MULTIPLIER = 0x9E3779B97F4A7C15
HASHED_AT_ONCE = 2**16
MOST_SEEN = 0.05
"""Ordinary text repeats some passages, such as headings, so up to this share draws no warning."""


class WindowSplit(IndexedSplit):
    """A row holds the `first` tokens and then a piece of the text. Its targets lie one later."""

    augments = True

    def __init__(self, text: Symbols, length: int, first: Sequence[int] = ()) -> None:
        self.text, self.first = text, np.array(first[:length], np.int64)
        # A row and its last target take this much text. With no first token, pieces overlap by one.
        self.span = length + 1 - len(self.first)
        self.stride = min(self.span, length)
        super().__init__((len(text) - self.span) // self.stride + 1)

    def gather(self, indices: torch.Tensor, plan: Plan, position: int) -> tuple[Any, torch.Tensor]:
        starts = indices.numpy() * self.stride
        if plan.training and plan.shuffle:
            # Each epoch cuts the text elsewhere, or a byte would always have the same context.
            shift = batch_seed(plan, 0) % self.stride
            starts = np.minimum(starts + shift, len(self.text) - self.span)
        pieces = self.text[starts[:, None] + np.arange(self.span)]
        rows = np.hstack([np.tile(self.first, (len(starts), 1)), pieces])
        inputs = torch.from_numpy(rows[:, :-1].copy())
        targets = torch.from_numpy(rows[:, 1:].copy())
        return inputs if _are_bytes(self.text) else NamedTensors(input_ids=inputs), targets


def load_text(spec: DataSpec, path: str | None, length: int, context: DataContext) -> Data:
    schema = context.with_files(
        Schema(
            task="next_token",
            form="text",
            input_shape=(length,),
            input_dtype="int64",
            outputs=VOCABULARY,
        )
    )
    if TOKENIZER_FILE in schema.files:
        size = tokenizer_of(schema).size
        schema = schema.model_copy(update={"form": "prompt", "named_inputs": True, "outputs": size})
        # A run or a sweep of split version 1 began without these tokens, and goes on that way.
        first = tokenizer_of(schema).first_tokens() if context.split_version > 1 else []
        if first:
            schema = schema.model_copy(update={"preprocessing": {FIRST_TOKENS: first}})
    context.require_form(schema.form)
    text = _read(path, "data.path", schema)
    parts, end = {}, len(text)
    for name, setting in (("test", spec.test), ("validation", spec.validation)):
        if isinstance(setting, str):
            parts[name] = _read(setting, f"data.{name}", schema)
        elif setting:
            start = max(end - round(setting * len(text)), 0)
            parts[name], end = text[start:end], start
    parts = dict(reversed([*parts.items(), ("train", text[:end])]))
    splits: dict[str, Split] = {
        name: _windows(part, schema, f"The {name} split") for name, part in parts.items()
    }
    digest = hashlib.sha256()
    for name, part in parts.items():
        digest.update(f"{name} {len(part)}".encode())
        digest.update(part.data)
    sample = _sample(splits["train"], schema)
    source = path or DEFAULT_SOURCE
    note = f"{len(text):,} {_unit(text)} of {source}, in rows of {length}."
    passages = {name: _passage_keys(part) for name, part in parts.items()}
    codes = [np.full(len(keys), SPLITS.index(name), np.int8) for name, keys in passages.items()]
    own = RowSplits(np.concatenate(list(passages.values())), np.concatenate(codes))
    data = Data(schema, splits, digest.hexdigest(), sample, source, [note], row_splits=own)
    data.warnings.extend(_leaks(passages, context.inherited))
    return data


def load_extra_split(path: str, schema: Schema) -> Split:
    return _windows(_read(path, "path", schema), schema, f"'{path}'")


def _passage_keys(text: Symbols) -> Keys:
    """Returns the hashes of a sample of the text's distinct passages.

    A passage begins at every position, and its hash decides whether it is in the sample. So two
    copies are sampled alike, wherever they lie.
    """
    length, kept = PASSAGE_BYTES // text.itemsize, []
    for first in range(0, len(text), HASHED_AT_ONCE):
        hashes, width = text[first : first + HASHED_AT_ONCE + length - 1].astype(np.uint64), 1
        while width < length:  # Each turn joins the hashes of two neighbouring stretches.
            hashes = hashes[:-width] * np.uint64(pow(_MULTIPLIER, width, 2**64)) + hashes[width:]
            width *= 2
        kept.append(hashes[hashes * np.uint64(_MULTIPLIER) < np.uint64(2**64 // ONE_PASSAGE_IN)])
    return np.unique(np.concatenate(kept))


def _leaks(passages: dict[str, Keys], inherited: RowSplits | None) -> Iterator[str]:
    """Yields a warning for each held-out split with text that this run or a parent trains on."""
    trained = {"is in the training text too": passages["train"]}
    if inherited is not None:
        trained["was trained on by model.init_from"] = inherited.keys[inherited.splits == TRAIN]
    for name, keys in passages.items():
        for where, known in trained.items() if name != "train" and len(keys) else ():
            share = np.isin(keys, known).mean()
            if share > MOST_SEEN:
                yield (
                    f"possible leak: about {share:.0%} of the {name} text {where}. "
                    f"Remove those passages, or name a file of unseen text in data.{name}."
                )


def _are_bytes(text: Symbols) -> bool:
    return text.dtype == np.uint8


def _unit(text: Symbols) -> str:
    return "bytes" if _are_bytes(text) else "tokens"


def _sample(split: Split, schema: Schema) -> Any:
    inputs = next(split.batches(Plan(SAMPLE_ROWS))).inputs
    if not schema.named_inputs:
        return inputs.numpy()
    import pyarrow as pa

    first = schema.preprocessing.get(FIRST_TOKENS, ())
    rows, tokenizer = inputs["input_ids"][:, len(first) :].tolist(), tokenizer_of(schema)
    texts = [tokenizer.decode(row[: SAMPLE_TOKENS - n % 8]) for n, row in enumerate(rows)]
    return pa.table({"text": texts})


def _windows(text: Symbols, schema: Schema, what: str) -> WindowSplit:
    (length,) = schema.input_shape
    if len(text) <= length:
        raise UserError(
            f"{what} has {len(text)} {_unit(text)}, and one row needs {length + 1}. "
            "Use more text, or lower data.context_length."
        )
    return WindowSplit(text, length, schema.preprocessing.get(FIRST_TOKENS, ()))


def _read(path: str | None, key: str, schema: Schema) -> Symbols:
    content = _language_reference() if path is None else _read_bytes(path, key)
    if not schema.named_inputs:
        return content
    try:
        text = content.tobytes().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        problem = f"'{path}' is not UTF-8 text ({error})"
        raise UserError(f"{key}: {problem}. Save it as UTF-8.") from error
    return tokenizer_of(schema).encode_document(text.replace("\r\n", "\n"))


def _read_bytes(path: str, key: str) -> Symbols:
    try:
        if Path(path).stat().st_size == 0:
            raise UserError(f"{key}: '{path}' is empty.")
        return np.asarray(np.memmap(path, np.uint8, mode="r"))
    except OSError as error:
        raise UserError(f"{key}: cannot read '{path}': {error.strerror}. Name a file.") from error


def _language_reference() -> Symbols:
    from pydoc_data.topics import topics

    # Topics quote each other, which would put training text into the test split.
    paragraphs = dict.fromkeys(
        p.strip("\n") for text in topics.values() for p in text.split("\n\n")
    )
    return np.frombuffer("\n\n".join(paragraphs).encode(), np.uint8)
