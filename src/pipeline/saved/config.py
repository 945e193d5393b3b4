"""Reads a stored config where some of the run's plugins may be absent."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import ConfigDict

from pipeline.config.overrides import apply_overrides
from pipeline.config.validate import parse, parse_spec
from pipeline.errors import UserError
from pipeline.plugin.config import LIST_KINDS, Config, TopLevelOptions
from pipeline.plugin.evaluation import EvalSpec
from pipeline.plugin.registry import KINDS, discover
from pipeline.plugin.spec import Spec
from pipeline.record.folder import RunFolder


class Absent(Spec):
    """Holds the settings of a component that cannot be had here, and says why when it is used."""

    model_config = ConfigDict(extra="allow")

    why_absent: str

    def __getattr__(self, name: str) -> Any:
        if name in (self.model_extra or {}):
            return (self.model_extra or {})[name]
        if name.startswith("_"):
            raise AttributeError(name)
        raise UserError(self.why_absent)


def read_config(
    folder: RunFolder, overrides: Sequence[str] = (), changeable: Collection[str] = ()
) -> Config:
    """Only the components that `overrides` touch have to be valid."""
    touched = [override_key(text) for text in overrides]
    stored = folder.read_settings()
    settings = apply_overrides(stored, overrides)
    project = Path(folder.read_result().project)
    top_level = {key: value for key, value in settings.items() if key not in KINDS}
    fields = dict(parse(TopLevelOptions, top_level, "", project, siblings=changeable))
    for key in touched:
        if key.partition(".")[0] not in changeable:
            keys = ", ".join(changeable)
            raise UserError(f"{key}: the run is already trained. Only these can change: {keys}.")

    def component(kind: str, key: str, node: Any) -> Spec:
        if not isinstance(node, Mapping):
            raise UserError(f"{key}: expected a group of settings, got {node!r}.")
        try:
            return _parse(kind, key, node, project)
        except UserError as error:
            if any(f"{typed}.".startswith(f"{key}.") for typed in touched):
                raise
            return Absent.model_validate({**node, "why_absent": _why(kind, node, error, project)})

    for kind in KINDS:
        node = settings.get(kind) or {}
        if kind in LIST_KINDS:
            fields[kind] = {n: component(kind, f"{kind}.{n}", e) for n, e in node.items() if e}
        else:
            fields[kind] = component(kind, kind, node)
    return Config.model_construct(**fields, overrides=(*folder.read_result().overrides, *overrides))


def override_key(text: str) -> str:
    return text.lstrip("+~").partition("=")[0]


def _parse(kind: str, key: str, node: Mapping[str, Any], project: Path) -> Spec:
    name = node.get("name") or key.partition(".")[2]
    if kind == EvalSpec.kind and name not in discover().components[kind] and not node.get("name"):
        return parse(EvalSpec, node, key, project)
    return parse_spec(kind, {**node, "name": name}, key, project)


def _why(kind: str, node: Mapping[str, Any], error: UserError, project: Path) -> str:
    if node.get("name") in discover().components[kind]:
        return f"The run's settings no longer fit {kind}={node['name']}. {error}"
    return (
        f"This needs the plugin {kind}={node.get('name')}, which is not here. Install it, or work "
        f"in a folder that has it in plugins/; the run began in {project}."
    )
