"""Tables larger than memory: encoded once into a temporary file, and shuffled through a pool."""

import mmap
import tempfile
import weakref
from array import array
from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray

from pipeline.components.data.copies import SPLITS, Codes
from pipeline.components.data.partition import fractions
from pipeline.components.data.splits import Weights, share_batch
from pipeline.components.data.table.encode import Inputs
from pipeline.components.data.table.specs import TableData
from pipeline.components.data.table.targets import distinct_targets
from pipeline.components.tasks import MOST_CLASSES, task_of
from pipeline.core.errors import RunError, UserError
from pipeline.core.plugin.data import Batch, Plan, Schema, Split

FIT_ROWS = 200_000
FIT_CELLS = 2_000_000
POOL_BYTES = 2**28
BLOCKS_IN_A_POOL = 256
GOLDEN_RATIO = (5**0.5 - 1) / 2


def assign(chunks: Iterable[pa.Table], spec: TableData) -> Iterator[tuple[pa.Table, Codes]]:
    """Divides each chunk among the splits, with each target's rows shared out in proportion."""
    shares = dict(reversed(fractions(spec).items()))
    codes = np.array([SPLITS.index(name) for name in [*shares, "train"]], np.int8)
    bounds = np.cumsum(list(shares.values()))
    random = np.random.default_rng(spec.split_seed)
    for rows in chunks:
        _, classes = distinct_targets(rows, spec.targets[:1])
        by_class = np.lexsort((random.random(len(rows)), classes))
        # Any stretch of this sequence covers 0 to 1 evenly.
        places = np.empty(len(rows))
        places[by_class] = (random.random() + GOLDEN_RATIO * np.arange(len(rows))) % 1
        yield rows, codes[np.searchsorted(bounds, places, "right")]


def survey(parts: Iterable[tuple[str, pa.Table]], spec: TableData) -> tuple[pa.Table, pa.Table]:
    """A uniform sample of the training rows, in order, and the different targets of all rows."""
    random = np.random.default_rng([spec.split_seed, 1])
    held: list[pa.Table] = []
    targets: list[pa.Table] = []
    keys, threshold = np.empty(0), 1.0
    for name, rows in parts:
        if not targets or len(targets[0]) <= MOST_CLASSES:
            seen = pa.concat_tables([*targets, rows.select(spec.targets)])
            targets = [seen.group_by(spec.targets, use_threads=False).aggregate([])]
        if name == "train":
            # Each row draws a key, and those below a falling threshold stay.
            drawn = random.random(len(rows))
            held.append(rows.filter(drawn < threshold))
            keys = np.append(keys, drawn[drawn < threshold])
            if len(keys) > min(FIT_ROWS, max(2000, FIT_CELLS // rows.num_columns)):
                threshold *= 0.7
                held = [pa.concat_tables(held).filter(keys < threshold).combine_chunks()]
                keys = keys[keys < threshold]
    if not held:
        raise UserError("No row is left for training. Lower data.validation and data.test.")
    return pa.concat_tables(held), targets[0]


class StreamedSplit(Split):
    """Compressed blocks of rows in a file that has no name, so that even a kill leaves nothing."""

    rows: int

    def __init__(self, schema: Schema, pool_rows: int, weighted: bool) -> None:
        self.rows = 0
        task = task_of(schema)
        self.has_classes, self.weighted = task.has_classes, weighted
        self.example = task.example_targets(1).numpy()
        self.class_counts = np.zeros(schema.outputs, np.int64)
        self.class_weights: Weights | None = None
        """One for each class."""
        self.input_width = schema.input_shape[0]
        self.width = self.input_width + self.example.size + 1  # The last is the weight.
        pool_rows = max(1, min(pool_rows, POOL_BYTES // (4 * self.width)))
        self.block_rows = -(-pool_rows // BLOCKS_IN_A_POOL)
        self.pool_blocks = pool_rows // self.block_rows
        self.first_rows, self.offsets = array("q", [0]), array("q", [0])
        self.file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self.file.close)

    def append(self, inputs: Inputs, targets: NDArray[np.generic], weights: Weights | None) -> None:
        if self.has_classes:
            self.class_counts += np.bincount(targets.astype(int), minlength=len(self.class_counts))
        records = np.ones((len(inputs), self.width), np.float32)
        records[:, : self.input_width] = inputs
        records[:, self.input_width : -1] = targets.reshape(len(inputs), -1)
        if weights is not None:
            records[:, -1] = weights
        try:
            for first in range(0, len(records), self.block_rows):
                block = records[first : first + self.block_rows]
                self.offsets.append(self.offsets[-1] + self.file.write(pa.compress(block, "zstd")))
                self.rows += len(block)
                self.first_rows.append(self.rows)
            self.file.flush()
        except OSError as error:
            raise RunError(
                f"Cannot keep the streamed rows in {tempfile.gettempdir()}: {error}. "
                "Set TMPDIR to a folder with room."
            ) from error

    def batches(self, plan: Plan) -> Iterator[Batch]:
        waiting = np.empty((0, self.width), np.float32)
        for pool in self._pools(plan):
            needed = -len(waiting) % plan.batch_size
            waiting, pool = np.concatenate([waiting, pool[:needed]]), pool[needed:]
            if len(waiting) == plan.batch_size:
                yield self._batch(waiting, plan)
            elif len(waiting):
                continue
            whole = len(pool) - len(pool) % plan.batch_size
            for first in range(0, whole, plan.batch_size):
                yield self._batch(pool[first : first + plan.batch_size], plan)
            waiting = pool[whole:].copy()
        if len(waiting):
            yield self._batch(waiting, plan)

    def _pools(self, plan: Plan) -> Iterator[Inputs]:
        """A pool takes blocks from all over the file, so a sorted file mixes well too."""
        sizes = np.diff(-(-np.array(self.first_rows) // plan.every_nth))
        order = np.arange(len(sizes))
        if plan.shuffle:
            np.random.default_rng([plan.seed, plan.epoch]).shuffle(order)
        to_skip = plan.start * plan.batch_size
        step = self.pool_blocks if plan.shuffle else min(self.pool_blocks, 16)
        for first in range(0, len(order), step):
            blocks = order[first : first + step]
            size = int(sizes[blocks].sum())
            if to_skip < size:
                places = np.arange(size)
                if plan.shuffle:
                    np.random.default_rng([plan.seed, plan.epoch, first, 2]).shuffle(places)
                pool = np.empty((size, self.width), np.float32)
                for block, end in zip(blocks, sizes[blocks].cumsum(), strict=True):
                    pool[places[end - sizes[block] : end]] = self._read(block, plan.every_nth)
                yield pool[to_skip:]
            to_skip = max(0, to_skip - size)

    def _read(self, block: int, every_nth: int) -> Inputs:
        (start, end), (first, last) = (
            v[block : block + 2] for v in (self.offsets, self.first_rows)
        )
        # A map has no file position for forked processes to share. One of the whole file would
        # count as this process's memory.
        base, file = start - start % mmap.ALLOCATIONGRANULARITY, self.file.fileno()
        with mmap.mmap(file, end - base, access=mmap.ACCESS_READ, offset=base) as mapped:
            packed = mapped[start - base :]
        records = np.frombuffer(
            pa.decompress(packed, (last - first) * self.width * 4, "zstd"), "f4"
        )
        return records.reshape(-1, self.width)[-first % every_nth :: every_nth]

    def _batch(self, records: Inputs, plan: Plan) -> Batch:
        targets = records[:, self.input_width : -1].astype(self.example.dtype)
        targets = targets.reshape(len(records), *self.example.shape[1:])
        weights = records[:, -1] if self.weighted else None
        if plan.training and self.class_weights is not None:
            weights = records[:, -1] * self.class_weights[targets]
        inputs = torch.from_numpy(records[:, : self.input_width].copy())
        return share_batch(inputs, torch.from_numpy(targets), weights, plan)
