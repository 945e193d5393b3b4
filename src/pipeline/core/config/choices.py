"""Fills Hydra's config store with the specs, the launchers, the sweepers and the primary config."""

import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any, Literal, NamedTuple

import yaml
from hydra import version
from hydra.core.config_store import ConfigNode, ConfigStore
from hydra.core.plugins import Plugins
from omegaconf import OmegaConf
from pydantic import Field, field_validator
from pydantic_core import to_jsonable_python

from pipeline.core.compat.hydra import store_config
from pipeline.core.config.defaults import DEFAULT_CHOICES, default_values, spec_node
from pipeline.core.config.stored import as_template
from pipeline.core.plugin.config import LIST_KINDS, Origin, TopLevelOptions
from pipeline.core.plugin.registry import KINDS, Registry, discover
from pipeline.core.plugin.spec import Options

PLUGINS = "hydra_plugins.pipeline_sweep.plugins"
GRID, SEARCH = "pipeline.sweep.grid.Grid", "pipeline.sweep.search.Search"


class LocalOptions(Options):
    """Runs each trial in a process of its own on this machine."""

    n_jobs: int | None = Field(None, ge=-1)
    """How many trials run at a time. Null, 0 or -1: as many as the cores or the GPUs allow."""
    trials_per_gpu: int = Field(1, ge=1)
    """How many trials share each GPU."""


class RayOptions(Options):
    """Runs the trials on a Ray cluster, whose nodes share the project's folder."""

    address: str | None = None
    """HOST:PORT of the head node, or `auto`. Null: start Ray on this machine."""
    cpus_per_trial: float | None = Field(None, ge=0.001)
    """CPUs for each trial or stack. Null: `trainer.threads`, or else 1, for each rank."""
    gpus_per_trial: float | None = Field(None, ge=0)
    """GPUs for each trial; a fraction shares one. Null: 1 for each rank, if there are GPUs."""
    max_retries: int = Field(3, ge=0)
    """How often a trial is resumed elsewhere after its process, worker or node has died."""

    @field_validator("cpus_per_trial", "gpus_per_trial")
    @classmethod
    def _require_whole_above_one(cls, amount: float | None) -> float | None:
        if amount and amount > 1 and amount % 1:
            raise ValueError("Ray takes a fraction below 1, or a whole number")
        return amount


class GridOptions(Options):
    """Trains every combination of the values."""

    params: dict[str, Any] | None = None
    """Sweep expressions by key, written as on the command line. The command line wins."""
    export: Literal["winner", "all", "none"] = "winner"
    """Which trials are exported."""
    max_batch_size: int | None = Field(None, ge=1)
    """Trials handed to joblib or submitit at a time. Null: all of a grid, or 8 of a search."""


class SearchOptions(GridOptions):
    """Samples points from intervals, ranges and choices, and learns from their results."""

    n_trials: int = Field(20, ge=1, le=100_000)
    """How many points to try in all. Raise it on a resume to go on."""
    sampler: Literal["tpe", "random", "quasi_random"] = "tpe"
    """TPE learns from earlier points; the other two do not."""
    seed: int = Field(0, ge=0, lt=2**32)
    """The sampler's seed."""
    n_startup_trials: int = Field(8, ge=1)
    """How many random points are tried before TPE starts to learn."""
    n_seeds: int = Field(1, ge=1, le=1000)
    """Train each point on this many seeds, from `seed` up, and optimise the mean."""
    pruner: Literal["none", "halving", "median"] | None = None
    """Stop trials that lag behind, by successive halving or by the median rule."""
    prune_after: int = Field(2, ge=1)
    """How many evaluations a trial gets before it can be pruned."""
    reduction_factor: int = Field(3, ge=2)
    """Successive halving keeps one trial in this many at each rung."""


CHOICES: dict[tuple[str, str], tuple[str, type[Options]]] = {
    ("hydra/launcher", "local"): (f"{PLUGINS}.LocalLauncher", LocalOptions),
    ("hydra/launcher", "ray"): (f"{PLUGINS}.RayLauncher", RayOptions),
    ("hydra/sweeper", "grid"): (GRID, GridOptions),
    ("hydra/sweeper", "search"): (SEARCH, SearchOptions),
}


PRIMARY_CONFIG = "pipeline"
NEW_FOLDER = "runs/DATE-TIME-ID"
"""Stands for a new folder's name until the configs are merged, so that a merge can be reused."""
_STORED = "_stored_"
_TRANSLATED = "_lightning_cli_"
OVERLAID = "pipeline and project"
"""The provider of a component whose defaults a structured config of the same name has changed."""


class StructuredConfig(NamedTuple):
    """A config that the user's code has put in Hydra's store, as the arguments of `store`."""

    name: str
    node: Any
    group: str | None
    package: str | None
    provider: str | None


def new_folder_name() -> str:
    """Returns a short name that sorts by time, and differs for two launches in one second."""
    return f"{datetime.now():%y%m%d-%H%M%S}-{secrets.token_hex(3)}"


@contextmanager
def preserve_hydra_state() -> Iterator[None]:
    """Restores Hydra's global store and version afterwards, since a notebook may use them."""
    Plugins.instance()  # Hydra's plugins add their configs only once, when they are first imported.
    discover()  # The same holds for the project's plugins.
    store, base = ConfigStore.instance(), version.VersionBase.instance().version_base
    configs, store.repo = store.repo, _copy_groups(store.repo)
    try:
        yield
    finally:
        store.repo = configs
        version.VersionBase.instance().version_base = base


def _copy_groups(group: dict[str, Any]) -> dict[str, Any]:
    return {key: _copy_groups(v) if isinstance(v, dict) else v for key, v in group.items()}


def structured_configs() -> list[StructuredConfig]:
    """Returns the user's stored configs as plain values, like those of a YAML file.

    A dataclass would refuse the keys that we add to it, and other processes cannot import it.
    """
    found = []
    for config in _stored_within(ConfigStore.instance().repo):
        top_group = (config.group or "").partition("/")[0]
        is_ours = config.provider == "pipeline" or config.name == f"{_TRANSLATED}.yaml"
        if is_ours or config.provider == "hydra" or top_group not in (*KINDS, "experiment", ""):
            continue
        written = OmegaConf.to_container(config.node, enum_to_str=True)
        node = to_jsonable_python(written, inf_nan_mode="constants", fallback=str)
        package = config.package or ("_global_" if top_group == "experiment" else None)
        name = config.name.removesuffix(".yaml")
        found.append(StructuredConfig(name, node, config.group, package, config.provider))
    return found


def _stored_within(group: dict[str, Any]) -> Iterator[ConfigNode]:
    for entry in group.values():
        yield from _stored_within(entry) if isinstance(entry, dict) else [entry]


def store_configs(
    registry: Registry,
    folders: Sequence[Path],
    overlay: str | None,
    run: Path | None,
    translated: tuple[dict[str, Any], dict[str, Any]] | None = None,
) -> None:
    """Stores everything that Hydra composes from, apart from the project's files.

    `overlay` names the project's own primary config. `run` is a run whose config replaces the
    defaults. `translated` holds the components and the other settings of a LightningCLI file.
    """
    version.setbase("1.3")
    store = ConfigStore.instance()
    _store_groups(store, registry, folders)
    choices: dict[str, Any] = dict(DEFAULT_CHOICES)
    values, origin = as_template(run) if run else (default_values(TopLevelOptions), Origin((), {}))
    for kind in [kind for kind in KINDS if kind in values]:
        store_config(_STORED, values.pop(kind), kind)
        choices[kind] = [_STORED] if kind in LIST_KINDS else _STORED
    if translated:
        components, settings = translated
        for kind, node in components.items():
            store.store(_TRANSLATED, node, group=kind, provider="project")
            choices[kind] = _TRANSLATED
        store.store(_TRANSLATED, settings, provider="project")
        overlay = _TRANSLATED
    # A primary config that was written for Hydra alone lists its groups without `override`.
    own = _listed_groups(folders, overlay) if overlay else set()
    primary = values | {
        "defaults": [
            "_self_",
            "pipeline_sweeping",
            *({kind: choice} for kind, choice in choices.items() if kind not in own),
            *([overlay] if overlay else []),
            *([] if "experiment" in own else [{"experiment": None}]),
            {"override hydra/job_logging": "none"},
            {"override hydra/hydra_logging": "none"},
        ],
        "hydra": {
            "run": {"dir": NEW_FOLDER},
            "sweep": {"dir": NEW_FOLDER},
            "output_subdir": None,  # config.yaml holds the same, without secrets.
            "runtime": {
                "choices": {
                    "picked": list(origin.picked),
                    "has_first_defaults": origin.has_first_defaults,
                }
            },
        },
    }
    store_config(PRIMARY_CONFIG, primary, None)


def _store_groups(store: ConfigStore, registry: Registry, folders: Sequence[Path]) -> None:
    structured = {(config.group, config.name): config for config in structured_configs()}
    for kind in KINDS:
        store.repo.pop(kind, None)  # The group may still hold another project's plugins.
    for config in structured.values():
        store.store(*config)
    for kind in KINDS:
        for name, component in registry.components[kind].items():
            own = structured[kind, name].node if (kind, name) in structured else {}
            if "_target_" in own | _read_config(folders, f"{kind}/{name}") and name != "custom":
                continue  # A preset with its own class replaces the component of the same name.
            node = spec_node(name, component.spec) | own
            implied = component.spec.implies
            if implied:
                node["defaults"] = [{f"override /{k}@_global_.{k}": v} for k, v in implied.items()]
            package = f"{kind}.{name}" if kind in LIST_KINDS else None
            provider = OVERLAID if own else "pipeline"
            store_config(name, node, kind, package, provider)
    for (group, name), (target, options) in CHOICES.items():
        store_config(name, {"_target_": target, **default_values(options)}, group)
    # These defaults have a config of their own. In the primary config they would beat a recipe's.
    sweeping = [{"override /hydra/launcher": "local"}, {"override /hydra/sweeper": "grid"}]
    store_config("pipeline_sweeping", {"defaults": sweeping}, None)


def _listed_groups(folders: Sequence[Path], name: str, within: Sequence[str] = ()) -> set[str]:
    """Returns the groups in a config's defaults list, and in the configs that it includes."""
    groups: set[str] = set()
    stored = {config.name: config.node for config in structured_configs() if not config.group}
    content = _read_config(folders, name) or stored.get(name, {})
    for item in content.get("defaults") or ():
        if isinstance(item, dict):
            groups |= {str(key).lstrip("/") for key in item}
        elif item not in within:
            groups |= _listed_groups(folders, str(item), [*within, name])
    return groups


def _read_config(folders: Sequence[Path], name: str) -> dict[str, Any]:
    """Reads a project's config file. A missing or broken one gives {}, and is left to Hydra."""
    files = (folder / f"{name.removesuffix('.yaml')}.yaml" for folder in folders)
    try:
        content = next((yaml.safe_load(f.read_bytes()) for f in files if f.is_file()), None)
    except yaml.YAMLError:
        return {}
    return content if isinstance(content, dict) else {}
