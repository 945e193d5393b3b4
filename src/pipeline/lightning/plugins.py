"""Lightning's precision, checkpoint, profiler and logger plugins, as this trainer needs them."""

from collections.abc import Callable, Collection, Mapping
from contextlib import nullcontext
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
    """Gives Lightning the checkpoint that the run has read already, when it asks for `path`."""

    def __init__(self, path: Path, checkpoint: dict[str, Any]) -> None:
        super().__init__()
        self._waiting = {str(path): checkpoint}

    def load_checkpoint(self, path: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return self._waiting.pop(str(path), None) or super().load_checkpoint(path, *args, **kwargs)


class NoProfiler(compat.PassThroughProfiler):
    """Lightning enters this two dozen times in a step, and its own makes a generator each time."""

    def profile(self, action_name: str) -> Any:
        return _NOTHING


class JournalLogger(compat.Logger):
    """Takes what users' modules and callbacks pass to `self.log` into the run's journal."""

    def __init__(self, supervisor: Any, folder: Path, eval_specs: Collection[str]) -> None:
        super().__init__()
        self._supervisor, self._folder = supervisor, folder
        self._reported = tuple(f"{name}/" for name in eval_specs)
        self._logged: dict[str, int] = {}
        self.is_muted = False

    @property
    def name(self) -> str:
        return ""

    @property
    def version(self) -> str:
        return ""

    @property
    def save_dir(self) -> str:
        return str(self._folder)

    @property
    def experiment(self) -> Any:
        raise AttributeError(
            "self.logger.experiment needs one of Lightning's loggers in trainer.loggers. "
            "For MLflow, call mlflow.log_*, which lands in the run."
        )

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """The config holds them."""

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        now, taken = self._supervisor.steps, (TRAINING_LOSS, "train/lr")
        fresh = {
            f"own/{key}" if key in taken else key: value
            for key, value in metrics.items()
            if key != "epoch" and not key.startswith(self._reported)
        }
        fresh = {key: value for key, value in fresh.items() if self._logged.get(key) != now}
        if not self.is_muted:
            self._logged |= dict.fromkeys(fresh, now)
            self._supervisor.log(fresh)
