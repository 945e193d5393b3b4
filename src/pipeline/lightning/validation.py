"""Validation during training, by Lightning's own loop. The supervisor is given the scores."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch

from pipeline.compat import lightning as compat
from pipeline.data.randomness import isolated_randomness
from pipeline.lightning.evaluation import Collector, LoopEvaluator
from pipeline.plugin.trainer import FitContext

MAIN_SPEC = "validation"
"""Lightning's loop validates on this one. Every other eval spec gets a pass of its own."""
_NEVER = 2**62


def loop_evaluators(context: FitContext) -> dict[str, LoopEvaluator]:
    return {
        name: evaluator
        for name, evaluator in context.evaluators.items()
        if isinstance(evaluator, LoopEvaluator) and evaluator.stage and not evaluator.spec.held_out
    }


class Validation(Collector):
    evaluating: Callable[[], AbstractContextManager[Any]]
    on_scores: Callable[[str, dict[str, float], dict[str, torch.Tensor] | None], None]
    copy_weights: Callable[[], dict[str, torch.Tensor]]

    def __init__(self, context: FitContext, *, stock: bool) -> None:
        super().__init__([])
        self.model, self.supervisor, self.stock = context.model, context.supervisor, stock
        self.trusts_returned_loss = context.config.origin.has_first_defaults
        self.evaluators = loop_evaluators(context)
        self.main = self._current = self.evaluators.get(MAIN_SPEC)
        self.copies_weights = False
        """Whether a callback may swap in other weights, such as an average, to be scored."""
        self.weights: dict[str, torch.Tensor] | None = None
        self._scored_at = dict.fromkeys(self.evaluators, context.supervisor.steps)
        self._is_extra = False
        self._contexts = ExitStack()

    def on_validation_start(self, trainer: Any, module: Any) -> None:
        super().on_validation_start(trainer, module)
        if self._is_extra or not self.stock:
            self._contexts.enter_context(isolated_randomness(0))
        self._contexts.enter_context(self.evaluating())
        self._unsync_metrics(trainer, module)

    def after_callbacks_began(self, trainer: Any, module: Any) -> None:
        """Here the model holds the weights that are being scored."""
        if self._current and not trainer.sanity_checking:
            with isolated_randomness(0):
                self._usual = self._current.score(self.model)
            self.weights = self.copy_weights() if self.copies_weights else None

    def on_validation_end(self, trainer: Any, module: Any) -> None:
        super().on_validation_end(trainer, module)
        if trainer.sanity_checking and self.main:  # Callbacks may read our names in any validation.
            scores = dict.fromkeys(self.main.directions, math.nan) | self.scores()
            named = {f"{MAIN_SPEC}/{key}": torch.tensor(value) for key, value in scores.items()}
            trainer.callback_metrics.update(named)
        elif not self._is_extra:
            self._report(MAIN_SPEC)

    def leave(self, *_: Any) -> None:
        """Call it when the module's last validation hook has run."""
        self._contexts.close()

    def after_batch(self, trainer: Any, stepped: bool, ends_epoch: bool) -> None:
        for name, evaluator in self.evaluators.items():
            every = evaluator.spec.every_n_steps
            is_due = stepped and (self.supervisor.steps % every == 0 if every else ends_epoch)
            if name != MAIN_SPEC and is_due:
                self._extra_pass(trainer, name)
            elif name == MAIN_SPEC and every and not trainer.fast_dev_run:
                # Lightning counts batches, and an update may take any number of them.
                trainer.val_check_batch = 1 if is_due else _NEVER

    def score_last_weights(self, trainer: Any) -> None:
        for name in self.evaluators:
            if self._scored_at[name] != self.supervisor.steps:
                self._extra_pass(trainer, name)

    def _extra_pass(self, trainer: Any, name: str) -> None:
        """Out of sight of the loggers, and of the callbacks that count or show validations."""
        evaluator, feeds = self.evaluators[name], self.feeds
        usual = trainer.callbacks, trainer.loggers, trainer.limit_val_batches
        watchers = ("Checkpoint", "EarlyStopping", "ProgressBar")
        trainer.callbacks = [c for c in trainer.callbacks if not compat.is_instance(c, *watchers)]
        trainer.loggers = [compat.package_of(trainer).loggers.logger.DummyLogger()]
        trainer.limit_val_batches = evaluator.limit
        self._current, self._is_extra = evaluator, True
        self.feeds = evaluator.feeds(trainer.strategy.root_device, self.stock)
        for feed in self.feeds:
            feed.draws_order = False
        try:
            compat.validate_during_fit(trainer, self.feeds)
        finally:
            self.leave()
            trainer.callbacks, trainer.loggers, trainer.limit_val_batches = usual
            self._current, self._is_extra, self.feeds = self.main, False, feeds
        if name == MAIN_SPEC and trainer.loggers:
            trainer.loggers[-1].log_metrics(self.logged)
        self._report(name)

    def _report(self, name: str) -> None:
        # Between two updates, val_check_interval may come round more than once.
        if self._scored_at[name] != self.supervisor.steps:
            self._scored_at[name] = self.supervisor.steps
            own = self.scores() if self.evaluators[name].is_own else {}
            self.on_scores(name, self._usual | own, self.weights)

    def _unsync_metrics(self, trainer: Any, module: Any) -> None:
        """Every rank sees every row, so torchmetrics would count each again if it synced."""
        for part in module.modules() if trainer.world_size > 1 else ():
            if syncs := getattr(part, "distributed_available_fn", None):
                part.distributed_available_fn = lambda: False
                self._contexts.callback(setattr, part, "distributed_available_fn", syncs)
