"""OnlineTrainer, a run whose examples the caller gives one at a time.

It has a training loop of its own, because Lightning's loop must fetch the data itself.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from types import TracebackType
from typing import Any, Literal, Self

import torch

from pipeline.api.commands import prepare
from pipeline.api.online.examples import Classes, Examples
from pipeline.api.online.specs import Online
from pipeline.api.results import Run
from pipeline.components.data.arrays.load import SAMPLE_ROWS
from pipeline.components.data.randomness import RandomState, isolated_randomness
from pipeline.components.data.splits import TensorSplit
from pipeline.components.evaluation.evaluator import build_evaluators
from pipeline.components.models.build import build_model, check_model, is_lightning_module
from pipeline.components.models.loss import Loss, build_loss
from pipeline.components.models.warm_start import pin_source
from pipeline.components.optim.build import build_update, check_optimizer, evaluating, freeze
from pipeline.components.optim.modify import build_modifiers
from pipeline.components.optim.roles import Setup
from pipeline.components.optim.schedules import after_evaluation
from pipeline.components.optim.update import clipper, training_loss
from pipeline.components.trainers.gradient_spec import GradientTrainer
from pipeline.core.config.choices import preserve_hydra_state
from pipeline.core.config.compose import Composer
from pipeline.core.console import say, warn
from pipeline.core.errors import Interrupted, RunError, UserError
from pipeline.core.plugin.config import Config
from pipeline.core.plugin.data import Data, Plan
from pipeline.core.plugin.monitor import StepReport
from pipeline.core.plugin.optimizer import SchedulerContext
from pipeline.core.plugin.registry import project_on_path
from pipeline.core.plugin.trainer import Supervisor
from pipeline.core.processes import Signals
from pipeline.run.active import ActiveRun, new_folder
from pipeline.run.parts import RunParts, threads
from pipeline.store.folder import RunFolder
from pipeline.store.tensors import write_sample

TRAINER_KEYS = (
    *("max_steps", "max_examples", "threads", "accelerator"),
    *("gradient_clip_val", "gradient_clip_algorithm"),
)


class _Updates:
    """Makes one optimizer update for each minibatch, and reports it to the supervisor."""

    def __init__(
        self, config: Config, setup: Setup, loss: Loss, direction: Literal["min", "max"]
    ) -> None:
        self._spec, self._objective = config.trainer, config.objective
        self._device = self._spec.device_type()
        self._model, self._loss = setup.model.to(self._device), loss
        freeze(config.optimizer, setup)
        by_examples = math.ceil((self._spec.max_examples or 0) / config.data.batch_size)
        self._total_steps = min(filter(None, [self._spec.max_steps, by_examples]), default=None)
        setup = replace(setup, count_steps=lambda: self._total_steps)
        self._update = build_update(config.optimizer, self._model, clipper(config.trainer), setup)
        self._update.modifiers = build_modifiers(config, self._update.optimizer)
        self._update.scheduler = config.scheduler.build(
            SchedulerContext(self._update.optimizer, self._total_steps, direction)
        )

    def start(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        supervisor.start(
            total_steps=self._total_steps,
            optimizers=[self._update.optimizer],
            evaluating=lambda: evaluating(self._update.optimizer),
            on_evaluation=lambda report: after_evaluation(
                self._update.scheduler, report, self._objective
            ),
        )

    def train_on(self, minibatch: TensorSplit) -> bool:
        """Returns whether a monitor or a limit has ended training."""
        batch = next(minibatch.batches(Plan(minibatch.rows)))
        step, rates = self._supervisor.steps + 1, self._update.rates
        loss = self._update.step(
            functools.partial(training_loss, self._model, self._loss, batch, self._device)
        )
        if self._update.hook:
            self._update.hook(batch, step)
        report = StepReport(step, 0, step, loss, rates[0], batch.rows, batch.weight, False, rates)
        return self._supervisor.step(report)


class OnlineTrainer:
    """Trains on examples as they come, in a `with` block, and leaves a normal tracked run.

    `overrides` are those of `pipeline train`. `classes` is a list of labels, or a count n for
    the labels 0 to n - 1; leave it out for regression. The run begins with the first example.
    """

    def __init__(
        self, overrides: Sequence[str] = (), classes: Classes = None, minibatch_size: int = 500
    ) -> None:
        if isinstance(overrides, str):
            raise UserError('Give the overrides as a list: OnlineTrainer(["optimizer=sgd"]).')
        ours = ["data=online", f"data.batch_size={minibatch_size}"]
        if not any(text.startswith("monitor=") for text in overrides):
            ours.append("+monitor=[phase]")
        with project_on_path(), preserve_hydra_state():
            config, path = prepare(Composer().compose([*ours, *overrides]))
        self._config, self._folder = pin_source(_for_a_stream(config)), RunFolder(path)
        self._examples = Examples(self._config, classes)
        self._stack, self._recording_paused = ExitStack(), ExitStack()
        self._random = RandomState(config.seed)
        self._is_open = self._was_opened = self._has_begun = self._stopped = False

    @property
    def stopped(self) -> bool:
        """Whether a monitor or a limit has ended training."""
        return self._stopped

    @property
    def run(self) -> Run:
        """What `pipeline.load` gives. Its metrics and exports are there after the block."""
        if not self._has_begun:
            raise UserError("There is no run, because no example has been trained on.")
        return Run(self._folder)

    def __enter__(self) -> Self:
        if self._was_opened:
            raise UserError("An OnlineTrainer makes one run. Make a new one for each `with` block.")
        self._is_open = self._was_opened = True
        return self

    def train_on_example(self, x: Any, y: Any, weight: float = 1.0) -> None:
        """Keeps a copy of the example, and updates the model if that fills a minibatch.

        A refused example raises UserError and changes nothing. Once `stopped`, none is used.
        """
        if not self._is_open:
            raise UserError(
                "This OnlineTrainer is not open: give it examples inside its `with` block, and "
                "make a new one after an update has failed."
            )
        if self._stopped:
            return
        self._examples.add(x, y, weight)
        if self._examples.count and not self._has_begun:
            with self._own_work():
                self._begin()
        if len(self._examples) == self._config.data.batch_size:
            with self._signals.held(), self._own_work():
                self._update()
            self._signals.raise_if_received()

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        was_open, self._is_open = self._is_open, False
        skipped = self._examples.skipped
        if skipped:
            warn(f"skipped {skipped:,} example(s) with no target, or no positive finite weight.")
        if not was_open:
            return
        if not self._has_begun:
            if error is None:
                warn("there was no example to train on, so there is no run.")
            return
        # An error or Ctrl-C in the caller's code ends the run too, but the weights are saved first.
        with suppress(*([RunError] if error else [])), self._own_work():
            self._finish(f"{kind.__name__} in the block" if kind else "the examples ended")
            if error is None:
                self._run.score_and_export()
        self._stack.__exit__(kind, error, traceback)

    @contextmanager
    def _own_work(self) -> Iterator[None]:
        """Keeps the caller's random state and ours apart. An error in the block ends the run."""
        self._recording_paused.close()
        try:
            with project_on_path(), self._random, torch.inference_mode(False):
                yield
        except BaseException:  # Closing the stack records the error in the run.
            self._is_open = False
            with self._stack:
                raise
        if self._is_open:
            # What the caller saves in the folder between two updates is the caller's.
            self._recording_paused.enter_context(self._folder.inventory.paused())

    def _begin(self) -> None:
        config, schema = self._config, self._examples.schema
        self._stack.enter_context(threads(config))
        rows, first = self._examples.peek()
        data = Data(schema, {"train": first}, "", rows.x, "online examples")
        model, loss = build_model(config, schema), build_loss(config.model, schema)
        if is_lightning_module(model):
            raise UserError("model: online training takes an nn.Module, not a LightningModule.")
        check_model(model, data, loss)
        setup = Setup.of(config, model, schema, data.sample)
        with isolated_randomness(config.seed):
            check_optimizer(config, setup)
            evaluators = build_evaluators(config, data, loss)
        parts = RunParts(config, replace(data, splits={}), model, evaluators, None, self._random)
        self._updates = _Updates(config, setup, loss, parts.direction)

        self._signals = self._stack.enter_context(Signals().handled())
        self._run = ActiveRun(self._folder, parts, self._signals)
        self._stack.enter_context(new_folder(self._folder, parts))
        self._stack.enter_context(self._run.recorded())
        self._has_begun = True
        self._training = self._stack.enter_context(ExitStack())
        self._supervisor = self._training.enter_context(self._run.supervised())
        # The caller may wait long for an example, and Ctrl-C must reach it there.
        self._signals.holding = False
        self._updates.start(self._supervisor)

    def _update(self) -> None:
        rows, minibatch = self._examples.take()
        if not self._supervisor.steps:
            # The run began with one example. Its stored outputs must be those of the stored rows.
            parts = self._run.parts
            parts.data = replace(parts.data, sample=rows.x[:SAMPLE_ROWS])
            write_sample(self._folder, parts.data.sample)
        # The caller has handled any earlier signal. A new one is raised to it after this update.
        self._signals.received = 0
        with suppress(Interrupted):
            self._stopped = self._updates.train_on(minibatch)
        if self._stopped and self._is_open:
            say("Training has stopped, and further examples are not used.")

    def _finish(self, reason: str) -> None:
        self._supervisor.stop(reason)
        with self._signals.held():
            self._signals.received = 0
            if len(self._examples):
                self._update()
            self._folder.update(data_fingerprint=self._examples.digest.hexdigest())
            self._training.close()
        self._signals.raise_if_received()


def _for_a_stream(config: Config) -> Config:
    """Refuses what cannot be honoured, and drops the default eval specs that have no file."""
    if not isinstance(config.data, Online):
        raise UserError(f"data={config.data.name}: online examples come from train_on_example.")
    if not isinstance(config.trainer, GradientTrainer):
        raise UserError(f"trainer={config.trainer.name} cannot train online. Leave it out.")
    changed = config.trainer.model_dump(exclude_defaults=True, exclude={"name", *TRAINER_KEYS})
    if changed:
        raise UserError(
            f"trainer.{next(iter(changed))} does not apply to online training, which makes one "
            f"pass on one device. These do: {', '.join(TRAINER_KEYS)}."
        )
    for name, spec in config.eval.items():
        if spec.path is None and (name != spec.split or config.objective.startswith(f"{name}/")):
            raise UserError(
                f"eval.{name}: online examples are not kept, so there are no rows to score. "
                f"Set eval.{name}.path to an .npz file."
            )
    scored = {name: spec for name, spec in config.eval.items() if spec.path is not None}
    for name in config.eval.keys() - scored.keys():
        if config.picked(f"eval.{name}"):
            warn(f"eval.{name} has no rows, and is not scored. Set eval.{name}.path.")
    if not any(spec.every_n_steps for spec in scored.values()):
        waiting = ["scheduler=plateau"] * (config.scheduler.name == "plateau")
        waiting += ["early_stopping"] * config.picked("monitor.early_stopping")
        for name in waiting:
            warn(f"{name} never acts without eval.validation.path and its every_n_steps.")
    return config.model_copy(update={"eval": scored})
