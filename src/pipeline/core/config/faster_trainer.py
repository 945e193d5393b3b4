"""Puts a faster trainer in place of the default one, for a sweep or a comparison that names none.

Only declarations decide: the trainer's `in_place_of`, its keys, and the keys that the user set.
"""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress

from pipeline.core.errors import UserError
from pipeline.core.plugin.config import Config
from pipeline.core.plugin.registry import discover
from pipeline.core.plugin.trainer import TrainerSpec


def find_faster_trainer(
    configs: Sequence[Config],
    compose_with: Callable[[str], Sequence[Config]],
    *,
    checks_settings: bool = True,
) -> tuple[str, Sequence[Config]] | None:
    """Returns the name of a trainer that can train all the configs, and the configs under it.

    `compose_with` composes them again with one more override. That must change no setting, as it
    would if a preset of the default trainer or a stored run had set a limit.
    """
    for name, component in discover().components["trainer"].items():
        spec = component.spec
        if issubclass(spec, TrainerSpec) and all(_can_replace(spec, c) for c in configs):
            with suppress(UserError):  # It may refuse another of the settings.
                composed = compose_with(f"trainer={name}")
                expected = (_replaced(config, name, {}).as_dict() for config in configs)
                if not checks_settings or list(expected) == [c.as_dict() for c in composed]:
                    return name, composed
    return None


def with_trainer(config: Config, name: str) -> Config:
    """Returns the config under this trainer, or as it is if the trainer cannot replace its own."""
    spec = discover().find("trainer", name).spec
    if not (issubclass(spec, TrainerSpec) and _can_replace(spec, config)):
        return config
    return _replaced(config, name, spec.options_in_place_of(config))


def _can_replace(spec: type[TrainerSpec], config: Config) -> bool:
    """Returns whether the user named no trainer, and set no key that this one lacks."""
    picked = (f"{key}.name".split(".") for key in config.origin.picked)
    keys = {parts[1] for parts in picked if parts[0] == "trainer"}
    return keys <= spec.model_fields.keys() - {"name"} and spec.in_place_of(config)


def _replaced(config: Config, name: str, options: dict[str, object]) -> Config:
    """Returns the config as if the user had typed this trainer's name and these options."""
    spec = discover().find("trainer", name).spec
    shared = config.trainer.model_dump(include=set(spec.model_fields))
    typed = {"trainer": name} | {f"trainer.{key}": json.dumps(v) for key, v in options.items()}
    return config.model_copy(
        update={
            "trainer": spec.model_validate(shared | options | {"name": name}),
            "overrides": (*config.overrides, *(f"{key}={text}" for key, text in typed.items())),
            "origin": config.origin._replace(picked=tuple(sorted({*config.origin.picked, *typed}))),
        }
    )
