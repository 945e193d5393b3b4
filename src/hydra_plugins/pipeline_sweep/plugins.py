"""Hydra's side of `pipeline train -m`. Only that command offers these as choices."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from hydra.plugins.launcher import Launcher
from hydra.plugins.sweeper import Sweeper

if TYPE_CHECKING:
    from hydra.core.utils import JobReturn
    from omegaconf import DictConfig


class _Plugin:
    def __init__(self, **options: Any) -> None:
        """The options are read from the config, where a mistake can be named by its key."""

    def setup(self, *, hydra_context: Any, task_function: Any, config: DictConfig) -> None:
        self.context, self.task, self.master = hydra_context, task_function, config


class LocalLauncher(_Plugin, Launcher):
    def launch(
        self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int
    ) -> Sequence[JobReturn]:
        """Serves sweepers that work in batches. Ours feed the same pool a trial at a time."""
        from pipeline.sweep.local import launch_batch

        return launch_batch(self.context, self.master, self.task, job_overrides, initial_job_idx)


class GridSweeper(_Plugin, Sweeper):
    def sweep(self, arguments: list[str]) -> Any:
        from pipeline.sweep.grid import sweep_grid

        return sweep_grid(self.context, arguments)


class SearchSweeper(_Plugin, Sweeper):
    def sweep(self, arguments: list[str]) -> Any:
        from pipeline.sweep.search import sweep_search

        return sweep_search(self.context, arguments)
