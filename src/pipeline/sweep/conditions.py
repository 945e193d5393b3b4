"""Gives each point of a sweep only the keys that its choices have.

Under `optimizer=adamw,sgd`, the points with adamw have no `optimizer.momentum`. A key that no
choice has stays in every point, so that it is reported as any unknown key is.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Any

from omegaconf import DictConfig, OmegaConf

from pipeline.core.console import say
from pipeline.core.errors import UserError
from pipeline.core.plugin.config import LIST_KINDS
from pipeline.core.plugin.registry import KINDS, discover
from pipeline.sweep.ranking import key_of, may_choose_group

Choices = tuple[str, ...]
"""The overrides of a point that choose from groups, such as optimizer=sgd."""


def settings_of(composed: DictConfig) -> dict[str, Any]:
    nodes = ((str(key), node) for key, node in composed.items_ex(resolve=False) if key != "hydra")
    return {key: OmegaConf.to_container(node) for key, node in nodes if OmegaConf.is_config(node)}


def has_key(settings: dict[str, Any], override: str) -> bool:
    """Returns whether the chosen components have the key that this override sets."""
    kind, *path = key_of(override).split(".")
    if kind not in KINDS or not path:
        return True
    node = settings.get(kind) or {}
    if kind in LIST_KINDS:  # A plus sign adds the entry.
        return override.startswith("+") or path[0] in node
    if path[0] in node:
        return True
    component = discover().components[kind].get(str(node.get("name")))
    if component is None:
        return True
    # A user's own class is given any key that is added with a plus sign.
    takes_any = override.startswith("+") and component.spec.model_config.get("extra") == "allow"
    return takes_any or path[0] in component.spec.model_fields


class ConditionalKeys:
    def __init__(
        self, compose: Callable[[Choices], DictConfig], points: Iterable[Sequence[str]]
    ) -> None:
        """`points` must show each choice, with every key."""

        @cache
        def settings(choices: Choices) -> dict[str, Any] | None:
            try:
                return settings_of(compose(choices))
            except UserError:  # The check of the trials reports it, and names the point.
                return None

        self._settings = settings
        examples = {_choices(point): point for point in points}
        owners: dict[str, list[Choices]] = {}
        others: dict[str, list[Choices]] = {}
        for choices, point in examples.items() if len(examples) > 1 else ():
            for text in point:
                side = owners if self._has(choices, text) else others
                side.setdefault(key_of(text), []).append(choices)
        self.keys = [key for key in owners if key in others]
        """The keys that only some choices have."""
        for key in self.keys:
            shared = {text for choices in others[key] for text in choices}
            own = (text for choices in owners[key] for text in choices if text not in shared)
            named = " or ".join(dict.fromkeys(own)) or "the choices that have it"
            say(f"{key} is set only with {named}.")

    def _has(self, choices: Choices, override: str) -> bool:
        settings = self._settings(choices)
        return settings is None or has_key(settings, override)

    def applied_to(self, point: Sequence[str]) -> list[str]:
        """Returns the point without the keys that its choices lack."""
        if not self.keys:
            return list(point)
        choices = _choices(point)
        return [text for text in point if key_of(text) not in self.keys or self._has(choices, text)]


def _choices(point: Sequence[str]) -> Choices:
    return tuple(text for text in point if may_choose_group(key_of(text)))
