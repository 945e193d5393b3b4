"""Calls one function through a launcher, as a workflow does for a stage that is no sweep."""

import contextlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

from hydra.core.plugins import Plugins
from hydra.types import HydraContext, RunMode

from pipeline.core.compat.hydra import Callbacks, as_current
from pipeline.core.config.choices import PLUGINS, LocalOptions, RayOptions
from pipeline.core.config.compose import Composer
from pipeline.core.config.overrides import quote
from pipeline.core.errors import RunError
from pipeline.core.machine import allowed_cores
from pipeline.sweep.folder import read_options
from pipeline.sweep.launchers.ray import call_on_ray
from pipeline.sweep.task import VARIABLE, Concealer, rewritten

Value = TypeVar("Value")
CLUSTER_JOBS = 64
"""Each job on a cluster has a process here that waits for it, so their number is limited."""


class SingleLauncher:
    def __init__(self, overrides: Sequence[str]) -> None:
        """Raises UserError if the overrides do not choose and set up a launcher."""
        self._overrides, self._composer = list(overrides), Composer()
        master = self._composer.compose(overrides, RunMode.MULTIRUN)
        target = master.hydra.launcher._target_
        name = target.rpartition(".")[2]
        self.is_local = target == f"{PLUGINS}.LocalLauncher" or name == "BasicLauncher"
        self._ray = None
        self.capacity = allowed_cores()
        """How many functions may be called at a time."""
        if name == "BasicLauncher":
            self.capacity = 1
        elif self.is_local or name == "JoblibLauncher":
            if self.is_local:
                read_options(LocalOptions, master, "hydra.launcher")
            self.capacity = max(0, master.hydra.launcher.n_jobs or 0) or self.capacity
        elif target == f"{PLUGINS}.RayLauncher":
            self._ray = read_options(RayOptions, master, "hydra.launcher")
            self.capacity = CLUSTER_JOBS if self._ray.address else self.capacity
        elif name != "LocalLauncher":  # That one is submitit's, which starts jobs on this machine.
            self.capacity = CLUSTER_JOBS

    def call(
        self,
        function: Callable[[], Value],
        marker: Path,
        concealer: Concealer,
        variables: Sequence[str],
        uses_gpu: bool,
    ) -> Value:
        """Returns what the function returns. It runs in the project, with these `variables`.

        `marker` is a file in the folder that takes the launcher's own files.
        """
        project = Path.cwd()

        def in_project(*_: object) -> Value:
            with contextlib.chdir(project):
                return function()

        if self._ray:
            with concealer.in_environment():
                names = [VARIABLE, *variables]
                return call_on_ray(self._ray, in_project, marker, names, uses_gpu)
        folder = [f"hydra.sweep.dir={quote(str(marker.parent))}", "hydra.sweep.subdir=."]
        master = self._composer.compose([*self._overrides, *folder], RunMode.MULTIRUN)
        master = rewritten(master, concealer.conceal)
        with as_current(master):
            context = HydraContext(self._composer.loader, Callbacks(master))
            launcher = Plugins.instance().instantiate_launcher(context, in_project, master)
        try:
            with concealer.in_environment():
                value: Value = launcher.launch([[]], 0)[0].return_value
        except Exception as error:  # Each launcher has its own errors.
            raise RunError(f"The launcher failed: {str(error).strip()}") from error
        return value
