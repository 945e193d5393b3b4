"""What a checkpoint holds of Lightning's Trainer, and how a resume gets back to it.

Lightning restores the module, the DataModule and the callbacks. Its own restart of the loops is
not exact, so the rest is done here, once the hooks that a resume repeats have run.
"""

import copy
from typing import Any, TypeGuard

import torch

from pipeline.components.data.custom.hidden_state import StateWatch
from pipeline.components.data.randomness import get_random_state, set_random_state
from pipeline.components.models.build import take_waiting_weights
from pipeline.components.trainers.forking import BATCH_KEYS, adapt_state
from pipeline.components.trainers.lightning.optimization import Optimization, has_own_schedule
from pipeline.components.trainers.lightning.options import choose_package
from pipeline.components.trainers.ranks import map_tensors
from pipeline.core.compat import lightning as compat
from pipeline.core.errors import UserError
from pipeline.core.plugin.trainer import ForkContext, Supervisor

# Fine-tuning callbacks set these flags once, so a resume must bring them back.
_LAYER_FLAGS = ("training", "track_running_stats")
NOT_STATE = (
    *("loops", "hyper_parameters", "hparams_type"),
    *("datamodule_hyper_parameters", "datamodule_hparams_type"),
)


def save(trainer: Any, groups_at_epoch_start: list[int]) -> dict[str, Any]:
    """Returns all that a resume needs of the Trainer, except the weights."""
    module = trainer.lightning_module
    checkpoint = compat.dump_checkpoint(trainer)
    for key in NOT_STATE:
        checkpoint.pop(key, None)
    # A module's on_save_checkpoint may drop these, to keep its own files small.
    checkpoint["optimizer_states"] = [optimizer.state_dict() for optimizer in trainer.optimizers]
    checkpoint["lr_schedulers"] = [c.scheduler.state_dict() for c in trainer.lr_scheduler_configs]
    callback_states = [(c.state_key, c.state_dict()) for c in trainer.callbacks]
    checkpoint["callbacks"] = {key: state for key, state in callback_states if state}
    if holds_own_weights(checkpoint, module):
        checkpoint.pop("state_dict", None)  # The run saves the weights itself.
    names = {parameter: name for name, parameter in module.named_parameters()}
    of_this_rank = {
        "epoch_sums": compat.epoch_sums(trainer),
        "metrics": compat.metric_states(module),
        "buffers": _non_persistent_buffers(module),
    }
    return {
        "checkpoint": checkpoint,
        "precision": trainer.precision_plugin.state_dict(),
        "callback_metrics": dict(trainer.callback_metrics),
        "by_rank": _of_each_rank(trainer, of_this_rank),
        "batches": compat.batches_done(trainer),
        "should_stop": trainer.should_stop and trainer.current_epoch < (trainer.min_epochs or 0),
        "groups": [
            [[names.get(p) for p in group["params"]] for group in optimizer.param_groups]
            for optimizer in trainer.optimizers
        ],
        "groups_at_epoch_start": groups_at_epoch_start,
        "requires_grad": {name: parameter.requires_grad for parameter, name in names.items()},
        "layers": {
            name: {flag: vars(layer)[flag] for flag in _LAYER_FLAGS if flag in vars(layer)}
            for name, layer in module.named_modules()
        },
    }


def _of_each_rank(trainer: Any, state: dict[str, Any]) -> list[Any]:
    # A metric that was called on a training batch may hold tensors of that batch's graph.
    detached = map_tensors(lambda tensor: tensor.detach().cpu(), state)
    states = [copy.deepcopy(detached)] * trainer.world_size
    if trainer.world_size > 1:
        torch.distributed.all_gather_object(states, states[0])
    return states


def _non_persistent_buffers(module: Any) -> dict[str, torch.Tensor]:
    """Returns the buffers that `state_dict` leaves out. Training may change them all the same."""
    saved = module.state_dict().keys()
    return {name: buffer for name, buffer in module.named_buffers() if name not in saved}


def _load_buffers(module: Any, buffers: dict[str, torch.Tensor]) -> None:
    for path, saved in buffers.items():
        layer_path, _, name = path.rpartition(".")
        layer = module.get_submodule(layer_path)
        buffer = getattr(layer, name, None)
        if not hasattr(layer, name):  # The layer registers it at its first batch.
            layer.register_buffer(name, saved.to(module.device), persistent=False)
        elif _can_hold(buffer, saved):  # In place, since other layers may share the tensor.
            buffer.detach().copy_(saved)
        else:
            setattr(layer, name, saved.to(module.device))


def _can_hold(buffer: torch.Tensor | None, saved: torch.Tensor) -> TypeGuard[torch.Tensor]:
    if buffer is None or buffer.layout != torch.strided or not buffer.is_contiguous():
        return False
    return (buffer.shape, buffer.dtype) == (saved.shape, saved.dtype)


def loadable_states(callbacks: dict[str, Any]) -> dict[str, Any]:
    """Returns the callbacks' states without SpikeDetection's, which Lightning fails to load."""
    return {key: state for key, state in callbacks.items() if "bad_batches_path" not in state}


def is_legacy(saved: dict[str, Any] | None) -> bool:
    """Whether the run began in format 2 or earlier, and so goes on by the rules of that time."""
    return bool(saved and saved.get("is_legacy", True))


def holds_own_weights(checkpoint: dict[str, Any], module: Any) -> bool:
    """Whether the hooks have left the checkpoint's `state_dict` as the module gave it."""
    return _addresses(checkpoint.get("state_dict", {})) == _addresses(module.state_dict())


def upgraded(saved: dict[str, Any], version: str) -> dict[str, Any]:
    """Converts the state of format 1, which kept each part under a name of its own."""
    if "parts" not in saved:
        return saved
    parts = dict(saved["parts"])

    def numbered(kind: str) -> list[Any]:
        return [parts.pop(name) for name in list(parts) if name.startswith(f"{kind} ")]

    checkpoint = {
        "global_step": saved["global_step"],
        "pytorch-lightning_version": version,
        "optimizer_states": numbered("optimizer"),
        "lr_schedulers": numbered("scheduler"),
    }
    ours = {name: parts.pop(name, None) for name in ("scheduler", "precision")}
    return ours | {
        "checkpoint": checkpoint | {"callbacks": parts} | saved["module"],
        "callback_metrics": saved["callback_metrics"],
    }


def adapt_to_fork(fork: ForkContext) -> None:
    version = choose_package(fork.model).__version__
    saved = fork.checkpoint["trainer"] = upgraded(fork.checkpoint["trainer"], version)
    checkpoint, position = saved["checkpoint"], fork.checkpoint["position"]
    first, *others = checkpoint["optimizer_states"] or [{}]
    carried = adapt_state(fork, first)
    if carried is not None and checkpoint["lr_schedulers"] and fork.changed("scheduler"):
        raise has_own_schedule(fork.model)
    if carried is None:
        checkpoint |= {"optimizer_states": [], "lr_schedulers": []}
    elif first:
        checkpoint["optimizer_states"] = [carried, *others]
    if fork.changed("optimizer"):
        saved.pop("groups", None)
    if fork.changed(*BATCH_KEYS):
        saved["has_new_batch_size"] = True
        if saved.get("order"):
            raise UserError(
                f"A fork cannot change {fork.changed(*BATCH_KEYS)[0]}: an earlier release saved "
                "the position of this run's loader."
            )
        for loaders in saved.get("loaders") or ():
            _resize_batches(loaders, fork.checkpoint["position"] - position)


def _resize_batches(loaders: dict[str, Any], moved_by: int) -> None:
    """Keeps one rank's replay of its loaders from bringing the earlier batch size back."""
    epoch = loaders["epoch"]
    loaders["fetched"] += moved_by
    epoch.pop("first_batch", None)
    for state in (loaders["now"], epoch.get("loaders", {}), *loaders["as_taken"]):
        for path in [path for path in state if path.endswith(".batch_size")]:
            del state[path]


class Resume:
    """Takes a Trainer back to a checkpoint. Its methods stand in the order of their calls."""

    def __init__(
        self, saved: dict[str, Any], module: Any, supervisor: Supervisor, has_hooks: bool
    ) -> None:
        self.saved, self.module, self.has_hooks = saved, module, has_hooks
        self.position, self.steps = supervisor.position, supervisor.steps
        self.checkpoint: dict[str, Any] = {"epoch": supervisor.epoch} | saved["checkpoint"]
        self._given: dict[str, Any] = {}
        self.checkpoint["callbacks"] = loadable_states(self.checkpoint["callbacks"])
        if has_hooks:
            self.weights = take_waiting_weights(module) or copy.deepcopy(module.state_dict())
            self.checkpoint.setdefault("state_dict", self.weights)
            self.checkpoint |= {"hyper_parameters": dict(module.hparams)} if module.hparams else {}

    def for_lightning(self) -> dict[str, Any]:
        self._given = self._copy()
        return self._given

    def hold_back_optimizers(self) -> None:
        """Keeps Lightning from loading the optimizers before all parameter groups are there."""
        self._given |= {"optimizer_states": [], "lr_schedulers": []}

    def on_train_start(self, trainer: Any) -> None:
        """Call it when the supervisor has set the random state, which repeated hooks may use up."""
        self._random_state = get_random_state()
        self._add_groups(trainer, as_epoch_began=self.position > 0)

    def restore(self, trainer: Any, optimization: Optimization, data: StateWatch) -> None:
        saved = self.saved
        if "by_rank" in saved:  # Format 2 held these only for a single rank.
            saved |= saved["by_rank"][trainer.global_rank]
        if self.has_hooks:
            self._undo_repeated_hooks(trainer)
        _load_buffers(self.module, saved.get("buffers", {}))
        self._add_groups(trainer)
        # Optimizers load first, so that a schedule has the last word on the rate.
        trainer.strategy.load_optimizer_state_dict(self.checkpoint)
        schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
        for part, state in [
            *zip(schedulers, self.checkpoint["lr_schedulers"], strict=False),
            (trainer.precision_plugin, saved["precision"]),
        ]:
            if state:
                part.load_state_dict(state)
        optimization.load_state_dict(saved)
        trainer.callback_metrics.update(saved["callback_metrics"])
        trainer.should_stop = saved.get("should_stop", False)
        if trainer.is_global_zero:
            data.warn_if_lost(saved.get("data_changes", ()))
        set_random_state(self._random_state)

    def skip_batches(self, trainer: Any) -> None:
        """Counts the batches from before the checkpoint as done, once the epoch has begun."""
        total = self.saved.get("batches", self.position)
        compat.skip_batches(trainer, self.position, total, self.steps)

    def _add_groups(self, trainer: Any, *, as_epoch_began: bool = False) -> None:
        """Adds the parameter groups that came during training, unless a hook has done so."""
        parameters = dict(self.module.named_parameters())
        for index, groups in enumerate(self.saved.get("groups", ())):
            optimizer = trainer.optimizers[index]
            count = self.saved["groups_at_epoch_start"][index] if as_epoch_began else len(groups)
            for names in groups[len(optimizer.param_groups) : count]:
                optimizer.add_param_group({"params": [parameters[name] for name in names]})

    def _undo_repeated_hooks(self, trainer: Any) -> None:
        if self.position:  # on_train_epoch_start has run a second time, and may have counted.
            checkpoint = self._copy()
            self.module.on_load_checkpoint(checkpoint)
            data_state = checkpoint.get(type(trainer.datamodule).__qualname__)
            if data_state:
                trainer.datamodule.load_state_dict(copy.deepcopy(data_state))
            for callback in trainer.callbacks:
                state = checkpoint["callbacks"].get(callback.state_key)
                if state:
                    callback.load_state_dict(copy.deepcopy(state))
        if not hasattr(next(self.module.parameters()), "device_mesh"):
            self.module.load_state_dict(self.weights)
        trainable = self.saved.get("requires_grad", {})
        for name, parameter in self.module.named_parameters():
            parameter.requires_grad = trainable.get(name, parameter.requires_grad)
        for name, layer in self.module.named_modules():
            vars(layer).update(self.saved.get("layers", {}).get(name, {}))
            state = self.saved.get("metrics", {}).get(name)
            if state:
                vars(layer).update(state)
                layer.to(self.module.device)

    def _copy(self) -> dict[str, Any]:
        """Returns a shallow copy of the checkpoint, since users' hooks may remove keys from it."""
        return self.checkpoint | {"state_dict": copy.copy(self.checkpoint["state_dict"])}


def _addresses(weights: dict[str, Any]) -> dict[str, int]:
    return {k: v.data_ptr() if isinstance(v, torch.Tensor) else id(v) for k, v in weights.items()}
