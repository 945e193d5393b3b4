"""The default launcher, which forks a process for each trial and shares out cores and GPUs."""

import functools
import os
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from pipeline.core import processes
from pipeline.core.config.choices import LocalOptions
from pipeline.core.console import say
from pipeline.core.errors import Interrupted
from pipeline.core.machine import allowed_cores, cuda_gpu_count
from pipeline.core.plugin.config import Config
from pipeline.sweep.folder import JobMaker, TrialJob, read_options
from pipeline.sweep.launchers.executor import Executor, Exit
from pipeline.sweep.preload import DataCache
from pipeline.sweep.task import TrialTask


class LocalExecutor(Executor):
    def __init__(self, task: TrialTask, maker: JobMaker, total: int, data: DataCache) -> None:
        self._options = read_options(LocalOptions, maker.master, "hydra.launcher")
        self._task, self._maker, self._total, self._data = task, maker, total, data
        self._running: dict[processes.Child, tuple[Sequence[TrialJob], Slot]] = {}

    @functools.cached_property
    def _slots(self) -> "Slots":
        return Slots(self._options, self._total, allowed_cores(), _visible_gpus())

    def capacity(self, config: Config) -> int:
        return self._slots.capacity(config)

    def has_room(self, config: Config) -> bool:
        return self._slots.has_room(config)

    def submit(self, jobs: Sequence[TrialJob]) -> None:
        slot, data = self._slots.take(jobs[0].config), self._data.for_fork(jobs[0].config)
        assert slot
        env = {"CUDA_VISIBLE_DEVICES": ",".join(slot.gpus)} if slot.hides_other_gpus else {}
        child = self._task.start(jobs, self._maker.composed(jobs[0]), slot.cores, data, env)
        self._running[child] = jobs, slot

    def poll(self, tick: Callable[[], None]) -> list[Exit]:
        processes.wait(self._running)
        ended = [child for child in self._running if not child.is_alive()]
        return [Exit(self._close(child), child.error()) for child in ended]

    def cancel(self) -> list[Exit]:
        try:
            for child in self._running:
                child.stop()
            if self._running:
                say("Saving the trials that are under way. Ctrl-C again stops them at once.")
            while alive := [child for child in self._running if child.is_alive()]:
                processes.wait(alive)
        finally:
            exits = [Exit(self._close(child), Interrupted()) for child in list(self._running)]
        return exits

    def _close(self, child: processes.Child) -> Sequence[TrialJob]:
        child.close()
        jobs, slot = self._running.pop(child)
        self._slots.release(slot)
        return jobs


@dataclass(frozen=True)
class Slot:
    cores: int
    """The cores of all its ranks together."""
    gpus: tuple[str, ...] = ()
    """Its GPUs, as CUDA_VISIBLE_DEVICES names them."""
    hides_other_gpus: bool = False


class Slots:
    """Keeps track of the cores and GPUs that the running trials have taken."""

    def __init__(self, options: LocalOptions, trials: int, cores: int, gpus: list[str]) -> None:
        self._n_jobs = options.n_jobs if options.n_jobs and options.n_jobs > 0 else None
        self._per_gpu = options.trials_per_gpu
        self._trials, self._cores, self._gpus = max(1, trials), cores, gpus
        self._taken: list[Slot] = []

    def capacity(self, config: Config) -> int:
        usual = len(self._gpus) * self._per_gpu if self._on_gpus(config) else self._cores
        ranks = max(1, config.trainer.process_count())
        return min(self._n_jobs or max(1, usual // ranks), self._trials)

    def has_room(self, config: Config) -> bool:
        """Whether another trial like this one could start."""
        return self._find(config) is not None

    def take(self, config: Config) -> Slot | None:
        """Returns a slot, or None while there is no room. A trial too large to share runs alone."""
        if slot := self._find(config):
            self._taken.append(slot)
        return slot

    def release(self, slot: Slot) -> None:
        self._taken.remove(slot)

    def _on_gpus(self, config: Config) -> bool:
        return bool(self._gpus) and config.trainer.can_use_gpus()

    def _find(self, config: Config) -> Slot | None:
        ranks = max(1, config.trainer.process_count())
        on_gpus, at_a_time = self._on_gpus(config), self.capacity(config)
        threads = config.trainer.threads or max(1, self._cores // (at_a_time * ranks))

        load = Counter(gpu for slot in self._taken for gpu in slot.gpus)
        named = config.trainer.gpu_numbers()
        if on_gpus and named:
            gpus = [gpu for index, gpu in enumerate(self._gpus) if index in named]
        else:
            gpus = sorted(self._gpus, key=load.__getitem__)[: ranks if on_gpus else 0]

        if self._n_jobs:
            has_room = len(self._taken) < self._n_jobs
        elif on_gpus:
            has_room = all(load[gpu] < self._per_gpu for gpu in gpus)
        else:
            has_room = sum(slot.cores for slot in self._taken) + ranks * threads <= self._cores
        if self._taken and not has_room:
            return None
        return Slot(ranks * threads, tuple(gpus), on_gpus and not named)


def _visible_gpus() -> list[str]:
    """Returns the GPUs' names without starting CUDA, which a forked process could not then use."""
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    count = cuda_gpu_count()
    return listed.split(",")[:count] if listed else [str(index) for index in range(count)]
