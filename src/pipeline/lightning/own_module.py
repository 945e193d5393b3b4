"""A user's LightningModule outside Lightning's loops: when it is built, and when it is exported."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from pipeline.compat.lightning import idle_trainer, is_instance, package_of, quiet, set_progress
from pipeline.console import warn
from pipeline.data.randomness import get_random_state, set_random_state
from pipeline.plugin.config import flatten
from pipeline.plugin.custom import Custom
from pipeline.plugin.exporter import ExportContext


def prepare(module: Any, datamodule: Any) -> None:
    """Some modules make their layers in `setup` or `configure_model`."""
    if not is_instance(module, "LightningModule"):
        return
    module.trainer = idle_trainer(package_of(module), datamodule)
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
    trainer = idle_trainer(package_of(module))
    set_progress(trainer, module.current_epoch, module.global_step)
    trainer.strategy.connect(module)
    with quiet():
        trainer.save_checkpoint(path, weights_only=True)
    # A module that does not call save_hyperparameters would be built with its defaults.
    arguments = dict(module.hparams) or _plain_arguments(context)
    secret = [name for name, v in arguments.items() if context.config.hide(repr(v)) != repr(v)]
    if secret:
        warn(f"model.ckpt leaves out secrets: give load_from_checkpoint {', '.join(secret)}.")
        arguments |= {name: context.config.hide(str(arguments[name])) for name in secret}
    if secret or (arguments and not module.hparams):
        torch.save(torch.load(path, weights_only=False) | {"hyper_parameters": arguments}, path)
    return path


def _plain_arguments(context: ExportContext) -> dict[str, Any]:
    spec = context.config.model
    if not isinstance(spec, Custom) or not spec.import_path.endswith(type(context.model).__name__):
        return {}
    return {
        name: value
        for name, value in spec.arguments.items()
        if not any(key.endswith(("_target_", "_args_")) for key in flatten({name: value}))
    }
