"""Sets Hydra up on the project in the current folder, and composes configs with it."""

import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

import yaml
from hydra import version
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.hydra import Hydra
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException, MissingConfigException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from pipeline.config.overrides import for_hydra, parse_override
from pipeline.config.sources import experiments_source
from pipeline.config.store import PRIMARY_CONFIG, store_configs
from pipeline.config.validate import validate
from pipeline.errors import UserError, suggest
from pipeline.plugin.config import LIST_KINDS, Config
from pipeline.plugin.custom import Custom
from pipeline.plugin.registry import KINDS, discover


@contextmanager
def as_current(composed: DictConfig) -> Iterator[None]:
    """Lets ${hydra:...} resolve outside a job. `set_config` would copy the whole node."""
    holder: Any = HydraConfig.instance()
    previous, holder.cfg = holder.cfg, composed
    try:
        yield
    finally:
        holder.cfg = previous


class Composer:
    """The search order is --config-dir, the project's conf/ and experiments/, then the specs."""

    def __init__(self, config_dir: str | None = None, config_name: str | None = None) -> None:
        self.config_dir, self.config_name = config_dir, config_name
        self.registry = discover()
        project = self.registry.project
        if config_dir is not None and not Path(config_dir).is_dir():
            raise UserError(f"--config-dir: there is no folder '{config_dir}'.")
        folders = [Path(config_dir).absolute()] if config_dir else []
        folders += [project / "conf"] if (project / "conf").is_dir() else []
        if config_name is None and any((folder / "config.yaml").is_file() for folder in folders):
            config_name = "config"
        store_configs(self.registry, overlays=[config_name] if config_name else [])

        version.setbase("1.3")
        search_path = create_config_search_path(None)
        sources = [f"file://{folder}" for folder in folders] + [experiments_source(project)]
        for source in sources:
            search_path.prepend("project", source, SearchPathQuery(provider="schema"))
        # Not through GlobalHydra, which may belong to the user's notebook.
        self.hydra = Hydra("train", ConfigLoaderImpl(search_path))

    def compose(self, overrides: Sequence[str], mode: RunMode = RunMode.RUN) -> DictConfig:
        """The whole Hydra config, with its `hydra` node."""
        quoted = for_hydra(overrides)
        for text in quoted:
            if parse_override(text).is_sweep_override() and mode is RunMode.RUN:
                raise UserError(
                    f"'{text}' has several values. Add -m to sweep over them, "
                    "or write a list as KEY=[a,b] and text as \"KEY='a,b'\"."
                )
        with self.explained(quoted, mode):
            return self._compose(quoted, mode)

    def validate(self, composed: DictConfig) -> Config:
        typed = cast(list[str], OmegaConf.to_container(composed.hydra.overrides.task))
        with as_current(composed):
            config = validate(composed, typed)
        # A user's module may have its own optimizer, which gives way to a recipe's pick too.
        if isinstance(config.model, Custom) and not config.picked("optimizer"):
            loader = self.hydra.config_loader
            defaults = loader.compute_defaults_list(PRIMARY_CONFIG, typed, RunMode.RUN)
            if choice := defaults.overrides.override_choices.get("optimizer"):
                return config.model_copy(update={"overrides": (f"optimizer={choice}", *typed)})
        return config

    def config(self, overrides: Sequence[str]) -> Config:
        return self.validate(self.compose(overrides))

    def _compose(self, overrides: list[str], mode: RunMode) -> DictConfig:
        return self.hydra.compose_config(PRIMARY_CONFIG, overrides, mode)

    @contextmanager
    def explained(self, overrides: list[str], mode: RunMode = RunMode.RUN) -> Iterator[None]:
        """Turns Hydra's errors into messages that name the fix."""
        try:
            with warnings.catch_warnings():
                # conf/optimizer/adamw.yaml is meant to overlay the spec of that name.
                warnings.filterwarnings("ignore", "(?s).*validated against ConfigStore schema")
                warnings.filterwarnings("ignore", "(?s).*Defaults list is missing `_self_`")
                yield
        except MissingConfigException as error:
            raise UserError(self._explain_missing(error)) from error
        except (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError) as error:
            if match := re.search(r"To append to your config use \+(.*)", str(error)):
                self._explain_new_key(match[1], overrides, mode)
            cause = f"\n{error.__cause__}" if error.__cause__ else ""
            raise UserError(f"{error}{cause}".strip()) from error

    def _explain_missing(self, error: MissingConfigException) -> str:
        group, _, name = (error.missing_cfg_file or "").rpartition("/")
        if not group:
            return f"There is no config file '{name}.yaml' in conf/ or in --config-dir."
        folder = "experiments" if group == "experiment" else f"conf/{group}"
        if misnamed := [f for f in Path(folder).glob("*.[yY]*[lL]") if f.stem == name]:
            return f"{group}: Hydra reads only files that end in .yaml. Rename {misnamed[0]}."
        choices = self.hydra.config_loader.get_group_options(group)
        if group in KINDS:
            return self.registry.explain_unknown(group, name, choices)
        return f"{group}: there is no '{name}'. {suggest(name, choices)}"

    def _explain_new_key(self, text: str, overrides: list[str], mode: RunMode) -> None:
        """Hydra's advice is to add a +, which would hide a typo; so see what a + would do."""
        key = text.partition("=")[0]
        if key.startswith("hydra"):
            raise UserError(f"{key}: Hydra has no such key. `--cfg hydra` lists them.")
        with_plus = [f"+{text}" if other == text else other for other in overrides]
        kind, _, rest = key.partition(".")
        name = rest.partition(".")[0]
        if kind in LIST_KINDS and name and not key.endswith(".path"):
            others = [other for other in overrides if not other.startswith(f"{kind}.{name}")]
            in_use = self.compose(others, mode).get(kind) or {}
            if name not in in_use and not any(o.startswith(f"+{kind}.{name}.") for o in others):
                if name in self.registry.components[kind]:
                    raise UserError(f"{key}: '{name}' is not in use. Add +{kind}={name}.")
                hint = suggest(name, in_use, f"{kind}.")
                raise UserError(f"{key}: there is no {kind} '{name}'. {hint}")
        self.validate(self.compose(with_plus, mode))
        raise UserError(f"{key} is a new key, so Hydra needs a plus sign: +{text}")
