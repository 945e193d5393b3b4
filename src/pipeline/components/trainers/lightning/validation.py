"""Validation during training, by Lightning's own loop, and the model that it chooses to keep."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

import torch

from pipeline.components.data.randomness import isolated_randomness
from pipeline.components.models.build import checkpoint_weights
from pipeline.components.trainers.lightning import kept, state
from pipeline.components.trainers.lightning.evaluation import Collector, LoopEvaluator
from pipeline.components.trainers.lightning.logs import Logs, silent_logger
from pipeline.components.trainers.lightning.optimization import weights_to_score
from pipeline.components.trainers.lightning.user_data import UserData
from pipeline.components.trainers.selection import Weights, are_same_weights, copy_weights
from pipeline.core.compat import lightning as compat
from pipeline.core.plugin.trainer import FitContext

MAIN_SPEC = "validation"
"""Lightning's loop validates on this one. Every other eval spec gets a pass of its own."""
_NEVER = 2**62


def loop_evaluators(context: FitContext) -> dict[str, LoopEvaluator]:
    return {
        name: evaluator
        for name, evaluator in context.evaluators.items()
        if isinstance(evaluator, LoopEvaluator) and evaluator.stage and not evaluator.spec.held_out
    }


class ValidationCallback(Collector):
    """Reports the scores of Lightning's validation, and runs the passes of other eval specs."""

    on_scores: Callable[[str, dict[str, float], Weights | None], None]

    def __init__(self, context: FitContext, data: UserData | None, logs: Logs) -> None:
        self.config, self.logs = context.config, logs
        self.evaluators = loop_evaluators(context)
        self.main = self.evaluators.get(MAIN_SPEC)
        super().__init__(self.main)
        self.model, self.supervisor, self.data = context.model, context.supervisor, data
        self.leaving_no_trace: Callable[[], AbstractContextManager[Any]] = nullcontext
        self.copies_weights = False
        """Whether a hook may swap in other weights, such as an average, to be scored."""
        self.weights: Weights | None = None
        """The weights that the latest pass scored."""
        self.usual_by_step: dict[tuple[str, int], Any] = {}
        """The usual metrics of the passes that may have scored the kept model, for the plots."""
        self._scored_at = dict.fromkeys(self.evaluators, context.supervisor.steps)
        self._latest: dict[str, tuple[int, dict[str, float], Any]] = {}
        self._usual: dict[str, float] = {}
        self._is_extra = self._is_running = False
        self._swapped_at: int | None = None
        self._contexts = ExitStack()

    def on_train_epoch_start(self, trainer: Any, module: Any) -> None:
        if self.data:
            self.data.loaders["train"] = trainer.train_dataloader

    def on_validation_start(self, trainer: Any, module: Any) -> None:
        reads_loaders = bool(self.data and self.evaluator and self.evaluator.reads_whole_split)
        self.divides_rows = reads_loaders and trainer.world_size > 1
        super().on_validation_start(trainer, module)
        self._is_running = not trainer.sanity_checking
        if self.data is None:
            self._contexts.enter_context(isolated_randomness(0))
        elif not self._is_extra:
            self.data.loaders["validation"] = trainer.val_dataloaders
        self._contexts.enter_context(weights_to_score(trainer))
        if not reads_loaders:
            self._unsync_metrics(trainer, module)

    def on_validation_batch_start(
        self, trainer: Any, module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        # By the first batch, the model holds the weights that are being scored.
        if self.evaluator and self._is_running and (batch_idx, dataloader_idx) == (0, 0):
            if not self.evaluator.is_own:
                with isolated_randomness(0):
                    self._usual = self.evaluator.score(self.model)
            # SWA validates other weights at the same step, and those scores are not reported.
            if self._scored_at[self.evaluator.name] == self.supervisor.steps:
                self._latest.clear()
            self.weights = copy_weights(self.current_weights()) if self.copies_weights else None
        super().on_validation_batch_start(trainer, module, batch, batch_idx, dataloader_idx)

    def on_validation_end(self, trainer: Any, module: Any) -> None:
        super().on_validation_end(trainer, module)
        if trainer.sanity_checking and self.main:  # Callbacks may read our names in any validation.
            scores = dict.fromkeys(self.main.directions, math.nan) | self.scores()
            named = {f"{MAIN_SPEC}/{key}": torch.tensor(value) for key, value in scores.items()}
            trainer.callback_metrics.update(named)
        elif not self._is_extra:
            self._report(MAIN_SPEC)

    def leave(self) -> None:
        """Ends a pass. Call it when the module's last validation hook has run."""
        if self._is_running and self.weights and not self._were_scored(self.model.state_dict()):
            self._swapped_at = self.supervisor.steps
        self._is_running = False
        self._contexts.close()

    def current_weights(self) -> Weights:
        return checkpoint_weights(self.config, self.model)

    def swapped_weights(self) -> Weights | None:
        """Returns the weights that were scored at this step, if a hook has swapped them out."""
        return self.weights if self._swapped_at == self.supervisor.steps else None

    def scores_of(self, weights: Weights) -> dict[str, dict[str, float]]:
        """Returns this step's scores by eval spec, if they are of these weights and all rows."""
        steps = self.supervisor.steps
        if not self._were_scored(weights) or torch.distributed.is_initialized():
            return {}
        latest = {name: rest for name, (step, *rest) in self._latest.items() if step == steps}
        self.usual_by_step = {(name, steps): usual for name, (_, usual) in latest.items()}
        return {name: scores for name, (scores, _) in latest.items()}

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
        # A ModelCheckpoint that has chosen among the validated weights must not be overruled.
        has_chosen = any(
            getattr(saver, "best_model_score", None) is not None
            for saver in trainer.checkpoint_callbacks
        )
        for name in self.evaluators:
            is_settled = name == MAIN_SPEC and has_chosen and self.data is not None
            if self._scored_at[name] != self.supervisor.steps and not is_settled:
                self._extra_pass(trainer, name)

    def _were_scored(self, weights: Weights) -> bool:
        """Whether the latest pass scored these parameters. Hooks may change buffers after it."""
        if self.weights is None:
            return False
        names = self.weights.keys() & dict(self.model.named_parameters()).keys()
        return are_same_weights(*({n: side[n] for n in names} for side in (self.weights, weights)))

    def _extra_pass(self, trainer: Any, name: str) -> None:
        """Runs a pass that loggers, checkpoints, early stopping and progress bars do not see."""
        evaluator = self.evaluators[name]
        usual = trainer.callbacks, trainer.loggers, trainer.limit_val_batches
        watchers = ("Checkpoint", "EarlyStopping", "ProgressBar")
        trainer.callbacks = [c for c in trainer.callbacks if not compat.is_instance(c, *watchers)]
        trainer.limit_val_batches = evaluator.limit
        self.evaluator, self._is_extra = evaluator, True
        with (
            silent_logger(compat.package_of(trainer), trainer.logger) as logger,
            isolated_randomness(0),
            self.leaving_no_trace(),
        ):
            try:
                trainer.loggers = [logger]
                device = trainer.strategy.root_device
                compat.validate_during_fit(
                    trainer, evaluator.loaders(self.model, device, self.data)
                )
                self.leave()
                scores = self._pass_scores()
            finally:
                self.leave()
                trainer.callbacks, trainer.loggers, trainer.limit_val_batches = usual
                self.evaluator, self._is_extra = self.main, False
        if name == MAIN_SPEC:
            self.logs.to_journal(self.logged)
        self._report(name, scores)

    def _pass_scores(self) -> dict[str, float]:
        with isolated_randomness(0):
            return self.scores() if self.evaluator and self.evaluator.is_own else self._usual

    def _report(self, name: str, scores: dict[str, float] | None = None) -> None:
        # Between two updates, val_check_interval may come round more than once.
        if self._scored_at[name] != self.supervisor.steps:
            self._scored_at[name] = self.supervisor.steps
            scores = scores or self._pass_scores()
            self._latest[name] = self.supervisor.steps, scores, self.usual_metrics
            self.on_scores(name, scores, self.weights)

    def _unsync_metrics(self, trainer: Any, module: Any) -> None:
        """Stops torchmetrics from adding up over ranks, since each sees every row of a feed."""
        for part in module.modules() if trainer.world_size > 1 else ():
            syncs = getattr(part, "distributed_available_fn", None)
            if syncs:
                part.distributed_available_fn = lambda: False
                self._contexts.callback(setattr, part, "distributed_available_fn", syncs)


class KeptModel:
    """Gives the supervisor what to keep of a user's module, and notices weights that come late."""

    def __init__(self, trainer: Any, validation: ValidationCallback) -> None:
        self._trainer, self._validation = trainer, validation
        self._supervisor = supervisor = validation.supervisor
        self._is_legacy = state.is_legacy(supervisor.resumed)
        self._last_weights: Weights | None = None
        self.epoch = max(0, supervisor.epoch - (supervisor.position == 0))
        """The epoch of the latest update."""

    def best(self) -> tuple[Weights, dict[str, Any]]:
        with weights_to_score(self._trainer):
            swapped = self._validation.swapped_weights()
            weights = swapped or copy_weights(self._validation.current_weights())
            return weights, self._state(weights, was_swapped=swapped is not None)

    def latest_state(self) -> dict[str, Any]:
        return self._state(self._validation.current_weights(), was_swapped=False)

    def note_last_weights(self) -> None:
        self._last_weights = copy_weights(self._validation.current_weights())

    def has_new_weights(self) -> bool:
        """Whether the last hooks have put weights in place that nothing scored, such as SWA's."""
        if self._last_weights is None:
            return False
        known = filter(None, [self._last_weights, self._validation.weights])
        return not any(are_same_weights(self._validation.current_weights(), old) for old in known)

    def _state(self, weights: Weights, was_swapped: bool) -> dict[str, Any]:
        scores = self._validation.scores_of(weights)
        with isolated_randomness(0):
            dumped = kept.dump(self._trainer, self.epoch, was_swapped)
        step = self._supervisor.steps
        return dumped | {"scores": scores, "step": step, "is_legacy": self._is_legacy}
