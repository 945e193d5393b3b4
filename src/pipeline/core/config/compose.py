"""Composes configs with Hydra for the current project, and resolves them into a Config.

Every command and launcher goes through `resolve`, so a config means the same in all of them.
"""

import os
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, cast

import yaml
from hydra.core.config_loader import ConfigLoader
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.types import Override
from hydra.core.utils import filter_overrides
from hydra.errors import HydraException, MissingConfigException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import GrammarParseError, OmegaConfBaseException

from pipeline.core.compat.hydra import Hydra, as_current, override_dirname, with_values
from pipeline.core.config import arithmetic, lightning_cli
from pipeline.core.config.choices import PRIMARY_CONFIG, store_configs
from pipeline.core.config.defaults import spec_node
from pipeline.core.config.loader import CLASS_KEYS, ProjectLoader
from pipeline.core.config.overrides import for_hydra, parse_override, picked_keys
from pipeline.core.config.references import escape, find_references, texts
from pipeline.core.config.validate import validate
from pipeline.core.errors import UserError, suggest
from pipeline.core.plugin.config import LIST_KINDS, Config, Origin, TopLevelOptions, is_within
from pipeline.core.plugin.custom import CLASS_DEFAULTS, KEYWORDS
from pipeline.core.plugin.registry import KINDS, discover

_OUR_KEYS = (*TopLevelOptions.model_fields, *KINDS)


def resolve(composed: DictConfig, overrides: Sequence[str] | None = None) -> Config:
    """Validates what Hydra composed. Inside a Hydra job, `composed` may lack its `hydra` node."""
    arithmetic.add_resolver()  # A launcher's process has no Composer.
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
            raise UserError(arithmetic.explain(error)) from error
    return config


def _validated(
    composed: DictConfig, hydra: DictConfig, overrides: Sequence[str], picked: list[str]
) -> Config:
    nodes = composed.items_ex(resolve=False)
    written = {str(key): _plain(node, resolve=False) for key, node in nodes if key != "hydra"}
    keys = [key for key in written if key in _OUR_KEYS or not _is_interpolated(key, written, hydra)]
    values = {
        key: _plain(composed[key], resolve=True) if key in _OUR_KEYS else written[key]
        for key in keys
    }
    references = find_references(composed, written, values)
    for kind in KINDS:
        if isinstance(values.get(kind), dict):
            _separate_arguments(kind, values[kind], references, picked)
    picked = [key for key in picked if key.partition(".")[0] in _OUR_KEYS]
    origin = Origin(tuple(picked), references, hydra.runtime.choices.has_first_defaults)
    return validate(values, overrides, origin=origin, infer_picks=True)


def _plain(node: Any, resolve: bool) -> Any:
    return OmegaConf.to_container(node, resolve=resolve) if OmegaConf.is_config(node) else node


def _is_interpolated(key: str, written: dict[str, Any], hydra: DictConfig) -> bool:
    """Returns whether any other value refers to this top-level key of the user's own."""
    others = texts([node for name, node in written.items() if name != key])
    others |= {
        place: text
        for place, text in texts(OmegaConf.to_container(hydra)).items()
        # Hydra keeps copies of the overrides there, which would count as uses.
        if not place.startswith(("overrides.", "job.override_dirname"))
    }
    resolver = r"(?!oc\.env:|hydra:)([\w.]+:([^}]*[\s,])?)?"
    use = re.compile(rf"\$\{{\s*{resolver}\.*{re.escape(key)}(?![\w:])")
    return any(map(use.search, others.values()))


def _separate_arguments(
    kind: str, node: dict[str, Any], references: dict[str, str], picked: list[str]
) -> None:
    """Moves a class's arguments under `_kwargs_`, where the spec has keys of the same names."""
    for name in node.pop(CLASS_KEYS, ()):
        if name in node:
            node.setdefault(KEYWORDS, {})[name] = node.pop(name)
        for key in [key for key in references if is_within(key, f"{kind}.{name}")]:
            references[key.replace(kind, f"{kind}.{KEYWORDS}", 1)] = references.pop(key)
        node.setdefault("name", "custom")
    unset = [name for name in node.pop(CLASS_DEFAULTS, ()) if f"{kind}.{name}" not in picked]
    if unset:
        node[CLASS_DEFAULTS] = unset


def _apply_suggestions(composed: DictConfig, config: Config) -> bool:
    """Sets the specs' suggestions where the user chose nothing. Returns whether any exist."""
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


class Composer:
    """Composes from --config-dir, the project's conf/ and experiments/, and the specs, in that
    order. When `config_dir` is a run's folder, that run's config replaces the defaults."""

    def __init__(self, config_dir: str | None = None, config_name: str | None = None) -> None:
        self.config_dir, self.config_name = config_dir, config_name
        self.registry = discover()
        arithmetic.add_resolver()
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
        # GlobalHydra is not used, since it may belong to the user's notebook.
        self.loader = ProjectLoader(folders, project)
        self.hydra = Hydra("train", self.loader)

    def in_our_keys(self, overrides: Sequence[str]) -> list[str]:
        """Translates overrides that name keys as a LightningCLI file does, if one is in use."""
        if not self._reads_lightning_cli:
            return list(overrides)
        return [lightning_cli.our_override(text) for text in overrides]

    def compose(self, overrides: Sequence[str], mode: RunMode = RunMode.RUN) -> DictConfig:
        """Returns the whole Hydra config, with its `hydra` node."""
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
                composed.hydra.runtime.output_dir = escape(folder)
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
            match = re.search(r"To append to your config use \+(.*)", str(error))
            if match:
                self._explain_new_key(match[1], overrides, mode)
            cause = f"\n{error.__cause__}" if error.__cause__ else ""
            if any(isinstance(each, GrammarParseError) for each in (error, error.__cause__)):
                cause += f"\n{arithmetic.QUOTING_HINT}"
            raise UserError(f"{error}{cause}".strip()) from error

    def _explain_missing(self, error: MissingConfigException) -> str:
        group, _, name = (error.missing_cfg_file or "").rpartition("/")
        if not group:
            return f"There is no config file '{name}.yaml' in conf/ or in --config-dir."
        folder = "experiments" if group == "experiment" else f"conf/{group}"
        misnamed = [file for file in Path(folder).glob("*.[yY]*[lL]") if file.stem == name]
        if misnamed:
            return f"{group}: Hydra reads only files that end in .yaml. Rename {misnamed[0]}."
        choices = self.loader.get_group_options(group)
        if group in KINDS:
            return self.registry.explain_unknown(group, name, choices)
        return f"{group}: there is no '{name}'. {suggest(name, choices)}"

    def _explain_new_key(self, text: str, overrides: list[str], mode: RunMode) -> None:
        """Raises the error for an unknown key. Hydra always advises a +, even for a typo, so this
        tries the override with a + before it gives that advice."""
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


class TrialComposer:
    """Composes a sweep's trials. Hydra is slow, so it runs only once for each choice of groups."""

    def __init__(self, loader: ConfigLoader, master: DictConfig) -> None:
        self._loader, self._master = loader, master
        self._bases: dict[tuple[str, ...], tuple[DictConfig, str]] = {}

    def compose(
        self, overrides: Sequence[str], number: int, subdir: str | None = None
    ) -> DictConfig:
        """Returns one trial's Hydra config, which is valid only until the next call."""
        parsed = [parse_override(text) for text in overrides]
        groups = tuple(str(item.input_line) for item in parsed if _may_choose_group(item))
        if groups not in self._bases:
            base = self._loader.load_sweep_config(self._master, list(groups))
            self._bases[groups] = base, dict(base.hydra.sweep.items_ex(resolve=False))["subdir"]
        base, pattern = self._bases[groups]
        composed = with_values(base, [item for item in parsed if not _may_choose_group(item)])
        hydra = composed.hydra
        hydra.overrides.task = list(overrides)
        hydra.job.override_dirname = override_dirname(composed, parsed)
        hydra.job.id, hydra.job.num = str(number), number
        hydra.sweep.subdir = pattern if subdir is None else escape(subdir)
        with as_current(composed):
            folder = os.path.join(hydra.sweep.dir, str(hydra.sweep.subdir))  # noqa: PTH118
            subdir = str(hydra.sweep.subdir)
        hydra.sweep.subdir = escape(subdir)
        hydra.runtime.output_dir = escape(os.path.abspath(folder))  # noqa: PTH100
        return composed


def _may_choose_group(override: Override) -> bool:
    key = override.key_or_group
    is_value = "." in key or key in TopLevelOptions.model_fields
    return override.package is not None or not (is_value or isinstance(override.value(), dict))
