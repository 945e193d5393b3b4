"""Sweeps whose points are all known at the start: a grid, or a list."""

import dataclasses
from collections.abc import Sequence

from pipeline.config.settings import TrackingOptions
from pipeline.config.sweeping import GridOptions
from pipeline.errors import UserError
from pipeline.record.folder import RunFolder
from pipeline.sweep.batches import Batches
from pipeline.sweep.driver import Driver, SweepContext
from pipeline.sweep.jobs import Job, read_options
from pipeline.sweep.outcome import conclude, show_outcome
from pipeline.sweep.ranking import settings_of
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
        driver.run(jobs, len(jobs))
        driver.settle()
        exported = conclude(driver.ledger, options, export)
        if all(trial.is_done for trial in trials):
            is_whole = exported and all(trial.status == "finished" for trial in trials)
            # In a list, a failed trial is a result like any other.
            summary.status = "finished" if is_whole or summary.kind == "list" else "failed"
    return trials, options


def _plan(driver: Driver, points: Sequence[Sequence[str]]) -> tuple[list[Trial], list[Job]]:
    """A point is known by its whole config, so an edited recipe makes new points."""
    ledger = driver.ledger
    if not points:
        raise UserError(f"{RunFolder(ledger.path)}: there is no point to run.")
    driver.name_trials(points)
    by_hash = {trial.config_hash: trial for trial in ledger.trials.values()}
    by_overrides = {_spelling(trial.overrides): trial for trial in ledger.trials.values()}
    trials: list[Trial] = []
    jobs: dict[str, Job] = {}
    for point in points:
        trial = by_overrides.get(_spelling(point))
        job = driver.job(point, trial.number if trial else None)
        if not (trial and driver.is_resume):
            trial = by_hash.get(job.config_hash())
        if trial is None:
            job = job if job.number == ledger.next_number else driver.job(point)
            trial = by_hash[job.config_hash()] = ledger.add(job)
        trial.overrides = list(point)
        trials.append(trial)
        retry = trial.status == "failed" and driver.is_resume and ledger.summary.kind == "grid"
        if retry or not trial.is_done:
            jobs[trial.folder] = dataclasses.replace(job, number=trial.number, folder=trial.folder)
    for trial in list(ledger.trials.values()):
        if trial.status == "pending" and trial.folder not in jobs:
            del ledger.trials[trial.folder]
    driver.name_trials()
    return trials, list(jobs.values())


def _spelling(overrides: Sequence[str]) -> str:
    return repr(sorted(settings_of(overrides).items()))
