"""Loads images: splits them, decodes each once to find faults early, and scales their batches."""

import hashlib
import math
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import psutil
import torch
from numpy.typing import NDArray

from pipeline.components.data.arrays.load import (
    SAMPLE_ROWS,
    ArrayRows,
    divide,
    fingerprint,
    take_rows,
)
from pipeline.components.data.copies import KeyedRows, RowKeys, content_numbers, keys_of_images
from pipeline.components.data.images.read import (
    Pixels,
    asked_size,
    choose_shape,
    is_deep,
    list_classes,
    pixel_digests,
    pixel_type,
    read_header,
    read_images,
)
from pipeline.components.data.images.specs import ImageDataSpec, ImageOptions, Images
from pipeline.components.data.partition import HELD_BACK, class_totals, class_weights
from pipeline.components.data.splits import IndexedSplit, batch_seed
from pipeline.components.tasks import fit_targets, task_of
from pipeline.core.errors import UserError
from pipeline.core.plugin.data import Data, DataContext, ImagePreprocessing, Plan, Schema, Split

# Decoded images are kept if they take less than this fraction of the free memory.
RESIDENT_FRACTION = 0.25
CHUNK_BYTES = 2**22
# The sample is stored with each run, so large images give it fewer rows.
SAMPLE_VALUES = 2**20


def load_folder(spec: Images, context: DataContext) -> Data:
    context.require_form("image")
    notes: list[str] = []
    main = list_classes(spec.path, "data.path", notes)
    fixed = _fixed_folders(spec, notes)
    parts, placement = divide(spec, context, main, fixed, main.y, _keys)
    known, asked = context.schema, context.preprocessing.image
    if known is None:
        headers = [read_header(path) for path in parts["train"].x]
        if asked:
            known = _as_the_model_asks(spec, asked)
        else:
            known = _unscaled(choose_shape(spec, headers), {"resize": spec.resize})
        known = _with_depth(known, min(header.bits for header in headers), context)
    else:
        channels, height, width = known.input_shape
        if spec.channels not in (None, channels) or asked_size(spec) not in (None, (height, width)):
            raise UserError(
                f"model.init_from: that run has data.size=[{height},{width}] and "
                f"data.channels={channels}. Set the same, or leave both out."
            )
    data = placement.recorded_in(_assemble(spec, context, known, parts, notes))
    return replace(data, fingerprint=_fingerprint(main, *fixed.values()), source=spec.path)


def load_arrays(spec: ImageDataSpec, context: DataContext) -> Data:
    context.require_form("image")
    notes: list[str] = []
    arrays, source = spec.arrays(), f"data={spec.name}"
    if context.preprocessing.image:
        raise UserError(f"{source} gives arrays, and this model reads files. Choose data=images.")
    main = take_rows(arrays, source)
    fixed = _fixed_folders(spec, notes)
    for name in HELD_BACK:
        if f"x_{name}" in arrays and getattr(spec, name) and name not in fixed:
            fixed[name] = take_rows(arrays, source, f"_{name}")
    known = context.schema or _unscaled(main.x.shape[1:], preprocessing={})
    if is_deep(known):
        raise UserError(f"{source} gives 8-bit images, but the model takes 16 bits.")
    for x in [rows.x for rows in (main, *fixed.values()) if rows.x.dtype != object]:
        if x.dtype != np.uint8 or x.ndim != 4 or x.shape[1] not in (1, 3):
            raise UserError(
                f"{source}: x must be uint8 [rows, 1 or 3, height, width], "
                f"not {x.dtype} {list(x.shape)}."
            )
        if x.shape[1:] != known.input_shape:
            raise UserError(
                f"{source} has images of shape {list(x.shape[1:])}, "
                f"but the model takes {list(known.input_shape)}."
            )
    parts, placement = divide(spec, context, main, fixed, main.y, _keys)
    data = placement.recorded_in(_assemble(spec, context, known, parts, notes))
    return replace(data, fingerprint=_fingerprint(main, *fixed.values()), source=spec.name)


def load_extra_split(spec: ImageOptions, path: str, schema: Schema) -> Split:
    return _as_split(spec, list_classes(path, "path", []), schema, f"'{path}'")


def read_keyed_rows(spec: ImageOptions, path: str | None, part: str, schema: Schema) -> KeyedRows:
    if path is None and isinstance(spec, ImageDataSpec):
        rows = take_rows(spec.arrays(), f"data={spec.name}", part and f"_{part}")
    elif part:
        raise UserError(f"data={spec.name} has no {part} images.")
    else:
        rows = list_classes(path or dict(spec)["path"], "path", [])
    return KeyedRows(_as_split(spec, rows, schema, "The data"), _keys(rows.x, rows.y))


def _as_split(spec: ImageOptions, rows: ArrayRows, schema: Schema, source: str) -> Split:
    targets = _targets(rows, schema, source)
    keep = _keeps_pixels(spec, len(rows.x), schema)
    return ImageSplit(_decode(rows.x, schema, keep)[0], targets, schema, spec)


def _assemble(
    spec: ImageOptions,
    context: DataContext,
    schema: Schema,
    parts: dict[str, ArrayRows],
    notes: list[str],
) -> Data:
    """Decodes and scales the splits. The caller adds the fingerprint and the source."""
    schema = _with_depth(schema, 8, context)
    if context.schema is None or context.new_targets:
        schema = schema.model_copy(update=fit_targets(parts["train"].y, "classification"))
    targets = {name: _targets(rows, schema, f"The {name} split") for name, rows in parts.items()}
    count = sum(len(rows.x) for rows in parts.values())
    keep = _keeps_pixels(spec, count, schema)
    decoded = {name: _decode(rows.x, schema, keep) for name, rows in parts.items()}
    train, moments = decoded["train"]
    # A pretrained model's own scaling is for 8 bits, and says nothing of a 16-bit camera's range.
    if context.schema is None and (context.preprocessing.image is None or is_deep(schema)):
        schema = schema.model_copy(update=_scaling(moments))
    splits: dict[str, Split] = {
        name: ImageSplit(images, targets[name], schema, spec)
        for name, (images, _) in decoded.items()
    }
    rows = min(SAMPLE_ROWS, max(3, SAMPLE_VALUES // math.prod(schema.input_shape)))
    sample = _pixels_of(train[:: max(1, len(train) // rows)][:rows], schema)
    channels, height, width = schema.input_shape
    summary = (
        f"{count:,} images in {schema.outputs} classes, as {height}x{width} "
        f"{'16-bit ' if is_deep(schema) else ''}{'grey' if channels == 1 else 'colour'}"
        f"{', decoded batch by batch' if train.dtype == object else ''}."
    )
    return Data(schema, splits, "", sample.astype(np.float32), notes=[summary, *notes])


def _fixed_folders(spec: ImageOptions, notes: list[str]) -> dict[str, ArrayRows]:
    settings = {name: getattr(spec, name) for name in HELD_BACK}
    return {
        name: list_classes(path, f"data.{name}", notes)
        for name, path in settings.items()
        if isinstance(path, str)
    }


def _keys(images: NDArray[Any], labels: NDArray[Any]) -> RowKeys:
    """Hashes the pixels of `images`, which holds either pixels or paths."""
    are_paths = images.dtype == object
    contents = pixel_digests(images.tolist()) if are_paths else (row.tobytes() for row in images)
    return keys_of_images(content_numbers(contents), labels)


def _as_the_model_asks(spec: Images, asked: ImagePreprocessing) -> Schema:
    height, width = asked.crop
    fits = asked_size(spec) in (None, asked.crop) and spec.channels in (None, len(asked.mean))
    if not fits or spec.resize != Images.model_fields["resize"].default:
        raise UserError(
            f"The model brings its own preprocessing, to {height}x{width}. "
            "Leave out data.size, data.channels and data.resize."
        )
    schema = _unscaled((len(asked.mean), height, width), {"model": asdict(asked)})
    return schema.model_copy(update={"input_mean": asked.mean, "input_scale": asked.scale})


def _unscaled(shape: tuple[int, ...], preprocessing: dict[str, Any]) -> Schema:
    """Returns a schema that is enough for decoding. The labels and the scaling are added later."""
    return Schema(
        task="classification",
        form="image",
        input_shape=shape,
        outputs=0,
        preprocessing=preprocessing,
    )


def _with_depth(schema: Schema, bits: int, context: DataContext) -> Schema:
    """Records the depth, unless it is settled or the run or sweep is older than that record."""
    if "bits" in schema.preprocessing or context.split_version < 2:
        return schema
    return schema.model_copy(update={"preprocessing": schema.preprocessing | {"bits": bits}})


def _targets(rows: ArrayRows, schema: Schema, source: str) -> NDArray[np.int64]:
    # A folder's name is text, even where the labels are numbers.
    as_text = schema.model_copy(update={"labels": tuple(map(str, schema.labels))})
    return task_of(as_text if rows.y.dtype.kind == "U" else schema).encode(rows.y, source)


def _keeps_pixels(spec: ImageOptions, count: int, schema: Schema) -> bool:
    if isinstance(spec, Images) and spec.in_memory is not None:
        return spec.in_memory
    needed = count * math.prod(schema.input_shape) * pixel_type(schema).itemsize
    return needed < RESIDENT_FRACTION * psutil.virtual_memory().available


def _decode(
    images: NDArray[Any], schema: Schema, keep: bool
) -> tuple[NDArray[Any], NDArray[np.float64]]:
    """Returns the images to read batches from, and each channel's mean and mean square."""
    stores = keep and images.dtype == object
    kept = np.empty((len(images), *schema.input_shape), pixel_type(schema)) if stores else images
    sums = np.zeros((2, schema.input_shape[0]))
    step = max(1, CHUNK_BYTES // math.prod(schema.input_shape))
    for first in range(0, len(images), step):
        pixels = _pixels_of(images[first : first + step], schema)
        values = pixels.astype(np.float64)
        sums += [values.sum((0, 2, 3)), np.einsum("nchw,nchw->c", values, values)]
        if stores:
            kept[first : first + step] = pixels
    return kept, sums / (len(images) * math.prod(schema.input_shape[1:]))


def _scaling(moments: NDArray[np.float64]) -> dict[str, tuple[float, ...]]:
    mean, mean_square = moments
    deviation = np.sqrt(np.maximum(mean_square - mean**2, 0))
    scale = np.where(deviation > 0, deviation, 1.0)
    return {"input_mean": tuple(mean.tolist()), "input_scale": tuple(scale.tolist())}


def _fingerprint(*sets: ArrayRows) -> str:
    """Hashes the files' content and classes, wherever they lie and however they are split."""
    hashed = []
    for rows in sets:
        if rows.x.dtype == object:
            digests = [hashlib.sha256(path.read_bytes()).digest() for path in rows.x]
            rows = rows._replace(x=np.array(digests))
        hashed.append(rows)
    return fingerprint(*hashed)


def _pixels_of(images: NDArray[Any], schema: Schema) -> Pixels:
    """Returns the pixels of `images`, which holds either pixels or paths."""
    return read_images(images.tolist(), schema) if images.dtype == object else images


class ImageSplit(IndexedSplit):
    """Images that are scaled in each batch, so that 8-bit ones take a quarter of the memory."""

    def __init__(
        self, images: NDArray[Any], targets: NDArray[np.int64], schema: Schema, spec: ImageOptions
    ) -> None:
        by_row = None
        if spec.class_weights:
            totals = class_totals(schema, targets)
            by_row = class_weights(spec.class_weights, schema, totals)[targets]
        super().__init__(len(images), class_weights=by_row)
        self.images, self.targets = images, torch.from_numpy(targets)
        self.schema, self.crop, self.flip = schema, spec.crop, spec.flip
        self.augments = bool(spec.crop or spec.flip)
        self.mean = torch.tensor(schema.input_mean).view(-1, 1, 1)
        self.scale = torch.tensor(schema.input_scale).view(-1, 1, 1)

    def gather(
        self, indices: torch.Tensor, plan: Plan, position: int
    ) -> tuple[torch.Tensor, torch.Tensor]:
        pixels = torch.from_numpy(_pixels_of(self.images[indices.numpy()], self.schema))
        if plan.training and self.augments:
            pixels = self._augment(pixels, plan, position)
        return pixels.float().sub_(self.mean).div_(self.scale), self.targets[indices]

    def _augment(self, pixels: torch.Tensor, plan: Plan, position: int) -> torch.Tensor:
        count, _, height, width = pixels.shape
        # Every rank draws for the whole batch, so the number of ranks does not change a row.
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
