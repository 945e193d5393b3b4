"""Runs another package's Hydra sweeper, which chooses its points and calls the launcher."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn, JobStatus
from omegaconf import OmegaConf

from pipeline.core.compat.hydra import as_current
from pipeline.core.config.choices import PLUGINS
from pipeline.core.config.overrides import parse_override
from pipeline.core.errors import RunError
from pipeline.core.plugin.config import TrackingOptions
from pipeline.store.code import pin_code_of
from pipeline.store.locate import run_folders
from pipeline.store.sweep import TrialRecord
from pipeline.sweep.comparability import mixed_splits
from pipeline.sweep.driver import Driver, export_winner, show_outcome
from pipeline.sweep.folder import read_options
from pipeline.sweep.launchers.hydra import BatchExecutor
from pipeline.sweep.preload import DataCache, import_training
from pipeline.sweep.ranking import key_of
from pipeline.sweep.schedule import create_executor, execute
from pipeline.sweep.space import MAX_TRIALS
from pipeline.sweep.task import Concealer, objective_of


def run_other_sweeper(driver: Driver, arguments: list[str]) -> None:
    """Lets the sweeper run, and then ranks the runs that it has left in the folder."""
    folder, master = driver.folder, driver.maker.master
    options = read_options(TrackingOptions, master, "tracking")
    swept = [key_of(text) for text in arguments if parse_override(text).is_sweep_override()]
    task = dataclasses.replace(driver.task, varying=tuple(swept))
    source = OmegaConf.select(master, "model.init_from", throw_on_resolution_failure=False)
    if source:  # Another package's launcher composes its jobs in other processes.
        task.pins.pin(str(source), options.uri)
    executor = BatchExecutor(task, master, MAX_TRIALS, None)
    concealer = executor.concealer
    concealed = [concealer.conceal(text) for text in arguments]
    function: Any = (
        _BatchRunner(dataclasses.replace(driver, task=task), concealer)
        if master.hydra.launcher._target_.startswith(PLUGINS)
        else executor.task_function
    )
    with as_current(executor.master):
        sweeper = Plugins.instance().instantiate_sweeper(
            hydra_context=task.context, task_function=function, config=executor.master
        )
    with driver.recorded(options):
        try:
            with concealer.in_environment():
                sweeper.sweep(concealed)
        finally:
            for number, run in enumerate(run_folders(folder.path)):
                name, typed = str(run.path.relative_to(folder.path)), run.read_result().overrides
                folder.trials[name] = TrialRecord(number=number, folder=name, overrides=typed)
        folder.rank()
        is_exported = export_winner(folder, options, "winner")
        folder.summary.close(is_exported and folder.summary.winner is not None)
        folder.fail_if(mixed_splits(folder))
    show_outcome(folder, list(folder.trials.values()), options)


@dataclasses.dataclass
class _BatchRunner:
    """Trains a batch of the sweeper's points. Our own launchers get it as their task function."""

    driver: Driver
    concealer: Concealer
    data: DataCache = dataclasses.field(default_factory=DataCache)

    def __call__(self, batch: Sequence[Sequence[str]], first_number: int) -> list[JobReturn]:
        task, maker = self.driver.task, self.driver.maker
        points = [[self.concealer.reveal(text) for text in point] for point in batch]
        if first_number == 0:
            maker.choose_trainer(points)
        jobs = [maker.job(point, number) for number, point in enumerate(points, first_number)]
        pin_code_of(job.config for job in jobs)
        import_training(jobs[0].config)
        executor = create_executor(task, maker, len(jobs), None, self.data)
        batches = iter([jobs, []])
        executor.prepare([job.config for job in jobs])
        list(execute(executor, task, lambda _: next(batches), jobs[0].config, self.driver.signals))
        returns = []
        for job, point in zip(jobs, batch, strict=True):
            outcome = JobReturn(list(point), working_dir=str(task.project))
            try:
                outcome.return_value = objective_of(task.folder(job))
                outcome.status = JobStatus.COMPLETED
            except RunError as error:
                outcome.return_value, outcome.status = error, JobStatus.FAILED
            returns.append(outcome)
        return returns
