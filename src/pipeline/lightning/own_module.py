"""A user's LightningModule outside Lightning's loops: when it is built, and when it is exported."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from pipeline.compat import lightning as compat
from pipeline.console import warn
from pipeline.data.randomness import get_random_state, set_random_state
from pipeline.lightning.kept import find_session
from pipeline.plugin.config import flatten
from pipeline.plugin.custom import Custom
from pipeline.plugin.exporter import ExportContext


def prepare(module: Any, datamodule: Any) -> None:
    """For a module that `fit` will not set up. Some make their layers in `setup`."""
    if not compat.is_instance(module, "LightningModule"):
        return
    module.trainer = compat.idle_trainer(compat.package_of(module), datamodule)
    module.trainer.strategy.connect(module)
    random_state = get_random_state()
    # What needs the real Trainer is done in `fit`, which also shows any fault.
    with suppress(Exception):
        module.setup("fit")
        module.configure_model()
    set_random_state(random_state)


def write_checkpoint(context: ExportContext) -> Path:
    module: Any = context.model
    path = context.path / "model.ckpt"
    checkpoint = _kept_checkpoint(module)
    # A module that does not call save_hyperparameters would be built with its defaults.
    arguments = dict(module.hparams) or _plain_arguments(context)
    secret = [name for name, v in arguments.items() if context.config.hide(repr(v)) != repr(v)]
    if secret:
        warn(f"model.ckpt leaves out secrets: give load_from_checkpoint {', '.join(secret)}.")
        arguments |= {name: context.config.hide(str(arguments[name])) for name in secret}
    if secret or (arguments and not module.hparams):
        checkpoint["hyper_parameters"] = arguments
    torch.save(checkpoint, path)
    return path


def _kept_checkpoint(module: Any) -> dict[str, Any]:
    session = find_session(module)
    if session and session.unread:
        raise session.unread
    checkpoint = session.checkpoint() if session else None
    if checkpoint is None:  # A run of format 2 kept only the weights.
        trainer = compat.idle_trainer(compat.package_of(module))
        compat.set_progress(trainer, module.current_epoch, module.global_step)
        trainer.strategy.connect(module)
        checkpoint = compat.dump_checkpoint(trainer)
    # The callbacks' states hold this machine's paths, and loading a module does not read them.
    checkpoint.pop("callbacks", None)
    return checkpoint


def _plain_arguments(context: ExportContext) -> dict[str, Any]:
    spec = context.config.model
    if not isinstance(spec, Custom) or not spec.import_path.endswith(type(context.model).__name__):
        return {}
    return {
        name: value
        for name, value in spec.arguments.items()
        if not any(key.endswith(("_target_", "_args_")) for key in flatten({name: value}))
    }
