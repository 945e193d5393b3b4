"""The built-in networks: dense, linear, convolutional and transformer, and category embeddings."""

from __future__ import annotations

import math
from collections import OrderedDict
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import nn
from torch.nn import functional

from pipeline.core.errors import UserError

if TYPE_CHECKING:
    from pipeline.components.models.specs import CNN, MLP, Transformer
    from pipeline.core.plugin.model import ModelContext


# Layers are named and not numbered, so that weights still fit after dropout is turned on.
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
    """A linear layer on the plain inputs and on the one-hot form of the trailing category codes.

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


MAX_COLOUR_CHANNELS = 4
# A row of two axes is a signal when it is at least this many times as long as it is high.
SIGNAL_RATIO = 4


class AsImage(nn.Module):
    """Shapes rows as [rows, channels, height, width]. A signal is an image of height 1."""

    def __init__(self, shape: tuple[int, ...], dimensions: int | None) -> None:
        super().__init__()
        self.colours_last = len(shape) == 3 and shape[2] <= MAX_COLOUR_CHANNELS < shape[0]
        match shape, dimensions:
            case (length,), None | 1:
                self.shape = (1, 1, length)
            case (first, second), _:
                signal = dimensions == 1 if dimensions else second >= SIGNAL_RATIO * first
                self.shape = (first, 1, second) if signal else (1, first, second)
            case (first, second, third), None | 2:
                self.shape = (third, first, second) if self.colours_last else (first, second, third)
            case _:
                setting = f" with model.dimensions={dimensions}" if dimensions else ""
                raise UserError(
                    f"model=cnn{setting} cannot read rows of shape {list(shape)}. It takes signals "
                    "([length] or [channels, length]) and images ([height, width] or "
                    "[channels, height, width]). Choose model=mlp for other shapes."
                )

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        images = inputs.movedim(3, 1) if self.colours_last else inputs.reshape(-1, *self.shape)
        if torch.compiler.is_exporting():
            return images
        # Pooling is much faster with the channels innermost in memory. vmap refuses
        # `channels_last`, and without the flattening a single channel would keep its stride.
        pixels = images.movedim(1, 3)
        return pixels.flatten(1).contiguous().view_as(pixels).movedim(3, 1)


def cnn(spec: CNN, context: ModelContext) -> nn.Module:
    image = AsImage(context.input_shape, spec.dimensions)
    depth, height, width = image.shape
    layers = Layers(image=image)
    kernel = (spec.kernel_size if height > 1 else 1, spec.kernel_size)
    padding = (kernel[0] // 2, kernel[1] // 2)
    for index, channels in enumerate(spec.channels):
        layers[f"conv{index}"] = nn.Conv2d(
            depth, channels, kernel, padding=padding, bias=not spec.batch_norm
        )
        # Pooling comes first, so that the norm and the ReLU have less to do.
        pool = (min(height, 2), min(width, 2))
        if pool != (1, 1):
            layers[f"pool{index}"] = nn.MaxPool2d(pool, ceil_mode=True)
        if spec.batch_norm:
            layers[f"conv_norm{index}"] = nn.BatchNorm2d(channels)
        layers[f"conv_relu{index}"] = nn.ReLU()
        depth, height, width = channels, (height + 1) // 2, (width + 1) // 2
    if spec.global_pool:
        layers["average"] = nn.AdaptiveAvgPool2d(1)
        height = width = 1
    layers["flatten"] = nn.Flatten()
    layers |= dense_layers(depth * height * width, spec.hidden, context.outputs, spec.dropout)
    return nn.Sequential(layers)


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
        """Takes and returns states of shape [rows, length, width]."""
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
