"""Turns text into a model's named inputs.

MLflow models hold a copy of this file, so it imports nothing from this package.
"""

import functools
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

PIECE_CHARACTERS = 2**18


class Tokens(NamedTuple):
    ids: NDArray[np.int32]
    types: NDArray[np.int8] | None
    """Which of a pair of texts each token belongs to."""
    is_cut: bool


class Tokenizer:
    """A tokenizer.json of the `tokenizers` library, with its truncation and padding set."""

    def __init__(self, stored: bytes) -> None:
        import tokenizers

        self._stored = stored
        self._backend = tokenizers.Tokenizer.from_buffer(stored)
        self._pad_id = (self._backend.padding or {}).get("pad_id", 0)
        self._backend.no_padding()
        self.max_length: int | None = (self._backend.truncation or {}).get("max_length")
        self.size: int = max(self._backend.get_vocab().values()) + 1

    def encode(self, columns: Sequence[Sequence[str]]) -> list[Tokens]:
        """Returns each row's tokens. Two columns make a pair, and further ones join the second."""
        rows = []
        # The threads of `encode_batch` would not survive the fork of a sweep's worker.
        for first, *others in zip(*columns, strict=True):
            found = self._backend.encode(first, "\n".join(others) if others else None)
            ids = np.array(found.ids or [self._pad_id], np.int32)
            types = np.array(found.type_ids or [0], np.int8) if others else None
            rows.append(Tokens(ids, types, bool(found.overflowing)))
        return rows

    def pad(self, rows: Sequence[Tokens], pairs: bool) -> dict[str, NDArray[np.int64]]:
        """Pads the rows on the right, to the length of the longest."""
        lengths = np.array([len(row.ids) for row in rows], np.int64)
        is_text = np.arange(lengths.max(initial=1)) < lengths[:, None]
        inputs = {
            "input_ids": np.full(is_text.shape, self._pad_id, np.int64),
            "attention_mask": is_text.astype(np.int64),
        }
        if pairs:
            inputs["token_type_ids"] = np.zeros(is_text.shape, np.int64)
        for index, row in enumerate(rows):
            inputs["input_ids"][index, : len(row.ids)] = row.ids
            if row.types is not None:
                inputs["token_type_ids"][index, : len(row.ids)] = row.types
        return inputs

    def replace_text(self, feeds: Mapping[str, Any], names: Sequence[str]) -> dict[str, Any]:
        """Returns the feeds with the named text columns replaced by their tokens."""
        tokens = self.pad(self.encode([feeds[name] for name in names]), len(names) > 1)
        return {name: values for name, values in feeds.items() if name not in names} | tokens

    def encode_document(self, text: str) -> NDArray[np.int32]:
        """Returns the tokens of a whole text, uncut and without special tokens."""
        backend = type(self._backend).from_buffer(self._stored)
        backend.no_padding()
        backend.no_truncation()
        pieces = (backend.encode(piece, add_special_tokens=False).ids for piece in _pieces(text))
        return np.concatenate([np.zeros(0, np.int32), *(np.array(p, np.int32) for p in pieces)])

    def first_tokens(self) -> list[int]:
        """Returns the special tokens that `encode` puts before a text, such as <s>."""
        sample = self._backend.encode("a")
        count = sample.sequence_ids.index(0) if 0 in sample.sequence_ids else len(sample.ids)
        return list(sample.ids[:count])

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._backend.decode(ids, skip_special_tokens=False))

    @functools.cached_property
    def vocabulary(self) -> tuple[str, ...]:
        return tuple(self.decode([token]) for token in range(self.size))


def with_cleaning(stored: bytes, whitespace: str, missing: Sequence[str]) -> bytes:
    """Returns a tokenizer.json that trims each text, and reads a missing mark as no text.

    An export's tokenizer then takes raw cells, wherever it runs.
    """

    def literal(text: str) -> str:
        return "".join(f"\\x{{{ord(character):x}}}" for character in text)

    settings, spaces = json.loads(stored), literal(whitespace)
    # The library normalises its added tokens too, and none of them may become empty.
    added = {t["content"].strip(whitespace) for t in settings["added_tokens"] if t["normalized"]}
    marks = "|".join(literal(mark) for mark in missing if mark not in added)
    patterns = (
        rf"\A[{spaces}]+(?=[^{spaces}])|(?<=[^{spaces}])[{spaces}]+\z",
        rf"\A(?:{marks})\z" if "" in added else rf"\A(?:{marks}|[{spaces}]+)\z",
    )
    steps = [{"type": "Replace", "pattern": {"Regex": text}, "content": ""} for text in patterns]
    steps += [settings["normalizer"]] if settings["normalizer"] else []
    settings["normalizer"] = {"type": "Sequence", "normalizers": steps}
    return json.dumps(settings).encode()


def _pieces(text: str) -> Iterator[str]:
    """Cuts the text before spaces, since encoding takes over a hundred bytes for each token."""
    start = 0
    while start < len(text):
        end = text.find(" ", start + PIECE_CHARACTERS)
        end = len(text) if end < 0 else end
        yield text[start:end]
        start = end


load_tokenizer = functools.lru_cache(maxsize=2)(Tokenizer)
