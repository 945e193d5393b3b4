"""Keeps an executor full."""

from collections import deque
from collections.abc import Callable, Generator, Iterable

from pipeline.config.sweeping import PLUGINS
from pipeline.plugin.config import Config
from pipeline.sweep.executor import Executor, Exit
from pipeline.sweep.jobs import Job, JobMaker
from pipeline.sweep.launchers import BatchExecutor
from pipeline.sweep.local import LocalExecutor
from pipeline.sweep.preload import DataCache
from pipeline.sweep.task import TrialTask
from pipeline.training.signals import Signals


def create_executor(
    task: TrialTask, maker: JobMaker, total: int, batch_size: int | None, data: DataCache
) -> Executor:
    """The one that `hydra/launcher` names."""
    if maker.master.hydra.launcher._target_ == f"{PLUGINS}.LocalLauncher":
        return LocalExecutor(task, maker, total, data)
    return BatchExecutor(task, maker.master, total, batch_size)


def execute(
    executor: Executor,
    task: TrialTask,
    ask: Callable[[int], list[Job]],
    like: Config,
    signals: Signals,
    start: Callable[[Job], None] = lambda job: None,
    tick: Callable[[], None] = lambda: None,
) -> Generator[Job]:
    """Yields each job as it ends. Asks as late as it can, so that a search knows the most.

    `like` is a config that stands for the jobs not yet asked for.
    """
    waiting: deque[list[Job]] = deque()
    running, has_more = 0, True

    def record(exits: Iterable[Exit]) -> None:
        for jobs, error in exits:
            for job in jobs if error else ():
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
                waiting.extend([job] for job in ask(1))
                has_more = bool(waiting)
            else:
                tick()
                record(exits := executor.poll(tick))
                running -= len(exits)
                yield from (job for jobs, _ in exits for job in jobs)
    finally:
        record(executor.cancel())
