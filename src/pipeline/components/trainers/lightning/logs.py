"""Passes metrics between the run's journal and Lightning's loggers and callbacks."""

import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from numbers import Real
from pathlib import Path
from typing import Any

import torch

from pipeline.core.compat import lightning as compat
from pipeline.core.plugin.config import TRAINING_LOSS
from pipeline.core.plugin.monitor import EvalReport, StepReport
from pipeline.core.plugin.trainer import FitContext


def default_logger(pl: Any, folder: Path) -> Any:
    """Returns Lightning's default kind of logger, in a folder that a resume uses again."""
    try:
        return pl.loggers.TensorBoardLogger(folder, name="", version="")
    except ModuleNotFoundError:
        return pl.loggers.CSVLogger(folder, name="", version="")


class _WithFolder:
    """Gives Lightning's DummyLogger a folder, since users' hooks save pictures and tables there."""

    log_dir = save_dir = ""


@contextmanager
def silent_logger(pl: Any, usual: Any) -> Iterator[Any]:
    """A logger for a pass that Lightning alone would not run. What the pass writes is dropped.

    Its folder has the subfolders of the usual logger's, which the user's code may count on.
    """
    with tempfile.TemporaryDirectory() as scratch:
        folder = getattr(usual, "log_dir", None)
        if folder and Path(folder).is_dir():
            shutil.copytree(folder, scratch, copy_function=lambda *_: None, dirs_exist_ok=True)
        logger = compat.subclass(_WithFolder, pl.loggers.logger.DummyLogger)()
        logger.log_dir = logger.save_dir = scratch
        yield logger


class Logs:
    """Copies what the module logs into the journal, and shows the run's scores to Lightning.

    It listens in on the first logger. A logger of our own would show up in `self.loggers`, where
    users' code expects only theirs.
    """

    def __init__(self, trainer: Any, context: FitContext, loggers: list[Any]) -> None:
        self._trainer, self._supervisor = trainer, context.supervisor
        self._is_own = compat.is_instance(context.model, "LightningModule")
        self._loggers = [] if self._is_own else loggers
        """The loggers that get the run's metrics, for a model that logs none itself."""
        self._reported = tuple(f"{name}/" for name in context.evaluators)
        self._unscored = {name for name, e in context.evaluators.items() if not e.spec.held_out}
        self._logged_at: dict[str, int] = {}
        self.is_muted = bool(context.supervisor.resumed)
        """It is set while a resume repeats hooks, whose values the journal has already."""
        self._tap = ExitStack()
        if trainer.logger:
            log_metrics = trainer.logger.log_metrics

            def log_to_both(metrics: Mapping[str, float], *args: Any, **kwargs: Any) -> None:
                self.to_journal(metrics)
                log_metrics(metrics, *args, **kwargs)

            self._tap = compat.replaced(trainer.logger, log_metrics=log_to_both)

    def close(self) -> None:
        self._tap.close()

    def to_journal(self, metrics: Mapping[str, Any]) -> None:
        now, taken = self._supervisor.steps, (TRAINING_LOSS, "train/lr")
        fresh = {
            f"own/{key}" if key in taken else key: value
            for key, value in metrics.items()
            if key != "epoch" and not key.startswith(self._reported) and _is_number(value)
        }
        fresh = {key: value for key, value in fresh.items() if self._logged_at.get(key) != now}
        if not self.is_muted:
            self._logged_at |= dict.fromkeys(fresh, now)
            self._supervisor.log(fresh)

    def wait_for_first_scores(self) -> None:
        """Keeps early stopping and plateau schedules from failing before their metric exists."""
        watchers = [*self._trainer.early_stopping_callbacks, *self._trainer.lr_scheduler_configs]
        self._waiting = [watcher for watcher in watchers if watcher.strict]
        for watcher in self._waiting:
            watcher.strict = not self._unscored

    def show_step(self, report: StepReport) -> None:
        if self._loggers and report.step % self._trainer.log_every_n_steps == 0:
            self._to_loggers({TRAINING_LOSS: report.loss}, report.step)

    def show_scores(self, report: EvalReport) -> None:
        self._unscored.discard(report.spec)
        for watcher in () if self._unscored else self._waiting:
            watcher.strict = True
        named = {f"{report.spec}/{metric}": value for metric, value in report.metrics.items()}
        # Users' callbacks can monitor these, but a train/loss that the module logs is left alone.
        logs_loss = self._is_own and TRAINING_LOSS in self._trainer.logged_metrics
        if not (logs_loss and report.spec == "train"):
            self._trainer.callback_metrics.update({k: torch.tensor(v) for k, v in named.items()})
        if report.spec != "train":
            self._to_loggers(named, report.step)

    def _to_loggers(self, metrics: dict[str, float], step: int) -> None:
        for logger in self._loggers:
            # Calling the class's method skips the journal, which has these values already.
            type(logger).log_metrics(logger, metrics, step - 1)  # Lightning counts from 0.


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) or getattr(value, "shape", None) == ()
