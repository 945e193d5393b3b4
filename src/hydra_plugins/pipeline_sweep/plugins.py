"""Our launchers as Hydra plugins, so that other packages' sweepers can use them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from hydra.plugins.launcher import Launcher

if TYPE_CHECKING:
    from hydra.core.utils import JobReturn
    from omegaconf import DictConfig


class LocalLauncher(Launcher):
    def __init__(self, **options: Any) -> None:
        """Ignores the options. They are validated from the config, where errors can name keys."""

    def setup(self, *, hydra_context: Any, task_function: Any, config: DictConfig) -> None:
        self._run_batch = task_function

    def launch(
        self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int
    ) -> Sequence[JobReturn]:
        return list(self._run_batch(job_overrides, initial_job_idx))


class RayLauncher(LocalLauncher):
    """Differs only in its name, from which the task function knows to use Ray."""
