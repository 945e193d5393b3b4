"""What every Trainer of a run shares, in training and in the final scores."""

import os
import signal
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from pipeline.compat.lightning import is_instance, quiet, subclass, use_batch_hooks
from pipeline.console import warn
from pipeline.errors import UserError
from pipeline.lightning.options import TrainerOptions
from pipeline.lightning.plugins import NoProfiler

_CHANGED_VARIABLES = ("CUBLAS_WORKSPACE_CONFIG", "PL_GLOBAL_SEED", "PL_SEED_WORKERS")
# These warnings are about how the Trainer was set up or started, which was not the user's doing.
_NOT_ABOUT_USERS_CODE = (
    "[GT]PU available but not used",
    "The `srun` command is available",
    "The number of training batches .* is smaller than the logging interval",
    "(Checkpoint|Experiment logs) directory .* exists and is not empty",
    "Be aware that when using `ckpt_path`",
    "You passed in a `val_dataloader` but have no `validation_step`",
    "You defined a `validation_step` but have no `val_dataloader`",
    "Precision .* is not supported by the model summary",
)


def build_trainer(
    pl: Any, spec: TrainerOptions, folder: Path, callbacks: list[Any], **options: Any
) -> Any:
    shared = {
        "profiler": subclass(NoProfiler, pl.profilers.PassThroughProfiler)(),
        "default_root_dir": folder,
        "max_epochs": spec.epoch_limit or -1,
        "deterministic": spec.deterministic,
        "callbacks": callbacks,
        "enable_checkpointing": any(is_instance(c, "Checkpoint") for c in callbacks),
        "enable_progress_bar": any(is_instance(c, "ProgressBar") for c in callbacks),
        "enable_model_summary": False,
        "inference_mode": False,  # Or what a module caches in a test could not be exported.
    }
    return pl.Trainer(**shared | options)


@contextmanager
def running(pl: Any, spec: TrainerOptions, seed: int, *, shows_warnings: bool) -> Iterator[None]:
    """Undoes what a Trainer does to the process, and gives its errors their meaning here."""
    deterministic = torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    benchmark = torch.backends.cudnn.benchmark
    variables = {name: os.environ[name] for name in _CHANGED_VARIABLES if name in os.environ}
    # Lightning seeds a DistributedSampler and loader workers from what seed_everything sets here.
    os.environ["PL_GLOBAL_SEED"] = str(seed % 2**32)
    if spec.seed_workers:
        os.environ["PL_SEED_WORKERS"] = "1"
    on_ctrl_c = signal.getsignal(signal.SIGINT)
    try:
        with quiet():
            if shows_warnings:
                _show_warnings(pl)
            yield
    except pl.utilities.exceptions.MisconfigurationException as error:
        raise UserError(f"Lightning: {error}") from error
    except SystemExit as stop:
        if not isinstance(stop.__context__, KeyboardInterrupt):
            raise
        # Lightning answers an interruption with exit(1), and ignores the next one.
        if signal.getsignal(signal.SIGINT) != on_ctrl_c:
            signal.signal(signal.SIGINT, on_ctrl_c)
        raise stop.__context__ from None
    finally:
        if (deterministic, warn_only) != (
            torch.are_deterministic_algorithms_enabled(),
            torch.is_deterministic_algorithms_warn_only_enabled(),
        ):
            torch.use_deterministic_algorithms(deterministic, warn_only=warn_only)
        torch.backends.cudnn.benchmark = benchmark
        for name in _CHANGED_VARIABLES:
            os.environ.pop(name, None)
        os.environ.update(variables)


def _show_warnings(pl: Any) -> None:
    """Shows each of Lightning's warnings once, as one line. `quiet` undoes this when it ends."""
    show_others, shown = warnings.showwarning, set()
    package = Path(pl.__file__).parent
    homes = (package, package.with_name("fabric"), package.with_name("lightning_fabric"))

    def show(message: Any, category: Any, filename: str, *place: Any) -> None:
        if not any(Path(filename).is_relative_to(home) for home in homes):
            show_others(message, category, filename, *place)
        elif str(message) not in shown:
            shown.add(str(message))
            warn(f"Lightning: {message}")

    warnings.showwarning = show  # type: ignore[assignment]
    for category in (UserWarning, RuntimeWarning):
        warnings.filterwarnings("always", "", category, r"pytorch_lightning|lightning[._]")
    for text in _NOT_ABOUT_USERS_CODE:
        warnings.filterwarnings("ignore", text)


@contextmanager
def attached(trainer: Any, datamodule: Any, *, with_batch_hooks: bool) -> Iterator[None]:
    """For a DataModule that is set up already, and whose loaders Lightning is given apart."""
    if datamodule is None:
        yield
        return
    done: dict[str, Any] = dict.fromkeys(("prepare_data", "setup", "teardown"), _done_already)
    if with_batch_hooks:
        done["setup"] = lambda stage: use_batch_hooks(trainer, datamodule)
    before, datamodule.trainer, trainer.datamodule = datamodule.trainer, trainer, datamodule
    vars(datamodule).update(done)
    try:
        yield
    finally:
        datamodule.trainer = before
        for name in done:
            del vars(datamodule)[name]


def _done_already(stage: str | None = None) -> None:
    pass
