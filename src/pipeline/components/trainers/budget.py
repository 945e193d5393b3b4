"""Works out how many updates a trainer's limits allow, which a schedule must know in advance."""

from typing import NamedTuple

from torch.utils.data import BatchSampler, DistributedSampler

from pipeline.components.data.custom.loaders import LoaderSplit
from pipeline.components.trainers.forking import skipped_rows
from pipeline.core.plugin.data import Plan, Split
from pipeline.core.plugin.trainer import Supervisor, TrainerSpec


def _divide_up(count: int, size: int) -> int:
    return -(-count // size)


class EpochSize(NamedTuple):
    """The rows of an epoch, over all ranks. Only its last batch may be short."""

    rows: int
    batch_rows: int
    batches_per_step: int = 1

    @property
    def batches(self) -> int:
        return _divide_up(self.rows, self.batch_rows)

    def rows_of_batch(self, index: int) -> int:
        return min(self.batch_rows, self.rows - index * self.batch_rows)

    def steps_for(self, examples: int) -> int:
        """Returns the fewest updates, from the start of an epoch, that see this many rows."""
        epochs, rest = divmod(examples, self.rows)
        step_rows = self.batch_rows * self.batches_per_step
        return epochs * _divide_up(self.rows, step_rows) + _divide_up(rest, step_rows)


def epoch_size(split: Split, plan: Plan, pads_ranks: bool = False) -> EpochSize | None:
    """Returns None if only a pass over the split could tell the sizes of its batches.

    With `pads_ranks`, each rank reads an equal part of a loader's rows, as under Lightning.
    """
    if not isinstance(split, LoaderSplit):
        is_even = split.rows and split.batch_count(plan) == _divide_up(split.rows, plan.batch_size)
        return EpochSize(split.rows, plan.batch_size) if split.rows and is_even else None
    batches = split.loader.batch_sampler if split.is_indexed else None
    if type(batches) is not BatchSampler or isinstance(batches.sampler, DistributedSampler):
        return None
    parts = plan.world_size if pads_ranks else 1
    rows = _divide_up(len(batches.sampler), parts)  # type: ignore[arg-type]
    rows -= rows % batches.batch_size if batches.drop_last else 0
    return EpochSize(rows * parts, batches.batch_size * plan.world_size) if rows else None


def last_step_by_epochs(
    epochs: int, batches: int, supervisor: Supervisor, batches_per_step: int = 1
) -> int:
    """Returns the last update of these epochs. A fork's earlier ones may have had other batches."""
    steps_left = (epochs - supervisor.epoch) * _divide_up(batches, batches_per_step)
    return supervisor.steps + steps_left - supervisor.position // batches_per_step


def last_step_by_examples(
    spec: TrainerSpec, epoch: EpochSize | None, supervisor: Supervisor
) -> int | None:
    """Returns the update that reaches `max_examples`, counting on from where the run stands."""
    if not (spec.max_examples and epoch):
        return None
    passed = min(supervisor.position * epoch.batch_rows, epoch.rows)
    left = spec.max_examples - (supervisor.examples or 0) + skipped_rows(supervisor)
    return supervisor.steps + epoch.steps_for(passed + left) - epoch.steps_for(passed)
