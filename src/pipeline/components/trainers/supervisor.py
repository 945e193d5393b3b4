"""The supervisor runs the monitors, evaluations, limits and checkpoints around each update."""

import copy
import functools
import math
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TextIO

import torch

from pipeline.components.data.randomness import (
    get_random_state,
    isolated_randomness,
    set_random_state,
)
from pipeline.components.evaluation.evaluator import Evaluator
from pipeline.components.models.build import checkpoint_weights
from pipeline.components.optim.combined import describe_groups, group_lines
from pipeline.components.trainers.ranks import Ranks, whole
from pipeline.components.trainers.selection import (
    Selection,
    State,
    Weights,
    copy_weights,
    detached_from,
    direction_of,
)
from pipeline.components.trainers.trunk import Trunk
from pipeline.core.console import warn
from pipeline.core.errors import Interrupted, UserError
from pipeline.core.plugin.config import TRAINING_LOSS, Config
from pipeline.core.plugin.data import Data
from pipeline.core.plugin.monitor import (
    EvalReport,
    Monitor,
    MonitorContext,
    MonitorSpec,
    StepReport,
)
from pipeline.core.plugin.trainer import Supervisor
from pipeline.core.processes import Signals
from pipeline.store.checkpoints import TRAINED_UNDER, Checkpoint, write_checkpoint
from pipeline.store.code import update_code
from pipeline.store.folder import RunFolder
from pipeline.store.journal import Journal
from pipeline.store.result import Diverged

READ_EVERY = 50
NON_FINITE_STEPS = 10


class RunSupervisor(Supervisor):
    """The methods that a trainer calls are documented in the protocol."""

    def __init__(
        self,
        folder: RunFolder,
        config: Config,
        data: Data,
        model: torch.nn.Module,
        evaluators: Mapping[str, Evaluator],
        monitors: Mapping[str, MonitorSpec],
        checkpoint: Checkpoint | None,
        signals: Signals,
        random: AbstractContextManager[Any],
        output: TextIO | None = None,
    ) -> None:
        """`output` is where it prints, if the run shares its process with others."""
        self._output = output
        saved = self._saved = checkpoint or {}
        self.steps: int = saved.get("step", 0)
        self.epoch: int = saved.get("epoch", 0)
        self.position: int = saved.get("position", 0)
        self.examples: int | None = saved.get("examples") if saved else 0
        self.resumed: dict[str, Any] | None = saved.get("trainer")
        self.direction = direction_of(config.objective, config, evaluators)
        self._signals, self.random = signals, random

        self._folder, self._config, self._data, self._model = folder, config, data, model
        self._evaluators = {name: e for name, e in evaluators.items() if not e.spec.held_out}
        self._monitor_specs = monitors
        self._monitors: dict[str, Monitor] = {}
        self._journal: Journal | None = None
        self._losses = _TrainingLoss(saved.get("losses"))
        self._selection = Selection(config, evaluators)
        self._selection.best = saved.get("best", {})
        self._last: StepReport | None = None
        self._stopped: dict[str, str] | None = None
        self._waiting_stop: dict[str, str] | None = saved.get("waiting_stop")
        self._final_checkpoint: Checkpoint | None = None
        self._kept_steps = config.kept_steps
        self._min_epochs = 0
        self._has_warned_of_objects = False
        self._stopping = self._save_due = self._finished = False
        self._signal = 0

    def start(
        self,
        *,
        total_steps: int | None = None,
        state: Callable[[], dict[str, Any]] = dict,
        evaluating: Callable[[], AbstractContextManager[Any]] = nullcontext,
        on_evaluation: Callable[[EvalReport], None] = lambda report: None,
        own_evaluations: Collection[str] = (),
        min_epochs: int = 0,
        distributed: bool = False,
        kept_state: Callable[[], State] | None = None,
        applies_max_steps: bool = True,
        optimizers: Sequence[torch.optim.Optimizer] = (),
    ) -> None:
        self._signals.install()  # Lightning has put its own handler in, which exits without saving.
        self._trainer_state, self._tell_trainer = state, on_evaluation
        self._kept_state, self._applies_max_steps = kept_state, applies_max_steps
        self._evaluating, self._optimizers = evaluating, tuple(optimizers)
        self._scheduled = [name for name in self._evaluators if name not in own_evaluations]
        self._min_epochs, self._ranks = min_epochs, Ranks(distributed)
        config, folder = self._config, self._folder
        self._trunk = Trunk(config, self._model, total_steps, bool(own_evaluations))
        self._trunk.resume(folder, self.steps)
        if config.lineage.keeps_trunk:
            self._kept_steps = {*self._kept_steps, self._trunk.end}
        if self._ranks.rank == 0:
            self._journal = Journal(self._folder.journal_file, self._saved.get("journal", 0))
            if self._optimizers and (not self._saved or TRAINED_UNDER in self._saved):
                self._record_groups()
            for name, spec in self._monitor_specs.items():
                self._start_monitor(name, spec, total_steps)
        if self._ranks.rank < len(self._saved.get("random", [])):
            with self.random:
                set_random_state(self._saved["random"][self._ranks.rank])
        self._saved_at = time.monotonic()
        self._began = self._saved_at - self._saved.get("seconds", 0.0)
        self._saved = {}

    def step(self, report: StepReport, *, save: bool = True) -> bool:
        if self._ranks.size > 1:
            report.raw_loss = self._ranks.mean(torch.as_tensor(report.raw_loss))
        self._last, self.steps = report, report.step
        self.epoch = report.epoch + report.ends_epoch
        self.position = 0 if report.ends_epoch else report.position
        self._count_examples(report)
        self._losses.add(report)
        for monitor in self._monitors.values():
            monitor.on_step(report)
        if report.step % self._config.tracking.log_every_n_steps == 0:
            self._log_loss(report)
        if report.ends_epoch:
            self._report_epoch_loss(report)
        for name in self._scheduled:
            if self._is_due(name, report):
                self._evaluate(name, report.epoch)
        self._decide()
        if save:
            self.save_if_due()
        return self._stopping

    def evaluate(
        self, spec: str, scores: Mapping[str, float] | None = None, weights: Weights | None = None
    ) -> bool:
        epoch = self._last.epoch if self._last else self.epoch - (self.position == 0)
        self._evaluate(spec, epoch, scores, weights)
        self._decide()
        return self._stopping

    def complete_best(self, make: Callable[[], tuple[Weights, State]]) -> None:
        self._selection.complete(self.steps, make)

    def save_if_due(self) -> None:
        if self._stopping or not (self._save_due or self._signal):
            return
        self._save_due = False
        self._save(self._snapshot())
        if self._signal:
            raise Interrupted(self._signal)

    def stop(self, reason: str, by: str = "trainer") -> None:
        stop = {"by": by, "reason": reason}
        if by in self._config.monitor and self.epoch < self._min_epochs:
            self._waiting_stop = self._waiting_stop or stop
        else:
            self._stopped = self._stopped or stop

    def log(self, metrics: Mapping[str, float]) -> None:
        if self._journal and metrics:
            self._journal.log(self.steps, metrics)

    def end_training(self, copy_model: bool = True) -> None:
        if self._final_checkpoint or (self._finished and copy_model):
            return
        self.stop("the trainer ended")
        self._losses.require_finite()
        # The snapshot precedes the last scores, so that a resume goes on as if never stopped.
        self._final_checkpoint = self._snapshot()
        if copy_model:
            self._final_checkpoint = detached_from(self._model, self._final_checkpoint)
        last = self._last
        if last:
            self._log_loss(last)
            self._report_epoch_loss(last)
            for name in self._scheduled:
                if not self._is_due(name, last):
                    self._evaluate(name, last.epoch)

    def finish(self, keep_last: bool = False) -> None:
        if self._finished:
            return
        self._finished = True
        self.end_training(copy_model=False)
        checkpoint, self._final_checkpoint = self._final_checkpoint or {}, None
        reports = {name: monitor.on_end() for name, monitor in self._monitors.items()}
        summaries = {name: dict(report) for name, report in reports.items() if report}
        stopped_by_monitor = self._stopped and self._stopped["by"] in self._monitors
        if keep_last or (self._config.trainer.converges and not stopped_by_monitor):
            self._selection.best.pop(self._selection.spec, None)
        checkpoint["closed_journal"] = self._journal.sync() if self._journal else 0
        checkpoint["best"] = self._selection.without_stored(checkpoint["best"])
        self._save(checkpoint, stopped=self._stopped, monitors=summaries)

    def close(self) -> None:
        for monitor in self._monitors.values():
            monitor.close()
        if self._journal:
            self._journal.close()

    def _record_groups(self) -> None:
        groups = describe_groups(self._optimizers, self._model)
        self._folder.update(optimizer_groups=groups)
        print(self._config.hide("\n".join(group_lines(groups))), file=self._output, flush=True)

    def _start_monitor(self, name: str, spec: MonitorSpec, total_steps: int | None) -> None:
        context = MonitorContext(
            path=self._folder.path,
            config=self._config,
            model=self._model,
            total_steps=total_steps,
            log=self.log,
            stop=functools.partial(self.stop, by=name),
            direction=lambda key: direction_of(key, self._config, self._evaluators),
            optimizers=self._optimizers,
            data=self._data,
        )
        monitor = self._monitors[name] = spec.build(context)
        if name in self._saved.get("monitors", {}):
            monitor.load_state_dict(self._saved["monitors"][name])
        monitor.on_start(self.steps)

    def _count_examples(self, report: StepReport) -> None:
        trainer = self._config.trainer
        if trainer.max_examples and not report.rows:
            raise UserError(
                f"trainer.max_examples: trainer={trainer.name} does not report the rows of its "
                "updates. Use trainer.max_steps."
            )
        if self.examples is not None:
            self.examples += report.rows

    def _log_loss(self, report: StepReport) -> None:
        mean = self._losses.take_mean("window")
        if mean is not None:
            self.log({TRAINING_LOSS: mean} | ({} if report.lr is None else {"train/lr": report.lr}))
            rates = report.group_rates if len(report.group_rates) > 1 else ()
            self.log({f"lr/group{n}": rate for n, rate in enumerate(rates) if rate is not None})

    def _report_epoch_loss(self, report: StepReport) -> None:
        mean = self._losses.take_mean("epoch")
        if mean is not None:
            self._epoch_loss = mean
            epoch_report = EvalReport("train", report.step, report.epoch, {"loss": mean})
            self._tell_trainer(epoch_report)
            self._tell_monitors(epoch_report)

    def _is_due(self, name: str, report: StepReport) -> bool:
        every = self._evaluators[name].spec.every_n_steps
        return report.step % every == 0 if every else report.ends_epoch

    def _evaluate(
        self,
        name: str,
        epoch: int,
        scores: Mapping[str, float] | None = None,
        weights: Weights | None = None,
    ) -> None:
        with isolated_randomness(0), self._evaluating() if weights is None else nullcontext():
            if scores is None:
                forward = self._ranks.share_forward(self._model)
                scores = self._evaluators[name].score(self._model, forward=forward)
            # All ranks use the first rank's scores, since theirs may differ in the last digit.
            scores = {key: v for key, v in self._ranks.gather(scores)[0].items() if key != "rows"}
            report = EvalReport(name, self.steps, epoch, scores)
            self._selection.consider(report, lambda: weights or copy_weights(self._weights()))
            self._tell_trainer(report)
        self.log({f"{name}/{metric}": value for metric, value in scores.items()})
        self._tell_monitors(report)

    def _tell_monitors(self, report: EvalReport) -> None:
        for monitor in self._monitors.values():
            monitor.on_evaluation(report)

    def _decide(self) -> None:
        """Agrees with the other ranks on whether to stop and whether to save."""
        trainer, options = self._config.trainer, self._config.checkpoint
        if self._waiting_stop and self.epoch >= self._min_epochs:
            self.stop(**self._waiting_stop)
        if self._applies_max_steps and trainer.max_steps and self.steps >= trainer.max_steps:
            self.stop(f"reached {trainer.max_steps} steps", by="max_steps")
        if trainer.epoch_limit and self.epoch >= trainer.epoch_limit:
            self.stop(f"reached {trainer.epoch_limit} epochs", by="max_epochs")
        if trainer.max_examples and (self.examples or 0) >= trainer.max_examples:
            self.stop(f"reached {trainer.max_examples} examples", by="max_examples")
        due = bool(options.every_n_steps and self.steps % options.every_n_steps == 0) or bool(
            options.every_seconds and time.monotonic() - self._saved_at >= options.every_seconds
        )
        due = due or self.steps in self._kept_steps
        flags = self._ranks.highest(self._stopped is not None, due, self._signals.received)
        self._stopping, self._save_due, self._signal = bool(flags[0]), bool(flags[1]), flags[2]

    def _weights(self) -> Weights:
        return checkpoint_weights(self._config, self._model)

    def _snapshot(self) -> Checkpoint:
        with self.random:
            random = get_random_state()
        return {
            "step": self.steps,
            "epoch": self.epoch,
            "position": self.position,
            "examples": self.examples,
            "seconds": time.monotonic() - self._began,
            "model": whole(self._weights()),
            "trainer": whole(self._trainer_state()),
            "random": self._ranks.gather(random),
            "waiting_stop": self._waiting_stop,
            "losses": self._losses.state_dict(),
            "best": dict(self._selection.best),
            "monitors": {n: copy.deepcopy(m.state_dict()) for n, m in self._monitors.items()},
            "journal": self._journal.sync() if self._journal else 0,
        }

    def _write_kept_weights(self) -> None:
        needs_latest = self._selection.is_missing_one()
        covered = {} if needs_latest else self._weights()
        with self._evaluating() if needs_latest else nullcontext():
            others = whole({k: v for k, v in self._model.state_dict().items() if k not in covered})
            state = self._kept_state() if needs_latest and self._kept_state else None
            if self._ranks.rank == 0:
                self._selection.write(self._folder, others, state)

    def _save(self, checkpoint: Checkpoint, **outcome: Any) -> None:
        """Writes the checkpoint last, so that all it refers to is on disk before it is."""
        self._write_kept_weights()
        if self._ranks.rank == 0:
            update_code(self._folder, self._config)
            keeps_last = self._config.objective == TRAINING_LOSS or self._selection.has_no_objective
            if outcome and keeps_last and self._last:
                outcome |= {"objective": self._epoch_loss, "objective_name": TRAINING_LOSS}
            elif outcome:  # The final scoring checks its result against this, and replaces it.
                outcome["objective"] = self._selection.best_objective()
            last = {"step": self.steps, "epoch": self.epoch - (self.position == 0)}
            best = self._selection.best.get(self._selection.spec, last)
            self._folder.update(
                steps=self.steps,
                best_step=best["step"],
                best_epoch=max(0, best["epoch"]),
                shared_steps=self._trunk.shared_steps(self.steps, self._stopped),
                training_seconds=round(checkpoint["seconds"], 3),
                **outcome,
            )
            # By default a finished run drops its older checkpoint, which would double its size.
            keeps_one = outcome and not self._config.picked("checkpoint")
            keep = 1 if keeps_one else self._config.checkpoint.keep
            objects = write_checkpoint(self._folder, checkpoint, keep, self._kept_steps)
            if objects and not self._has_warned_of_objects:
                warn(f"the checkpoint holds {', '.join(objects)}, so a resume needs --trust.")
                self._has_warned_of_objects = True
        self._saved_at = time.monotonic()


class _TrainingLoss:
    """Averages the training loss and detects divergence, reading the device only rarely."""

    def __init__(self, state: dict[str, Any] | None = None) -> None:
        state = state or {}
        # Each is [weighted sum, weight]. Steps are added singly, so rounding is the same each time.
        self._sums = {span: list(state.get(span, [0.0, 0.0])) for span in ("window", "epoch")}
        self._non_finite_since: int | None = state.get("non_finite_since")
        self._unread: list[StepReport] = []

    def add(self, report: StepReport) -> None:
        self._unread.append(report)
        if len(self._unread) >= READ_EVERY:
            self._read()

    def take_mean(self, span: str) -> float | None:
        """Returns and resets the mean of the `window` or the `epoch`, or None if it is empty."""
        self._read()
        total, weight = self._sums[span]
        self._sums[span] = [0.0, 0.0]
        return total / weight if weight else None

    def require_finite(self) -> None:
        self._read()
        if self._non_finite_since is not None:
            raise self._divergence()

    def state_dict(self) -> dict[str, Any]:
        self._read()
        return copy.deepcopy(self._sums) | {"non_finite_since": self._non_finite_since}

    def _read(self) -> None:
        reports, self._unread = self._unread, []
        if not reports:
            return
        raw = [report.raw_loss for report in reports]
        tensors = [loss for loss in raw if isinstance(loss, torch.Tensor)]
        losses = torch.stack(tensors).tolist() if len(tensors) == len(raw) else map(float, raw)
        for report, loss in zip(reports, losses, strict=True):
            for span in self._sums.values():
                span[0] += loss * (report.weight or 1.0)
                span[1] += report.weight or 1.0
            if math.isfinite(loss):
                self._non_finite_since = None
                continue
            self._non_finite_since = self._non_finite_since or report.step
            if report.step - self._non_finite_since + 1 >= NON_FINITE_STEPS:
                raise self._divergence()

    def _divergence(self) -> Diverged:
        return Diverged(
            f"Training diverged: the loss is not finite from step {self._non_finite_since} "
            "on. Lower optimizer.lr, or set trainer.gradient_clip_val."
        )
