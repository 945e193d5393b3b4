"""Connects Lightning's training loop to the run's supervisor, through one callback.

The callback comes first in the Trainer's list. It reports each update, saves checkpoints between
batches, and restores a resumed run once the hooks that a resume repeats have run.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch

from pipeline.components.data.custom.splits import row_count
from pipeline.components.data.randomness import (
    get_random_state,
    isolated_randomness,
    set_random_state,
)
from pipeline.components.models.build import checkpoint_weights
from pipeline.components.models.warm_start import load_first_weights, require_pinned_weights
from pipeline.components.optim.build import evaluating
from pipeline.components.optim.carry import rescheduled, scheduled_settings
from pipeline.components.optim.fused import unfuse_16_bit_sgd
from pipeline.components.optim.modify import Modifiers, build_modifiers
from pipeline.components.optim.schedules import after_evaluation, after_update
from pipeline.components.trainers.budget import EpochSize, last_step_by_epochs
from pipeline.components.trainers.forking import FORKED
from pipeline.components.trainers.lightning import kept, state
from pipeline.components.trainers.lightning.checks import check_none_left_out
from pipeline.components.trainers.lightning.module import Supervised, TrainingFeed
from pipeline.components.trainers.lightning.options import (
    TrainerOptions,
    choose_package,
    refuse_callbacks,
)
from pipeline.components.trainers.lightning.own_schedule import Schedules
from pipeline.components.trainers.lightning.replay import Replay
from pipeline.components.trainers.lightning.trainer import JournalTap
from pipeline.components.trainers.lightning.validation import ValidationCallback
from pipeline.components.trainers.selection import Weights, are_same_weights, copy_weights
from pipeline.core.compat import lightning as compat
from pipeline.core.errors import UserError
from pipeline.core.plugin.config import TRAINING_LOSS
from pipeline.core.plugin.data import Batch
from pipeline.core.plugin.monitor import EvalReport, StepReport
from pipeline.core.plugin.optimizer import SchedulerContext
from pipeline.core.plugin.trainer import FitContext


class Bridge(compat.Callback):
    trainer: Any
    # The batches come either from a feed of ours, or from the user's loaders under a replay.
    feed: TrainingFeed | None = None
    replay: Replay | None = None

    def __init__(
        self,
        spec: TrainerOptions,
        context: FitContext,
        validation: ValidationCallback | None,
        resume: state.Resume | None,
    ) -> None:
        self.spec, self.context, self.supervisor = spec, context, context.supervisor
        self.validation, self.resume = validation, resume
        self.is_own = compat.is_instance(context.model, "LightningModule")
        self.is_legacy = state.is_legacy(resume.saved if resume else None)
        self._has_new_batch_size = bool(resume and resume.saved.get("has_new_batch_size"))
        self.journal: JournalTap | None = None
        self.ours: list[Any] = [self, validation]
        """The callbacks that must leave the Trainer when training has ended."""
        self.loggers: list[Any] = []
        """The loggers that get the run's metrics, for a model that logs none itself."""
        self.scheduler: Any = None
        self.epoch_size: EpochSize | None = None
        """It is set under `max_examples`, if the sizes of the batches are known in advance."""
        self.step_limit = spec.max_steps
        """The lower of `max_steps` and the update that reaches `max_examples`."""
        self._modifiers: Modifiers | None = None
        self._is_stopping = self._has_ended = self._had_extra_epoch = False
        self._has_stepped = False
        """Whether an update has just ended, so that a checkpoint may follow."""
        self._loss: Any = None
        self._backward_losses: list[torch.Tensor] = []
        self._rows, self._weight = 0, 0.0
        self._epoch = max(0, self.supervisor.epoch - (self.supervisor.position == 0))
        """The epoch of the latest update."""
        self._last_weights: dict[str, torch.Tensor] | None = None
        self._batches_to_skip: tuple[int, int, int] | None = None
        self._epoch_sums: dict[str, list[Any]] = {}
        if validation:
            validation.evaluating, validation.on_scores = self._evaluating, self._on_scores
            validation.copy_weights = self._copy_weights
            validation.log_to_journal = self._log_to_journal

    def setup(self, trainer: Any, module: Any, stage: str) -> None:
        """Adds a last callback, so that a step ends only once the user's callbacks have acted."""
        self._others = [c for c in trainer.callbacks if c not in (self, self.validation)]
        pl = choose_package(module, *self._others)
        refuse_callbacks(self.spec, self._others)
        if not (self._others or self.validation):
            return
        last = pl.callbacks.LambdaCallback(on_train_batch_end=self.on_train_batch_end)
        self.on_train_batch_end = lambda *_: None  # type: ignore[method-assign]
        self.ours.append(last)
        if self.validation:
            may_swap = self.is_own or bool(self._others)
            self.validation.copies_weights = may_swap and not self.spec.is_sharded()
        savers = [c for c in self._others if compat.is_instance(c, "Checkpoint")]
        before = [c for c in trainer.callbacks if c not in savers]
        trainer.callbacks = [*before, last, *savers]

    def on_fit_start(self, trainer: Any, module: Any) -> None:
        config = self.context.config
        if config.model.init_from and compat.makes_layers_late(module) and not self.resume:
            load_first_weights(module, config.model, self.context.data.schema)
            require_pinned_weights(config)
        if self.replay:
            self.replay.on_fit_start()
        if self.resume:
            self.resume.hold_back_optimizers()
        if trainer.lr_scheduler_configs and config.picked("scheduler"):
            raise UserError(
                f"scheduler: {type(module).__name__} has a schedule of its own. "
                "Pick an optimizer too, which replaces both."
            )
        for optimizer in trainer.optimizers:
            unfuse_16_bit_sgd(optimizer)
        _allow_new_groups(trainer.optimizers, self._others)
        if config.modifier:
            update = trainer.precision_plugin.update
            self._modifiers = update.modifiers = build_modifiers(config, update.optimizer)
        if trainer.optimizers:
            self._unscheduled = scheduled_settings(trainer.optimizers[0])
            self.scheduler = self._build_scheduler()

    def on_sanity_check_start(self, *_: Any) -> None:
        if self.replay:
            self.replay.on_sanity_check_start()

    def on_train_start(self, trainer: Any, module: Any) -> None:
        self._leave_validation()
        # When strict, these fail if an epoch ends before their metric is first computed.
        watchers = [*trainer.early_stopping_callbacks, *trainer.lr_scheduler_configs]
        self._waiting = [watcher for watcher in watchers if watcher.strict]
        self._unscored = {n for n, e in self.context.evaluators.items() if not e.spec.held_out}
        for watcher in self._waiting if self._unscored else ():
            watcher.strict = False
        total_steps = self._total_steps()
        self._schedules = Schedules(self.context, trainer, self.scheduler, total_steps)
        self.supervisor.start(
            total_steps=total_steps,
            state=self._state,
            optimizers=trainer.optimizers,
            evaluating=self._evaluating,
            on_evaluation=self._on_evaluation,
            own_evaluations=self.validation.evaluators if self.validation else (),
            distributed=trainer.world_size > 1,
            min_epochs=self.spec.min_epochs or 0,
            kept_state=self._latest_state if self.is_own else None,
            applies_max_steps=not self.counts_optimizer_steps,
        )
        if self.replay:
            self.replay.on_train_start(mid_epoch=self.supervisor.position > 0)
        if self.resume:
            self._random_state = get_random_state()
            self.resume.add_groups(trainer, as_epoch_began=self.supervisor.position > 0)

    def on_train_epoch_start(self, trainer: Any, module: Any) -> None:
        if self._is_stopping:  # SWA adds an epoch, to compute batch statistics for its average.
            self._end_training()
            self._had_extra_epoch = True
            if self.feed is not None:
                self.feed.accumulates = False
        elif self.resume and self.supervisor.position == 0:
            self._restore()
        else:
            self._save_if_due()
        if self.replay:
            self.replay.on_epoch_start()
        self._groups = [len(optimizer.param_groups) for optimizer in trainer.optimizers]

    def begin_pass(self, start: Callable[[], None]) -> None:
        """Starts an epoch's batches by calling `start`, and moves a resumed run to its place."""
        if self.replay:
            self.replay.begin_pass(start)
        else:
            start()
        if self.resume:
            self._restore()
        if self._batches_to_skip:
            compat.skip_batches(self.trainer, *self._batches_to_skip)
            if not self.replay:  # A feed has left those batches out.
                compat.count_as_fetched(self.trainer, self._batches_to_skip[0])
            self._batches_to_skip = None

    def between_batches(self) -> None:
        self._leave_validation()
        self._save_if_due()
        if self.replay:
            self.replay.before_fetch()

    def on_train_batch_start(self, trainer: Any, module: Any, batch: Any, index: int) -> None:
        if self.replay:
            self.replay.after_fetch(batch)
        self._schedules.before_batch()
        groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
        self._rates = [None if group.get("lr") is None else float(group["lr"]) for group in groups]

    def on_before_optimizer_step(self, *_: Any) -> None:
        self._schedules.before_update()

    def on_before_backward(self, trainer: Any, module: Any, loss: torch.Tensor) -> None:
        if self.is_own and not module.automatic_optimization:
            scale = trainer.scaler.get_scale() if trainer.scaler else 1
            self._backward_losses.append(loss.detach() / scale)

    def on_train_batch_end(
        self, trainer: Any, module: Any, outputs: Any, batch: Any, index: int
    ) -> None:
        window, ends_epoch = trainer.accumulate_grad_batches, trainer.is_last_batch
        loss = self._batch_loss(module, outputs, window)
        if self.feed is None:
            rows = row_count(batch) * trainer.world_size
            weight = float(rows)
            if self.epoch_size:  # A batch's first axis need not be its rows.
                rows = self.epoch_size.rows_of_batch(index)
        else:
            rows, weight = self.feed.sizes.popleft()
        if self._epoch_sums:
            compat.add_epoch_sums(trainer, self._epoch_sums)
        if self._has_ended:
            return
        self._loss = loss if self._loss is None else self._loss + loss
        self._rows, self._weight = self._rows + rows, self._weight + weight
        stepped = ends_epoch or (index + 1) % window == 0
        if stepped:
            update = trainer.precision_plugin.update
            if update and update.hook:
                update.hook(self._as_batch(batch, rows, weight), self.supervisor.steps + 1)
            self._report_step(trainer, index + 1, ends_epoch)
        if self.validation:
            self.validation.after_batch(trainer, stepped, ends_epoch)

    def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
        self._leave_validation()
        compat.add_epoch_sums(trainer, self._epoch_sums)
        self._epoch_sums = {}
        if (self.is_own or self._others) and not self.context.config.optimizer.from_model:
            check_none_left_out(self.context.model, trainer.optimizers, self.is_legacy)
        # A raised limit goes on in this epoch, so the state must be from before its end.
        if self.supervisor.position and (self._is_stopping or trainer.should_stop):
            self._end_training()

    def on_train_end(self, trainer: Any, module: Any) -> None:
        self._end_training()
        if self.spec.is_sharded():  # The shards must be gathered before they leave their devices.
            self.supervisor.finish()
        elif self.is_own or self._others:
            self._last_weights = self._copy_weights()

    def on_exception(self, *_: Any) -> None:
        self._leave_validation()

    def finish(self) -> None:
        """Ends the run. Weights that the last hooks put in place, such as an average, are kept."""
        is_new = False
        if self._last_weights is not None:
            final = self._copy_weights()
            scored = self.validation.weights if self.validation else None
            is_new = not any(
                are_same_weights(final, old) for old in (self._last_weights, scored) if old
            )
        self.supervisor.finish(keep_last=is_new or self._had_extra_epoch)

    @property
    def counts_optimizer_steps(self) -> bool:
        """Whether `max_steps` counts each optimizer's step, as under manual optimization."""
        is_manual = not getattr(self.context.model, "automatic_optimization", True)
        return is_manual and not self.is_legacy

    def _total_steps(self) -> int | None:
        if self.spec.max_examples and not self.step_limit:
            return None
        trainer, epochs = self.trainer, self.spec.epoch_limit
        estimate = trainer.estimated_stepping_batches
        if self._has_new_batch_size and epochs and trainer.num_training_batches < float("inf"):
            batches, window = trainer.num_training_batches, trainer.accumulate_grad_batches
            estimate = last_step_by_epochs(epochs, batches, self.supervisor, window)
        limits = [self.step_limit or 0, estimate]
        return min((n for n in limits if 0 < n < float("inf")), default=None)

    def _build_scheduler(self) -> Any:
        spec, optimizer = self.context.config.scheduler, self.trainer.optimizers[0]
        # Counting makes Lightning ask for the training loader, earlier than it would alone.
        total = None if spec.name == "constant" else self._total_steps()
        return spec.build(SchedulerContext(optimizer, total, self.supervisor.direction))

    def _save_if_due(self) -> None:
        if self._has_stepped:  # It is false if the module has skipped the rest of an epoch.
            self._complete_best()
            self.supervisor.save_if_due()
        self._has_stepped = False

    def _complete_best(self) -> None:
        """Stores a new best model, once the hooks that follow its validation have run."""
        if self.is_own:
            self.supervisor.complete_best(self._best_model)

    def _best_model(self) -> tuple[Weights, dict[str, Any]]:
        with self._evaluating():
            weights = self.validation.swapped_weights() if self.validation else None
            kept_state = self._kept_state(weights or self._weights(), weights is not None)
            return weights or self._copy_weights(), kept_state

    def _latest_state(self) -> dict[str, Any]:
        return self._kept_state(self._weights(), was_swapped=False)

    def _kept_state(self, weights: Weights, was_swapped: bool) -> dict[str, Any]:
        scores = self.validation.scores_of(weights) if self.validation else {}
        with isolated_randomness(0):
            dumped = kept.dump(self.trainer, self._epoch, was_swapped)
        return dumped | {
            "scores": scores,
            "step": self.supervisor.steps,
            "is_legacy": self.is_legacy,
        }

    def _as_batch(self, batch: Any, rows: int, weight: float) -> Batch:
        if not self.is_own:
            return Batch(batch[0], batch[1], batch[2], rows, weight)
        is_pair = isinstance(batch, list | tuple) and len(batch) == 2
        inputs, targets = batch if is_pair else (batch, torch.empty(0))
        return Batch(inputs, targets, None, rows, weight, original=batch)

    def _batch_loss(self, module: Any, outputs: Any, window: int) -> torch.Tensor:
        if isinstance(module, Supervised):
            loss = module.losses[0] if window == 1 else module.losses[0] / window
            module.losses.clear()
            return loss.float()
        # Under manual optimization a step may return nothing.
        losses, self._backward_losses = self._backward_losses, []
        if isinstance(outputs, Mapping) and "loss" in outputs:
            losses = [outputs["loss"].detach()]
        return sum((loss.float().mean() for loss in losses), torch.zeros((), device=module.device))

    def _report_step(self, trainer: Any, position: int, ends_epoch: bool) -> None:
        if self.scheduler and not trainer.lr_scheduler_configs:  # SWA adds its own scheduler.
            after_update(self.scheduler)
        report = StepReport(
            step=self.supervisor.steps + 1,
            epoch=trainer.current_epoch,
            position=position,
            raw_loss=self._loss,
            lr=self._rates[0] if self._rates else None,
            group_rates=self._rates,
            rows=self._rows,
            weight=self._weight,
            ends_epoch=ends_epoch,
        )
        self._loss, self._rows, self._weight, self._has_stepped = None, 0, 0.0, True
        self._epoch, limit = report.epoch, self.spec.max_steps
        if self.counts_optimizer_steps and limit and trainer.global_step >= limit:
            self.supervisor.stop(f"reached {limit} optimizer steps", by="max_steps")
        if self.loggers and report.step % trainer.log_every_n_steps == 0:
            self._log({TRAINING_LOSS: report.loss}, report.step)
        if self.supervisor.step(report, save=False):
            self._stop()

    def _on_scores(self, spec: str, scores: dict[str, float], weights: Any) -> None:
        if not self._had_extra_epoch and self.supervisor.evaluate(spec, scores, weights):
            self._stop()

    def _on_evaluation(self, report: EvalReport) -> None:
        if not self.trainer.lr_scheduler_configs:
            after_evaluation(self.scheduler, report, self.context.config.objective)
        self._unscored.discard(report.spec)
        for watcher in () if self._unscored else self._waiting:
            watcher.strict = True
        named = {f"{report.spec}/{metric}": value for metric, value in report.metrics.items()}
        # Users' callbacks can monitor these, but a train/loss that the module logs is left alone.
        logs_loss = self.is_own and TRAINING_LOSS in self.trainer.logged_metrics
        if not (logs_loss and report.spec == "train"):
            self.trainer.callback_metrics.update({k: torch.tensor(v) for k, v in named.items()})
        if report.spec != "train":
            self._log(named, report.step)

    def _log_to_journal(self, logged: dict[str, float]) -> None:
        if self.journal:
            self.journal.log(logged)

    def _log(self, metrics: dict[str, float], step: int) -> None:
        for logger in self.loggers:
            # Calling the class skips JournalTap, since the journal has these values already.
            type(logger).log_metrics(logger, metrics, step - 1)  # Lightning counts from 0.

    def _stop(self) -> None:
        self._is_stopping = True
        if self.supervisor.epoch != self.spec.epoch_limit:  # Lightning applies that limit itself.
            compat.stop_now(self.trainer)

    def _end_training(self) -> None:
        if self._has_ended:
            return
        self._has_ended = True
        self.supervisor.stop("a Lightning callback or module asked to stop")
        if self.validation or self._others or self.is_own:
            self._complete_best()
            self.supervisor.end_training()
            if self.validation:
                self.validation.score_last_weights(self.trainer)
            self._complete_best()
        else:  # Nothing can change the weights now, so no copy of them is needed.
            self.supervisor.finish()

    def _weights(self) -> Weights:
        return checkpoint_weights(self.context.config, self.context.model)

    def _copy_weights(self) -> dict[str, torch.Tensor]:
        return dict(copy_weights(self._weights()))

    def _leave_validation(self) -> None:
        if self.validation:
            self.validation.leave()

    def _evaluating(self) -> ExitStack:
        stack = ExitStack()
        for optimizer in self.trainer.optimizers:
            stack.enter_context(evaluating(optimizer))
        return stack

    def _state(self) -> dict[str, Any]:
        # How often a run saves must not change it, whatever the user's hooks draw.
        with isolated_randomness(0):
            saved = state.save(self.trainer, self._groups)
        return saved | {
            "scheduler": self.scheduler and self.scheduler.state_dict(),
            "modifiers": self._modifiers and self._modifiers.state_dict(),
            "loaders": self.replay.state() if self.replay else None,
            "is_legacy": self.is_legacy,
            "has_new_batch_size": self._has_new_batch_size,
        }

    def _restore(self) -> None:
        assert self.resume
        saved, position = self.resume.saved, self.supervisor.position
        self.resume.restore(self.trainer, self.scheduler, mid_epoch=position > 0)
        forked = saved.get(FORKED)
        if forked and forked["reschedules"] and self.trainer.optimizers:
            self.scheduler = self._schedules.ours = rescheduled(
                self.trainer.optimizers[0],
                self._unscheduled,
                self._build_scheduler,
                forked["step"],
                forked["plateau"],
            )
        if self._modifiers:
            self._modifiers.load_state_dict(saved["modifiers"])
        self._batches_to_skip = position, saved.get("batches", position), self.supervisor.steps
        self._epoch_sums = saved.get("epoch_sums", {})
        set_random_state(self._random_state)
        self.resume = None
        if self.journal:
            self.journal.is_muted = False


def _allow_new_groups(optimizers: Sequence[Any], callbacks: Sequence[Any]) -> None:
    """Drops parameter names, since torch refuses BaseFinetuning's unnamed groups beside them."""
    if any(compat.is_instance(callback, "BaseFinetuning") for callback in callbacks):
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                group.pop("param_names", None)
