"""The kept model of a user's LightningModule, which is Lightning's whole checkpoint.

Its weights lie in model.safetensors. The rest, with what `on_save_checkpoint` added, lies in
model.state. Runs of format 2 have only the weights.
"""

import copy
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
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
from pipeline.core.errors import UserError
from pipeline.core.plugin.config import Config
from pipeline.store.checkpoints import read_state
from pipeline.store.folder import RunFolder
from pipeline.store.tensors import read_weights
from pipeline.store.trust import trusting_command

_ATTRIBUTE = "_pipeline_session"


@dataclass
class Session:
    """What belongs to a user's module outside `fit`: its data, its Trainer and its kept state."""

    config: Config
    module: Any
    random: dict[str, Any]
    """The generators after training, or for a rebuilt module just after it was built."""
    data: UserData | None = None
    trainer: Any = None
    """The Trainer that trained it, if that was in this process and on one rank."""
    observers: dict[tuple[str, int], Any] = field(default_factory=dict)
    """By eval spec and step, the outputs behind the kept scores, to draw the plots from."""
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
        """For a stored run, makes the data again with the draws that it was made with."""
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
        """As Lightning's ModelCheckpoint would have saved it, less the optimizers."""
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
    """A copy of the checkpoint, without what the weights and the module give back."""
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
    # The module may need the data, which may be gone, or a Trainer that runs. If a layer is
    # missing for that reason, loading the weights reports it.
    with suppress(Exception):
        session.open_data()
    with suppress(Exception):
        module.setup("fit")
        module.configure_model()
