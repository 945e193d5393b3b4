"""The private names of Hydra 1.3 that we use, where its public API has no equivalent."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from hydra._internal.callbacks import Callbacks as Callbacks
from hydra._internal.config_loader_impl import ConfigLoaderImpl, get_overrides_dirname
from hydra._internal.hydra import Hydra as Hydra
from hydra._internal.sources_registry import SourcesRegistry as SourcesRegistry
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.types import Override
from hydra.core.utils import JobReturn
from omegaconf import DictConfig, OmegaConf

from hydra._internal.core_plugins.file_config_source import (  # isort: skip
    FileConfigSource as FileConfigSource,
)


class MergedFile(NamedTuple):
    """One config of the defaults list."""

    path: str
    provider: str
    package: str
    content: Any
    groups: list[str]
    """The groups for which the file's own defaults list makes a choice."""


class Loader(ConfigLoaderImpl):
    """Calls `after_merge` once the files are merged, and before values are overridden."""

    def __init__(self, sources: Sequence[str]) -> None:
        search_path = create_config_search_path(None)
        for source in sources:
            search_path.prepend("project", source, SearchPathQuery(provider="schema"))
        super().__init__(search_path)

    def after_merge(self, composed: DictConfig, files: list[MergedFile]) -> None:
        pass

    def _compose_config_from_defaults_list(self, defaults: Any, repo: Any) -> DictConfig:
        files = []
        for default in defaults:
            path, package = default.config_path, default.package or ""
            if path.startswith("hydra/"):
                continue
            found = repo.load_config(path)
            content = OmegaConf.to_container(found.config)
            groups = [item.group for item in found.defaults_list or () if hasattr(item, "group")]
            files.append(MergedFile(path, found.provider, package, content, groups))
        composed = super()._compose_config_from_defaults_list(defaults, repo)
        self.after_merge(composed, files)
        return composed


def with_values(base: DictConfig, values: list[Override]) -> DictConfig:
    """Returns a copy with the values overridden. The large `hydra` node is shared, not copied."""
    composed = copy.deepcopy(base, {id(base.hydra): base.hydra})
    composed.hydra._set_parent(composed)
    ConfigLoaderImpl._apply_overrides_to_config(values, composed)
    return composed


def override_dirname(composed: DictConfig, overrides: list[Override]) -> str:
    return get_overrides_dirname(overrides, **composed.hydra.job.config.override_dirname)


@contextmanager
def as_current(composed: DictConfig) -> Iterator[None]:
    """Lets ${hydra:...} resolve outside a job. `set_config` would copy the whole node."""
    holder: Any = HydraConfig.instance()
    previous, holder.cfg = holder.cfg, composed
    try:
        yield
    finally:
        holder.cfg = previous


def job_error(job: JobReturn) -> Exception | None:
    """Returns the job's exception. The public `return_value` would print a line and raise it."""
    return job._return_value if isinstance(job._return_value, Exception) else None
