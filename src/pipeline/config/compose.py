"""Sets Hydra up on the project in the current folder, and composes configs with it."""

import os
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import yaml
from hydra.errors import HydraException, MissingConfigException
from hydra.types import RunMode
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from pipeline.compat.hydra import Hydra, as_current
from pipeline.config import lightning_cli
from pipeline.config.loader import ProjectLoader
from pipeline.config.overrides import for_hydra, parse_override
from pipeline.config.resolve import resolve
from pipeline.config.sources import experiments_source
from pipeline.config.store import PRIMARY_CONFIG, store_configs
from pipeline.errors import UserError, suggest
from pipeline.plugin.config import LIST_KINDS, Config
from pipeline.plugin.registry import KINDS, discover


class Composer:
    """The search order is --config-dir, the project's conf/ and experiments/, then the specs.

    When `config_dir` is a run's folder, that run's config takes the place of the defaults.
    """

    def __init__(self, config_dir: str | None = None, config_name: str | None = None) -> None:
        self.config_dir, self.config_name = config_dir, config_name
        self.registry = discover()
        project = self.registry.project
        if config_dir is not None and not Path(config_dir).is_dir():
            raise UserError(f"--config-dir: there is no folder '{config_dir}'.")
        folders = [Path(config_dir).absolute()] if config_dir else []
        run = folders.pop() if folders and (folders[0] / "result.json").is_file() else None
        folders += [project / "conf"] if (project / "conf").is_dir() else []
        if config_name is None and any((folder / "config.yaml").is_file() for folder in folders):
            config_name = "config"
        overlay = None if run else config_name
        cli_settings = lightning_cli.read_file(folders, overlay) if overlay else None
        self._reads_lightning_cli = cli_settings is not None
        translated = lightning_cli.translate(cli_settings) if cli_settings else None
        store_configs(self.registry, folders, overlay, run, translated)
        # Not through GlobalHydra, which may belong to the user's notebook.
        self.loader = ProjectLoader(
            [*(f"file://{f}" for f in folders), experiments_source(project)]
        )
        self.hydra = Hydra("train", self.loader)

    def in_our_keys(self, overrides: Sequence[str]) -> list[str]:
        """With a LightningCLI file, an override may also name a key as that file does."""
        if not self._reads_lightning_cli:
            return list(overrides)
        return [lightning_cli.our_override(text) for text in overrides]

    def compose(self, overrides: Sequence[str], mode: RunMode = RunMode.RUN) -> DictConfig:
        """The whole Hydra config, with its `hydra` node."""
        quoted = for_hydra(self.in_our_keys(overrides))
        for text in quoted:
            if parse_override(text).is_sweep_override() and mode is RunMode.RUN:
                raise UserError(
                    f"'{text}' has several values. Add -m to sweep over them, "
                    "or write a list as KEY=[a,b] and text as \"KEY='a,b'\"."
                )
        with self.explained(quoted, mode):
            composed = self.loader.load_configuration(PRIMARY_CONFIG, quoted, mode)
            if mode is RunMode.RUN:
                with as_current(composed):
                    folder = os.path.abspath(Path(str(composed.hydra.run.dir)).expanduser())  # noqa: PTH100
                composed.hydra.runtime.output_dir = folder.replace("${", r"\${")
            return composed

    def config(self, overrides: Sequence[str]) -> Config:
        return resolve(self.compose(overrides))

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
        choices = self.loader.get_group_options(group)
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
        resolve(self.compose(with_plus, mode))
        raise UserError(f"{key} is a new key, so Hydra needs a plus sign: +{text}")
