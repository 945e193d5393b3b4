"""The callback that tells the run's supervisor what Lightning's training loop does.

It comes first in the Trainer's list. It reports each update, lets the supervisor save between
batches, and stops the loop when the supervisor says so.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch

from pipeline.components.data.custom.hidden_state import StateWatch
from pipeline.components.data.custom.splits import row_count
from pipeline.components.data.randomness import isolated_randomness
from pipeline.components.models.warm_start import load_first_weights, require_pinned_weights
from pipeline.components.trainers.budget import EpochSize
from pipeline.components.trainers.lightning import state
from pipeline.components.trainers.lightning.checks import check_none_left_out
from pipeline.components.trainers.lightning.module import Supervised, TrainingFeed
from pipeline.components.trainers.lightning.optimization import Optimization, weights_to_score
from pipeline.components.trainers.lightning.options import (
    TrainerOptions,
    choose_package,
    refuse_callbacks,
)
from pipeline.components.trainers.lightning.replay import Replay
from pipeline.components.trainers.lightning.validation import KeptModel, ValidationCallback
from pipeline.components.trainers.selection import Weights
from pipeline.core.compat import lightning as compat
from pipeline.core.plugin.data import Batch
from pipeline.core.plugin.monitor import EvalReport, StepReport
from pipeline.core.plugin.trainer import FitContext


def counts_optimizer_steps(context: FitContext) -> bool:
    """Whether `max_steps` counts each optimizer's step, as under manual optimization."""
    is_manual = not getattr(context.model, "automatic_optimization", True)
    return is_manual and not state.is_legacy(context.supervisor.resumed)


class Bridge(compat.Callback):
    # The batches come either from a feed of ours, or from the user's loaders under a replay.
    feed: TrainingFeed | None = None
    replay: Replay | None = None
    epoch_size: EpochSize | None = None
    """It is set under `max_examples`, if the sizes of the batches are known in advance."""

    def __init__(
        self,
        spec: TrainerOptions,
        context: FitContext,
        trainer: Any,
        optimization: Optimization,
        validation: ValidationCallback,
        resume: state.Resume | None,
    ) -> None:
        self.spec, self.context, self.supervisor = spec, context, context.supervisor
        self.trainer, self.optimization, self.resume = trainer, optimization, resume
        self.validation, self.logs = validation, validation.logs
        self.kept, self.data_watch = KeptModel(trainer, validation), StateWatch()
        self.is_own = compat.is_instance(context.model, "LightningModule")
        self.ours: list[Any] = [self, validation] if validation.evaluators else [self]
        """Our callbacks, which leave the Trainer when training has ended."""
        self._is_legacy = state.is_legacy(self.supervisor.resumed)
        self._counts_optimizer_steps = counts_optimizer_steps(context)
        self._is_stopping = self._has_ended = self._had_extra_epoch = False
        self._has_stepped = False
        """Whether an update has just ended, so that a checkpoint may follow."""
        self._loss: Any = None
        self._backward_losses: list[torch.Tensor] = []
        self._rows, self._weight = 0, 0.0
        self._epoch_sums: dict[str, list[Any]] = {}
        validation.on_scores = self._on_scores

    def setup(self, trainer: Any, module: Any, stage: str) -> None:
        """Adds a last callback, so that a step ends only once the user's callbacks have acted."""
        others = [callback for callback in trainer.callbacks if callback not in self.ours]
        pl = choose_package(module, *others)
        refuse_callbacks(self.spec, others)
        self._runs_users_hooks = self.is_own or bool(others)
        self.validation.copies_weights = self._runs_users_hooks and not self.spec.is_sharded()
        if not (others or self.validation.evaluators):
            return
        last = pl.callbacks.LambdaCallback(on_train_batch_end=self.on_train_batch_end)
        self.on_train_batch_end = lambda *_: None  # type: ignore[method-assign]
        self.ours.append(last)
        savers = [callback for callback in others if compat.is_instance(callback, "Checkpoint")]
        before = [callback for callback in trainer.callbacks if callback not in savers]
        trainer.callbacks = [*before, last, *savers]

    def on_fit_start(self, trainer: Any, module: Any) -> None:
        config = self.context.config
        if self.resume:
            self.resume.hold_back_optimizers()
        elif config.model.init_from and compat.makes_layers_late(module):
            load_first_weights(module, config.model, self.context.data.schema)
            require_pinned_weights(config)
        self.optimization.on_fit_start()

    def on_train_start(self, trainer: Any, module: Any) -> None:
        self.validation.leave()
        self.logs.wait_for_first_scores()
        self.optimization.on_train_start()
        self.supervisor.start(
            total_steps=self.optimization.total_steps,
            state=self._state,
            optimizers=trainer.optimizers,
            evaluating=partial(weights_to_score, trainer),
            on_evaluation=self._on_evaluation,
            own_evaluations=self.validation.evaluators,
            distributed=trainer.world_size > 1,
            min_epochs=self.spec.min_epochs or 0,
            kept_state=self.kept.latest_state if self.is_own else None,
            applies_max_steps=not self._counts_optimizer_steps,
        )
        if self.resume:
            self.resume.on_train_start(trainer)

    def on_train_epoch_start(self, trainer: Any, module: Any) -> None:
        if self._is_stopping:  # SWA adds an epoch, to compute batch statistics for its average.
            self._end_training()
            self._had_extra_epoch = True
            if self.feed is not None:
                self.feed.accumulates = False
        elif self.resume and self.resume.position == 0:
            self._restore(self.resume)
        else:
            self._save_if_due()
        self._groups = [len(optimizer.param_groups) for optimizer in trainer.optimizers]

    def begin_pass(self, start: Callable[[], None]) -> None:
        """Starts an epoch's batches by calling `start`, and moves a resumed run to its place."""
        if self.replay:
            self.replay.begin_pass(start)
        else:
            start()
        if self.resume:
            if self.resume.position:
                self._restore(self.resume)
            self.resume.skip_batches(self.trainer)
            if not self.replay:  # A feed has left those batches out.
                compat.count_as_fetched(self.trainer, self.resume.position)
            self.resume = None

    def between_batches(self) -> None:
        self.validation.leave()
        self._save_if_due()
        if self.replay:
            self.replay.before_fetch()

    def on_train_batch_start(self, trainer: Any, module: Any, batch: Any, index: int) -> None:
        self.optimization.before_batch()
        groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
        self._rates = [None if group.get("lr") is None else float(group["lr"]) for group in groups]

    def on_before_optimizer_step(self, *_: Any) -> None:
        self.optimization.before_update()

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
        self.validation.after_batch(trainer, stepped, ends_epoch)

    def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
        self.validation.leave()
        compat.add_epoch_sums(trainer, self._epoch_sums)
        self._epoch_sums = {}
        if self._runs_users_hooks and not self.context.config.optimizer.from_model:
            check_none_left_out(self.context.model, trainer.optimizers, self._is_legacy)
        # A raised limit goes on in this epoch, so the state must be from before its end.
        if self.supervisor.position and (self._is_stopping or trainer.should_stop):
            self._end_training()

    def on_train_end(self, trainer: Any, module: Any) -> None:
        self._end_training()
        if self.spec.is_sharded():  # The shards must be gathered before they leave their devices.
            self.supervisor.finish()
        elif self._runs_users_hooks:
            self.kept.note_last_weights()

    def on_exception(self, *_: Any) -> None:
        self.validation.leave()

    def finish(self) -> None:
        """Ends the run. Weights that the last hooks put in place, such as an average, are kept."""
        self.supervisor.finish(keep_last=self.kept.has_new_weights() or self._had_extra_epoch)

    def _save_if_due(self) -> None:
        if self._has_stepped:  # It is false if the module has skipped the rest of an epoch.
            self._complete_best()
            self.supervisor.save_if_due()
        self._has_stepped = False

    def _complete_best(self) -> None:
        """Stores a new best model, once the hooks that follow its validation have run."""
        if self.is_own:
            self.supervisor.complete_best(self.kept.best)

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
        self.optimization.after_update()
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
        self.kept.epoch, limit = report.epoch, self.spec.max_steps
        if self._counts_optimizer_steps and limit and trainer.global_step >= limit:
            self.supervisor.stop(f"reached {limit} optimizer steps", by="max_steps")
        self.logs.show_step(report)
        if self.supervisor.step(report, save=False):
            self._stop()

    def _on_scores(self, spec: str, scores: dict[str, float], weights: Weights | None) -> None:
        if not self._had_extra_epoch and self.supervisor.evaluate(spec, scores, weights):
            self._stop()

    def _on_evaluation(self, report: EvalReport) -> None:
        self.optimization.after_evaluation(report)
        self.logs.show_scores(report)

    def _stop(self) -> None:
        self._is_stopping = True
        if self.supervisor.epoch != self.spec.epoch_limit:  # Lightning applies that limit itself.
            compat.stop_now(self.trainer)

    def _end_training(self) -> None:
        if self._has_ended:
            return
        self._has_ended = True
        self.supervisor.stop("a Lightning callback or module asked to stop")
        if self.validation.evaluators or self._runs_users_hooks:
            self._complete_best()
            self.supervisor.end_training()
            self.validation.score_last_weights(self.trainer)
            self._complete_best()
        else:  # Nothing can change the weights now, so no copy of them is needed.
            self.supervisor.finish()

    def _state(self) -> dict[str, Any]:
        # How often a run saves must not change it, whatever the user's hooks draw.
        with isolated_randomness(0):
            saved = state.save(self.trainer, self._groups)
        saved["loaders"] = self.replay.state_by_rank() if self.replay else None
        saved |= {"data_changes": self.data_watch.changes(), "is_legacy": self._is_legacy}
        return saved | self.optimization.state_dict()

    def _restore(self, resume: state.Resume) -> None:
        resume.restore(self.trainer, self.optimization, self.data_watch)
        self._epoch_sums = resume.saved.get("epoch_sums", {})
        self.logs.is_muted = False
