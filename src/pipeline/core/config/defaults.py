"""The default choices, and each spec's default values."""

from typing import Any

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from pipeline.core.plugin.spec import Spec

MISSING = "???"
# The order matters for Spec.implies: Hydra lets a group override only the groups above it.
DEFAULT_CHOICES: dict[str, str | list[str]] = {
    "model": "mlp",
    "scheduler": "constant",
    "optimizer": "adamw",
    "data": "digits",
    "trainer": "lightning",
    "modifier": [],
    "monitor": ["progress", "early_stopping"],
    "eval": ["validation", "test"],
    "exporter": ["torch", "onnx", "mlflow"],
}


def default_values(options: type[BaseModel]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for name, field in options.model_fields.items():
        if field.default_factory in (list, dict):  # Pydantic would parse their signatures, slowly.
            values[field.alias or name] = [] if field.default_factory is list else {}
            continue
        default = MISSING if field.is_required() else field.get_default(call_default_factory=True)
        values[field.alias or name] = (
            default_values(type(default))
            if isinstance(default, BaseModel)
            else to_jsonable_python(default, by_alias=True)
        )
    return values


def spec_node(name: str, spec: type[Spec]) -> dict[str, Any]:
    return default_values(spec) | {"name": name}
