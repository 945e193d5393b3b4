"""Stores, restores and exports the kept model of a user's LightningModule.

The kept model is Lightning's whole checkpoint. Its weights are in model.safetensors. The rest, with
what `on_save_checkpoint` added, is in model.state. Runs of format 2 have only the weights.
"""

import copy
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from pipeline.components.data.randomness import (
    get_random_state,
    isolated_randomness,
    set_random_state,
)
from pipeline.components.trainers.lightning.state import (
    NOT_STATE,
    holds_own_weights,
    loadable_states,
)
from pipeline.components.trainers.lightning.user_data import UserData
from pipeline.components.trainers.ranks import map_tensors
from pipeline.core.compat import lightning as compat
from pipeline.core.console import warn
from pipeline.core.errors import UserError
from pipeline.core.plugin.config import Config, flatten
from pipeline.core.plugin.custom import Custom
from pipeline.core.plugin.exporter import ExportContext
from pipeline.store.checkpoints import read_state
from pipeline.store.folder import RunFolder
from pipeline.store.tensors import read_weights
from pipeline.store.trust import trusting_command

_ATTRIBUTE = "_pipeline_session"


@dataclass
class Session:
    """Holds a user's module's data, Trainer and kept state, for use outside `fit`."""

    config: Config
    module: Any
    random: dict[str, Any]
    """The random state after training, or just after a stored module was built again."""
    data: UserData | None = None
    trainer: Any = None
    """The Trainer that trained it, if that was in this process and on one rank."""
    usual_by_step: dict[tuple[str, int], Any] = field(default_factory=dict)
    """By eval spec and step, the usual metrics behind the kept scores, to draw the plots from."""
    state: dict[str, Any] = field(default_factory=dict)
    weights: Mapping[str, torch.Tensor] = field(default_factory=dict)
    unread: UserError | None = None
    """Why the state was not read, where the module can answer without it."""

    def __post_init__(self) -> None:
        vars(self.module)[_ATTRIBUTE] = self

    def __reduce__(self) -> Any:
        """A copy or a pickle of the module holds None in place of its session."""
        return type(None), ()

    def open_data(self, config: Config | None = None) -> UserData:
        """Returns the data. For a stored run it is made again, from the same random state."""
        if self.data is None:
            is_legacy = self.state.get("is_legacy", self.unread is None)
            with isolated_randomness(0):
                set_random_state(self.random)
                data = UserData(config or self.config, self.module, is_legacy)
                data.set_up_for_fit(self.module.trainer)
            self.data = data
            saved = self.state.get("checkpoint", {}).get(type(data.datamodule).__qualname__)
            if saved:
                data.datamodule.load_state_dict(copy.deepcopy(saved))
        return self.data

    def read(self, folder: RunFolder, spec: str | None) -> None:
        self.weights = read_weights(folder.weights_file(spec))
        self.state, self.unread = {}, None
        try:
            if folder.state_file(spec).is_file():
                self.state = read_state(folder.state_file(spec), trusting_command(folder))
        except UserError as error:
            if compat.overrides(self.module, "on_load_checkpoint"):
                raise
            self.unread = error

    def checkpoint(self) -> dict[str, Any] | None:
        """Returns what Lightning's ModelCheckpoint would have saved, without the optimizers."""
        if not self.state:
            return None
        checkpoint: dict[str, Any] = copy.deepcopy(self.state["checkpoint"])
        checkpoint.setdefault("state_dict", dict(self.weights))
        hparams = self.module.hparams
        if isinstance(hparams, dict):
            checkpoint |= {"hyper_parameters": dict(hparams)} if hparams else {}
        else:  # An OmegaConf container, which Lightning gives back as one.
            checkpoint |= {"hyper_parameters": hparams, "hparams_type": type(hparams)}
        return checkpoint

    def restore(self) -> None:
        """Puts the kept model into the module, in the order of `load_from_checkpoint`."""
        checkpoint = self.checkpoint()
        if checkpoint is None:
            self.module.load_state_dict(self.weights)
            return
        self.module.on_load_checkpoint(checkpoint)
        is_edited = "state_dict" in self.state["checkpoint"]
        if is_edited:  # The hooks may have left weights out, such as frozen ones.
            self.module.load_state_dict(self.weights, strict=False)
        is_strict = self.module.strict_loading and not is_edited
        self.module.load_state_dict(checkpoint["state_dict"], strict=is_strict)


def session_of(module: Any) -> Session:
    session: Session = vars(module)[_ATTRIBUTE]
    return session


def find_session(model: Any) -> Session | None:
    session: Session | None = vars(model).get(_ATTRIBUTE)
    return session


def dump(trainer: Any, epoch: int, was_swapped: bool) -> dict[str, Any]:
    """Returns a copy of the checkpoint, without what is stored elsewhere or can be rebuilt."""
    checkpoint = compat.dump_checkpoint(trainer, epoch)
    for key in (*NOT_STATE, "optimizer_states", "lr_schedulers"):
        checkpoint.pop(key, None)
    checkpoint["callbacks"] = loadable_states(checkpoint.get("callbacks", {}))
    # Lightning's WeightAveraging would put these back for the test, in place of the scored ones.
    if "current_model_state" in checkpoint and "averaging_state" in checkpoint:
        checkpoint["current_model_state"] = checkpoint["state_dict"]
    state = {"checkpoint": checkpoint}
    if holds_own_weights(checkpoint, trainer.lightning_module):
        weights = checkpoint.pop("state_dict")
        if was_swapped:  # The hooks that swapped weights in for validation will do so for the test.
            state["unswapped_weights"] = weights
    copied: dict[str, Any] = copy.deepcopy(map_tensors(lambda t: t.detach().cpu(), state))
    return copied


def load_kept(model: torch.nn.Module, folder: RunFolder, spec: str | None = None) -> None:
    """Loads the kept model, or the one that was best on another eval spec."""
    session = find_session(model)
    if session is None:
        model.load_state_dict(read_weights(folder.weights_file(spec)))
        return
    session.read(folder, spec)
    session.restore()


def set_up_stored(module: Any, config: Config, folder: RunFolder, spec: str | None = None) -> None:
    """Completes a module that has just been built under the run's seed, as `fit` once did."""
    session = Session(config, module, get_random_state())
    session.read(folder, spec)
    trainer = module.trainer = compat.idle_trainer(compat.package_of(module))
    trainer.strategy.connect(module)
    result = folder.read_result()
    compat.set_progress(trainer, result.best_epoch or 0, result.best_step or 0)
    if not compat.makes_layers_late(module):
        return
    # The user's code may need data that is gone, or a Trainer that runs, and can then raise
    # anything. If a layer is missing for that reason, loading the weights reports it.
    with suppress(Exception):
        session.open_data()
    with suppress(Exception):
        module.setup("fit")
        module.configure_model()


def set_up_untrained(module: Any, datamodule: Any) -> None:
    """Calls the hooks in which a module may make layers, for one that `fit` will not set up."""
    if not compat.is_instance(module, "LightningModule"):
        return
    module.trainer = compat.idle_trainer(compat.package_of(module), datamodule)
    module.trainer.strategy.connect(module)
    random_state = get_random_state()
    # The user's hooks may need a running Trainer. `fit` reports any real fault in them.
    with suppress(Exception):
        module.setup("fit")
        module.configure_model()
    set_random_state(random_state)


def write_checkpoint(context: ExportContext) -> Path:
    """Exports model.ckpt, which `load_from_checkpoint` opens."""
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
    """Returns the module's arguments from the config, except those that are built objects."""
    spec = context.config.model
    if not isinstance(spec, Custom) or not spec.import_path.endswith(type(context.model).__name__):
        return {}
    return {
        name: value
        for name, value in spec.arguments.items()
        if not any(key.endswith(("_target_", "_args_")) for key in flatten({name: value}))
    }
