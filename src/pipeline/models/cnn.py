"""A convolutional network for images and signals."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import nn

from pipeline.errors import UserError
from pipeline.models.dense import Layers, dense_layers

if TYPE_CHECKING:
    from pipeline.models.specs import CNN
    from pipeline.plugin.model import ModelContext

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
