"""Composes the trials of a sweep."""

import os
from collections.abc import Sequence

from hydra.core.config_loader import ConfigLoader
from hydra.core.override_parser.types import Override
from omegaconf import DictConfig

from pipeline.compat.hydra import as_current, override_dirname, with_values
from pipeline.config.overrides import parse_override
from pipeline.plugin.config import TopLevelOptions


class TrialComposer:
    """Hydra takes a tenth of a second to compose, so it does so once per choice of groups."""

    def __init__(self, loader: ConfigLoader, master: DictConfig) -> None:
        self._loader, self._master = loader, master
        self._bases: dict[tuple[str, ...], tuple[DictConfig, str]] = {}

    def compose(
        self, overrides: Sequence[str], number: int, subdir: str | None = None
    ) -> DictConfig:
        """What `load_sweep_config` gives, with the job's number. Good until the next call."""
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
        hydra.sweep.subdir = pattern if subdir is None else subdir.replace("${", r"\${")
        with as_current(composed):
            folder = os.path.join(hydra.sweep.dir, str(hydra.sweep.subdir))  # noqa: PTH118
            subdir = str(hydra.sweep.subdir)
        hydra.sweep.subdir = subdir.replace("${", r"\${")
        hydra.runtime.output_dir = os.path.abspath(folder).replace("${", r"\${")  # noqa: PTH100
        return composed


def _may_choose_group(override: Override) -> bool:
    key = override.key_or_group
    is_value = "." in key or key in TopLevelOptions.model_fields
    return override.package is not None or not (is_value or isinstance(override.value(), dict))
