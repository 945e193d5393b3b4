"""Networks on flat rows, and the embedding of a table's large category columns."""

from __future__ import annotations

import math
from collections import OrderedDict
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import nn
from torch.nn import functional

if TYPE_CHECKING:
    from pipeline.models.specs import MLP
    from pipeline.plugin.model import ModelContext

# Layers go by name, not by position, so that weights still fit after dropout is turned on.
Layers = OrderedDict[str, nn.Module]
MAX_EMBEDDING_WIDTH = 16
# Small first vectors keep a rare or unseen category from swamping the other inputs.
CATEGORY_EMBEDDING_STD = 0.01


def dense_layers(
    width: int, hidden: Sequence[int], outputs: int, dropout: float, batch_norm: bool = False
) -> Layers:
    layers = Layers()
    for index, units in enumerate(hidden):
        layers[f"hidden{index}"] = nn.Linear(width, units, bias=not batch_norm)
        if batch_norm:
            layers[f"norm{index}"] = nn.BatchNorm1d(units)
        layers[f"relu{index}"] = nn.ReLU()
        if dropout:
            layers[f"dropout{index}"] = nn.Dropout(dropout)
        width = units
    if dropout and not hidden:
        layers["dropout"] = nn.Dropout(dropout)
    layers["head"] = nn.Linear(width, outputs)
    return layers


def mlp(spec: MLP, context: ModelContext) -> nn.Module:
    layers = Layers(flatten=nn.Flatten()) if len(context.input_shape) > 1 else Layers()
    features = math.prod(context.input_shape)
    layers |= dense_layers(features, spec.hidden, context.outputs, spec.dropout, spec.batch_norm)
    return nn.Sequential(layers)


class LinearModel(nn.Linear):
    """Linear in the plain inputs and in the one-hot form of the trailing category codes.

    Its state is `weight` [outputs, plain inputs], `bias` [outputs] and, for each large category
    column, `tables.N.weight` [categories, outputs].
    """

    def __init__(self, features: int, outputs: int, categories: Sequence[int] = ()) -> None:
        super().__init__(features, outputs)
        self.tables = nn.ModuleList(nn.Embedding(size, outputs) for size in categories)
        for table in self.tables.parameters():
            nn.init.zeros_(table)

    def reset_parameters(self) -> None:
        if self.in_features:
            super().reset_parameters()
        else:
            nn.init.zeros_(self.bias)

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        if not self.tables:
            return functional.linear(inputs.flatten(1), self.weight, self.bias)
        plain, codes = inputs[:, : self.in_features], inputs[:, self.in_features :].long()
        outputs = (
            functional.linear(plain, self.weight, self.bias) if self.in_features else self.bias
        )
        for column, table in enumerate(self.tables):
            outputs = outputs + table(codes[:, column])
        return outputs


def embedding_width(categories: int) -> int:
    return min(MAX_EMBEDDING_WIDTH, math.isqrt(categories))


class Embedded(nn.Module):
    """Replaces each trailing category code with a learned vector, then calls the network."""

    def __init__(self, categories: Sequence[int], network: nn.Module) -> None:
        super().__init__()
        self.embeddings = nn.ModuleList(nn.Embedding(n, embedding_width(n)) for n in categories)
        for table in self.embeddings.parameters():
            nn.init.normal_(table, std=CATEGORY_EMBEDDING_STD)
        self.network = network

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        plain = inputs.shape[1] - len(self.embeddings)
        codes = inputs[:, plain:].long()
        vectors = [table(codes[:, column]) for column, table in enumerate(self.embeddings)]
        outputs: torch.Tensor = self.network(torch.cat([inputs[:, :plain], *vectors], dim=1))
        return outputs
