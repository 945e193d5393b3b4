"""The options of the launcher and the sweepers that Hydra offers under `pipeline train -m`."""

from typing import Any, Literal

from pydantic import Field

from pipeline.plugin.spec import Options

PLUGINS = "hydra_plugins.pipeline_sweep.plugins"
GRID, SEARCH = "pipeline.sweep.grid.Grid", "pipeline.sweep.search.Search"


class LocalOptions(Options):
    """Runs each trial in a process of its own on this machine."""

    n_jobs: int | None = Field(None, ge=-1)
    """Trials at a time. Null, 0 or -1: as many as the cores or the GPUs hold."""
    trials_per_gpu: int = Field(1, ge=1)
    """Trials that share each GPU."""


class GridOptions(Options):
    """Trains every combination of the values."""

    params: dict[str, Any] | None = None
    """Sweep expressions by key, as on the command line, which wins over them."""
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
    """Random points before TPE starts to learn."""
    n_seeds: int = Field(1, ge=1, le=1000)
    """Train each point on this many seeds, from `seed` up, and optimise the mean."""
    pruner: Literal["none", "halving", "median"] | None = None
    """Stop trials that lag behind, by successive halving or by the median rule."""
    prune_after: int = Field(2, ge=1)
    """Evaluations before a trial is first judged."""
    reduction_factor: int = Field(3, ge=2)
    """Successive halving keeps one trial in this many at each rung."""


CHOICES: dict[tuple[str, str], tuple[str, type[Options]]] = {
    ("hydra/launcher", "local"): (f"{PLUGINS}.LocalLauncher", LocalOptions),
    ("hydra/sweeper", "grid"): (GRID, GridOptions),
    ("hydra/sweeper", "search"): (SEARCH, SearchOptions),
}
