"""Our launchers as Hydra's plugins, for another package's sweeper under `pipeline train -m`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from hydra.plugins.launcher import Launcher

if TYPE_CHECKING:
    from hydra.core.utils import JobReturn
    from omegaconf import DictConfig


class LocalLauncher(Launcher):
    def __init__(self, **options: Any) -> None:
        """The options are read from the config, where a mistake can be named by its key."""

    def setup(self, *, hydra_context: Any, task_function: Any, config: DictConfig) -> None:
        self._run_batch = task_function

    def launch(
        self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int
    ) -> Sequence[JobReturn]:
        return list(self._run_batch(job_overrides, initial_job_idx))


class RayLauncher(LocalLauncher):
    """The task function picks the executor by this name."""
