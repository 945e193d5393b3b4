"""Turns rows into batches: the splits that are read by index, and the encoding of raw rows."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray

from pipeline.core.plugin.data import (
    FEATURES,
    TOKENIZER_FILE,
    Batch,
    Inputs,
    NamedTensors,
    Plan,
    Schema,
    Split,
)
from pipeline.core.plugin.form import Form
from pipeline.core.plugin.registry import discover
from pipeline.core.tokenizer import Tokenizer, load_tokenizer

Indices = NDArray[np.int64]
Weights = NDArray[np.float32]
# Data goes to the GPU whole if it takes less than this fraction of the free memory.
RESIDENT_FRACTION = 0.25
# Fixed, so that the features do not depend on data.batch_size even in their last bits.
FEATURE_BATCH_ROWS = 32


def batch_seed(plan: Plan, position: int) -> int:
    """Returns the seed of one batch's augmentation, so that a resume needs no replay."""
    return int(np.random.SeedSequence([plan.seed, plan.epoch, position, 1]).generate_state(1)[0])


def row_order(rows: int, plan: Plan) -> Indices:
    kept = np.arange(0, rows, plan.every_nth)
    if not plan.shuffle:
        return kept
    return np.random.default_rng([plan.seed, plan.epoch]).permutation(kept)


def batch_spans(rows: int, plan: Plan) -> Iterator[tuple[int, slice]]:
    """Yields the position of each batch that is left, and its place in the order of the rows."""
    size = plan.batch_size
    done = plan.start * size + plan.skipped_rows
    for first in range(plan.start * size, rows, size):
        yield first // size, slice(max(first, done), min(first + size, rows))


def rank_part(rows: int, weights: Weights | None, plan: Plan) -> tuple[slice, float, float]:
    """Returns this rank's rows of a batch, the whole batch's weight, and this rank's share."""
    weight = float(rows if weights is None else weights.sum(dtype=np.float64))
    if plan.world_size == 1:
        return slice(None), weight, 1.0
    if plan.rank >= rows:
        return slice(0, 1), weight, 0.0
    part = slice(plan.rank, None, plan.world_size)
    own = len(range(rows)[part]) if weights is None else weights[part].sum(dtype=np.float64)
    return part, weight, float(own) / weight


class IndexedSplit(Split):
    """A split whose rows are read by index, so that each rank loads only its part of a batch."""

    rows: int
    augments = False
    """Whether a row differs from one pass to the next."""

    def __init__(
        self, rows: int, weights: Weights | None = None, class_weights: Weights | None = None
    ) -> None:
        """Both arrays have a value per row. `class_weights` count in training, not in metrics."""
        self.rows = rows
        self.weights = self.training_weights = weights
        if class_weights is not None:
            self.training_weights = class_weights if weights is None else weights * class_weights

    @abstractmethod
    def gather(self, indices: torch.Tensor, plan: Plan, position: int) -> tuple[Any, torch.Tensor]:
        """Returns the inputs and targets of these rows. Randomness comes from `batch_seed`."""

    def by_size(self) -> torch.Tensor:
        """Returns every row's index, in the order that needs the least padding."""
        return torch.arange(self.rows)

    def index_device(self, plan: Plan) -> torch.device:
        return torch.device("cpu")

    def batches(self, plan: Plan) -> Iterator[Batch]:
        order = row_order(self.rows, plan)
        weights = self.training_weights if plan.training else self.weights
        weights = None if weights is None else weights[order]
        device = self.index_device(plan)
        indices = torch.from_numpy(order).to(device)
        device_weights = None if weights is None else torch.from_numpy(weights).to(device)
        for position, span in batch_spans(len(order), plan):
            rows = span.stop - span.start
            part, weight, share = rank_part(rows, None if weights is None else weights[span], plan)
            inputs, targets = self.gather(indices[span][part], plan, position)
            own_weights = None if device_weights is None else device_weights[span][part]
            yield Batch(inputs, targets, own_weights, rows, weight, share)


class TensorSplit(IndexedSplit):
    """Rows in memory: a batch is one index operation, on the GPU when the data fits there."""

    def __init__(
        self,
        inputs: NDArray[Any],
        targets: NDArray[Any],
        weights: Weights | None = None,
        class_weights: Weights | None = None,
    ) -> None:
        super().__init__(len(inputs), weights, class_weights)
        self.inputs = torch.from_numpy(np.require(inputs, requirements=["C", "W"]))
        self.targets = torch.from_numpy(np.require(targets, requirements=["C", "W"]))

    def index_device(self, plan: Plan) -> torch.device:
        device = torch.device(plan.device)
        # Apple's GPUs share the host's memory, so a copy would gain nothing.
        if device.type not in ("cpu", "mps") and self.inputs.is_cpu:
            free_bytes = torch.get_device_module(device).mem_get_info(device)[0]
            if self.inputs.nbytes + self.targets.nbytes < RESIDENT_FRACTION * free_bytes:
                self.inputs, self.targets = self.inputs.to(device), self.targets.to(device)
        return self.inputs.device

    def gather(
        self, indices: torch.Tensor, plan: Plan, position: int
    ) -> tuple[torch.Tensor, torch.Tensor]:
        return self.inputs.index_select(0, indices), self.targets.index_select(0, indices)


class FeatureSplit(IndexedSplit):
    """Another split's rows, with `features(inputs)` computed once in place of their inputs."""

    def __init__(self, source: IndexedSplit, features: Callable[[Any], NamedTensors]) -> None:
        super().__init__(source.rows, source.weights)
        self.training_weights, self.warnings = source.training_weights, source.warnings
        order, parts, targets = source.by_size(), [], []
        for indices in order.split(FEATURE_BATCH_ROWS):
            inputs, part_targets = source.gather(indices, Plan(FEATURE_BATCH_ROWS), 0)
            parts.append(features(inputs).cpu())
            targets.append(part_targets)
        joined = NamedTensors({name: torch.cat([p[name] for p in parts]) for name in parts[0]})
        self.inputs, self.targets = joined[order.argsort()], torch.cat(targets)[order.argsort()]

    def gather(self, indices: torch.Tensor, plan: Plan, position: int) -> tuple[Any, torch.Tensor]:
        return self.inputs[indices], self.targets[indices]


def tokenizer_of(schema: Schema) -> Tokenizer:
    return load_tokenizer(schema.file(TOKENIZER_FILE))


def _named_inputs(tokens: dict[str, NDArray[np.int64]], features: NDArray[Any]) -> NamedTensors:
    arrays = ({FEATURES: features} if features.shape[1] else {}) | tokens
    return NamedTensors({name: torch.from_numpy(values) for name, values in arrays.items()})


class TokenSplit(IndexedSplit):
    """Rows with free text, which is tokenized once and padded batch by batch."""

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
        return _named_inputs(tokens, self._features[indices.numpy()]), self.targets[indices]


def form_of(schema: Schema) -> Form:
    return cast(type[Form], discover().find(Form.kind, schema.form).spec)(schema)


def encode_rows(form: Form, rows: Any) -> Inputs:
    """Returns the model's inputs for raw rows, before the schema's mean and scale apply."""
    encoded = form.encode(rows)
    if isinstance(encoded, dict):
        return NamedTensors({name: torch.tensor(values) for name, values in encoded.items()})
    if names := form.text_columns:
        tokenizer, feeds = tokenizer_of(form.schema), form.feeds(rows)
        tokens = tokenizer.encode([feeds[name].tolist() for name in names])
        form.cut_rows += sum(row.is_cut for row in tokens)
        return _named_inputs(tokenizer.pad(tokens, len(names) > 1), encoded)
    return torch.from_numpy(np.require(encoded, form.schema.input_dtype, ("C", "W")))
