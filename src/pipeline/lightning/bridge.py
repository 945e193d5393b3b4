"""The one callback: it reports Lightning's updates to the supervisor, and saves their state."""

import itertools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import Checkpoint, EarlyStopping, LambdaCallback, ProgressBar
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from pipeline.errors import Interrupted, UserError
from pipeline.lightning.evaluation import EpochLog
from pipeline.lightning.feed import Feed
from pipeline.lightning.module import Supervised
from pipeline.lightning.plugins import reshard_state
from pipeline.optim.build import evaluating
from pipeline.optim.schedules import after_update
from pipeline.plugin.monitor import EvalReport, StepReport
from pipeline.plugin.scheduler import SchedulerContext
from pipeline.plugin.trainer import FitContext
from pipeline.training.ranks import Ranks


class Paused(Exception):
    """Carries an interruption out past Lightning, which would turn it into exit(1)."""


class Bridge(pl.Callback):
    def __init__(self, context: FitContext) -> None:
        self.config, self.supervisor = context.config, context.supervisor
        self.datamodule = context.data.datamodule
        self.scheduler: LRScheduler | None = None
        self._loss: Any = None
        self._rows, self._weight = 0, 0.0

    def attach(self, trainer: pl.Trainer, feed: Feed) -> None:
        """Winds Lightning's counters to where the run stands. Its own restart is not exact."""
        self.trainer, self.feed = trainer, feed
        if (saved := self.supervisor.resumed) is None:
            return
        epochs, batches = trainer.fit_loop, trainer.fit_loop.epoch_loop
        epochs.epoch_progress.increment_by(self.supervisor.epoch)
        batches.batch_progress.increment_by(self.supervisor.position)
        updates = batches.automatic_optimization.optim_progress.optimizer.step
        for counter in (updates, batches.manual_optimization.optim_step_progress):
            counter.increment_by(saved["global_step"])
        batches.on_load_checkpoint({"_batches_that_stepped": self.supervisor.steps})
        batches.restarting = True

    # Between these two only, or Lightning would set the DataModule up again, and tear it down.
    def setup(self, trainer: Any, module: pl.LightningModule, stage: str) -> None:
        trainer.datamodule = self.datamodule
        self._weights_before_setup = module.state_dict()

    def on_fit_end(self, trainer: Any, module: pl.LightningModule) -> None:
        trainer.datamodule = None

    def on_fit_start(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        """A module's `setup` may have made its layers anew, over a resume or a warm start."""
        weights = vars(self).pop("_weights_before_setup")
        if not isinstance(module, Supervised):
            module.load_state_dict(weights, strict=False)

    def on_train_start(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        self.supervisor.signals.install()  # In place of Lightning's, which exits without saving.
        self._surround_other_callbacks(trainer)
        self.supervisor.ranks = Ranks(distributed=trainer.world_size > 1)
        total_steps = self._total_steps()
        if trainer.lr_scheduler_configs and self.config.picked("scheduler"):
            raise UserError(
                f"scheduler: {type(module).__name__} has a schedule of its own. "
                "Pick an optimizer too, which replaces both."
            )
        if trainer.optimizers:
            context = SchedulerContext(
                trainer.optimizers[0], total_steps, self.supervisor.direction
            )
            self.scheduler = self.config.scheduler.build(context)
        if self.supervisor.resumed is not None:
            self._restore(self.supervisor.resumed)
        self.supervisor.start(
            total_steps=total_steps,
            state=self._state,
            evaluating=self._evaluating,
            on_evaluation=self._on_evaluation,
            validating=self._validating,
        )

    # Checkpoints wait for these two hooks, by when all hooks of the step before have run.
    def on_train_epoch_start(self, *_: Any) -> None:
        try:
            self.supervisor.settle()
        except Interrupted as interruption:
            raise Paused from interruption

    def on_train_batch_start(self, trainer: pl.Trainer, *_: Any) -> None:
        self.on_train_epoch_start()
        groups = trainer.optimizers[0].param_groups if trainer.optimizers else [{}]
        self._lr = groups[0].get("lr")

    def on_train_batch_end(
        self, trainer: pl.Trainer, module: pl.LightningModule, outputs: Any, batch: Any, index: int
    ) -> None:
        window, ends_epoch = trainer.accumulate_grad_batches, trainer.is_last_batch
        if isinstance(module, Supervised):
            loss = module.losses[0] if window == 1 else module.losses[0] / window
            module.losses.clear()
        else:
            loss = (outputs or {}).get("loss", torch.zeros((), device=module.device))
            loss = loss.detach().float().mean()
        rows, weight = self.feed.sizes.popleft()
        self._loss = loss if self._loss is None else self._loss + loss
        self._rows, self._weight = self._rows + rows, self._weight + weight
        if (index + 1) % window and not ends_epoch:
            return

        after_update(self.scheduler)
        report = StepReport(
            step=self.supervisor.steps + 1,
            epoch=self.supervisor.epoch,
            position=index + 1,
            raw_loss=self.supervisor.ranks.mean(self._loss),
            lr=None if self._lr is None else float(self._lr),
            rows=self._rows,
            weight=self._weight,
            ends_epoch=ends_epoch,
        )
        self._loss, self._rows, self._weight = None, 0, 0.0
        if self.supervisor.step(report, settle=False):
            trainer.should_stop = True

    def on_train_end(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        self.supervisor.stop("a Lightning callback or module asked to stop")
        self.supervisor.finish()

    def _surround_other_callbacks(self, trainer: Any) -> None:
        """A step ends, and may be evaluated, only once they have seen it, as in Lightning."""
        self._callbacks: list[pl.Callback] = [c for c in trainer.callbacks if c is not self]
        # Lightning's would refuse an epoch that ends before its metric's first evaluation.
        self._lenient = [c for c in self._callbacks if isinstance(c, EarlyStopping) and c.strict]
        for callback in self._lenient:
            callback.strict = False
        if not self._callbacks:
            return
        step_end = LambdaCallback(on_train_batch_end=self.on_train_batch_end)
        self.on_train_batch_end = lambda *_: None  # type: ignore[method-assign]
        savers = [c for c in self._callbacks if isinstance(c, Checkpoint)]
        others = [c for c in self._callbacks if c not in savers]
        trainer.callbacks = [self, *others, step_end, *savers]

    def _total_steps(self) -> int | None:
        spec, batches = self.config.trainer, self.feed.split.batch_count(self.feed.plan)
        limits = [spec.max_steps]
        if spec.epoch_limit and batches is not None:
            limits.append(spec.epoch_limit * -(-batches // self.trainer.accumulate_grad_batches))
        return min(filter(None, limits), default=None)

    def _evaluating(self) -> ExitStack:
        stack = ExitStack()
        for optimizer in self.trainer.optimizers:
            stack.enter_context(evaluating(optimizer))
        return stack

    @contextmanager
    def _validating(self) -> Iterator[None]:
        """Users' callbacks get their validation hooks, in which some swap in averaged weights."""
        trainer, module = self.trainer, self.trainer.lightning_module
        # These act at the end of a training epoch when Lightning itself does not validate.
        served = (Checkpoint, EarlyStopping, ProgressBar)
        callbacks = [c for c in self._callbacks if not isinstance(c, served)]
        log = EpochLog()

        def call(*moments: str) -> None:
            with log.in_place_of(module, *callbacks):
                for moment, callback in itertools.product(moments, callbacks):
                    getattr(callback, f"on_validation_{moment}")(trainer, module)

        call("start", "epoch_start")
        yield
        call("epoch_end", "end")
        self.supervisor.log(log.compute())

    def _on_evaluation(self, report: EvalReport) -> None:
        spec, _, objective = self.config.objective.partition("/")
        if report.spec == spec and isinstance(self.scheduler, ReduceLROnPlateau):
            self.scheduler.step(report.metrics[objective])
        for callback in self._lenient if report.spec == spec else ():
            callback.strict = True
        for metric, value in report.metrics.items():  # For users' callbacks to monitor.
            self.trainer.callback_metrics[f"{report.spec}/{metric}"] = torch.tensor(value)

    def _stateful(self) -> dict[str, Any]:
        trainer = self.trainer
        return {  # Optimizers load first, so that a schedule has the last word on the rate.
            **{f"optimizer {i}": optimizer for i, optimizer in enumerate(trainer.optimizers)},
            **({} if self.scheduler is None else {"scheduler": self.scheduler}),
            **{f"scheduler {i}": c.scheduler for i, c in enumerate(trainer.lr_scheduler_configs)},
            "precision": trainer.precision_plugin,
            **{callback.state_key: callback for callback in self._callbacks},
        }

    def _state(self) -> dict[str, Any]:
        module, own = self.trainer.lightning_module, {}
        if self._callbacks or not isinstance(module, Supervised):
            own["state_dict"] = module.state_dict()
            for callback in self._callbacks:
                callback.on_save_checkpoint(self.trainer, module, own)
            module.on_save_checkpoint(own)
        return {
            "global_step": self.trainer.global_step,
            "parts": {name: part.state_dict() for name, part in self._stateful().items()},
            "module": own,
            "callback_metrics": dict(self.trainer.callback_metrics),
        }

    def _restore(self, saved: dict[str, Any]) -> None:
        for name, part in self._stateful().items():
            if state := saved["parts"].get(name):
                part.load_state_dict(state)
        for optimizer in self.trainer.optimizers:
            reshard_state(optimizer)
        if own := saved["module"]:
            module = self.trainer.lightning_module
            module.on_load_checkpoint(own)
            for callback in self._callbacks:
                callback.on_load_checkpoint(self.trainer, module, own)
        self.trainer.callback_metrics.update(saved["callback_metrics"])
