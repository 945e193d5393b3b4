"""The private names of Hydra 1.3 that we use, where its public API has no equivalent."""

import copy
import functools
import itertools
import os
import pickle
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, cast

from hydra._internal.callbacks import Callbacks as Callbacks
from hydra._internal.config_loader_impl import ConfigLoaderImpl, get_overrides_dirname
from hydra._internal.config_repository import ConfigRepository
from hydra._internal.defaults_list import Overrides
from hydra._internal.hydra import Hydra as Hydra
from hydra._internal.sources_registry import SourcesRegistry as SourcesRegistry
from hydra._internal.utils import create_config_search_path
from hydra.conf import ConfigSourceInfo
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.config_store import ConfigNode, ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.core.object_type import ObjectType
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.core.utils import JobReturn
from hydra.plugins.config_source import ConfigResult
from hydra.types import RunMode
from omegaconf import AnyNode, DictConfig, OmegaConf
from omegaconf._utils import get_yaml_loader as get_yaml_loader

from hydra._internal.core_plugins.file_config_source import (  # isort: skip
    FileConfigSource as FileConfigSource,
)


# OmegaConf is slow to build, copy and merge configs, but quick to unpickle them. So the work on
# Hydra's configs and on ours is remembered. Each Loader reads and merges a user's config anew.
_REMEMBERED_PROVIDERS = ("hydra", "pipeline")
_MAX_MERGES = 100
_UNPICKLABLE = (pickle.PicklingError, AttributeError, TypeError)  # As with a user's local class.
_loads: dict[str, tuple[ConfigNode | None, bytes]] = {}
"""By config path: its entry in the store, or None for a file of Hydra's, and the pickled result."""
Contents = tuple[tuple[str, str, bytes], ...]
"""The path, the package and the pickled content of each config in a defaults list."""
_merges: dict[Contents, bytes] = {}
"""The pickled result of each merge."""
_choices: dict[tuple[str | None, ...], tuple[Contents, bytes]] = {}
"""By the primary config and the overrides that choose from groups: the whole pickled config."""
# Hydra reads its other keys, such as hydra.searchpath and hydra.job.env_copy, while it composes.
_PLAIN_HYDRA_KEYS = ("hydra.run.", "hydra.sweep.", "hydra.sweeper.", "hydra.launcher.")


def store_config(
    name: str, node: Any, group: str | None, package: str | None = None, provider: str = "pipeline"
) -> None:
    """Does what `ConfigStore.store` does for plain values, but builds each entry only once."""
    entries = ConfigStore.instance().repo
    for part in group.split("/") if group else ():
        entries = entries.setdefault(part, {})
    entry = _store_entry(f"{name}.yaml", pickle.dumps(node), group, package, provider)
    entries[entry.name] = entry


class _LazyEntry(ConfigNode):
    """Builds its node when that is first read, since a command uses few of the store's configs."""

    def __init__(
        self, name: str, values: bytes, group: str | None, package: str | None, provider: str
    ) -> None:
        self.name, self.group, self.package, self.provider = name, group, package, provider
        self._values = values

    @functools.cached_property
    def node(self) -> DictConfig:  # type: ignore[override]
        return cast(DictConfig, OmegaConf.create(pickle.loads(self._values)))


_store_entry = functools.lru_cache(maxsize=500)(_LazyEntry)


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
        self.repository: _Repository = _Repository(search_path)
        self._contents: Contents = ()
        self._own_choices: dict[tuple[str | None, ...], bytes] = {}
        """Like `_choices`, for those with a user's config. A Loader serves one command."""

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out the user's configs, which may hold secrets, since launchers save a Loader."""
        return vars(self) | {"_own_choices": {}}

    def after_merge(self, composed: DictConfig, files: list[MergedFile]) -> None:
        pass

    def load_configuration(
        self,
        config_name: str | None,
        overrides: list[str],
        run_mode: RunMode,
        from_shell: bool = True,
        validate_sweep_overrides: bool = True,
    ) -> DictConfig:
        """Sets the values in a config that may have been composed before, with the same choices."""
        parsed = OverridesParser.create().parse_overrides(overrides)
        keys = [item.key_or_group for item in parsed if item.key_or_group.startswith("hydra.")]
        if not all(key.startswith(_PLAIN_HYDRA_KEYS) for key in keys):
            flags = from_shell, validate_sweep_overrides
            return super().load_configuration(config_name, overrides, run_mode, *flags)
        if validate_sweep_overrides:
            self.validate_sweep_overrides_legal(parsed, run_mode, from_shell)
        values = Overrides(self.repository, parsed).config_overrides
        choices = [item for item in parsed if not (item in values or item.is_sweep_override())]
        composed = self._with_choices(config_name, [str(c.input_line) for c in choices], run_mode)
        self._apply_overrides_to_config(values, composed)
        task = [item for item in parsed if not item.is_hydra_override()]
        composed.hydra.overrides.hydra = [item.input_line for item in parsed if item not in task]
        composed.hydra.overrides.task = [item.input_line for item in task]
        composed.hydra.job.override_dirname = override_dirname(composed, task)
        return composed

    def _with_choices(self, name: str | None, choices: list[str], mode: RunMode) -> DictConfig:
        if (name, *choices) in self._own_choices:
            return _unpickled(self._own_choices[name, *choices])
        if "${" in "".join(choices):  # A variable may choose otherwise next time.
            return super().load_configuration(name, choices, mode)
        contents, pickled = _choices.get((name, *choices), ((), b""))
        if pickled and all(self.repository.remembered(path) == old for path, _, old in contents):
            composed = _unpickled(pickled)
            composed.hydra.runtime.cwd = os.getcwd()  # noqa: PTH109
            composed.hydra.runtime.config_sources = [
                ConfigSourceInfo(source.path, source.scheme(), source.provider)
                for source in self.get_sources()
            ]
            return composed
        composed = super().load_configuration(name, choices, mode)
        if self._contents in _merges:
            _remember(_choices, (name, *choices), (self._contents, pickle.dumps(composed)))
        elif not OmegaConf.missing_keys(composed.hydra.runtime.choices):  # Only -m allows a ???.
            with suppress(*_UNPICKLABLE):
                self._own_choices[name, *choices] = pickle.dumps(composed)
        return composed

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
        self._contents = tuple(
            (item.config_path, item.package, repo.delegate.remembered(item.config_path))
            for item in defaults
        )
        composed = self._merged(defaults, self._contents, repo)
        self.after_merge(composed, files)
        return composed

    def _merged(self, defaults: Any, contents: Contents, repo: Any) -> DictConfig:
        """Starts from the merge of all before the user's first config, or else of Hydra's own."""
        if contents in _merges:
            return _unpickled(_merges[contents])
        start = tuple(itertools.takewhile(lambda item: item[2], contents))
        is_remembered = start == contents
        if is_remembered:
            start = tuple(itertools.takewhile(lambda item: item[0].startswith("hydra/"), contents))
        if start and start != contents:
            defaults = [self._merged(defaults[: len(start)], start, repo), *defaults[len(start) :]]
        composed = super()._compose_config_from_defaults_list(defaults, repo)
        if is_remembered:
            _remember(_merges, contents, pickle.dumps(composed))
        return composed

    def _load_single_config(self, default: Any, repo: Any) -> ConfigResult:
        if isinstance(default, DictConfig):
            return ConfigResult("pipeline", "", default, {})
        return super()._load_single_config(default, repo)


def _remember(results: dict[Any, Any], key: object, result: object) -> None:
    if len(results) >= _MAX_MERGES:
        del results[next(iter(results))]
    results[key] = result


def _unpickled(pickled: bytes) -> DictConfig:
    composed: DictConfig = pickle.loads(pickled)
    OmegaConf.clear_cache(composed)  # It holds the ${now:...} of the first merge.
    return composed


def with_values(base: DictConfig, values: list[Override]) -> DictConfig:
    """Returns a copy with the values overridden. The large `hydra` node is shared, not copied."""
    content = vars(base)["_content"]
    hydra, content["hydra"] = content["hydra"], AnyNode()
    try:
        composed: DictConfig = pickle.loads(pickle.dumps(base))
    except _UNPICKLABLE:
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
