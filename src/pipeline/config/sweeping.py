"""The options of the launcher and the sweepers that Hydra offers under `pipeline train -m`."""

from typing import Any, Literal

from pydantic import Field, field_validator

from pipeline.plugin.spec import Options

PLUGINS = "hydra_plugins.pipeline_sweep.plugins"
GRID, SEARCH = "pipeline.sweep.grid.Grid", "pipeline.sweep.search.Search"


class LocalOptions(Options):
    """Runs each trial in a process of its own on this machine."""

    n_jobs: int | None = Field(None, ge=-1)
    """Trials at a time. Null, 0 or -1: as many as the cores or the GPUs hold."""
    trials_per_gpu: int = Field(1, ge=1)
    """Trials that share each GPU."""


class RayOptions(Options):
    """Runs the trials on a Ray cluster, whose nodes share the project's folder."""

    address: str | None = None
    """HOST:PORT of the head node, or `auto`. Null: start Ray on this machine."""
    cpus_per_trial: float | None = Field(None, ge=0.001)
    """For a trial or a stack. Null: `trainer.threads`, or else 1, for each rank."""
    gpus_per_trial: float | None = Field(None, ge=0)
    """A fraction shares a GPU. Null: 1 for each rank, if the cluster has GPUs."""
    max_retries: int = Field(3, ge=0)
    """How often a trial goes on elsewhere after its process, worker or node has died."""

    @field_validator("cpus_per_trial", "gpus_per_trial")
    @classmethod
    def _require_whole_above_one(cls, amount: float | None) -> float | None:
        if amount and amount > 1 and amount % 1:
            raise ValueError("Ray takes a fraction below 1, or a whole number")
        return amount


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
    ("hydra/launcher", "ray"): (f"{PLUGINS}.RayLauncher", RayOptions),
    ("hydra/sweeper", "grid"): (GRID, GridOptions),
    ("hydra/sweeper", "search"): (SEARCH, SearchOptions),
}
