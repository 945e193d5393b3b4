"""Turns each registered spec into a choice of its Hydra config group."""

import secrets
from datetime import datetime
from typing import Any

from hydra.core.config_store import ConfigStore
from omegaconf import MISSING
from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from pipeline.config.sweeping import CHOICES
from pipeline.plugin.config import LIST_KINDS, TopLevelOptions
from pipeline.plugin.registry import KINDS, Registry
from pipeline.plugin.spec import Spec

PRIMARY_CONFIG = "pipeline"
# Hydra lets a group override only those above it, which decides the order: see Spec.implies.
DEFAULT_CHOICES: dict[str, str | list[str]] = {
    "model": "mlp",
    "scheduler": "constant",
    "optimizer": "adamw",
    "data": "digits",
    "trainer": "lightning",
    "monitor": ["progress", "early_stopping"],
    "eval": ["validation", "test"],
    "exporter": ["torch", "onnx", "mlflow"],
}


def new_folder_name() -> str:
    """Short, sortable, and different for two launches in one second."""
    return f"{datetime.now():%y%m%d-%H%M%S}-{secrets.token_hex(3)}"


def default_values(options: type[BaseModel]) -> dict[str, Any]:
    values = {}
    for name, field in options.model_fields.items():
        default = MISSING if field.is_required() else field.get_default(call_default_factory=True)
        values[field.alias or name] = (
            default_values(type(default))
            if isinstance(default, BaseModel)
            else to_jsonable_python(default, by_alias=True)
        )
    return values


def spec_node(name: str, spec: type[Spec]) -> dict[str, Any]:
    return default_values(spec) | {"name": name}


def store_configs(registry: Registry, overlays: list[str]) -> None:
    store = ConfigStore.instance()
    for kind in KINDS:
        store.repo.pop(kind, None)  # Another project's plugins, in a notebook.
        for name, component in registry.components[kind].items():
            node = spec_node(name, component.spec)
            if implied := component.spec.implies:
                node["defaults"] = [{f"override /{k}@_global_.{k}": v} for k, v in implied.items()]
            package = f"{kind}.{name}" if kind in LIST_KINDS else None
            store.store(name, node, group=kind, package=package, provider="pipeline")
    for (group, name), (target, options) in CHOICES.items():
        store.store(name, {"_target_": target, **default_values(options)}, group=group)
    # In a config of its own, since the primary config's overrides would beat a recipe's.
    sweeping = [{"override /hydra/launcher": "local"}, {"override /hydra/sweeper": "grid"}]
    store.store("pipeline_sweeping", {"defaults": sweeping}, provider="pipeline")
    folder = f"runs/{new_folder_name()}"
    primary = default_values(TopLevelOptions) | {
        "defaults": [
            "_self_",
            "pipeline_sweeping",
            *({kind: choice} for kind, choice in DEFAULT_CHOICES.items()),
            *overlays,
            {"experiment": None},
            {"override hydra/job_logging": "none"},
            {"override hydra/hydra_logging": "none"},
        ],
        "hydra": {
            "run": {"dir": folder},
            "sweep": {"dir": folder},
            # config.yaml holds the same, without credentials.
            "output_subdir": None,
        },
    }
    store.store(PRIMARY_CONFIG, primary, provider="pipeline")
