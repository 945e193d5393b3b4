"""Loads the project's config files for Hydra.

It serves experiments/ as the `experiment` group, records which keys the user's files set, and
completes presets that were written for Hydra alone.
"""

import re
from pathlib import Path
from typing import Any

from hydra.core.object_type import ObjectType
from hydra.plugins.config_source import ConfigResult
from omegaconf import DictConfig, OmegaConf

from pipeline.core.compat.hydra import FileConfigSource, Loader, MergedFile, SourcesRegistry
from pipeline.core.config.choices import NEW_FOLDER, OVERLAID, new_folder_name
from pipeline.core.config.defaults import DEFAULT_CHOICES, spec_node
from pipeline.core.plugin.config import LIST_KINDS, TopLevelOptions, flatten
from pipeline.core.plugin.custom import CLASS_DEFAULTS, Custom
from pipeline.core.plugin.registry import KINDS, discover

_PICKED = "hydra.runtime.choices.picked"
"""The keys that the user's files set. Every launcher passes the `hydra` node on to its jobs."""
CLASS_KEYS = "_class_keys_"
"""Lists the keys of a preset that go to its class, although the spec has keys of those names."""
_PASSED_ON = ("batch_size", "lr", "weight_decay")  # The spec itself gives these to the class.
_SPEC_KEYS = (
    "_target_",
    "init_from",
    "init_layers",
    "new_head",
    "split_seed",
    "groups",
    *_PASSED_ON,
)
_TEMPLATE_KEYS = {"callbacks": "callbacks", "logger": "loggers"}
_LIGHTNING_TRAINER = re.compile(r"(pytorch_)?lightning\.[\w.]*Trainer")


def _recipe_path(config_path: str) -> str | None:
    group, slash, rest = config_path.partition("/")
    return f"experiments{slash}{rest}" if group == "experiment" else None


class ExperimentsSource(FileConfigSource):
    def __init__(self, provider: str, path: str) -> None:
        super().__init__(provider, path)
        self.files = FileConfigSource(provider, self.path)

    @staticmethod
    def scheme() -> str:
        return "experiments"

    def load_config(self, config_path: str) -> ConfigResult:
        recipe = self.files.load_config(_recipe_path(config_path) or config_path)
        # A recipe sets top-level keys whether or not it has Hydra's package header.
        recipe.header["package"] = recipe.header.get("package") or "_global_"
        return recipe

    def is_group(self, config_path: str) -> bool:
        path = _recipe_path(config_path)
        return path is not None and (path == "experiments" or self.files.is_group(path))

    def is_config(self, config_path: str) -> bool:
        path = _recipe_path(config_path)
        return path is not None and self.files.is_config(path)

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        path = _recipe_path(config_path)
        return self.files.list(path, results_filter) if path and self.files.is_group(path) else []


class ProjectLoader(Loader):
    def __init__(self, folders: list[Path], project: Path) -> None:
        SourcesRegistry.instance().register(ExperimentsSource)
        super().__init__([*(f"file://{folder}" for folder in folders), f"experiments://{project}"])
        self._new_folder = f"runs/{new_folder_name()}"

    def load_configuration(self, *arguments: Any, **options: Any) -> DictConfig:
        composed = super().load_configuration(*arguments, **options)
        for node in (composed.hydra.run, composed.hydra.sweep):
            if ("dir", NEW_FOLDER) in node.items_ex(resolve=False):
                node.dir = self._new_folder
        return composed

    def after_merge(self, composed: DictConfig, files: list[MergedFile]) -> None:
        picked = list(OmegaConf.select(composed, _PICKED, default=()))
        for file in files:
            if file.provider not in ("pipeline", OVERLAID) and isinstance(file.content, dict):
                values = {key: value for key, value in file.content.items() if key != "defaults"}
                picked += flatten({file.package: values} if file.package else values)
                groups = [group.removeprefix("/") for group in file.groups]
                picked += groups
                if "monitor" in groups:
                    picked += [f"monitor.{name!s}.name" for name in composed.get("monitor") or ()]
        OmegaConf.update(composed, _PICKED, picked, merge=False)
        for kind in KINDS:
            node = composed.get(kind)
            if kind not in LIST_KINDS and isinstance(node, DictConfig) and "_target_" in list(node):
                _complete_preset(kind, node, [file.path for file in files])
        _adopt_template_keys(composed)


def _adopt_template_keys(composed: DictConfig) -> None:
    """Accepts top-level `callbacks` and `logger`, and a null `seed`, as Hydra templates have."""
    written = dict(composed.items_ex(resolve=False))
    if "seed" in written and written["seed"] is None:
        composed.seed = TopLevelOptions.model_fields["seed"].default
    trainer = written.get("trainer")
    options = dict(trainer.items_ex(resolve=False)) if isinstance(trainer, DictConfig) else {}
    for theirs, ours in _TEMPLATE_KEYS.items():
        if theirs in written and options.get(ours) == []:
            if written[theirs]:
                composed.trainer[ours] = f"${{{theirs}}}"
            else:
                del composed[theirs]


def _complete_preset(kind: str, node: DictConfig, merged: list[str]) -> None:
    """Adds our defaults to a preset that has a `_target_` and builds on no component."""
    values: Any = OmegaConf.to_container(node)
    components = discover().components[kind]
    name = str(values.get("name"))
    named = components.get(name)
    if named and (issubclass(named.spec, Custom) or f"{kind}/{name}" in merged):
        return
    if _LIGHTNING_TRAINER.fullmatch(str(values["_target_"])):
        del node["_target_"]
        name = str(DEFAULT_CHOICES[kind])
    elif "custom" in components:
        name = "custom"
    else:
        return
    defaults = spec_node(name, components[name].spec)
    node.update({key: value for key, value in defaults.items() if key not in values})
    if name != "custom":
        return
    node.pop("_partial_", None)  # We call the class ourselves, with the remaining arguments.
    shared = [key for key in values if key in defaults and key not in _SPEC_KEYS]
    if shared:
        node[CLASS_KEYS] = shared
    if kind == "data" and "batch_size" not in values:
        node[CLASS_DEFAULTS] = ["batch_size"]
    if kind in ("data", "model"):  # This is the default of Hydra's `instantiate`.
        node.setdefault("_convert_", "none")
