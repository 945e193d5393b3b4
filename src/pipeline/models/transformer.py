"""A causal transformer with pre-normalised blocks and learned positions."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import nn
from torch.nn import functional

if TYPE_CHECKING:
    from pipeline.models.specs import Transformer

EXPANSION = 4
TOKEN_EMBEDDING_STD = 0.02


class Block(nn.Module):
    def __init__(self, spec: Transformer) -> None:
        super().__init__()
        self.heads, self.dropout = spec.heads, spec.dropout
        self.attention_norm = nn.LayerNorm(spec.width)
        self.query_key_value = nn.Linear(spec.width, 3 * spec.width, bias=False)
        self.mix = nn.Linear(spec.width, spec.width, bias=False)
        self.dense_norm = nn.LayerNorm(spec.width)
        self.expand = nn.Linear(spec.width, EXPANSION * spec.width, bias=False)
        self.contract = nn.Linear(EXPANSION * spec.width, spec.width, bias=False)

    def forward(self, states: torch.Tensor) -> torch.Tensor:
        """[rows, length, width] in and out."""
        packed = self.query_key_value(self.attention_norm(states))
        # Each is [rows, heads, length, width / heads].
        query, key, value = packed.unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4).unbind()
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        states = states + self._drop(self.mix(attended.transpose(1, 2).flatten(2)))
        return states + self._drop(self.contract(self.expand(self.dense_norm(states)).relu()))

    def _drop(self, values: torch.Tensor) -> torch.Tensor:
        return functional.dropout(values, self.dropout, self.training) if self.dropout else values


class CausalTransformer(nn.Module):
    def __init__(self, spec: Transformer, length: int, vocabulary: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, spec.width)
        self.positions = nn.Embedding(length, spec.width)
        for table in (self.tokens, self.positions):
            nn.init.normal_(table.weight, std=TOKEN_EMBEDDING_STD)
        self.blocks = nn.Sequential(*(Block(spec) for _ in range(spec.layers)))
        self.norm = nn.LayerNorm(spec.width)
        self.head = nn.Linear(spec.width, vocabulary)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        """Tokens [rows, length] give the logits of each next one, [rows, length, vocabulary]."""
        states = self.tokens(tokens) + self.positions.weight[: tokens.shape[1]]
        logits: torch.Tensor = self.head(self.norm(self.blocks(states)))
        return logits
