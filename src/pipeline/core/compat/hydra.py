"""The private names of Hydra 1.3 that we use, where its public API has no equivalent."""

import copy
import functools
import pickle
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from hydra._internal.callbacks import Callbacks as Callbacks
from hydra._internal.config_loader_impl import ConfigLoaderImpl, get_overrides_dirname
from hydra._internal.config_repository import ConfigRepository
from hydra._internal.hydra import Hydra as Hydra
from hydra._internal.sources_registry import SourcesRegistry as SourcesRegistry
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.config_store import ConfigNode, ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.core.object_type import ObjectType
from hydra.core.override_parser.types import Override
from hydra.core.utils import JobReturn
from hydra.plugins.config_source import ConfigResult
from omegaconf import AnyNode, DictConfig, OmegaConf

from hydra._internal.core_plugins.file_config_source import (  # isort: skip
    FileConfigSource as FileConfigSource,
)


# OmegaConf is slow to build, copy and merge configs, but quick to unpickle them. So the work on
# Hydra's configs and on ours is remembered. A user's config is read and merged anew every time.
_REMEMBERED_PROVIDERS = ("hydra", "pipeline")
_MAX_MERGES = 100
_loads: dict[str, tuple[ConfigNode | None, bytes]] = {}
"""By config path: its entry in the store, or None for a file of Hydra's, and the pickled result."""
_merges: dict[tuple[tuple[str, str, bytes], ...], bytes] = {}
"""The pickled result of each merge, by the path, package and content of all that went into it."""


def store_config(
    name: str, node: Any, group: str | None, package: str | None = None, provider: str = "pipeline"
) -> None:
    """Does what `ConfigStore.store` does for plain values, but builds each entry only once."""
    entries = ConfigStore.instance().repo
    for part in group.split("/") if group else ():
        entries = entries.setdefault(part, {})
    entry = _store_entry(f"{name}.yaml", pickle.dumps(node), group, package, provider)
    entries[entry.name] = entry


@functools.lru_cache(maxsize=500)
def _store_entry(
    name: str, node: bytes, group: str | None, package: str | None, provider: str
) -> ConfigNode:
    return ConfigNode(name, OmegaConf.create(pickle.loads(node)), group, package, provider)


class _Repository(ConfigRepository):
    def __deepcopy__(self, memo: object) -> "_Repository":
        """Shares the store, since Hydra makes its copy only to replace the list of sources."""
        return copy.copy(self)

    def load_config(self, config_path: str) -> ConfigResult | None:
        pickled = self.remembered(config_path)
        return pickle.loads(pickled) if pickled else super().load_config(config_path)

    def remembered(self, config_path: str) -> bytes | None:
        """Returns the pickled config if it is Hydra's or ours, and nothing else has its path."""
        source = self._find_object_source(config_path, ObjectType.CONFIG)
        stored: Any = self.get_schema_source()
        entry = stored.store._open(f"{config_path.removesuffix('.yaml')}.yaml")
        if source is stored:
            is_fixed = entry is not None and entry.provider in _REMEMBERED_PROVIDERS
        else:
            is_fixed = source is not None and source.provider == "hydra" and entry is None
        if not is_fixed:
            return None
        if config_path not in _loads or _loads[config_path][0] is not entry:
            _loads[config_path] = entry, pickle.dumps(super().load_config(config_path))
        return _loads[config_path][1]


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
        self.repository = _Repository(search_path)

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
        composed = self._merged(defaults, repo)
        self.after_merge(composed, files)
        return composed

    def _merged(self, defaults: Any, repo: Any) -> DictConfig:
        key = tuple(
            (item.config_path, item.package, repo.delegate.remembered(item.config_path))
            for item in defaults
        )
        if key in _merges:
            composed: DictConfig = pickle.loads(_merges[key])
            OmegaConf.clear_cache(composed)  # It holds the ${now:...} of the first merge.
            return composed
        composed = super()._compose_config_from_defaults_list(defaults, repo)
        if all(content for _, _, content in key):
            if len(_merges) >= _MAX_MERGES:
                del _merges[next(iter(_merges))]
            _merges[key] = pickle.dumps(composed)
        return composed


def with_values(base: DictConfig, values: list[Override]) -> DictConfig:
    """Returns a copy with the values overridden. The large `hydra` node is shared, not copied."""
    content = vars(base)["_content"]
    hydra, content["hydra"] = content["hydra"], AnyNode()
    try:
        composed: DictConfig = pickle.loads(pickle.dumps(base))
    except (pickle.PicklingError, AttributeError, TypeError):  # It holds a user's local class.
        composed = copy.deepcopy(base)
    finally:
        content["hydra"] = hydra
    vars(composed)["_content"]["hydra"] = hydra
    hydra._set_parent(composed)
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


def needs_run_job(composed: DictConfig) -> bool:
    """Returns whether the user asked for something that only Hydra's `run_job` does.

    It is avoided otherwise, since its copies of the config take a tenth of a small run's time.
    """
    hydra = composed.hydra
    asked = (hydra.callbacks, hydra.output_subdir, hydra.job.env_set, hydra.verbose)
    return any(asked) or any(hydra.job_logging.get(key) for key in ("root", "loggers"))


def job_error(job: JobReturn) -> Exception | None:
    """Returns the job's exception. The public `return_value` would print a line and raise it."""
    return job._return_value if isinstance(job._return_value, Exception) else None
