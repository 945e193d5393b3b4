"""Prepares a sweep whose trials are all forks of one step, which is replayed at most once."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from pipeline.core.errors import RunError, UserError
from pipeline.core.plugin.config import Config, Fork
from pipeline.store.folder import SWEEP_FILE, RunFolder
from pipeline.store.lineage import SweepPins
from pipeline.store.trust import trusting
from pipeline.sweep.dry_run import distinct_jobs
from pipeline.sweep.folder import JobMaker, SweepFolder
from pipeline.sweep.grid import Sweeper
from pipeline.sweep.preload import call_in_child, import_training

# The inventory knows a name of this form as a working file. It lies in the sweep's folder, which a
# cluster's machines share.
SCRATCH = ".forkbase.partial"


def pin_fork(
    pins: SweepPins, folder: SweepFolder, fork: Fork | None, config_dir: str | None, is_resume: bool
) -> None:
    """Makes every trial a fork of the run in `config_dir`, if this sweep is one of forks."""
    stored = folder.summary.pins.fork if folder.summary.pins else None
    if is_resume:
        fork = stored
    elif folder.summary.trials and _identity(fork) != _identity(stored):
        start = f"step {stored.step:,} of {stored.path}" if stored else "new weights"
        raise UserError(f"{folder} holds a sweep from {start}. Choose another hydra.sweep.dir.")
    if fork is None or config_dir is None:
        return
    theirs = RunFolder(config_dir).read_result()
    if fork.started_at not in (theirs.started_at, theirs.fork and theirs.fork.started_at):
        raise UserError(
            f"{RunFolder(config_dir)} is no longer the run that {folder} was forked from."
        )
    pins.fork, pins.fork_source = fork, folder.path / SCRATCH / "start"
    pins.split_version = theirs.split_version
    if theirs.parent:
        pins.parents[theirs.parent.path] = theirs.parent


def _identity(fork: Fork | None) -> tuple[float, int] | None:
    return (fork.started_at, fork.step) if fork else None


@contextmanager
def fork_source(
    folder: SweepFolder, maker: JobMaker, sweeper: Sweeper, changed_code: bool
) -> Iterator[None]:
    """Checks the forks, and keeps the state that they start from until the sweep has ended."""
    fork, source = maker.pins.fork, maker.pins.fork_source
    try:
        if fork and source and sweeper.remaining:
            parent = RunFolder(str(maker.composer.config_dir))
            import_training(sweeper.examples[0].config)
            from pipeline.run.fork import require_changeable

            for job in sweeper.examples:  # Those that are built below stand for every seed.
                require_changeable(parent, job.config)
            configs = [job.config for job in distinct_jobs(sweeper.examples)]
            _prepare_in_child(parent, fork, configs, RunFolder(source), changed_code)
        yield
    finally:
        is_unfinished = (folder.path / SWEEP_FILE).is_file() and not folder.summary.is_done
        if source and not is_unfinished:
            shutil.rmtree(source.parent, ignore_errors=True)


def _prepare_in_child(
    parent: RunFolder, fork: Fork, configs: list[Config], start: RunFolder, changed_code: bool
) -> None:
    """Works in another process, since one that has trained can no longer fork its trials."""

    def errors() -> list[Exception]:
        try:
            _prepare(parent, fork, configs, start, changed_code)
        except (UserError, RunError) as error:
            return [error]
        return []

    raised = call_in_child(errors)
    if raised is None:
        raise RunError(f"The state of {parent} at step {fork.step:,} could not be replayed.")
    if raised:
        raise raised[0]


def _prepare(
    parent: RunFolder, fork: Fork, configs: Sequence[Config], start: RunFolder, changed_code: bool
) -> None:
    from pipeline.run.branch import branch
    from pipeline.run.fork import prepare_fork

    scratch = start.path.parent
    if start.holds_run():
        prepare_fork(start, fork.step, configs, scratch, changed_code)
        return
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir()
    if parent.read_result().parent:  # The copy that will hold its rows' splits is not there yet.
        configs = [config.with_lineage(stored_in=parent.path) for config in configs]
    source = prepare_fork(parent, fork.step, configs, scratch, changed_code)
    # The trials get a copy, since a parent that is still training drops its older checkpoints.
    with trusting(None if source is parent else scratch):
        config = source.read_config(configs[0].overrides_with_credentials()).with_lineage(fork=fork)
        branch(source, fork.step, config, start.path, keep_ending=True)
    for replay in set(scratch.iterdir()) - {start.path}:
        shutil.rmtree(replay) if replay.is_dir() else replay.unlink()
