"""Rows of free text, tokenized once and padded batch by batch."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from pipeline.data.splits import IndexedSplit, Weights
from pipeline.plugin.data import FEATURES, NamedTensors, Plan
from pipeline.plugin.schema import TOKENIZER_FILE, Schema
from pipeline.tokenizer import Tokenizer, load_tokenizer


def tokenizer_of(schema: Schema) -> Tokenizer:
    return load_tokenizer(schema.file(TOKENIZER_FILE))


def named_inputs(tokens: dict[str, NDArray[np.int64]], features: NDArray[Any]) -> NamedTensors:
    arrays = ({FEATURES: features} if features.shape[1] else {}) | tokens
    return NamedTensors({name: torch.from_numpy(values) for name, values in arrays.items()})


class TokenSplit(IndexedSplit):
    def __init__(
        self,
        schema: Schema,
        texts: Sequence[Sequence[str]],
        inputs: NDArray[Any],
        targets: NDArray[Any],
        weights: Weights | None = None,
        class_weights: Weights | None = None,
    ) -> None:
        """`texts` has the cells of each text column, and `inputs` the other columns, encoded."""
        super().__init__(len(targets), weights, class_weights)
        self._schema, self._pairs = schema, len(texts) > 1
        self._tokens = tokenizer_of(schema).encode(texts)
        self._features, self.targets = inputs, torch.tensor(targets)
        self.cut_rows = sum(row.is_cut for row in self._tokens)

    def by_size(self) -> torch.Tensor:
        return torch.tensor([len(row.ids) for row in self._tokens]).argsort(stable=True)

    def gather(
        self, indices: torch.Tensor, plan: Plan, position: int
    ) -> tuple[NamedTensors, torch.Tensor]:
        rows = [self._tokens[index] for index in indices.tolist()]
        tokens = tokenizer_of(self._schema).pad(rows, self._pairs)
        return named_inputs(tokens, self._features[indices.numpy()]), self.targets[indices]
