"""Lightning's precision, checkpoint and profiler plugins, and its loggers' way into the journal."""

from collections.abc import Callable, Collection, Mapping
from contextlib import nullcontext
from numbers import Real
from pathlib import Path
from typing import Any

from pipeline.compat import lightning as compat
from pipeline.optim.update import Update
from pipeline.plugin.config import TRAINING_LOSS

_NOTHING = nullcontext()


def precision_plugin(pl: Any, precision: str, device: str) -> Any:
    if precision.endswith("mixed"):
        mixed: Any = compat.subclass(Stepping, pl.plugins.MixedPrecision)
        return mixed(precision, device)
    if precision == "bf16-true":
        half: Any = compat.subclass(Stepping, pl.plugins.HalfPrecision)
        return half(precision)
    return compat.subclass(Stepping, pl.plugins.Precision)()


class Stepping(compat.Precision):
    """Steps our optimizers through the one update step, and a module's own as Lightning does."""

    update: Update[Any] | None = None

    def optimizer_step(  # type: ignore[override]
        self, optimizer: Any, model: Any, closure: Callable[[], Any], **kwargs: Any
    ) -> Any:
        if self.update is None:
            return super().optimizer_step(optimizer, model, closure, **kwargs)
        scaler = getattr(self, "scaler", None)

        def gradients() -> Any:
            loss = closure()
            if scaler and loss is not None:
                scaler.unscale_(optimizer)
            compat.after_backward(self, model, optimizer)
            return loss

        return self.update.apply(gradients, scaler)

    def clip_gradients(self, optimizer: Any, clip_val: float = 0.0, *args: Any, **kw: Any) -> None:
        """Lightning refuses to clip for a fused optimizer, which unscales inside its own step."""
        if clip_val <= 0:
            return
        scaler = getattr(self, "scaler", None)
        if scaler and self.update is None and compat.unscales_in_step(optimizer):
            scaler.unscale_(optimizer)
        by_value = [*args, *kw.values()] == ["value"]
        (self.clip_grad_by_value if by_value else self.clip_grad_by_norm)(optimizer, clip_val)


class LoadedCheckpoint(compat.TorchCheckpointIO):
    """Gives Lightning a checkpoint that the run has read already."""

    def __init__(self) -> None:
        super().__init__()
        self._waiting: dict[str, dict[str, Any]] = {}

    def offer(self, trainer: Any, path: Path, checkpoint: dict[str, Any] | None) -> None:
        """The trainer's next stage starts from this checkpoint, or with None from none."""
        self._waiting = {str(path): checkpoint} if checkpoint else {}
        compat.start_from(trainer, path if checkpoint else None)

    def load_checkpoint(self, path: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return self._waiting.pop(str(path), None) or super().load_checkpoint(path, *args, **kwargs)


class NoProfiler(compat.PassThroughProfiler):
    """Lightning enters this two dozen times in a step, and its own makes a generator each time."""

    def profile(self, action_name: str) -> Any:
        return _NOTHING


def default_logger(pl: Any, folder: Path) -> Any:
    """The kind that Lightning makes when it is given none. A resume writes to the same folder."""
    try:
        return pl.loggers.TensorBoardLogger(folder, name="", version="")
    except ModuleNotFoundError:
        return pl.loggers.CSVLogger(folder, name="", version="")


class JournalTap:
    """Copies what the first logger is given into the run's journal.

    A logger of our own would show up in `self.loggers`, where users' code expects only theirs.
    """

    def __init__(self, logger: Any, supervisor: Any, eval_specs: Collection[str]) -> None:
        self._logger, self._supervisor = logger, supervisor
        self._reported = tuple(f"{name}/" for name in eval_specs)
        self._logged: dict[str, int] = {}
        self.is_muted = False
        log_metrics = logger.log_metrics

        def log_to_both(metrics: Mapping[str, float], *args: Any, **kwargs: Any) -> None:
            self.log(metrics)
            log_metrics(metrics, *args, **kwargs)

        logger.log_metrics = log_to_both

    def close(self) -> None:
        del self._logger.log_metrics

    def log(self, metrics: Mapping[str, Any]) -> None:
        now, taken = self._supervisor.steps, (TRAINING_LOSS, "train/lr")
        fresh = {
            f"own/{key}" if key in taken else key: value
            for key, value in metrics.items()
            if key != "epoch" and not key.startswith(self._reported) and _is_number(value)
        }
        fresh = {key: value for key, value in fresh.items() if self._logged.get(key) != now}
        if not self.is_muted:
            self._logged |= dict.fromkeys(fresh, now)
            self._supervisor.log(fresh)


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) or getattr(value, "shape", None) == ()
