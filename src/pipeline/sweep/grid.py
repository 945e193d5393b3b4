"""Sweeps whose points are all known at the start: a grid, or a list."""

import dataclasses
from collections.abc import Sequence

from pipeline.config.settings import TrackingOptions
from pipeline.config.sweeping import GridOptions
from pipeline.console import warn
from pipeline.errors import UserError
from pipeline.record.folder import RunFolder
from pipeline.sweep.batches import Batches
from pipeline.sweep.driver import Driver, SweepContext
from pipeline.sweep.jobs import Job, read_options
from pipeline.sweep.outcome import conclude, show_outcome
from pipeline.sweep.ranking import label, settings_of
from pipeline.sweep.space import grid, read_arguments
from pipeline.sweep.summary import Trial


def sweep_grid(context: SweepContext, arguments: list[str]) -> None:
    driver = context.driver
    options = read_options(GridOptions, driver.master, "hydra.sweeper")
    points = grid(read_arguments(options.params, arguments, context.config_loader))
    driver.task = dataclasses.replace(driver.task, export=options.export == "all")
    if isinstance(driver.pool, Batches):
        driver.pool.size = options.max_batch_size
    trials, tracking = run_all(driver, points, options.export)
    show_outcome(driver.ledger, trials, tracking)


def run_all(
    driver: Driver, points: Sequence[Sequence[str]], export: str
) -> tuple[list[Trial], TrackingOptions]:
    """Runs the points that the folder does not hold yet. Returns each point's trial."""
    trials, jobs = _plan(driver, points)
    options = (jobs[0] if jobs else driver.job_of(trials[0])).config.tracking
    driver.check(jobs)
    summary = driver.ledger.summary
    with driver.tracked(options):
        driver.run(jobs, len(jobs), len({trial.folder for trial in trials}))
        driver.settle()
        exported = conclude(driver.ledger, options, export)
        if all(trial.is_done for trial in trials):
            is_whole = exported and all(trial.status == "finished" for trial in trials)
            # In a list, a failed trial is a result like any other.
            summary.status = "finished" if is_whole or summary.kind == "list" else "failed"
    return trials, options


def _plan(driver: Driver, points: Sequence[Sequence[str]]) -> tuple[list[Trial], list[Job]]:
    """A point is known by its overrides, or by its config when it is spelled another way."""
    ledger = driver.ledger
    if not points:
        raise UserError(f"{RunFolder(ledger.path)}: there is no point to run.")
    driver.name_trials(points)
    by_hash = {trial.config_hash: trial for trial in ledger.trials.values()}
    by_overrides = {_spelling(trial.overrides): trial for trial in ledger.trials.values()}
    trials: list[Trial] = []
    jobs: dict[str, Job] = {}
    edited = []
    for point in points:
        trial = by_overrides.get(_spelling(point))
        job = driver.job(point, trial.number if trial else None)
        if trial and trial.config_hash != job.config_hash():
            edited.append(trial)
        if not (trial := trial or by_hash.get(job.config_hash())):
            trial = by_hash[job.config_hash()] = ledger.add(job)
        trial.overrides = list(point)
        trials.append(trial)
        retry = trial.status == "failed" and driver.is_resume and ledger.summary.kind == "grid"
        if retry or not trial.is_done:
            jobs[trial.folder] = dataclasses.replace(job, number=trial.number, folder=trial.folder)
    if edited:
        problem = f"the config of {RunFolder(ledger.path)} has been edited since it began"
        if not driver.is_resume:
            example = label(edited[0].overrides, driver.task.varying) or edited[0].folder
            raise UserError(
                f"Old and new trials would not be comparable: {problem} (as at {example}). "
                "Undo the edit, or choose another folder."
            )
        warn(f"{problem}. Trials that have not begun will use the new one.")
    for trial in list(ledger.trials.values()):
        if trial.status == "pending" and trial.folder not in jobs:
            del ledger.trials[trial.folder]
    driver.name_trials()
    return trials, list(jobs.values())


def _spelling(overrides: Sequence[str]) -> str:
    return repr(sorted(settings_of(overrides).items()))
