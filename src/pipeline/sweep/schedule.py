"""Keeps an executor full."""

from collections import deque
from collections.abc import Callable, Generator, Iterable

from pipeline.config.sweeping import PLUGINS
from pipeline.plugin.config import Config
from pipeline.sweep.executor import Executor, Exit
from pipeline.sweep.jobs import JobMaker, TrialJob
from pipeline.sweep.launchers import BatchExecutor
from pipeline.sweep.local import LocalExecutor
from pipeline.sweep.preload import DataCache
from pipeline.sweep.ray_executor import RayExecutor
from pipeline.sweep.stacks import stack
from pipeline.sweep.task import TrialTask
from pipeline.training.signals import Signals


def create_executor(
    task: TrialTask, maker: JobMaker, total: int, batch_size: int | None, data: DataCache
) -> Executor:
    """The one that `hydra/launcher` names."""
    target = maker.master.hydra.launcher._target_
    if target == f"{PLUGINS}.LocalLauncher":
        return LocalExecutor(task, maker, total, data)
    if target == f"{PLUGINS}.RayLauncher":
        return RayExecutor(task, maker)
    return BatchExecutor(task, maker.master, total, batch_size)


def execute(
    executor: Executor,
    task: TrialTask,
    ask: Callable[[int], list[TrialJob]],
    like: Config,
    signals: Signals,
    start: Callable[[TrialJob], None] = lambda job: None,
    tick: Callable[[], None] = lambda: None,
) -> Generator[TrialJob]:
    """Yields each job as it ends. Asks as late as it can, so that a search knows the most.

    `like` is a config that stands for the jobs not yet asked for.
    """
    waiting: deque[list[TrialJob]] = deque()
    running, has_more = 0, True

    def record(exits: Iterable[Exit]) -> None:
        for jobs, error in exits:
            if error:
                for job in jobs:
                    task.record_failure(job, error)

    try:
        while waiting or running or has_more:
            if waiting and executor.has_room(waiting[0][0].config):
                for job in waiting[0]:
                    start(job)
                with signals.held():  # A process that the executor has not noted is never stopped.
                    executor.submit(waiting.popleft())
                signals.raise_if_received()
                running += 1
            elif has_more and not waiting and executor.has_room(like):
                slots, size = executor.capacity(like), like.trainer.stack_size
                jobs = ask(slots * size if size > 1 and task.may_stack else 1)
                waiting.extend(stack(jobs, slots) if task.may_stack else ([job] for job in jobs))
                has_more = bool(waiting)
            else:
                tick()
                for ending in executor.poll(tick):
                    running -= 1
                    again = task.to_train_alone(*ending)
                    waiting.extend([job] for job in again)
                    ended = [job for job in ending.jobs if job not in again]
                    record([Exit(ended, ending.error)])
                    yield from ended
    finally:
        record(executor.cancel())
