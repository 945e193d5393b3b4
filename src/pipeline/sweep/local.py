"""The local launcher: a parent that has paid for imports and data forks a process per trial."""

import functools
from collections.abc import Callable, Sequence

from pipeline import processes
from pipeline.config.sweeping import LocalOptions
from pipeline.console import say
from pipeline.errors import Interrupted
from pipeline.machine import allowed_cores
from pipeline.plugin.config import Config
from pipeline.sweep.executor import Executor, Exit
from pipeline.sweep.jobs import JobMaker, TrialJob, read_options
from pipeline.sweep.preload import DataCache
from pipeline.sweep.slots import Slot, Slots, visible_gpus
from pipeline.sweep.task import TrialTask


class LocalExecutor(Executor):
    def __init__(self, task: TrialTask, maker: JobMaker, total: int, data: DataCache) -> None:
        self._options = read_options(LocalOptions, maker.master, "hydra.launcher")
        self._task, self._maker, self._total, self._data = task, maker, total, data
        self._running: dict[processes.Child, tuple[Sequence[TrialJob], Slot]] = {}

    @functools.cached_property
    def _slots(self) -> Slots:
        return Slots(self._options, self._total, allowed_cores(), visible_gpus())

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
