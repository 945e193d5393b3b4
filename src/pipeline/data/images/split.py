"""Batches of images: gathered or decoded, augmented, then scaled."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from pipeline.data.class_weights import class_weights
from pipeline.data.images.read import Pixels, read_images
from pipeline.data.images.specs import ImageOptions
from pipeline.data.splits import IndexedSplit, batch_seed
from pipeline.plugin.data import Plan
from pipeline.plugin.schema import Schema


def pixels_of(images: NDArray[Any], schema: Schema) -> Pixels:
    """`images` holds either pixels or paths."""
    return read_images(images.tolist(), schema) if images.dtype == object else images


class ImageSplit(IndexedSplit):
    """Images stay bytes until they are in a batch, which takes a quarter of the memory."""

    def __init__(
        self, images: NDArray[Any], targets: NDArray[np.int64], schema: Schema, spec: ImageOptions
    ) -> None:
        by_row = None
        if spec.class_weights:
            counts = np.bincount(targets, minlength=schema.outputs)
            by_row = class_weights(spec.class_weights, schema, counts)[targets]
        super().__init__(len(images), class_weights=by_row)
        self.images, self.targets = images, torch.from_numpy(targets)
        self.schema, self.crop, self.flip = schema, spec.crop, spec.flip
        self.augments = bool(spec.crop or spec.flip)
        self.mean = torch.tensor(schema.input_mean).view(-1, 1, 1)
        self.scale = torch.tensor(schema.input_scale).view(-1, 1, 1)

    def gather(
        self, indices: torch.Tensor, plan: Plan, position: int
    ) -> tuple[torch.Tensor, torch.Tensor]:
        pixels = torch.from_numpy(pixels_of(self.images[indices.numpy()], self.schema))
        if plan.training and self.augments:
            pixels = self._augment(pixels, plan, position)
        return pixels.float().sub_(self.mean).div_(self.scale), self.targets[indices]

    def _augment(self, pixels: torch.Tensor, plan: Plan, position: int) -> torch.Tensor:
        count, _, height, width = pixels.shape
        # Every rank draws for the whole batch, so a row's fate does not depend on the rank count.
        draws = np.random.default_rng(batch_seed(plan, position)).integers(
            [-self.crop, -self.crop, 0],
            [self.crop, self.crop, self.flip],
            size=(count * plan.world_size, 3),
            endpoint=True,
        )
        down, across, mirrored = torch.from_numpy(draws[plan.rank :: plan.world_size]).T[..., None]
        # Clamping repeats the edge, with no padded copy.
        rows = (torch.arange(height) + down).clamp(0, height - 1)
        columns = (torch.arange(width) + across).clamp(0, width - 1)
        columns = torch.where(mirrored.bool(), columns.flip(1), columns)
        pixels = pixels.gather(2, rows[:, None, :, None].expand_as(pixels))
        return pixels.gather(3, columns[:, None, None, :].expand_as(pixels))
