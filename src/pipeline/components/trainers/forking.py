"""Adapts a checkpoint of a gradient trainer to the settings of a fork.

The trainer's state gains the entry `FORKED`, which the trainer reads as it restores the rest.
"""

import copy
import dataclasses
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.utils.data import BatchSampler, DataLoader

from pipeline.components.data.custom.loaders import LoaderSplit
from pipeline.components.data.randomness import isolated_randomness
from pipeline.components.data.splits import IndexedSplit
from pipeline.components.models.build import build_model
from pipeline.components.optim.build import build_update
from pipeline.components.optim.carry import State, carried_state, plateau_progress
from pipeline.components.optim.roles import Setup
from pipeline.core.compat.lightning import makes_layers_late
from pipeline.core.errors import UserError
from pipeline.core.plugin.config import Config
from pipeline.core.plugin.trainer import LIMITS, ForkContext, Supervisor

FORKED = "forked"
BATCH_KEYS = ("data.batch_size", "trainer.accumulate_grad_batches")


def skipped_rows(supervisor: Supervisor) -> int:
    """Returns the rows of the next batch that the parent has trained on, in its own batches."""
    forked = (supervisor.resumed or {}).get(FORKED)
    return forked["skipped_rows"] if forked and forked["step"] == supervisor.steps else 0


def build_optimizer(config: Config, setup: Setup) -> Optimizer:
    return build_update(config.optimizer, setup.model, setup=setup).optimizer


def adapt_state(
    fork: ForkContext,
    optimizer: State,
    build: Callable[[Config, Setup], Optimizer] = build_optimizer,
    carry: Callable[[State, Any, Any, bool], State] = carried_state,
    converts: bool = False,
) -> State | None:
    """Adapts the position, the schedule and the modifiers in place.

    Returns what to load in place of the saved state `optimizer`, or None if it starts afresh.
    With `converts`, that state is carried over even if the optimizer's settings are the same.
    """
    saved, step = fork.checkpoint["trainer"], fork.checkpoint["step"]
    _require_same_frozen(fork)
    is_other = _is_other_optimizer(fork)
    keeps_schedule = not (is_other or fork.changed("scheduler.name", "scheduler._target_"))
    plateau = plateau_progress(saved["scheduler"]) if keeps_schedule else None
    forked = saved[FORKED] = {
        "step": step,
        "plateau": plateau,
        "skipped_rows": _move_position(fork),
    }
    moves_schedule = saved["scheduler"] and fork.changed("optimizer", *LIMITS, *BATCH_KEYS)
    forked["reschedules"] = bool(is_other or moves_schedule or fork.changed("scheduler"))
    if forked["reschedules"]:
        saved["scheduler"] = None
    if is_other or list(fork.before.modifier) != list(fork.config.modifier):
        saved["modifiers"] = {}
    if is_other:
        return None
    if not (converts or fork.changed("optimizer")):
        return optimizer
    with _explaining_misfit(fork), isolated_randomness(0):
        if fork.config.optimizer.from_model:
            raise ValueError("the module builds this optimizer")
        model = _scratch_model(fork)
        old, new = (build(each, _setup(fork, each, model)) for each in (fork.before, fork.config))
        earlier, places = _parameters(old), {p: n for n, p in enumerate(_parameters(new))}
        modifiers = saved.get("modifiers") or {}
        saved["modifiers"] = {places[earlier[number]]: each for number, each in modifiers.items()}
        return carry(optimizer, old, new, plateau is not None)


@contextmanager
def _explaining_misfit(fork: ForkContext) -> Iterator[None]:
    """Turns a ValueError into a refusal that names the optimizer's changed keys."""
    try:
        yield
    except UserError:
        raise
    except ValueError as error:
        raise UserError(
            f"A fork cannot change {', '.join(fork.changed('optimizer'))} here, because the "
            f"optimizer's state would not fit: {error}. Another optimizer, chosen with "
            "optimizer=NAME, starts with fresh state."
        ) from error


def _is_other_optimizer(fork: ForkContext) -> bool:
    def of_groups(config: Config) -> list[Any]:
        chosen = [group.get("optimizer") for group in _groups(config)]
        names = (c.get("_target_", c.get("name")) if isinstance(c, dict) else c for c in chosen)
        return list(filter(None, names))

    keys = fork.changed("optimizer")
    if any(key == "optimizer.name" or key.endswith("._target_") for key in keys):
        return True
    return of_groups(fork.before) != of_groups(fork.config)


def _groups(config: Config) -> list[State]:
    return list(config.optimizer.model_dump().get("groups", ()))


def _require_same_frozen(fork: ForkContext) -> None:
    old, new = (
        [g for g in _groups(each) if g.get("freeze")] for each in (fork.before, fork.config)
    )
    if old != new:
        raise UserError(
            "A fork cannot change what optimizer.groups freezes. Keep those groups as they were, "
            "or give `pipeline train` the override model.init_from=RUN."
        )


def _scratch_model(fork: ForkContext) -> nn.Module:
    """Returns a model on which optimizers can be built and thrown away."""
    if makes_layers_late(fork.model):
        data = fork.data
        return build_model(fork.config, data.schema, warm_start=False, datamodule=data.datamodule)
    # An optimizer that is given the model may leave hooks on it.
    return copy.deepcopy(fork.model) if fork.config.optimizer.uses_model else fork.model


def _setup(fork: ForkContext, config: Config, model: nn.Module) -> Setup:
    setup = Setup.of(config, model, fork.data.schema, fork.data.sample)
    # Both optimizers get the same number of steps, so that only their settings differ.
    return dataclasses.replace(setup, count_steps=lambda: fork.checkpoint["step"])


def _parameters(optimizer: Optimizer) -> list[Any]:
    return [param for group in optimizer.param_groups for param in group["params"]]


def _move_position(fork: ForkContext) -> int:
    """Counts the epoch's rows so far in batches of the new size, and returns the rows left over.

    The first batch goes without those rows, so that the others lie as in any epoch of that size.
    """
    keys, checkpoint = fork.changed(*BATCH_KEYS), fork.checkpoint
    if not keys:
        return 0
    split, trainer = fork.data.splits["train"], fork.config.trainer
    size = fork.config.data.batch_size
    if "data.batch_size" in keys and isinstance(split, LoaderSplit):
        loader = split.loader
        is_plain = type(loader) is DataLoader and type(loader.batch_sampler) is BatchSampler
        if not (is_plain and loader.batch_size == size):
            raise UserError(
                "A fork cannot change data.batch_size here: your data's training loader is not a "
                "plain DataLoader with that batch_size."
            )
    window: int = getattr(trainer, "accumulate_grad_batches", 1)
    rows: int = checkpoint["position"] * fork.before.data.batch_size
    updates, left_over = divmod(rows, size * window)
    is_limited = any(
        getattr(trainer, key, None) for key in ("limit_train_batches", "overfit_batches")
    )
    can_skip = window == 1 and type(split).batches is IndexedSplit.batches
    if (left_over and not can_skip) or (rows and is_limited):
        whole = "" if is_limited else f", or after a multiple of {size * window:,} of its rows"
        raise UserError(
            f"A fork cannot change {', '.join(keys)} at step {checkpoint['step']:,}, which is "
            f"{rows:,} rows into an epoch. Fork at the end of an epoch{whole}."
        )
    checkpoint["position"] = updates * window
    return left_over
