"""Groups trials into stacks, and keeps the launcher's executor supplied with them."""

import itertools
import math
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence

from pipeline.core.config.choices import PLUGINS
from pipeline.core.plugin.config import Config
from pipeline.core.processes import Signals
from pipeline.sweep.folder import JobMaker, TrialJob
from pipeline.sweep.launchers.executor import Executor, Exit
from pipeline.sweep.launchers.hydra import BatchExecutor
from pipeline.sweep.launchers.local import LocalExecutor
from pipeline.sweep.launchers.ray import RayExecutor
from pipeline.sweep.preload import DataCache
from pipeline.sweep.task import TrialTask


def stack(jobs: Sequence[TrialJob], slots: int) -> list[list[TrialJob]]:
    """Divides the jobs into lists for one process each, small enough to keep every slot busy."""
    groups: dict[object, list[TrialJob]] = {}
    for job in jobs:
        groups.setdefault(_shared(job) or job.folder, []).append(job)
    stacks = []
    for group in groups.values():
        rounds = math.ceil(len(jobs) / (slots * group[0].config.trainer.stack_size))
        count = math.ceil(len(group) / math.ceil(len(jobs) / (slots * rounds)))
        ends = [len(group) * index // count for index in range(count + 1)]
        stacks += [group[start:end] for start, end in itertools.pairwise(ends)]
    return stacks


def _shared(job: TrialJob) -> tuple[str, ...] | None:
    """Returns what the trials of one process must have in common, or None if it trains alone."""
    key = job.config.trainer.stack_key(job.config)
    if key is None:
        return None
    from pipeline.components.models.build import data_key

    return job.config.trainer.name, key, data_key(job.config)


def create_executor(
    task: TrialTask, maker: JobMaker, total: int, batch_size: int | None, data: DataCache
) -> Executor:
    """Returns the executor for the launcher that `hydra/launcher` names."""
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
    after: Callable[[list[TrialJob]], list[TrialJob]] = lambda ended: [],
) -> Generator[TrialJob]:
    """Trains the jobs that `ask` returns, and yields each as it ends.

    It asks as late as it can, so that a search knows the most results. `like` is a config that
    stands for the jobs not yet asked for. `after` returns the jobs that had to wait for these.
    """
    waiting: deque[list[TrialJob]] = deque()
    running, has_more = 0, True

    def enqueue(jobs: Sequence[TrialJob], slots: int) -> None:
        waiting.extend(stack(jobs, slots) if task.may_stack else ([job] for job in jobs))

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
                # A signal in between would leave a process that the executor cannot stop.
                with signals.held():
                    executor.submit(waiting.popleft())
                signals.raise_if_received()
                running += 1
            elif has_more and not waiting and executor.has_room(like):
                slots, size = executor.capacity(like), like.trainer.stack_size
                enqueue(ask(slots * size if size > 1 and task.may_stack else 1), slots)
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
                    enqueue(after(ended), slots=1)  # They take the place of the ended process.
    finally:
        record(executor.cancel())
