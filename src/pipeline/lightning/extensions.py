"""Builds the user's callbacks and loggers, and finds which Lightning package a run uses."""

import inspect
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from pipeline.compat.lightning import PACKAGES, import_package, is_instance, package_name, subclass
from pipeline.errors import UserError
from pipeline.lightning.options import Targets, TrainerOptions
from pipeline.machine import import_modules
from pipeline.plugin.config import Config, flatten
from pipeline.plugin.custom import instantiate, locate

_REFUSED = {
    "BatchSizeFinder": "it changes the batch size behind the run's config. Sweep data.batch_size",
    "LearningRateFinder": "it changes the rate behind the run's config. Sweep the rate with -m",
    "ModelPruning": "its checkpoints lose the masks, so a resume would train the pruned weights "
    "again. Prune with torch.nn.utils.prune in your module's __init__, or after training",
}


def build_callbacks(spec: TrainerOptions) -> list[Any]:
    callbacks = []
    for key, node in _entries(spec.callbacks, "trainer.callbacks").items():
        if str(node["_target_"]).endswith("GradientAccumulationScheduler"):
            # A stored config has only text for keys.
            epochs = node.get("scheduling", {})
            node = node | {"scheduling": {int(epoch): n for epoch, n in epochs.items()}}
        callbacks.append(_build(node, key, "Callback"))
    return callbacks


def build_loggers(spec: TrainerOptions, folder: Path) -> list[Any]:
    loggers = []
    for key, node in _entries(spec.loggers, "trainer.loggers").items():
        target = locate(str(node["_target_"]), f"{key}._target_")
        takes_folder = "save_dir" in inspect.signature(target).parameters
        defaults = {"save_dir": str(folder)} if takes_folder else {}
        loggers.append(_build(defaults | node, key, "Logger"))
    return loggers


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
        logger = subclass(_WithFolder, pl.loggers.logger.DummyLogger)()
        logger.log_dir = logger.save_dir = scratch
        yield logger


def refuse_callbacks(spec: TrainerOptions, callbacks: list[Any]) -> None:
    for callback in callbacks:
        name = type(callback).__name__
        for kind, reason in _REFUSED.items():
            if is_instance(callback, kind):
                raise UserError(f"The callback {name} cannot run here: {reason}.")
        averages = is_instance(callback, "WeightAveraging", "StochasticWeightAveraging")
        if averages and spec.is_sharded():
            raise UserError(f"{name} copies the whole model, so it needs trainer.strategy=ddp.")


def choose_package(*users_objects: object) -> Any:
    """The one that these come from; or else the one that is imported already."""
    users = {name: type(value).__name__ for value in users_objects if (name := package_name(value))}
    if len(users) > 1:
        first, second = (f"{users[name]} comes from `{name}`" for name in PACKAGES)
        raise UserError(
            f"{first}, and {second}. These two packages refuse each other's classes. "
            "Use one of them in all your imports and in each _target_."
        )
    name = next(iter([*users, *(name for name in PACKAGES if sys.modules.get(name))]), PACKAGES[0])
    import_modules([name, "torch._dynamo"])
    return import_package(name)


def preload(config: Config) -> None:
    """The user's classes go first, since they decide the package."""
    nodes = {kind: config.as_dict()[kind] for kind in ("model", "data", "trainer")}
    targets = [value for key, value in flatten(nodes).items() if key.endswith("._target_")]
    lists = [node for node in nodes["trainer"].values() if isinstance(node, list)]
    targets += [item.get("_target_") for node in lists for item in node if isinstance(item, dict)]
    for target in targets:
        with suppress(Exception):  # The trial meets the fault, and records it.
            locate(target, "")
    choose_package()


def _entries(nodes: Targets, key: str) -> dict[str, dict[str, Any]]:
    if isinstance(nodes, dict) and "_target_" in nodes:
        return {key: nodes}
    named = nodes.items() if isinstance(nodes, dict) else enumerate(nodes or ())
    entries = {f"{key}.{name}": node for name, node in named if node is not None}
    for name, node in entries.items():
        if not isinstance(node, dict) or "_target_" not in node:
            raise UserError(f"{name} names no class. Write each as {{_target_: module.Class}}.")
    return entries


def _build(node: dict[str, Any], key: str, kind: str) -> Any:
    built = instantiate(node, key)
    if package_name(built) is None or not is_instance(built, kind):
        raise UserError(f"{key}: {type(built).__name__} is not a Lightning {kind}.")
    return built
