"""The one way from what Hydra composed to a run's config, under every command and launcher."""

import re
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, cast

from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import filter_overrides
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from pipeline.compat.hydra import as_current
from pipeline.config.defaults import spec_node
from pipeline.config.loader import CLASS_KEYS
from pipeline.config.overrides import picked_keys
from pipeline.config.references import texts
from pipeline.config.tracing import find_references
from pipeline.config.validate import validate
from pipeline.errors import UserError
from pipeline.plugin.config import Config, Origin, TopLevelOptions, is_within
from pipeline.plugin.custom import CLASS_DEFAULTS, KEYWORDS
from pipeline.plugin.registry import KINDS, discover

_OUR_KEYS = (*TopLevelOptions.model_fields, *KINDS)


def resolve(composed: DictConfig, overrides: Sequence[str] | None = None) -> Config:
    """Within a job, `composed` may lack its `hydra` node."""
    with as_current(composed) if "hydra" in composed else nullcontext():
        hydra: Any = HydraConfig.get()
        if overrides is None:
            overrides = filter_overrides(
                cast(list[str], OmegaConf.to_container(hydra.overrides.task))
            )
        picked = [*hydra.runtime.choices.picked, *picked_keys(overrides)]
        try:
            config = _validated(composed, hydra, overrides, picked)
            if _apply_suggestions(composed, config):
                suggested = _validated(composed, hydra, overrides, picked)
                origin = config.origin._replace(references=suggested.origin.references)
                config = suggested.model_copy(update={"origin": origin})
        except OmegaConfBaseException as error:
            raise UserError(f"{error.full_key}: {str(error).splitlines()[0]}") from error
    return config


def _validated(
    composed: DictConfig, hydra: DictConfig, overrides: Sequence[str], picked: list[str]
) -> Config:
    written: dict[str, Any] = {
        str(key): OmegaConf.to_container(node) if OmegaConf.is_config(node) else node
        for key, node in composed.items_ex(resolve=False)
        if key != "hydra"
    }
    keys = [key for key in written if key in _OUR_KEYS or not _is_used(key, written, hydra)]
    values = {key: _plain(composed, key) if key in _OUR_KEYS else written[key] for key in keys}
    references = find_references(composed, written, values)
    for kind in KINDS:
        if isinstance(node := values.get(kind), dict):
            _separate_arguments(kind, node, references, picked)
    picked = [key for key in picked if key.partition(".")[0] in _OUR_KEYS]
    origin = Origin(tuple(picked), references, hydra.runtime.choices.has_first_defaults)
    return validate(values, overrides, origin=origin, infer_picks=True)


def _plain(composed: DictConfig, key: str) -> Any:
    node = composed[key]
    return OmegaConf.to_container(node, resolve=True) if OmegaConf.is_config(node) else node


def _is_used(key: str, written: dict[str, Any], hydra: DictConfig) -> bool:
    """Whether something interpolates this top-level key of the user's own."""
    others = texts([node for name, node in written.items() if name != key])
    others |= {
        place: text
        for place, text in texts(OmegaConf.to_container(hydra)).items()
        if not place.startswith(("overrides.", "job.override_dirname"))  # They repeat the rest.
    }
    resolver = r"(?!oc\.env:|hydra:)([\w.]+:([^}]*[\s,])?)?"
    use = re.compile(rf"\$\{{\s*{resolver}\.*{re.escape(key)}(?![\w:])")
    return any(map(use.search, others.values()))


def _separate_arguments(
    kind: str, node: dict[str, Any], references: dict[str, str], picked: list[str]
) -> None:
    """Moves a preset's arguments out of the way of our own keys of the same names."""
    for name in node.pop(CLASS_KEYS, ()):
        if name in node:
            node.setdefault(KEYWORDS, {})[name] = node.pop(name)
        for key in [key for key in references if is_within(key, f"{kind}.{name}")]:
            references[key.replace(kind, f"{kind}.{KEYWORDS}", 1)] = references.pop(key)
        node.setdefault("name", "custom")
    if left := [name for name in node.pop(CLASS_DEFAULTS, ()) if f"{kind}.{name}" not in picked]:
        node[CLASS_DEFAULTS] = left


def _apply_suggestions(composed: DictConfig, config: Config) -> bool:
    suggested = {key: v for _, spec in config.specs() for key, v in spec.suggest(config).items()}
    for key in sorted(suggested, key=lambda key: key not in KINDS):
        kind, _, option = key.partition(".")
        if key in config.origin.picked or (option and config.picked(key)):
            continue
        if key in KINDS:
            node = spec_node(suggested[key], discover().find(kind, suggested[key]).spec)
            kept = [name for name in composed[kind] if config.picked(f"{kind}.{name}")]
            with open_dict(composed):
                composed[kind] = node | {name: composed[kind][name] for name in kept}
        elif not option or (
            option.partition(".")[0] in composed[kind]
            and suggested.get(kind) in (None, composed[kind].get("name"))
        ):
            OmegaConf.update(composed, key, suggested[key])
    return bool(suggested)
