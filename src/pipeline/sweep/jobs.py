"""Turns a trial's overrides into its config and its folder."""

import copy
import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from hydra._internal.config_loader_impl import ConfigLoaderImpl, get_overrides_dirname
from hydra.core.config_loader import ConfigLoader
from hydra.core.override_parser.types import Override
from omegaconf import DictConfig, OmegaConf

from pipeline.config.compose import as_current
from pipeline.config.overrides import parse_override
from pipeline.config.settings import Config, TopLevelOptions
from pipeline.config.validate import parse, validate
from pipeline.errors import UserError
from pipeline.plugin.spec import Options

SomeOptions = TypeVar("SomeOptions", bound=Options)


@dataclass(frozen=True)
class Job:
    number: int
    overrides: list[str]
    config: Config
    folder: str
    """Within the sweep's."""

    def config_hash(self) -> str:
        settings = self.config.as_dict()
        del settings["tracking"]["uri"]
        return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:16]


class JobComposer:
    """Hydra takes a tenth of a second to compose, so it does so once per choice of groups."""

    def __init__(self, loader: ConfigLoader, master: DictConfig) -> None:
        self._loader, self._master = loader, master
        self._bases: dict[tuple[str, ...], DictConfig] = {}

    def compose(self, overrides: Sequence[str], number: int) -> DictConfig:
        """What `load_sweep_config` gives, with the job's number. Good until the next call."""
        parsed = [parse_override(text) for text in overrides]
        groups = tuple(str(item.input_line) for item in parsed if _may_choose_group(item))
        if groups not in self._bases:
            self._bases[groups] = self._loader.load_sweep_config(self._master, list(groups))
        base = self._bases[groups]
        # Hydra's own node is most of a config, so it is passed on rather than copied.
        composed = copy.deepcopy(base, {id(base.hydra): base.hydra})
        composed.hydra._set_parent(composed)
        values = [item for item in parsed if not _may_choose_group(item)]
        ConfigLoaderImpl._apply_overrides_to_config(values, composed)
        job = composed.hydra.job
        composed.hydra.overrides.task = list(overrides)
        job.override_dirname = get_overrides_dirname(parsed, **job.config.override_dirname)
        job.id, job.num = str(number), number
        return composed

    def job(self, overrides: Sequence[str], number: int) -> Job:
        composed = self.compose(overrides, number)
        with as_current(composed):
            config = validate(composed, overrides)
            folder = Path(composed.hydra.sweep.subdir)
        if folder.is_absolute() or ".." in folder.parts or not folder.parts:
            raise UserError(f"hydra.sweep.subdir: '{folder}' is not a folder within the sweep's.")
        return Job(number, list(overrides), config, folder.as_posix())


def _may_choose_group(override: Override) -> bool:
    key = override.key_or_group
    is_value = "." in key or key in TopLevelOptions.model_fields
    return override.package is not None or not (is_value or isinstance(override.value(), dict))


def read_options(options: type[SomeOptions], master: DictConfig, key: str) -> SomeOptions:
    node = OmegaConf.select(master, key)
    # Interpolations in `params` are for each trial to resolve.
    values: Any = OmegaConf.to_container(node, resolve=False)
    for name in values.keys() - {"params"}:
        values[name] = values[name] if OmegaConf.is_config(node[name]) else node[name]
    values.pop("_target_", None)
    return parse(options, values, key)
