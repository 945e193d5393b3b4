"""What every Trainer of a run shares, in training and in the final scores."""

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from pipeline.compat.lightning import is_instance, quiet, subclass
from pipeline.errors import UserError
from pipeline.lightning.options import TrainerOptions
from pipeline.lightning.plugins import NoProfiler

_CUBLAS = "CUBLAS_WORKSPACE_CONFIG"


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
        "use_distributed_sampler": False,
        "inference_mode": False,  # Or what a module caches in a test could not be exported.
    }
    return pl.Trainer(**shared | options)


@contextmanager
def running(pl: Any) -> Iterator[None]:
    """Undoes what a Trainer does to the process, and gives its errors their meaning here."""
    deterministic = torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    benchmark, cublas = torch.backends.cudnn.benchmark, os.environ.get(_CUBLAS)
    on_ctrl_c = signal.getsignal(signal.SIGINT)
    try:
        with quiet():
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
        os.environ.pop(_CUBLAS, None)
        os.environ.update({_CUBLAS: cublas} if cublas else {})


@contextmanager
def attached(trainer: Any, datamodule: Any) -> Iterator[None]:
    """The DataModule was set up when the data was loaded, and may serve further runs."""
    if datamodule is None:
        yield
        return
    done = dict.fromkeys(("prepare_data", "setup", "teardown"), _done_already)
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
